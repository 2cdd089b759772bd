"""A convolution and a transposed convolution that are fast on a CPU too."""

from collections.abc import Sequence
from typing import Unpack

import jax.numpy as jnp
from flax import nnx
from flax.typing import Initializer
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from caps_jax.capsules import Precision
from caps_jax.convolution.convolve import convolve_axes
from caps_jax.convolution.on_xla import zero_pad
from caps_jax.kernels.table import check_name
from caps_jax.layers.options import LayerOptions, check_padding, check_sizes, margins_of, promote


class Conv(nnx.Module):
    """A convolution with the parameters of `nnx.Conv` that is also fast on a CPU.

    An integer `kernel_size` means a square filter, and only square filters support "SAME" padding.
    The output is multiplied by `gain`, and the default initial weights are divided by `gain`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        kernel_size: int | Sequence[int] = 3,
        stride: int = 1,
        padding: str = "VALID",
        use_bias: bool = True,
        gain: float = 1.0,
        kernel_init: Initializer | None = None,
        implementation: str | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: Precision = None,
        rngs: nnx.Rngs,
    ) -> None:
        window = tuple(kernel_size) if isinstance(kernel_size, Sequence) else (kernel_size,) * 2
        if not 1 <= len(window) <= 3:
            raise ValueError(f"kernel_size must have one to three axes, got {kernel_size!r}")
        for size in window:
            check_sizes(kernel_size=size)
        check_sizes(in_features=in_features, out_features=out_features, stride=stride)
        if not gain > 0:
            raise ValueError(f"gain must be above 0, got {gain}")
        check_padding(padding)
        if padding == "SAME" and window != (window[0], window[0]):
            raise ValueError(f'padding "SAME" needs a square filter, got {kernel_size!r}')
        check_name(implementation)
        lecun = nnx.initializers.variance_scaling(gain**-2, "fan_in", "truncated_normal")
        shape = (*window, in_features, out_features)
        self.kernel = nnx.Param((kernel_init or lecun)(rngs.params(), shape, param_dtype))
        self.bias = nnx.Param(jnp.zeros(out_features, param_dtype)) if use_bias else None
        self.stride = stride
        self.padding = padding
        self.gain = gain
        self.implementation = implementation
        self.dtype = dtype
        self.precision = precision

    def __call__(self, x: ArrayLike) -> Array:
        x, kernel = promote(self.dtype, x, self.kernel[...])
        margins = margins_of(x, len(kernel), self.stride, self.padding)
        options = {"precision": self.precision, "implementation": self.implementation}
        y = convolve_axes(x, kernel, self.stride, margins, **options)
        if self.bias is not None:
            y += jnp.expand_dims(self.bias[...].astype(y.dtype), range(y.ndim - 1))
        return self.gain * y


class Upsampling(nnx.Module):
    """A 4x4 transposed convolution of stride 2, from `[B, H, W, C]` to `[B, 2 H, 2 W, F]`.

    An output pixel sees 2x2 inputs, through one of four filters. So the layer is a 2x2 `Conv` with
    four times the channels and no bias.
    """

    def __init__(
        self,
        in_features: int,
        features: int,
        *,
        kernel_init: Initializer | None = None,
        **options: Unpack[LayerOptions],
    ) -> None:
        self.phases = Conv(
            in_features,
            4 * features,
            kernel_size=2,
            use_bias=False,
            kernel_init=kernel_init,
            **options,
        )

    def __call__(self, x: Array) -> Array:
        y = self.phases(zero_pad(x, [(1, 1), (1, 1)]))
        batch, height, width, channels = y.shape
        features = channels // 4
        # Each position's four phases become a block of 2x2 pixels.
        y = y.reshape(batch, height, width, 2, 2 * features).swapaxes(2, 3)
        return y.reshape(batch, 2 * height, 2 * width, features)[:, 1:-1, 1:-1]
