"""A network after Rajasegaran et al. (2019), "DeepCaps: Going Deeper with Capsule Networks"."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array

from caps_jax.layers.conv_caps import Cell
from caps_jax.layers.options import check_sizes
from caps_jax.layers.stems import ConvStem
from caps_jax.models.vector import VectorClassifier
from caps_jax.routing.table import Routing
from caps_jax.support.console import format_shape

_MIN_CELLS, _MAX_LAST_GRID = 4, 4


class DeepCaps(VectorClassifier):
    """A convolution, then cells that each halve the map with four capsule layers and a skip.

    The last cell's skip is a `ConvCaps`. The capsules of the last two cells route to the classes.
    There are four cells, and more for images above 64x64.

    Args:
        primary_types: The number of capsules at each position of each layer. The paper has 32.
        primary_dim: The size of those capsules. In the first cell it is halved.
        **options: standardize, multi_label, implementation, dtype, param_dtype and precision.

    The options and the other arguments are as in `CapsNet`.

    Example:
        >>> model = DeepCaps((28, 28, 1), 10, primary_types=2, rngs=nnx.Rngs(0))
        >>> nnx.eval_shape(lambda model: model(jnp.ones((2, 28, 28, 1))), model).capsules.shape
        (2, 10, 32)
    """

    def __init__(
        self,
        image_shape: Sequence[int],
        num_classes: int,
        *,
        primary_types: int = 8,
        primary_dim: int = 8,
        routing: Routing = "dynamic",
        routing_iters: int = 3,
        routing_bias: bool = True,
        leaky: bool = False,
        stop_gradient: bool = False,
        agreement_scale: float = 1.0,
        learn_agreement_scale: bool = False,
        class_dim: int = 32,
        vote_scale: float = 1.0,
        decoder: str | None = "deconv",
        decoder_hidden: Sequence[int] = (512, 1024),
        rngs: nnx.Rngs,
        **options: Any,
    ) -> None:
        super().__init__(image_shape, num_classes, **options)
        check_sizes(primary_types=primary_types, primary_dim=primary_dim)
        sides, common = image_shape[:2], self._layer_options(rngs)
        count = max(_MIN_CELLS, math.ceil(math.log2(max(sides) / _MAX_LAST_GRID)))
        dims = [math.ceil(primary_dim / 2)] * 2 + [primary_dim] * (count - 1)
        self.stem = ConvStem(image_shape[2], [primary_types * dims[0]], padding="SAME", **common)
        routing_options: dict[str, Any] = {
            "routing": routing,
            "iters": routing_iters,
            "use_bias": routing_bias,
            "leaky": leaky,
            "stop_gradient": stop_gradient,
            "agreement_scale": agreement_scale,
            "learn_agreement_scale": learn_agreement_scale,
        }
        routings = [*[None] * (count - 1), routing_options]
        self.cells = nnx.List(
            Cell(primary_types, dims[n], dims[n + 1], routing, **common)
            for n, routing in enumerate(routings)
        )
        grids = [[math.ceil(side / 2**n) for side in sides] for n in (count - 1, count)]
        self.primary_shape = (*grids[0], primary_types, primary_dim)
        num_children = sum(map(math.prod, grids)) * primary_types
        self._add_classes(
            (num_children, primary_dim), class_dim, vote_scale, rngs, **routing_options
        )
        self._add_decoder(decoder, decoder_hidden, rngs)

    def _features(self, x: Array) -> Array:
        return self.stem(x)

    def _children(self, features: Array) -> Array:
        types, dim = self.primary_shape[2:]
        maps = [features.reshape(*features.shape[:3], types, features.shape[3] // types)]
        for cell in self.cells:
            maps.append(cell(maps[-1]))
        rows = [u.reshape(u.shape[0], math.prod(u.shape[1:4]), dim) for u in maps[-2:]]
        return jnp.concatenate(rows, 1)

    def outline(self) -> list[str]:
        shape = format_shape(self.primary_shape[2:])
        cells = f"{len(self.cells)} cells with {shape} at each position"
        return [cells, f"{self.classes.in_capsules} capsules", *self._head_outline()]
