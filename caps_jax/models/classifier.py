"""The base classes of the networks that classify images, and their output."""

import dataclasses
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from caps_jax.capsules import Capsules, poses_and_activations, upcast
from caps_jax.convolution.on_xla import zero_pad
from caps_jax.layers.inspection import record_calls, routed_paths
from caps_jax.layers.options import LayerOptions, flatten_images
from caps_jax.layers.stems import (
    DownsamplingStem,
    PaperStem,
    ResidualStem,
    SeriesStem,
    TimedSeriesStem,
)
from caps_jax.mode import Mode, ignoring_sown_values
from caps_jax.models.network import ParamPath, Supervised, standardized
from caps_jax.routing.table import in_words

Stem = Callable[[Array], Array]

_PAPER_STEM_TRIM = 8  # Its unpadded 9x9 convolution shortens each side by this much.
_STRIDED_STEMS: dict[str, Any] = {
    "downsampling": DownsamplingStem,
    "residual": ResidualStem,
    "series": SeriesStem,
    "timed_series": TimedSeriesStem,
}
STEMS = ("paper", *_STRIDED_STEMS)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class CapsNetOutput:
    """What a classifier returns. It is a pytree, and may gain fields.

    Attributes:
        capsules: The pose of each class, `[..., J, O]`. A pose matrix is flattened to 16 numbers.
            A CNN has no poses, and gives its logit as the only number.
        lengths: The score of each class, from 0 to 1, `[..., J]`: its capsule's length or
            activation or, where a linear read-out scores it, its probability.
        logits: The logits of those scores, for cross-entropy, `[..., J]`.
        reconstructions: The decoder's images, `[..., H, W, C]`, or None without a decoder.
    """

    capsules: Array
    lengths: Array
    logits: Array
    reconstructions: Array | None = None


class RoutingTrace(NamedTuple):
    """The intermediate values of a batch, for diagnostics and for maps of the last routing.

    Attributes:
        stem: The features that the first capsules are made from, `[B, H, W, C]`.
        activations: The lengths or activations of the children of each routed layer, `[B, N]`, by
            the names "primary", "hidden_1" and so on.
        children: Those of the last layer's children as a map, `[B, H, W, T]`.
        couplings: Those children's couplings, `[iters, B, H, W, T, J]`, if they are known.
        lengths: The classes' scores, `[B, J]`.
        agreement_scale: The factor by which the routing logits were multiplied, if there is one.
    """

    stem: Array
    activations: dict[str, Array]
    children: Array
    couplings: Array | None
    lengths: Array
    agreement_scale: ArrayLike | None = None


class Classifier(Supervised):
    """Maps images to a `CapsNetOutput`.

    Args:
        multi_label: Whether a linear read-out, if there is one, uses sigmoids and not a softmax.
        image_shape, num_classes, standardize: As in `Supervised`.
    """

    def __init__(
        self,
        image_shape: Sequence[int],
        num_classes: int,
        *,
        standardize: bool = False,
        multi_label: bool = False,
    ) -> None:
        super().__init__(image_shape, num_classes, standardize=standardize)
        self.multi_label = multi_label

    def __call__(
        self, images: ArrayLike, targets: ArrayLike | None = None, *, keys: Array | None = None
    ) -> CapsNetOutput:
        """Runs the network. If it has batch norms, `train()` and `eval()` switch them.

        Args:
            images: Floats in 0..1, `[..., H, W, C]`.
            targets: Multi-hot, `[..., J]`. Give them in training only: they choose the capsule
                that the decoder draws from, which is otherwise that of the highest score.
            keys: A random key for each image, `[...]`. Dropout is applied only if they are given.
        """
        images = jnp.asarray(images)
        x = self._input(images)
        output = self._classify(x, None if keys is None else keys.reshape(x.shape[0]))
        output = jax.tree.map(lambda y: y.reshape(*self._batch_shape(images), *y.shape[1:]), output)
        return dataclasses.replace(output, reconstructions=self._reconstruct(output, targets))

    def _classify(self, x: Array, keys: Array | None) -> CapsNetOutput:
        """Returns the output for images `[B, H, W, C]`, without reconstructions."""
        raise NotImplementedError

    def _reconstruct(self, output: CapsNetOutput, targets: ArrayLike | None) -> Array | None:
        return None

    def activities(self, images: Array) -> dict[str, Array]:
        """Returns each layer's activations for `[B, H, W, C]`, with vectors on the last axis."""
        raise NotImplementedError

    def _input(self, images: Array) -> Array:
        x = self._scaled(flatten_images(images, self.image_shape))
        if not self.standardize:
            return x
        if x.ndim == 4:
            return standardized(x, x)
        centred = x - jnp.nanmean(x, 1, keepdims=True)  # A series has NaN as its padding.
        return centred / jnp.sqrt(jnp.nanmean(jnp.square(centred), 1, keepdims=True) + 1e-12)

    def _batch_shape(self, images: Array) -> tuple[int, ...]:
        return images.shape[: -len(self.image_shape)]

    def _from_logits(self, capsules: Array, logits: Array) -> CapsNetOutput:
        lengths = (nnx.sigmoid if self.multi_label else nnx.softmax)(upcast(logits))
        return CapsNetOutput(capsules=capsules, lengths=lengths, logits=logits)


class CapsuleClassifier(Classifier):
    """A classifier whose last layer, `classes`, routes to one capsule for each class."""

    classes: Any
    children_grid: tuple[int, ...]  # [H, W, T] of that layer's children, or of their first map

    def _features(self, x: Array) -> Array:
        """Returns the stem's output, `[B, H, W, C]`."""
        raise NotImplementedError

    def _children(self, features: Array) -> Capsules:
        """Returns the capsules that are routed to the classes."""
        raise NotImplementedError

    def _classify(self, x: Array, keys: Array | None) -> CapsNetOutput:
        return self._score(self.classes(self._children(self._features(x))))

    def _score(self, capsules: Capsules) -> CapsNetOutput:
        poses, lengths = poses_and_activations(capsules)
        p = upcast(lengths).clip(1e-6, 1 - 1e-6)  # A score of 0 or 1 has no finite logit.
        logits = jnp.log(p if self.classes.rule.activations_sum_to_one else p / (1 - p))
        return CapsNetOutput(capsules=poses, lengths=lengths, logits=logits.astype(lengths.dtype))

    def _check_routing(self) -> None:
        if self.multi_label and self.classes.rule.activations_sum_to_one:
            raise ValueError(
                f"the scores of {in_words(self.classes.routing)} sum to 1, so it cannot find "
                "several classes in an image: choose another routing"
            )

    def trace(self, images: Array) -> RoutingTrace:
        features = self._features(self._input(images))
        calls, _ = record_calls(
            self, routed_paths(self), lambda model: model._classify(model._input(images), None)
        )
        activations = {}
        for n, call in enumerate(calls.values()):
            _, of_children = poses_and_activations(call.children)
            activations[f"hidden_{n}" if n else "primary"] = of_children.reshape(len(images), -1)
        last_children = list(activations.values())[-1]

        # If the last layer's children come from several maps, only the first map is shown.
        grid, count = self.children_grid, math.prod(self.children_grid)
        last_call = calls[("classes",)]
        couplings = last_call.couplings()
        if couplings is not None:
            couplings = couplings[:, :, :count].reshape(-1, len(images), *grid, self.num_classes)
        has_logits = self.classes.rule.has_logits
        return RoutingTrace(
            stem=features,
            activations=activations,
            children=last_children[:, :count].reshape(-1, *grid),
            couplings=couplings,
            lengths=self._score(last_call.parents).lengths,
            agreement_scale=self.classes.effective_scale() if has_logits else None,
        )

    def class_axes(self) -> dict[ParamPath, int]:
        own = {("kernel",): 1} | self.classes.class_axes()
        return {("classes", *path): axis for path, axis in own.items()}


def call_on_input(module: Callable[..., Any], x: Array, **kwargs: Any) -> Any:
    """Calls a stem or a model. Series come with 0 as padding, and with a `mask` if it takes one."""
    if x.ndim == 4:
        return module(x, **kwargs)
    mask = ~jnp.isnan(x[..., 0])
    named = {"mask": mask} if "mask" in inspect.signature(module).parameters else {}
    return module(jnp.where(mask[..., None], x, 0), **named, **kwargs)


def output_shapes(module: Callable[..., Any], input_shape: Sequence[int]) -> Any:
    """Returns what `jax.eval_shape` gives for a stem or a model, and leaves that as it is."""

    def call(x: Array) -> Any:
        copy = ignoring_sown_values(nnx.clone(module))
        if isinstance(copy, nnx.Module):
            copy.eval()
        return call_on_input(copy, x, **Mode(copy).arguments())

    return jax.eval_shape(call, jax.ShapeDtypeStruct(tuple(input_shape), jnp.float32))


def pad_to_side(x: Array, side: int) -> Array:
    """Pads `[B, H, W, C]` evenly with zeros, to a height and width of at least `side`."""
    missing = [max(0, side - n) for n in x.shape[1:3]]
    return zero_pad(x, [(n // 2, n - n // 2) for n in missing])


class Stemmed(Classifier):
    """A classifier whose first layers are a `stem`."""

    stem: Any
    stem_name: str
    feature_shape: tuple[int, ...]
    takes_features = False
    takes_series = True

    def take_features(self) -> None:
        """Makes the network skip its stem, and take precomputed `features` as its input."""
        self.takes_features = True
        self.image_shape = self.feature_shape
        self.standardize = False
        self.scaling = self.stretch = None

    def features(self, images: Array) -> Array:
        """Returns the stem's output for images `[B, H, W, C]`."""
        return self._features(self._input(images))

    def _features(self, x: Array) -> Array:
        if self.takes_features:
            return x.astype(self.dtype or x.dtype)
        return call_on_input(self.stem, x, **self.stem_mode.arguments())

    def _mask(self, x: Array) -> Array | None:
        """Returns which steps of the stem's output stand for no padding, or None for images."""
        if x.ndim == 4:
            return None
        if isinstance(self.stem, SeriesStem):
            stride = math.prod(conv.stride for conv in self.stem.convs)
            return ~jnp.isnan(x[:, ::stride, 0])
        # The steps of a user's stem are taken to be spread evenly over the series.
        starts = np.arange(self.feature_shape[0]) * x.shape[1] // self.feature_shape[0]
        return ~jnp.isnan(x[:, starts, 0])

    def _add_stem(
        self, stem: str | Stem, features: int, gain: float, min_side: int, options: LayerOptions
    ) -> None:
        """Builds the stem, and checks that its output is at least `min_side` high and wide."""
        axes = len(self.image_shape) - 1
        is_series = axes == 1
        if stem in STEMS and str(stem).endswith("series") != is_series:
            raise ValueError(f"the {stem} stem does not take {'series' if is_series else 'images'}")
        smallest = min_side + _PAPER_STEM_TRIM if stem == "paper" else 1
        if min(self.image_shape[:2]) < smallest:
            raise ValueError(
                f"image_shape must be at least {smallest}x{smallest} for this stem, "
                f"got {self.image_shape}"
            )
        self.stem_name = stem if isinstance(stem, str) else getattr(stem, "title", "own")
        if stem == "paper":
            stem = PaperStem(self.image_shape[2], features, gain, options)
        elif isinstance(stem, str):
            if stem not in _STRIDED_STEMS:
                raise ValueError(f"stem must be one of {STEMS} or a module, got {stem!r}")
            stem = _STRIDED_STEMS[stem](self.image_shape, features, options)
        self.stem, self.stem_mode = stem, Mode(stem)
        self.input_centre = getattr(stem, "input_centre", None)
        self.dtype = options.get("dtype")
        shape = output_shapes(stem, (1, *self.image_shape)).shape
        if len(shape) != axes + 2 or min(shape[1:-1]) < min_side:
            sides = "L'" if is_series else "H', W'"
            least = min_side if is_series else f"{min_side}x{min_side}"
            raise ValueError(
                f"the stem must give [B, {sides}, C'] of at least {least}, got {shape}"
            )
        self.feature_shape = shape[1:]
