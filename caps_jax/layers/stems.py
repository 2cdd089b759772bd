"""Stems: they turn images `[B, H, W, C]` into the features that primary capsules are made from."""

import math
from typing import Any

from flax import nnx
from jax import Array

from caps_jax.layers.conv import Conv
from caps_jax.layers.options import check_sizes

_LARGEST_GRID = 8
_FEWEST_FEATURES = 32


class PaperStem(nnx.Module):
    """One unpadded 9x9 convolution and a ReLU. Its output grows with the image."""

    def __init__(self, in_features: int, features: int, **options: Any) -> None:
        self.conv = Conv(
            in_features, features, kernel_size=9, stride=1, kernel_init=None, **options
        )

    def __call__(self, images: Array) -> Array:
        return nnx.relu(self.conv(images))


class DownsamplingStem(nnx.Module):
    """Pairs of 3x3 convolutions, each pair halving the image, until it is at most 8x8.

    Each example is normalised by itself, so results do not depend on the batch or the devices.
    """

    def __init__(self, image_shape: tuple[int, ...], features: int, **options: Any) -> None:
        check_sizes(in_features=image_shape[2], features=features)
        halvings = max(0, math.ceil(math.log2(max(image_shape[:2]) / _LARGEST_GRID)))
        layers, channels = [], image_shape[2]
        for stages_left in reversed(range(max(1, halvings))):
            width = max(features >> stages_left, min(features, _FEWEST_FEATURES))
            layers += [
                _Block(channels, width, 2 if halvings else 1, **options),
                _Block(width, width, 1, **options),
            ]
            channels = width
        self.blocks = nnx.List(layers)

    def __call__(self, images: Array) -> Array:
        x = 2 * images - 1
        for block in self.blocks:
            x = block(x)
        return x


class _Block(nnx.Module):
    def __init__(
        self, in_features: int, features: int, stride: int, *, precision: Any, **options: Any
    ) -> None:
        self.conv = nnx.Conv(in_features, features, (3, 3), stride, precision=precision, **options)
        self.norm = nnx.LayerNorm(features, reduction_axes=(1, 2, 3), **options)

    def __call__(self, x: Array) -> Array:
        return nnx.relu(self.norm(self.conv(x)))
