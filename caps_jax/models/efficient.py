"""The network of Mazzia, Salvetti and Chiaberge (2021), "Efficient-CapsNet"."""

from collections.abc import Sequence
from typing import Unpack

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from caps_jax.capsules import Precision, exponential_squash
from caps_jax.layers.options import LayerOptions, check_sizes, promote
from caps_jax.layers.stems import ConvStem
from caps_jax.models.classifier import pad_to_side
from caps_jax.models.routing_options import RoutingOptions, routing_arguments
from caps_jax.models.vector import VectorClassifier
from caps_jax.routing.table import Routing
from caps_jax.support.console import format_shape

_FEATURES, _KERNEL_SIZES = (32, 64, 64), (5, 3, 3, 3)
_MIN_IMAGE_SIDE, _MAX_MAP_SIDE = 11, 11


class EfficientCapsNet(VectorClassifier):
    """Four convolutions, a depthwise one over the whole map, and self-attention routing.

    Without the decoder it has the paper's 161,824 parameters on MNIST. A larger image gets a stride
    of 2 in more of the convolutions, and one below 11x11 is padded.

    Args:
        primary_types, primary_dim: The number and size of the primary capsules.

    The other arguments are as in `CapsNet`.

    Example:
        >>> model = EfficientCapsNet((28, 28, 1), 10, decoder=None, rngs=nnx.Rngs(0))
        >>> model(jnp.ones((2, 28, 28, 1))).capsules.shape
        (2, 10, 16)
    """

    def __init__(
        self,
        image_shape: Sequence[int],
        num_classes: int,
        *,
        primary_types: int = 16,
        primary_dim: int = 8,
        routing: Routing = "self_attention",
        routing_bias: bool = False,
        class_dim: int = 16,
        vote_scale: float = 1.0,
        decoder: str | None = "dense",
        decoder_hidden: Sequence[int] = (512, 1024),
        standardize: bool = False,
        multi_label: bool = False,
        implementation: str | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: Precision = None,
        rngs: nnx.Rngs,
        **routing_options: Unpack[RoutingOptions],
    ) -> None:
        super().__init__(image_shape, num_classes, standardize=standardize, multi_label=multi_label)
        options = LayerOptions(dtype=dtype, param_dtype=param_dtype, precision=precision, rngs=rngs)
        options["implementation"] = implementation
        check_sizes(primary_types=primary_types, primary_dim=primary_dim)
        features = primary_types * primary_dim
        strides, grid = _strides([max(side, _MIN_IMAGE_SIDE) for side in image_shape[:2]])
        self.stem = ConvStem(
            image_shape[2],
            (*_FEATURES, features),
            kernel_sizes=_KERNEL_SIZES,
            strides=strides,
            **options,
        )
        # The depthwise filter covers the map. Its scale gives a length of 1 before the squash.
        normal = nnx.initializers.normal((grid[0] * grid[1] * primary_dim) ** -0.5)
        self.kernel = nnx.Param(normal(rngs.params(), (*grid, features), param_dtype))
        self.bias = nnx.Param(jnp.zeros(features, param_dtype))
        self.dtype = dtype
        self.primary_shape = (1, 1, primary_types, primary_dim)
        routed = routing_arguments(routing, routing_bias, routing_options)
        self._add_classes((primary_types, primary_dim), class_dim, vote_scale, routed, options)
        self._add_decoder(decoder, decoder_hidden, options)

    def _features(self, x: Array) -> Array:
        return self.stem(pad_to_side(x, _MIN_IMAGE_SIDE))

    def _children(self, features: Array) -> Array:
        x, kernel, bias = promote(self.dtype, features, self.kernel[...], self.bias[...])
        s = (x * kernel[None]).sum((1, 2)) + bias[None]
        return exponential_squash(s.reshape(s.shape[0], *self.primary_shape[2:]))

    def outline(self) -> list[str]:
        *_, types, dim = self.primary_shape
        stem = f"4 convolutions to {format_shape(self.kernel.shape)}"
        return [stem, f"{types} capsules of {dim}", *self._head_outline()]


def _strides(sides: list[int]) -> tuple[tuple[int, ...], list[int]]:
    """Returns the smallest strides that leave a small but non-empty map, and that map's size."""

    def grid(strides: tuple[int, ...]) -> list[int]:
        result = sides
        for size, stride in zip(_KERNEL_SIZES, strides, strict=True):
            result = [(side - size) // stride + 1 for side in result]
        return result

    choices = [(1, 1, 1, 2), (1, 1, 2, 2), (2, 1, 2, 2), (2, 2, 2, 2)]
    possible = [strides for strides in choices if min(grid(strides)) > 0]
    strides = next((x for x in possible if max(grid(x)) <= _MAX_MAP_SIDE), possible[-1])
    return strides, grid(strides)
