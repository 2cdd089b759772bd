"""Augmentation, which runs on the device."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from caps_jax.data import sampling, warps
from caps_jax.models.pixels import to_unit_range

_KNOTS = 4  # along each side, at which an elastic warp's shifts are drawn


@dataclasses.dataclass(frozen=True, kw_only=True)
class Augmentation:
    """The settings are those of the same names in `Config`."""

    crop: int | None = None
    max_shift: int = 0
    fill: str = "zeros"
    max_turn: float = 0.0
    max_stretch: float = 0.0
    elastic: float = 0.0
    flip: bool = False
    brightness: float = 0.0
    contrast: float = 0.0

    def __call__(self, key: Array, image: ArrayLike) -> Array:
        """A random variant of a uint8 image `[H, W, C]`, as floats in 0..1."""
        x = self.moved(key, to_unit_range(image))
        _, light, spread = _draws(key, x)
        if self.brightness or self.contrast:
            change = self.brightness * light + self.contrast * spread * (x - x.mean())
            x = (x + change).clip(0, 1)
        return x

    def moved(self, key: Array, x: Array) -> Array:
        """Floats `[H, W, C]`, such as a mask, moved as the image with this key is."""
        if self._warps:
            x = self._warped(jax.random.fold_in(key, 4), x)
        x = self._window(key, x)
        return jnp.where(_draws(key, x)[0] < 0, x[:, ::-1], x) if self.flip else x

    def __str__(self) -> str:
        fields = dataclasses.asdict(self) | {"fill": (self.max_shift or self._warps) and self.fill}
        flags = [f"--{k}" if v is True else f"--{k}={v}" for k, v in fields.items() if v]
        return " ".join(flags) or "no augmentation"

    @property
    def _warps(self) -> bool:
        return bool(self.max_turn or self.max_stretch or self.elastic)

    def _warped(self, key: Array, image: Array) -> Array:
        for_map, for_bends = jax.random.split(key)
        draws = jax.random.uniform(for_map, (3,), image.dtype, -1, 1)
        linear = warps.linear_map(self.max_turn * draws[0], 0, 1 + self.max_stretch * draws[1:])
        knots = self.elastic * jax.random.normal(for_bends, (2, _KNOTS, _KNOTS), image.dtype)
        bends = jax.image.resize(knots, (2, *image.shape[:2]), "cubic")
        return warps.place(image, linear, bends, "constant" if self.fill == "zeros" else "nearest")

    def _window(self, key: Array, image: Array) -> Array:
        height, width = (self.crop, self.crop) if self.crop else image.shape[:2]
        margins = [(self.max_shift, self.max_shift)] * 2 + [(0, 0)]
        padded = jnp.pad(image, margins, "constant" if self.fill == "zeros" else self.fill)
        places = jnp.array([padded.shape[0] - height + 1, padded.shape[1] - width + 1])
        return sampling.window(padded, jax.random.randint(key, (2,), 0, places), (height, width))


def _draws(key: Array, like: Array) -> Array:
    """From -1 to 1: for the side that an image faces, its brightness, and its contrast."""
    return jax.random.uniform(jax.random.fold_in(key, 1), (3,), like.dtype, -1, 1)
