"""Random augmentation of training images, which runs on the device."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from caps_jax.data.augmentation import warps
from caps_jax.data.decoding.pixels import to_unit_range
from caps_jax.data.settings import AugmentationSettings
from caps_jax.support.settings import as_arguments

_KNOTS = 4  # An elastic warp draws its shifts on a grid with this many points along each side.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Augmentation(AugmentationSettings):
    """Applies the augmentation that its settings describe to one image."""

    def __call__(self, key: Array, image: ArrayLike) -> Array:
        """Returns a random variant of an image `[H, W, C]`, as floats in 0..1. A series stays."""
        if jnp.ndim(image) == 2:
            return jnp.asarray(image)
        x = self.moved(key, to_unit_range(image))
        _, brightness, contrast = _draws(key, x)
        if self.brightness or self.contrast:
            change = self.brightness * brightness + self.contrast * contrast * (x - x.mean())
            x = (x + change).clip(0, 1)
        return x

    def moved(self, key: Array, x: Array) -> Array:
        """Warps, shifts, crops and flips floats `[H, W, C]`. A mask takes its image's key."""
        if self._has_warp:
            x = self._warped(jax.random.fold_in(key, 4), x)
        x = self._window(key, x)
        return jnp.where(_draws(key, x)[0] < 0, x[:, ::-1], x) if self.flip else x

    def __str__(self) -> str:
        fields = dataclasses.asdict(self)
        if not self.max_shift and not self._has_warp:
            del fields["fill"]
        return " ".join(as_arguments({k: x for k, x in fields.items() if x})) or "no augmentation"

    @property
    def _has_warp(self) -> bool:
        return bool(self.max_turn or self.max_stretch or self.elastic)

    def _warped(self, key: Array, image: Array) -> Array:
        map_key, elastic_key = jax.random.split(key)
        draws = jax.random.uniform(map_key, (3,), image.dtype, -1, 1)
        linear = warps.linear_map(self.max_turn * draws[0], 0, 1 + self.max_stretch * draws[1:])
        knots = self.elastic * jax.random.normal(elastic_key, (2, _KNOTS, _KNOTS), image.dtype)
        shifts = jax.image.resize(knots, (2, *image.shape[:2]), "cubic")
        return warps.place(image, linear, shifts, "constant" if self.fill == "zeros" else "nearest")

    def _window(self, key: Array, image: Array) -> Array:
        height, width = (self.crop, self.crop) if self.crop else image.shape[:2]
        margins = [(self.max_shift, self.max_shift)] * 2 + [(0, 0)]
        padded = jnp.pad(image, margins, "constant" if self.fill == "zeros" else self.fill)
        limits = jnp.array([padded.shape[0] - height + 1, padded.shape[1] - width + 1])
        return warps.window(padded, jax.random.randint(key, (2,), 0, limits), (height, width))


def _draws(key: Array, like: Array) -> Array:
    """Returns three uniform draws from -1 to 1: for the flip, the brightness and the contrast."""
    return jax.random.uniform(jax.random.fold_in(key, 1), (3,), like.dtype, -1, 1)
