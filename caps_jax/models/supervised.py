"""What the networks that know classes have in common."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from caps_jax.capsules import Precision
from caps_jax.layers.options import check_image_shape, check_sizes
from caps_jax.models.network import Network
from caps_jax.support.options import Options


class Supervised(Network):
    """Tells the class of an image, or of each pixel.

    Args:
        image_shape: Height, width and channels.
        num_classes: J.
        standardize: Brings each image to a mean of 0 and a spread of 1 first.
        implementation, dtype, param_dtype, precision, rngs: Given to every layer.
    """

    def __init__(
        self,
        image_shape: Sequence[int],
        num_classes: int,
        *,
        standardize: bool = False,
        implementation: str | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: Precision = None,
        rngs: nnx.Rngs,
    ) -> None:
        check_image_shape(image_shape)
        check_sizes(num_classes=num_classes)
        self.image_shape = tuple(image_shape)
        self.num_classes = num_classes
        self.standardize = standardize
        self.implementation = implementation
        self.dtype = dtype
        self.param_dtype = param_dtype
        self.precision = precision

    @staticmethod
    def idle(arguments: Options) -> set[str]:
        return set() if arguments.get("decoder") else {"reconstruction_weight"}

    def _flax_options(self, rngs: nnx.Rngs) -> dict[str, Any]:
        types = {"dtype": self.dtype, "param_dtype": self.param_dtype}
        return types | {"precision": self.precision, "rngs": rngs}

    def _layer_options(self, rngs: nnx.Rngs) -> dict[str, Any]:
        return self._flax_options(rngs) | {"implementation": self.implementation}


def standardized(x: Array, whole: Array) -> Array:
    """`[B, H, W, C]`, less the mean and over the spread of each of the `whole` images."""
    mean = whole.mean((1, 2, 3), keepdims=True)
    variance = jnp.square(whole - mean).mean((1, 2, 3), keepdims=True)
    floor = 255**-2 / math.prod(whole.shape[1:])  # It keeps a blank image finite.
    return (x - mean) / jnp.sqrt(jnp.maximum(variance, floor))
