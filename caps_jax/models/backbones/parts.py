"""PyTorch's layers as functions of weights that are looked up by name, for channels-last input."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from caps_jax.capsules import Precision, upcast
from caps_jax.convolution.convolve import convolve

# A backbone's architecture, sizes and preprocessing, as read from its config.json.
BackboneConfig = dict[str, Any]

_BATCH_NORM_EPSILON = 1e-5


@dataclasses.dataclass(frozen=True)
class TorchLayers:
    """Applies layers by name. `weight(name, *shape)` must return the weight in PyTorch's layout."""

    weight: Callable[..., Array]
    implementation: str | None = None
    dtype: DTypeLike | None = None
    precision: Precision = None

    def conv(self, name: str, x: Array, features: int, size: int, stride: int = 1) -> Array:
        """Applies a convolution with no bias, padded by `size // 2` on each side."""
        kernel = self.weight(f"{name}.weight", features, x.shape[-1], size, size).astype(x.dtype)
        kernel = kernel.transpose(2, 3, 1, 0)
        if size == 1:
            return jnp.matmul(x[:, ::stride, ::stride], kernel[0, 0], precision=self.precision)
        margins = [(size // 2, size // 2)] * 2
        return convolve(x, kernel, stride, self.precision, self.implementation, margins)

    def linear(self, name: str, x: Array, features: int, *in_shape: int) -> Array:
        kernel = self.weight(f"{name}.weight", features, *(in_shape or x.shape[-1:]))
        kernel = kernel.reshape(features, -1).astype(x.dtype)
        y = jnp.einsum("...i,oi->...o", x, kernel, precision=self.precision)
        return y + self.per_channel(f"{name}.bias", y)

    def batch_norm(self, name: str, x: Array) -> Array:
        """Applies a batch norm with the running statistics from pretraining."""
        y, names = upcast(x), ("weight", "bias", "running_mean", "running_var")
        scale, bias, mean, variance = (self.per_channel(f"{name}.{part}", y) for part in names)
        slope = scale * lax.rsqrt(variance + _BATCH_NORM_EPSILON)
        return (y * slope + (bias - mean * slope)).astype(x.dtype)

    def layer_norm(self, name: str, x: Array, epsilon: float) -> Array:
        centred = upcast(x) - upcast(x).mean(-1, keepdims=True)
        normalized = centred * lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + epsilon)
        scale, bias = (self.per_channel(f"{name}.{k}", normalized) for k in ("weight", "bias"))
        return (normalized * scale + bias).astype(x.dtype)

    def per_channel(self, name: str, like: Array) -> Array:
        """Returns a per-channel weight, with the dtype and the rank of `like`."""
        vector = self.weight(name, like.shape[-1]).astype(like.dtype)
        return jnp.expand_dims(vector, range(like.ndim - 1))
