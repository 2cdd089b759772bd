"""A network after Rajasegaran et al. (2019), "DeepCaps: Going Deeper with Capsule Networks"."""

import math
from collections.abc import Sequence
from typing import Unpack

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from caps_jax.capsules import Precision
from caps_jax.layers.conv_caps import Cell
from caps_jax.layers.options import LayerOptions, check_sizes
from caps_jax.layers.stems import ConvStem
from caps_jax.models.routing_options import RoutingOptions, routing_arguments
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

    The other arguments are as in `CapsNet`.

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
        routing_bias: bool = True,
        class_dim: int = 32,
        vote_scale: float = 1.0,
        decoder: str | None = "deconv",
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
        routed = routing_arguments(routing, routing_bias, routing_options)
        sides = image_shape[:2]
        count = max(_MIN_CELLS, math.ceil(math.log2(max(sides) / _MAX_LAST_GRID)))
        # Cell n maps capsules of dims[n] to capsules of dims[n + 1].
        dims = [math.ceil(primary_dim / 2)] * 2 + [primary_dim] * (count - 1)
        self.stem = ConvStem(image_shape[2], [primary_types * dims[0]], padding="SAME", **options)
        self.cells = nnx.List(
            Cell(primary_types, dims[n], dims[n + 1], routed if n == count - 1 else None, **options)
            for n in range(count)
        )
        last_two_grids = [[math.ceil(side / 2**n) for side in sides] for n in (count - 1, count)]
        self.primary_shape = (*last_two_grids[0], primary_types, primary_dim)
        num_children = sum(math.prod(grid) for grid in last_two_grids) * primary_types
        self._add_classes((num_children, primary_dim), class_dim, vote_scale, routed, options)
        self._add_decoder(decoder, decoder_hidden, options)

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
