"""The network of LaLonde and Bagci (2018), "Capsules for Object Segmentation"."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, ClassVar

import jax.numpy as jnp
from flax import nnx
from jax import Array

from caps_jax.capsules import capsule_length, squash
from caps_jax.layers.conv import Conv
from caps_jax.layers.options import check_sizes
from caps_jax.layers.shared_conv_caps import SharedConvCaps
from caps_jax.layers.stems import ConvStem
from caps_jax.models.segmenter import Segmenter
from caps_jax.routing.table import Routing, name_of_routing
from caps_jax.support.options import Options

# Each layer's types and size, in units of the primary capsules'. A pair halves or doubles the map.
_DOWN = (((1, 1), (2, 1)), ((2, 2), (4, 2)), ((4, 4), (4, 2)))
_UP = (((4, 2), (2, 2)), ((2, 1), (2, 1)), ((1, 1), None))
_DECODER_HIDDEN = (64, 128)
_SLOPE = 12  # of the logit in the length, at first


class SegCaps(Segmenter):
    """Convolutions, and a U of twelve `SharedConvCaps` whose skips add child types.

    Each class but the first has a capsule at each pixel, whose length gives its logit against the
    first, by a learnt slope and offset. The paper's sizes are
    `conv_layers=1, primary_types=2, primary_dim=16, class_dim=16, kernel_size=5, decoder="dense"`.

    Args:
        image_shape: Height, width and channels. It takes any height and width all the same.
        num_classes: J, with the background.
        conv_layers, conv_features: The convolutions, whose channels are cut into capsules.
        primary_types, primary_dim: Of the first capsules. Later layers have up to four times both.
        class_dim: The size of a class's capsule.
        kernel_size: Of all but the upsampling layers and the last.
        batch_norm: Of the convolutions, and of every layer's votes. The paper has none.
        routing, routing_iters, leaky, stop_gradient, agreement_scale, learn_agreement_scale: As in
            `DenseCaps`. The first capsules have one iteration.
        routing_bias: Learns a bias for each parent type.
        decoder: "dense" redraws the foreground from its capsules, a pixel at a time.
        decoder_hidden: The widths of the decoder's hidden layers.
        standardize: Brings each image to a mean of 0 and a spread of 1 first.
        implementation, dtype, param_dtype, precision, rngs: Given to every layer.

    Example:
        >>> model = SegCaps((20, 30, 1), 3, rngs=nnx.Rngs(0))
        >>> nnx.eval_shape(lambda model: model(jnp.ones((2, 20, 30, 1))), model).probabilities.shape
        (2, 20, 30, 3)
    """

    title = "SegCaps"
    recipe: ClassVar[Options] = {
        "learning_rate": 0.01,
        "decoder_hidden": ",".join(map(str, _DECODER_HIDDEN)),
    }
    option_docs: ClassVar[dict[str, str]] = {
        "conv_layers": "The convolutions before the capsules of segcaps.",
        "kernel_size": "The filter size of segcaps.",
        "batch_norm": "Whether segcaps normalises its votes.",
    }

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
        routing_iters: int = 3,
        routing_bias: bool = True,
        leaky: bool = False,
        stop_gradient: bool = False,
        agreement_scale: float = 1.0,
        learn_agreement_scale: bool = False,
        decoder: str | None = None,
        decoder_hidden: Sequence[int] = _DECODER_HIDDEN,
        rngs: nnx.Rngs,
        **options: Any,
    ) -> None:
        super().__init__(image_shape, num_classes, rngs=rngs, **options)
        check_sizes(conv_layers=conv_layers, primary_types=primary_types, primary_dim=primary_dim)
        if conv_features % primary_dim:
            raise ValueError(
                f"primary_dim must divide conv_features, got {primary_dim}, {conv_features}"
            )
        if num_classes < 2:
            raise ValueError(f"num_classes counts the background too, got {num_classes}")
        if decoder not in ("dense", None):
            raise ValueError(f'decoder must be "dense" or None, got {decoder!r}')
        common = self._layer_options(rngs)
        layer: Any = functools.partial(
            SharedConvCaps,
            batch_norm=batch_norm,
            routing=routing,
            iters=routing_iters,
            use_bias=routing_bias,
            leaky=leaky,
            stop_gradient=stop_gradient,
            agreement_scale=agreement_scale,
            learn_agreement_scale=learn_agreement_scale,
            **common,
        )

        def sized(units: tuple[int, int]) -> tuple[int, int]:
            return units[0] * primary_types, units[1] * primary_dim

        window: dict[str, Any] = {
            "kernel_sizes": kernel_size,
            "padding": "SAME",
            "batch_norm": batch_norm,
        }
        self.stem = ConvStem(image_shape[2], [conv_features] * conv_layers, **window, **common)
        shapes, down, up = [(conv_features // primary_dim, primary_dim)], list[Any](), []
        for halved, kept in _DOWN:
            first = {} if down else {"iters": 1}
            down += [
                layer(*shapes[-1], *sized(halved), kernel_size=kernel_size, stride=2, **first),
                layer(*sized(halved), *sized(kept), kernel_size=kernel_size),
            ]
            shapes.append(sized(kept))
        shape = shapes.pop()
        for doubled, following in _UP:
            (types, dim), skip = sized(doubled), shapes.pop()
            after, size = (
                (sized(following), kernel_size) if following else ((num_classes - 1, class_dim), 1)
            )
            up += [
                layer(*shape, types, dim, upsample=True),
                layer(types + skip[0], dim, *after, kernel_size=size),
            ]
            shape = after
        self.gain, self.offset = (nnx.Param(jnp.full((), x, self.param_dtype)) for x in (1, -0.5))
        self.down, self.up = nnx.List(down), nnx.List(up)
        widths = itertools.pairwise((shape[0] * class_dim, *decoder_hidden, image_shape[2]))
        self.decoder = (
            nnx.List(Conv(m, n, kernel_size=1, **common) for m, n in widths) if decoder else None
        )

    @staticmethod
    def idle(arguments: Options) -> set[str]:
        return Segmenter.idle(arguments) | (set() if arguments["decoder"] else {"decoder_hidden"})

    def _features(self, x: Array) -> Array:
        types, dim = self.down[0].child_shape
        u, skips = squash(self.stem(x).reshape(*x.shape[:3], types, dim) * dim**-0.5), []
        for halving, keeping in _pairs(self.down):
            skips.append(u)
            u = keeping(halving(u))
        for doubling, keeping in _pairs(self.up):
            u = keeping(jnp.concatenate([doubling(u), skips.pop()], -2))
        return u

    def _logits(self, features: Array) -> Array:
        is_length = self.up[-1].rule.length_is_score
        scores = capsule_length(features) if is_length else features[..., 0] / _SLOPE + 0.5
        odds = _SLOPE * self.gain[...] * (scores + self.offset[...])
        return jnp.concatenate([jnp.zeros_like(odds[..., :1]), odds], -1)

    def _redraw(self, features: Array, targets: Array) -> Array | None:
        if self.decoder is None:
            return None
        x = features * targets[..., 1:, None].astype(features.dtype)
        x = x.reshape(*x.shape[:3], x.shape[3] * x.shape[4])
        for layer in self.decoder[:-1]:
            x = nnx.relu(layer(x))
        return nnx.sigmoid(self.decoder[-1](x))

    def outline(self) -> list[str]:
        types, dim = self.down[-2].parent_shape
        routing = name_of_routing(self.up[-1].routing).removesuffix("_routing").replace("_", " ")
        return [
            f"a U of capsule layers, down to {types} of {dim}",
            f"{routing} routing",
            f"{self.num_classes} classes at each pixel",
        ]


def _pairs(layers: Sequence[Any]) -> Any:
    return zip(layers[::2], layers[1::2], strict=True)
