"""A convolution for the large filters of capsule networks."""

import jax.numpy as jnp
from flax import nnx
from flax.typing import Initializer
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from caps_jax.capsules import Precision
from caps_jax.kernels.backends import check_name
from caps_jax.kernels.convolution import convolve
from caps_jax.layers.options import check_sizes, promote


class Conv(nnx.Module):
    """An unpadded, square `nnx.Conv`, with the same parameters, that is also fast on a CPU.

    The output is multiplied by `gain`, and the default initial weights are divided by it.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        kernel_size: int,
        stride: int,
        gain: float,
        kernel_init: Initializer | None,
        implementation: str | None,
        dtype: DTypeLike | None,
        param_dtype: DTypeLike,
        precision: Precision,
        rngs: nnx.Rngs,
    ) -> None:
        check_sizes(
            in_features=in_features,
            out_features=out_features,
            kernel_size=kernel_size,
            stride=stride,
        )
        if not gain > 0:
            raise ValueError(f"gain must be above 0, got {gain}")
        check_name(implementation)
        lecun = nnx.initializers.variance_scaling(gain**-2, "fan_in", "truncated_normal")
        shape = (kernel_size, kernel_size, in_features, out_features)
        self.kernel = nnx.Param((kernel_init or lecun)(rngs.params(), shape, param_dtype))
        self.bias = nnx.Param(jnp.zeros(out_features, param_dtype))
        self.stride = stride
        self.gain = gain
        self.implementation = implementation
        self.dtype = dtype
        self.precision = precision

    def __call__(self, x: ArrayLike) -> Array:
        x, kernel, bias = promote(self.dtype, x, self.kernel[...], self.bias[...])
        y = convolve(
            x, kernel, self.stride, precision=self.precision, implementation=self.implementation
        )
        return self.gain * (y + jnp.broadcast_to(bias, y.shape))
