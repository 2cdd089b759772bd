"""A network after Rajasegaran et al. (2019), "DeepCaps: Going Deeper with Capsule Networks"."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import jax.numpy as jnp
from flax import nnx
from jax import Array

from caps_jax.layers.cells import Cell
from caps_jax.layers.options import check_sizes
from caps_jax.layers.stems import ConvStem
from caps_jax.models.classifier import format_shape
from caps_jax.models.vector import VectorClassifier
from caps_jax.support.options import Options

_FEWEST_CELLS, _LARGEST_LAST_GRID = 4, 4


class DeepCaps(VectorClassifier):
    """A convolution, and cells of four capsule layers with a skip, each of which halves the map.

    The last cell's skip is a `ConvCaps`. The capsules of the last two cells route to the classes.
    There are four cells, and more for images above 64x64.

    Args:
        image_shape, num_classes: As in `CapsNet`.
        primary_types: The capsules at each position of each layer. The paper has 32.
        primary_dim: Their size. In the first cell it is half of that.
        class_dim, routing_bias, decoder, **options: As in `CapsNet`, from `routing` on.

    Example:
        >>> model = DeepCaps((28, 28, 1), 10, primary_types=2, rngs=nnx.Rngs(0))
        >>> nnx.eval_shape(lambda model: model(jnp.ones((2, 28, 28, 1))), model).capsules.shape
        (2, 10, 32)
    """

    recipe: ClassVar[Options] = {"batch_size": 32}
    mnist_epochs = 3.0

    def __init__(
        self,
        image_shape: Sequence[int],
        num_classes: int,
        *,
        primary_types: int = 8,
        primary_dim: int = 8,
        class_dim: int = 32,
        routing_bias: bool = True,
        decoder: str | None = "deconv",
        rngs: nnx.Rngs,
        **options: Any,
    ) -> None:
        own: dict[str, Any] = {"class_dim": class_dim, "routing_bias": routing_bias}
        super().__init__(image_shape, num_classes, decoder=decoder, rngs=rngs, **own, **options)
        check_sizes(primary_types=primary_types, primary_dim=primary_dim)
        sides, common = image_shape[:2], self._layer_options(rngs)
        count = max(_FEWEST_CELLS, math.ceil(math.log2(max(sides) / _LARGEST_LAST_GRID)))
        dims = [math.ceil(primary_dim / 2)] * 2 + [primary_dim] * (count - 1)
        self.stem = ConvStem(image_shape[2], [primary_types * dims[0]], padding="SAME", **common)
        routings = [*[None] * (count - 1), dict(self._routing)]
        self.cells = nnx.List(
            Cell(primary_types, dims[n], dims[n + 1], routing, **common)
            for n, routing in enumerate(routings)
        )
        grids = [[math.ceil(side / 2**n) for side in sides] for n in (count - 1, count)]
        self.primary_shape = (*grids[0], primary_types, primary_dim)
        self._add_head(sum(map(math.prod, grids)) * primary_types, None, rngs)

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
        cells = (
            f"{len(self.cells)} cells with {format_shape(self.primary_shape[2:])} at each position"
        )
        return [cells, f"{self.classes.in_capsules} capsules", *self._head_outline()]
