"""Classifiers without capsules, as baselines for the capsule networks."""

import itertools
import math
from collections.abc import Sequence
from typing import Unpack

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from caps_jax.jax_utils import max_pool, safe_max
from caps_jax.layers.conv import Conv
from caps_jax.layers.options import LayerOptions, check_sizes, for_flax
from caps_jax.layers.stems import ConvStem
from caps_jax.models.capsnet import PrimaryWindow
from caps_jax.models.classifier import CapsNetOutput, Classifier, Stem, Stemmed
from caps_jax.models.network import ParamPath
from caps_jax.support.console import format_shape

_MAX_UNSTRIDED_SIDE = 48
_LAST_GRID, _MAX_FIRST_WIDTH, _MAX_DOUBLINGS = 4, 32, 2


class _Baseline(Classifier):
    """A classifier whose last layer is a linear `read_out`."""

    title = "CNN"

    def class_axes(self) -> dict[ParamPath, int]:
        return {("read_out", "kernel"): 1, ("read_out", "bias"): 0}


class _Convolutional(_Baseline):
    """A CNN that ends with dense ReLU layers, dropout and a linear read-out."""

    def _maps(self, x: Array) -> list[Array]:
        """Returns the output of each convolutional stage."""
        raise NotImplementedError

    def _add_head(
        self, shape: Sequence[int], widths: Sequence[int], dropout: float, options: LayerOptions
    ) -> None:
        if not 0 <= dropout < 1:
            raise ValueError(f"dropout must be at least 0 and below 1, got {dropout}")
        self.dropout = dropout
        self.feature_shape = tuple(shape)
        pairs = itertools.pairwise((math.prod(shape), *widths))
        self.hidden = nnx.List(nnx.Linear(m, n, **for_flax(options)) for m, n in pairs)
        self.read_out = nnx.Linear(widths[-1], self.num_classes, **for_flax(options))

    def _hidden(self, last_map: Array) -> Array:
        x = last_map.reshape(last_map.shape[0], math.prod(self.feature_shape))
        for layer in self.hidden:
            x = nnx.relu(layer(x))
        return x

    def _classify(self, x: Array, keys: Array | None) -> CapsNetOutput:
        x = self._hidden(self._maps(x)[-1])
        if keys is not None:  # With a key for each image, dropout does not depend on sharding.
            kept = jax.vmap(lambda key: jax.random.bernoulli(key, 1 - self.dropout, x.shape[1:]))
            x = jnp.where(kept(keys), x / (1 - self.dropout), 0)
        logits = self.read_out(x)
        return self._from_logits(logits[..., None], logits)

    def activities(self, images: Array) -> dict[str, Array]:
        maps = self._maps(self._input(images))
        stages = {f"stage {n + 1}": x for n, x in enumerate(maps)}
        return stages | {"hidden": self._hidden(maps[-1])}

    def outline(self) -> list[str]:
        widths = ", ".join(str(layer.out_features) for layer in self.hidden)
        convolutions = f"convolutions to {format_shape(self.feature_shape)}"
        return [convolutions, widths, f"{self.num_classes} logits"]


class BaselineCNN(_Convolutional):
    """The baseline of Sabour, Frosst and Hinton (2017), with 35,445,522 parameters on MNIST.

    It has three 5x5 convolutions of 256, 256 and 128 channels, no pooling, and dense layers of 328
    and 192 units. The convolutions take strides of 2 while the map is larger than 48x48.
    """

    def __init__(
        self,
        image_shape: Sequence[int],
        num_classes: int,
        *,
        conv_features: int,
        dropout: float,
        standardize: bool = False,
        multi_label: bool = False,
        **options: Unpack[LayerOptions],
    ) -> None:
        super().__init__(image_shape, num_classes, standardize=standardize, multi_label=multi_label)
        features = conv_features, conv_features, math.ceil(conv_features / 2)
        strides = [2 if max(image_shape[:2]) > _MAX_UNSTRIDED_SIDE * 2**n else 1 for n in range(3)]
        self.stem = ConvStem(
            image_shape[2],
            features,
            kernel_sizes=5,
            strides=strides,
            padding="SAME",
            batch_norm=False,
            **options,
        )
        grid = [math.ceil(side / math.prod(strides)) for side in image_shape[:2]]
        self._add_head((*grid, features[-1]), (328, 192), dropout, options)

    def _maps(self, x: Array) -> list[Array]:
        return [self.stem(x)]


class MatchedCNN(_Convolutional):
    """A CNN with pooling, sized to have about `parameters` weights.

    Each stage is two 3x3 convolutions with batch norms, and a 2x2 max-pool, until the map is at
    most 4x4. The stages take up to two thirds of the weights, and one hidden layer the rest.
    """

    def __init__(
        self,
        image_shape: Sequence[int],
        num_classes: int,
        *,
        parameters: int,
        dropout: float,
        standardize: bool = False,
        multi_label: bool = False,
        **options: Unpack[LayerOptions],
    ) -> None:
        super().__init__(image_shape, num_classes, standardize=standardize, multi_label=multi_label)
        check_sizes(parameters=parameters)
        count = max(1, math.ceil(math.log2(max(image_shape[:2]) / _LAST_GRID)))

        def channels(first_width: int) -> list[int]:
            widths = [first_width * 2 ** min(n, _MAX_DOUBLINGS) for n in range(count)]
            return [image_shape[2], *widths]

        def size(first_width: int) -> int:
            """A stage has two 3x3 filters, and each has a bias, a norm's scale and its offset."""
            pairs = itertools.pairwise(channels(first_width))
            return sum(9 * m * n + 9 * n * n + 6 * n for m, n in pairs)

        fitting = [n for n in range(1, _MAX_FIRST_WIDTH + 1) if size(n) <= 2 / 3 * parameters]
        width = max(fitting, default=1)
        self.stages = nnx.List(
            ConvStem(m, (n, n), padding="SAME", **options)
            for m, n in itertools.pairwise(channels(width))
        )
        grid = [math.ceil(side / 2**count) for side in image_shape[:2]]
        shape = *grid, channels(width)[-1]
        # A hidden unit has a weight for each feature, a bias, and a weight for each class.
        remaining = parameters - size(width) - num_classes
        hidden = round(remaining / (math.prod(shape) + 1 + num_classes))
        self._add_head(shape, [max(1, hidden)], dropout, options)

    def _maps(self, x: Array) -> list[Array]:
        maps = [x]
        for stage in self.stages:
            maps.append(max_pool(stage(maps[-1])))
        return maps[1:]


def _pooled(x: Array, mask: Array | None, by_max: bool = False) -> Array:
    """Returns the mean or the maximum of `[B, N, F]` over the positions that are no padding."""
    if mask is None:
        return safe_max(x, 1)[:, 0] if by_max else x.mean(1)
    # The first position always counts, so that a very short series has a finite result.
    mask = mask[..., None] | (jnp.arange(mask.shape[1]) == 0)[None, :, None]
    return safe_max(jnp.where(mask, x, -jnp.inf), 1)[:, 0] if by_max else x.mean(1, where=mask)


class TwinCNN(Stemmed, _Baseline):
    """`CapsNet` without capsules: its stem and primary convolution, a ReLU layer and a read-out.

    The ReLU layer has J * O units, and so as many weights as the vote matrices. It is dense or,
    with `share_weights`, applied at each position. `pooling` then takes the "mean" or the "max" of
    the positions' logits. The other arguments are as in `CapsNet`.
    """

    def __init__(
        self,
        image_shape: Sequence[int],
        num_classes: int,
        *,
        stem: str | Stem,
        conv_features: int,
        conv_gain: float,
        primary_kernel_size: int | None,
        primary_stride: int | None,
        primary_types: int,
        primary_dim: int,
        primary_gain: float,
        class_dim: int,
        share_weights: bool,
        pooling: str,
        standardize: bool = False,
        multi_label: bool = False,
        **options: Unpack[LayerOptions],
    ) -> None:
        super().__init__(image_shape, num_classes, standardize=standardize, multi_label=multi_label)
        check_sizes(primary_types=primary_types, primary_dim=primary_dim, class_dim=class_dim)
        if pooling not in ("mean", "max"):
            raise ValueError(f'pooling must be "mean" or "max", got {pooling!r}')
        window = PrimaryWindow.after(stem, primary_kernel_size, primary_stride)
        self.window = nnx.static(window)
        self._add_stem(stem, conv_features, conv_gain, window.kernel_size, options)
        self.map_shape = (*window.grid(self.feature_shape), primary_types * primary_dim)
        self.primary = Conv(
            self.feature_shape[-1],
            self.map_shape[-1],
            gain=primary_gain,
            **window.options(self.feature_shape),
            **options,
        )
        self.pooling = pooling if share_weights else None
        inputs = self.map_shape[-1] if share_weights else math.prod(self.map_shape)
        self.hidden = nnx.Linear(inputs, num_classes * class_dim, **for_flax(options))
        self.read_out = nnx.Linear(num_classes * class_dim, num_classes, **for_flax(options))

    def _classify(self, x: Array, keys: Array | None) -> CapsNetOutput:
        mask = self.window.mask(self._mask(x))
        x = nnx.relu(self.primary(self._features(x)))
        x = x if mask is None else x * mask[..., None]
        positions = math.prod(x.shape[1:-1]) if self.pooling else 1
        x = x.reshape(x.shape[0], positions, self.hidden.in_features)
        unpooled = self.read_out(nnx.relu(self.hidden(x)))
        logits = _pooled(unpooled, mask if self.pooling else None, by_max=self.pooling == "max")
        return self._from_logits(logits[..., None], logits)

    def outline(self) -> list[str]:
        units, logits = f"{self.hidden.out_features} units", f"{self.num_classes} logits"
        if self.pooling:
            units, logits = f"{units} at each position", f"{self.pooling} of {logits}"
        return [f"{self.stem_name} stem", format_shape(self.map_shape), units, logits]


class LinearHead(Stemmed, _Baseline):
    """A stem, the mean of its features over all positions, and a linear read-out.

    It shows what the capsules add to a stem. The arguments are as in `CapsNet`.
    """

    title = "Linear head"

    def __init__(
        self,
        image_shape: Sequence[int],
        num_classes: int,
        *,
        stem: str | Stem,
        conv_features: int,
        conv_gain: float,
        standardize: bool = False,
        multi_label: bool = False,
        **options: Unpack[LayerOptions],
    ) -> None:
        super().__init__(image_shape, num_classes, standardize=standardize, multi_label=multi_label)
        self._add_stem(stem, conv_features, conv_gain, 1, options)
        self.read_out = nnx.Linear(self.feature_shape[-1], num_classes, **for_flax(options))

    def _classify(self, x: Array, keys: Array | None) -> CapsNetOutput:
        features = self._features(x)
        features = features.reshape(x.shape[0], math.prod(features.shape[1:-1]), features.shape[-1])
        logits = self.read_out(_pooled(features, self._mask(x)))
        return self._from_logits(logits[..., None], logits)

    def outline(self) -> list[str]:
        mean = f"the mean of {format_shape(self.feature_shape)}"
        return [f"{self.stem_name} stem", mean, f"{self.num_classes} logits"]
