"""The network of LaLonde and Bagci (2018), "Capsules for Object Segmentation"."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, Unpack

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from caps_jax.capsules import Precision, capsule_length, squash
from caps_jax.layers.conv import Conv
from caps_jax.layers.options import LayerOptions, check_sizes
from caps_jax.layers.shared_conv_caps import SharedConvCaps
from caps_jax.layers.stems import ConvStem
from caps_jax.models.routing_options import RoutingOptions, routing_arguments
from caps_jax.models.segmenter import Segmenter
from caps_jax.routing.table import Routing, in_words

# The (types, size) of each layer's capsules, in multiples of the primary capsules'. The first layer
# of each pair halves or doubles the map. None stands for the class capsules.
_DOWN = (((1, 1), (2, 1)), ((2, 2), (4, 2)), ((4, 4), (4, 2)))
_UP = (((4, 2), (2, 2)), ((2, 1), (2, 1)), ((1, 1), None))
_SLOPE = 12  # The initial slope of a logit as a function of its capsule's length.


class SegCaps(Segmenter):
    """Convolutions, then a U-Net of twelve `SharedConvCaps` whose skips add capsule types.

    Each class but the background has a capsule at each pixel. A learnt slope and offset turn its
    length into a logit, and the background's logit is 0. The paper's sizes are
    `conv_layers=1, primary_types=2, primary_dim=16, class_dim=16, kernel_size=5, decoder="dense"`.

    Args:
        image_shape: Height, width and channels. The network also takes other heights and widths.
        num_classes: The number of classes, J, including the background.
        conv_layers, conv_features: The number of convolutions, and their channels, which are split
            into capsules.
        primary_types, primary_dim: The number and size of the first routed capsules at each
            position. Later layers have up to four times both.
        class_dim: The size of a class's capsule.
        kernel_size: The filter size of all layers but the upsampling ones and the last.
        batch_norm: Whether to normalise the convolutions and all votes. The paper does not.
        routing, **routing_options: As in `CapsNet`. The first routed layer has one iteration.
        routing_bias: Whether to learn a bias for each parent type.
        decoder: "dense" redraws the foreground from its capsules, a pixel at a time.
        decoder_hidden: The widths of the decoder's hidden layers.
        standardize, implementation, dtype, param_dtype, precision, rngs: As in `CapsNet`.

    Example:
        >>> model = SegCaps((20, 30, 1), 3, rngs=nnx.Rngs(0))
        >>> nnx.eval_shape(lambda model: model(jnp.ones((2, 20, 30, 1))), model).probabilities.shape
        (2, 20, 30, 3)
    """

    title = "SegCaps"

    def __init__(
        self,
        image_shape: Sequence[int],
        num_classes: int,
        *,
        conv_layers: int = 3,
        conv_features: int = 16,
        primary_types: int = 1,
        primary_dim: int = 8,
        class_dim: int = 8,
        kernel_size: int = 3,
        batch_norm: bool = True,
        routing: Routing = "dynamic",
        routing_bias: bool = True,
        decoder: str | None = None,
        decoder_hidden: Sequence[int] = (64, 128),
        standardize: bool = False,
        implementation: str | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: Precision = None,
        rngs: nnx.Rngs,
        **routing_options: Unpack[RoutingOptions],
    ) -> None:
        super().__init__(image_shape, num_classes, standardize=standardize)
        options = LayerOptions(dtype=dtype, param_dtype=param_dtype, precision=precision, rngs=rngs)
        options["implementation"] = implementation
        check_sizes(conv_layers=conv_layers, primary_types=primary_types, primary_dim=primary_dim)
        if conv_features % primary_dim:
            raise ValueError(
                f"primary_dim must divide conv_features, got {primary_dim}, {conv_features}"
            )
        if num_classes < 2:
            raise ValueError(f"num_classes counts the background too, got {num_classes}")
        if decoder not in ("dense", None):
            raise ValueError(f'decoder must be "dense" or None, got {decoder!r}')
        routed = routing_arguments(routing, routing_bias, routing_options)
        layer: Any = functools.partial(SharedConvCaps, batch_norm=batch_norm, **routed, **options)

        def scaled(units: tuple[int, int]) -> tuple[int, int]:
            return units[0] * primary_types, units[1] * primary_dim

        self.stem = ConvStem(
            image_shape[2],
            [conv_features] * conv_layers,
            kernel_sizes=kernel_size,
            padding="SAME",
            batch_norm=batch_norm,
            **options,
        )
        shape = conv_features // primary_dim, primary_dim  # The (types, size) of the newest map.
        skip_types = []
        self.down, self.up = nnx.List[Any](), nnx.List[Any]()
        for halved, kept in _DOWN:
            skip_types.append(shape[0])
            iters = {} if self.down else {"iters": 1}
            self.down.append(
                layer(*shape, *scaled(halved), kernel_size=kernel_size, stride=2, **iters)
            )
            shape = scaled(kept)
            self.down.append(layer(*scaled(halved), *shape, kernel_size=kernel_size))
        for doubled, following in _UP:
            types, dim = scaled(doubled)
            self.up.append(layer(*shape, types, dim, upsample=True))
            shape = scaled(following) if following else (num_classes - 1, class_dim)
            size = kernel_size if following else 1
            self.up.append(layer(types + skip_types.pop(), dim, *shape, kernel_size=size))
        self.gain = nnx.Param(jnp.full((), 1, param_dtype))
        self.offset = nnx.Param(jnp.full((), -0.5, param_dtype))
        widths = itertools.pairwise((math.prod(shape), *decoder_hidden, image_shape[2]))
        self.decoder = (
            nnx.List(Conv(m, n, kernel_size=1, **options) for m, n in widths) if decoder else None
        )

    def _features(self, x: Array) -> Array:
        types, dim = self.down[0].child_shape
        # The factor gives vectors of about length 1, which the squash does not saturate.
        u = squash(self.stem(x).reshape(*x.shape[:3], types, dim) * dim**-0.5)
        skips = []
        for downsample, refine in _pairs(self.down):
            skips.append(u)
            u = refine(downsample(u))
        for upsample, refine in _pairs(self.up):
            u = refine(jnp.concatenate([upsample(u), skips.pop()], -2))
        return u

    def _logits(self, features: Array) -> Array:
        is_length = self.up[-1].rule.length_is_score
        # Where a length says nothing, a capsule's first number starts as the logit.
        scores = capsule_length(features) if is_length else features[..., 0] / _SLOPE + 0.5
        logits = _SLOPE * self.gain[...] * (scores + self.offset[...])
        return jnp.concatenate([jnp.zeros_like(logits[..., :1]), logits], -1)

    def _reconstruct(self, features: Array, targets: Array) -> Array | None:
        if self.decoder is None:
            return None
        x = features * targets[..., 1:, None].astype(features.dtype)
        x = x.reshape(*x.shape[:3], x.shape[3] * x.shape[4])
        for layer in self.decoder[:-1]:
            x = nnx.relu(layer(x))
        return nnx.sigmoid(self.decoder[-1](x))

    def set_routing_iters(self, iters: int) -> None:
        super().set_routing_iters(iters)
        self.down[0].iters = 1

    def outline(self) -> list[str]:
        types, dim = self.down[-2].parent_shape
        body = f"a U of capsule layers, down to {types} of {dim}"
        return [body, in_words(self.up[-1].routing), f"{self.num_classes} classes at each pixel"]


def _pairs(layers: Sequence[Any]) -> Any:
    return zip(layers[::2], layers[1::2], strict=True)
