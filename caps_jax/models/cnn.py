"""Convolutional networks without capsules, to compare with."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from caps_jax.jax_utils import max_pool
from caps_jax.layers.options import check_sizes
from caps_jax.layers.stems import ConvStem
from caps_jax.models.classifier import CapsNetOutput, Classifier, format_shape
from caps_jax.models.network import Path
from caps_jax.support.options import Options

_LARGEST_UNSTRIDED = 48
_LAST_GRID, _WIDEST_FIRST_STAGE, _MOST_DOUBLINGS = 4, 32, 2


class _Convolutional(Classifier):
    """Ends with ReLU layers, dropout and a linear read-out."""

    title = "CNN"
    recipe: ClassVar[Options] = {"loss": "cross_entropy", "learning_rate": 1e-3}  # Adam's usual

    def __init__(
        self, image_shape: Sequence[int], num_classes: int, *, dropout: float = 0.5, **options: Any
    ) -> None:
        super().__init__(image_shape, num_classes, **options)
        if not 0 <= dropout < 1:
            raise ValueError(f"dropout must be at least 0 and below 1, got {dropout}")
        self.dropout = dropout

    def _maps(self, x: Array) -> list[Array]:
        """The output of each convolutional stage."""
        raise NotImplementedError

    def _add_head(self, shape: Sequence[int], widths: Sequence[int], rngs: nnx.Rngs) -> None:
        options, self.feature_shape = self._flax_options(rngs), tuple(shape)
        pairs = itertools.pairwise((math.prod(shape), *widths))
        self.hidden = nnx.List(nnx.Linear(m, n, **options) for m, n in pairs)
        self.read_out = nnx.Linear(widths[-1], self.num_classes, **options)

    def _hidden(self, last_map: Array) -> Array:
        x = last_map.reshape(last_map.shape[0], math.prod(self.feature_shape))
        for layer in self.hidden:
            x = nnx.relu(layer(x))
        return x

    def _classify(self, x: Array, keys: Array | None) -> CapsNetOutput:
        x = self._hidden(self._maps(x)[-1])
        if keys is not None:  # With a key for each image, no mask depends on the devices.
            kept = jax.vmap(lambda key: jax.random.bernoulli(key, 1 - self.dropout, x.shape[1:]))
            x = jnp.where(kept(keys), x / (1 - self.dropout), 0)
        logits = self.read_out(x)
        return self._from_logits(logits[..., None], logits)

    def activities(self, images: Array) -> dict[str, Array]:
        maps = self._maps(self._input(images))
        return {f"stage {n + 1}": x for n, x in enumerate(maps)} | {
            "hidden": self._hidden(maps[-1])
        }

    def outline(self) -> list[str]:
        widths = ", ".join(str(layer.out_features) for layer in self.hidden)
        return [
            f"convolutions to {format_shape(self.feature_shape)}",
            widths,
            f"{self.num_classes} logits",
        ]

    def class_axes(self) -> dict[Path, int]:
        return {("read_out", "kernel"): 1, ("read_out", "bias"): 0}


class BaselineCNN(_Convolutional):
    """The baseline of Sabour, Frosst and Hinton (2017), with 35,445,522 parameters on MNIST.

    Three 5x5 convolutions of 256, 256 and 128 channels without pooling, and layers of 328 and 192.
    For images above 48x48, the convolutions take strides of 2 until the map is no larger.
    """

    def __init__(
        self,
        image_shape: Sequence[int],
        num_classes: int,
        *,
        conv_features: int = 256,
        rngs: nnx.Rngs,
        **options: Any,
    ) -> None:
        super().__init__(image_shape, num_classes, rngs=rngs, **options)
        features = conv_features, conv_features, math.ceil(conv_features / 2)
        strides = [1 + (max(image_shape[:2]) > _LARGEST_UNSTRIDED * 2**n) for n in range(3)]
        self.stem = ConvStem(
            image_shape[2],
            features,
            kernel_sizes=5,
            strides=strides,
            padding="SAME",
            batch_norm=False,
            **self._layer_options(rngs),
        )
        grid = [math.ceil(side / math.prod(strides)) for side in image_shape[:2]]
        self._add_head((*grid, features[-1]), (328, 192), rngs)

    def _maps(self, x: Array) -> list[Array]:
        return [self.stem(x)]


class MatchedCNN(_Convolutional):
    """A pooled network of close to `parameters` weights.

    Each stage is two 3x3 convolutions with batch norms, and a 2x2 max-pool, until the map is at
    most 4x4. The stages take up to two thirds of the weights, and one hidden layer the rest.
    """

    is_matched = True

    def __init__(
        self,
        image_shape: Sequence[int],
        num_classes: int,
        *,
        parameters: int = 1_000_000,
        rngs: nnx.Rngs,
        **options: Any,
    ) -> None:
        super().__init__(image_shape, num_classes, rngs=rngs, **options)
        check_sizes(parameters=parameters)
        count = max(1, math.ceil(math.log2(max(image_shape[:2]) / _LAST_GRID)))

        def stages(first: int) -> list[tuple[int, int]]:
            widths = (first << min(n, _MOST_DOUBLINGS) for n in range(count))
            return list(itertools.pairwise((image_shape[2], *widths)))

        def size(first: int) -> int:
            return sum(9 * n * (m + n) + 6 * n for m, n in stages(first))

        fitting = (n for n in range(1, _WIDEST_FIRST_STAGE + 1) if size(n) <= 2 / 3 * parameters)
        first, common = max(fitting, default=1), self._layer_options(rngs)
        self.stages = nnx.List(
            ConvStem(m, (n, n), padding="SAME", **common) for m, n in stages(first)
        )
        shape = (*(math.ceil(side / 2**count) for side in image_shape[:2]), stages(first)[-1][1])
        left = parameters - size(first) - num_classes
        self._add_head(shape, [max(1, round(left / (math.prod(shape) + 1 + num_classes)))], rngs)

    def _maps(self, x: Array) -> list[Array]:
        return [x := max_pool(stage(x)) for stage in self.stages]
