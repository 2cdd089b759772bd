"""Flax's norms for `[..., H, W, C]`, with the same state but a cheaper gradient.

Each norm computes a slope and an intercept from the statistics, and then applies them to the input
in one step. With `(x - mean) * scale + bias`, XLA stores three more arrays of the input's size.
`options` is the enclosing layer's options, of which `dtype`, `param_dtype` and `rngs` are used.
"""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from caps_jax.capsules import upcast

# Flax's 0.99 would leave an eighth of the initial statistics in place after 200 steps.
_MOMENTUM = 0.9


class BatchNorm(nnx.BatchNorm):
    """Normalises each channel over the batch and the positions. `scale` is the initial scale."""

    def __init__(self, features: int, options: Mapping[str, Any], scale: float = 1.0) -> None:
        init = nnx.initializers.constant(scale)
        super().__init__(features, momentum=_MOMENTUM, scale_init=init, **_norm_options(options))

    def __call__(self, x: Array, mask: Array | None = None) -> Array:  # type: ignore[override]
        """`mask` lacks the axis of channels. What it marks False is left out of the statistics."""
        if self.use_running_average:
            return _normalize(self, x, self.mean[...], self.var[...])
        mean, variance = _moments(x, tuple(range(x.ndim - 1)), self.axis_name, mask)
        for running, new in (self.mean, mean), (self.var, variance):
            blend = self.momentum * running[...] + (1 - self.momentum) * new.ravel()
            running[...] = lax.stop_gradient(blend).astype(running.dtype)
        return _normalize(self, x, mean, variance)


class LayerNorm(nnx.LayerNorm):
    """Normalises each example over its positions and channels."""

    def __init__(self, features: int, options: Mapping[str, Any]) -> None:
        super().__init__(features, reduction_axes=(-3, -2, -1), **_norm_options(options))

    def __call__(self, x: Array) -> Array:  # type: ignore[override]
        return _normalize(self, x, *_moments(x, (-3, -2, -1)))


def _norm_options(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: options[name] for name in ("dtype", "param_dtype", "rngs") if name in options}


def _moments(
    x: Array, axes: tuple[int, ...], axis_name: str | None = None, mask: Array | None = None
) -> tuple[Array, Array]:
    x = upcast(x if mask is None else jnp.where(mask[..., None], x, 0))
    powers = jnp.stack([x.mean(axes, keepdims=True), jnp.square(x).mean(axes, keepdims=True)])
    if mask is not None:
        # The padding has counted as zeros, so the means are too small by this factor.
        share = mask.mean(dtype=x.dtype)
        powers /= lax.pmean(share, axis_name) if axis_name else share
    mean, square = lax.pmean(powers, axis_name) if axis_name else powers
    return mean, jnp.maximum(0, square - jnp.square(mean))


def _normalize(norm: Any, x: Array, mean: Array, variance: Array) -> Array:
    arrays = norm.scale[...], norm.bias[...], mean, variance
    scale, bias, mean, variance = (jnp.expand_dims(a, range(x.ndim - a.ndim)) for a in arrays)
    slope = scale * lax.rsqrt(variance + norm.epsilon)
    dtype = norm.dtype or jnp.result_type(x, scale)
    return (x * slope + (bias - mean * slope)).astype(dtype)
