"""What the networks with a choice of stem have in common."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from caps_jax.layers.stems import DownsamplingStem, PaperStem, ResidualStem
from caps_jax.models.classifier import Classifier
from caps_jax.support.options import Options

Stem = Callable[[Array], Array]

PAPER_STEM_TRIM = 8
_HALVING = {"downsampling": DownsamplingStem, "residual": ResidualStem}
STEMS = ("paper", *_HALVING)


class Stemmed(Classifier):
    """A classifier whose first layers are a `stem`."""

    stem: Any
    stem_name: str
    feature_shape: tuple[int, ...]
    takes_features = False

    def take_features(self) -> None:
        """From now on its input is the stem's output. Its weights stay as they are."""
        self.takes_features, self.image_shape, self.standardize = True, self.feature_shape, False

    def features(self, images: Array) -> Array:
        """The stem's output for `[B, H, W, C]`."""
        return self._features(self._input(images))

    def _features(self, x: Array) -> Array:
        return x.astype(self.dtype or x.dtype) if self.takes_features else self.stem(x)

    def _add_stem(
        self, stem: str | Stem, features: int, gain: float, least: int, rngs: nnx.Rngs
    ) -> None:
        """`least` is the smallest height and width of a feature map that is of use."""
        smallest = least + PAPER_STEM_TRIM if stem == "paper" else 1
        if min(self.image_shape[:2]) < smallest:
            raise ValueError(
                f"image_shape must be at least {smallest}x{smallest} for this stem, "
                f"got {self.image_shape}"
            )
        self.stem_name = stem if isinstance(stem, str) else getattr(stem, "title", "own")
        if stem == "paper":
            stem = PaperStem(self.image_shape[2], features, gain=gain, **self._layer_options(rngs))
        elif isinstance(stem, str):
            if stem not in _HALVING:
                raise ValueError(f"stem must be one of {STEMS} or a module, got {stem!r}")
            stem = _HALVING[stem](self.image_shape, features, **self._layer_options(rngs))
        self.stem = stem
        images = jax.ShapeDtypeStruct((1, *self.image_shape), jnp.float32)
        # The copy takes any updates of batch statistics and random streams.
        shape = jax.eval_shape(lambda x: nnx.clone(self.stem)(x), images).shape
        if len(shape) != 4 or min(shape[1:3]) < least:
            raise ValueError(
                f"the stem must give [B, H', W', C'] of at least {least}x{least}, got {shape}"
            )
        self.feature_shape = shape[1:]


def idle_under(arguments: Options) -> set[str]:
    """The settings that a network's stem has no use for."""
    by_stem = {"paper": set(), **{name: {"conv_gain"} for name in _HALVING}}
    return by_stem.get(arguments["stem"], {"conv_gain", "conv_features"})
