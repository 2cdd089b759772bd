"""A transposed convolution that is fast on a CPU too."""

from typing import Any

from flax import nnx
from jax import Array

from caps_jax.layers.conv import Conv
from caps_jax.layers.options import zero_pad


class Upsampling(nnx.Module):
    """A 4x4 transposed convolution of stride 2, from `[B, H, W, C]` to `[B, 2 H, 2 W, F]`.

    An output pixel sees 2x2 inputs, through one of four filters. So this is a 2x2 `Conv`, whose
    options it takes, with four times the channels. It has no bias.
    """

    def __init__(self, in_features: int, features: int, **options: Any) -> None:
        self.phases = Conv(in_features, 4 * features, kernel_size=2, use_bias=False, **options)

    def __call__(self, x: Array) -> Array:
        y = self.phases(zero_pad(x, [(1, 1), (1, 1)]))
        rows, height, width, channels = y.shape
        y = y.reshape(rows, height, width, 2, 2 * channels // 4).swapaxes(2, 3)
        return y.reshape(rows, 2 * height, 2 * width, channels // 4)[:, 1:-1, 1:-1]
