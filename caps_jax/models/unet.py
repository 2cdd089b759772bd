"""A U-Net (Ronneberger, Fischer and Brox, 2015): the baseline for `SegCaps`."""

import itertools
import math
from collections.abc import Sequence
from typing import Unpack

import jax.numpy as jnp
from flax import nnx
from jax import Array

from caps_jax.layers.conv import Conv, Upsampling
from caps_jax.layers.options import LayerOptions
from caps_jax.layers.stems import ConvStem
from caps_jax.models.network import ParamPath
from caps_jax.models.segmenter import Segmenter

_HALVINGS = 3


class UNet(Segmenter):
    """Pairs of 3x3 convolutions with batch norms, at four scales, with a skip within each scale.

    Args:
        conv_features: The channels at the coarsest scale. Each finer one has half as many. With
            48 there are about as many weights as `SegCaps` has.
        image_shape, num_classes, standardize, **options: As in `SegCaps`.
    """

    title = "U-Net"

    def __init__(
        self,
        image_shape: Sequence[int],
        num_classes: int,
        *,
        conv_features: int = 48,
        standardize: bool = False,
        **options: Unpack[LayerOptions],
    ) -> None:
        super().__init__(image_shape, num_classes, standardize=standardize)
        widths = [math.ceil(conv_features / 2**n) for n in range(_HALVINGS, -1, -1)]

        def conv_pair(in_features: int, features: int, stride: int = 1) -> ConvStem:
            return ConvStem(
                in_features, (features, features), strides=(stride, 1), padding="SAME", **options
            )

        steps = list(itertools.pairwise(widths))  # Each has a finer and a coarser scale's channels.
        self.stem = conv_pair(image_shape[2], widths[0])
        self.down = nnx.List(conv_pair(fine, coarse, stride=2) for fine, coarse in steps)
        self.doubling = nnx.List(
            Upsampling(coarse, fine, **options) for fine, coarse in steps[::-1]
        )
        self.up = nnx.List(conv_pair(2 * fine, fine) for fine, _ in steps[::-1])
        self.read_out = Conv(widths[0], num_classes, kernel_size=1, **options)

    def _features(self, x: Array) -> Array:
        x = self.stem(x)
        skips = []
        for downsample in self.down:
            skips.append(x)
            x = downsample(x)
        for upsample, merge in zip(self.doubling, self.up, strict=True):
            x = merge(jnp.concatenate([upsample(x), skips.pop()], -1))
        return self.read_out(x)

    def outline(self) -> list[str]:
        coarsest_features = self.doubling[0].phases.kernel.shape[2]
        body = f"a U of convolutions, down to {coarsest_features}"
        return [body, f"{self.num_classes} classes at each pixel"]

    def class_axes(self) -> dict[ParamPath, int]:
        return {("read_out", "kernel"): 3, ("read_out", "bias"): 0}
