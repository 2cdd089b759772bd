"""The network of Mazzia, Salvetti and Chiaberge (2021), "Efficient-CapsNet"."""

from collections.abc import Sequence
from typing import Any, ClassVar

import jax.numpy as jnp
from flax import nnx
from jax import Array

from caps_jax.capsules import exponential_squash
from caps_jax.layers.options import check_sizes, promote
from caps_jax.layers.stems import ConvStem
from caps_jax.models.classifier import at_least, format_shape
from caps_jax.models.vector import VectorClassifier
from caps_jax.support.options import Options

_FEATURES, _KERNEL_SIZES = (32, 64, 64), (5, 3, 3, 3)
_SMALLEST_IMAGE, _LARGEST_MAP = 11, 11


class EfficientCapsNet(VectorClassifier):
    """Four convolutions, a depthwise one over the whole map, and self-attention routing.

    Without the decoder it has the paper's 161,824 parameters on MNIST. A larger image gets a stride
    of 2 in more of the convolutions, and one below 11x11 is padded.

    Args:
        image_shape, num_classes: As in `CapsNet`.
        primary_types, primary_dim: The number and size of the primary capsules.
        routing, **options: As in `CapsNet`, from `routing` on.

    Example:
        >>> model = EfficientCapsNet((28, 28, 1), 10, decoder=None, rngs=nnx.Rngs(0))
        >>> model(jnp.ones((2, 28, 28, 1))).capsules.shape
        (2, 10, 16)
    """

    recipe: ClassVar[Options] = {"batch_size": 32}
    mnist_epochs = 6.0

    def __init__(
        self,
        image_shape: Sequence[int],
        num_classes: int,
        *,
        primary_types: int = 16,
        primary_dim: int = 8,
        routing: str = "self_attention",
        rngs: nnx.Rngs,
        **options: Any,
    ) -> None:
        super().__init__(image_shape, num_classes, routing=routing, rngs=rngs, **options)
        check_sizes(primary_types=primary_types, primary_dim=primary_dim)
        features = primary_types * primary_dim
        strides, grid = _strides([max(side, _SMALLEST_IMAGE) for side in image_shape[:2]])
        self.stem = ConvStem(
            image_shape[2],
            (*_FEATURES, features),
            kernel_sizes=_KERNEL_SIZES,
            strides=strides,
            **self._layer_options(rngs),
        )
        # A depthwise filter of the map's own size. Capsules start with sums of length 1.
        normal = nnx.initializers.normal((grid[0] * grid[1] * primary_dim) ** -0.5)
        self.kernel = nnx.Param(normal(rngs.params(), (*grid, features), self.param_dtype))
        self.bias = nnx.Param(jnp.zeros(features, self.param_dtype))
        self.primary_shape = (1, 1, primary_types, primary_dim)
        self._add_head(primary_types, None, rngs)

    def _features(self, x: Array) -> Array:
        return self.stem(at_least(x, _SMALLEST_IMAGE))

    def _children(self, features: Array) -> Array:
        x, kernel, bias = promote(self.dtype, features, self.kernel[...], self.bias[...])
        s = (x * kernel[None]).sum((1, 2)) + bias[None]
        return exponential_squash(s.reshape(s.shape[0], *self.primary_shape[2:]))

    def outline(self) -> list[str]:
        *_, types, dim = self.primary_shape
        stages = [
            f"4 convolutions to {format_shape(self.kernel.shape)}",
            f"{types} capsules of {dim}",
        ]
        return stages + self._head_outline()


def _strides(sides: list[int]) -> tuple[tuple[int, ...], list[int]]:
    """The fewest strides that make the map small and leave the shorter side a row; and its size."""

    def grid(strides: tuple[int, ...]) -> list[int]:
        left = sides
        for size, stride in zip(_KERNEL_SIZES, strides, strict=True):
            left = [(side - size) // stride + 1 for side in left]
        return left

    choices = [(1, 1, 1, 2), (1, 1, 2, 2), (2, 1, 2, 2), (2, 2, 2, 2)]
    possible = [strides for strides in choices if min(grid(strides)) > 0]
    strides = next((x for x in possible if max(grid(x)) <= _LARGEST_MAP), possible[-1])
    return strides, grid(strides)
