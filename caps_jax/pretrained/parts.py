"""PyTorch's layers as functions of named weights, on channels-last input."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from caps_jax.capsules import Precision
from caps_jax.kernels.convolution import convolve
from caps_jax.layers.options import zero_pad

# A backbone as config.json describes it: its architecture, sizes and preprocessing.
About = dict[str, Any]

_BATCH_NORM_EPSILON = 1e-5


def wide(x: Array) -> Array:
    """In at least float32."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


@dataclasses.dataclass(frozen=True)
class Parts:
    """`weight(name, *shape)` gives a weight."""

    weight: Callable[..., Array]
    implementation: str | None = None
    dtype: DTypeLike | None = None
    precision: Precision = None

    def conv(self, name: str, x: Array, features: int, size: int, stride: int = 1) -> Array:
        """It has no bias, and is padded by half of its size."""
        kernel = self.weight(f"{name}.weight", features, x.shape[-1], size, size).astype(x.dtype)
        x, options = zero_pad(x, [(size // 2,) * 2] * 2), {"implementation": self.implementation}
        kernel = kernel.transpose(2, 3, 1, 0)
        if size == 1:
            return jnp.matmul(x[:, ::stride, ::stride], kernel[0, 0], precision=self.precision)
        return convolve(x, kernel, stride, precision=self.precision, **options)

    def linear(self, name: str, x: Array, features: int, *in_shape: int) -> Array:
        kernel = self.weight(f"{name}.weight", features, *(in_shape or x.shape[-1:]))
        kernel = kernel.reshape(features, -1).astype(x.dtype)
        y = jnp.einsum("...i,oi->...o", x, kernel, precision=self.precision)
        return y + self.channels(f"{name}.bias", y)

    def batch_norm(self, name: str, x: Array) -> Array:
        """With the statistics of its pretraining."""
        y, names = wide(x), ("weight", "bias", "running_mean", "running_var")
        scale, bias, mean, variance = (self.channels(f"{name}.{part}", y) for part in names)
        slope = scale * lax.rsqrt(variance + _BATCH_NORM_EPSILON)
        return (y * slope + (bias - mean * slope)).astype(x.dtype)

    def layer_norm(self, name: str, x: Array, epsilon: float) -> Array:
        centred = wide(x) - wide(x).mean(-1, keepdims=True)
        normal = centred * lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + epsilon)
        scale, bias = (self.channels(f"{name}.{part}", normal) for part in ("weight", "bias"))
        return (normal * scale + bias).astype(x.dtype)

    def channels(self, name: str, like: Array) -> Array:
        """A weight with a number for each channel, ready to be broadcast."""
        vector = self.weight(name, like.shape[-1]).astype(like.dtype)
        return jnp.expand_dims(vector, range(like.ndim - 1))
