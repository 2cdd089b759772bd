"""Warps of images. Positions are (row, column), in pixels from the image's centre."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from caps_jax.data import sampling

_MOST_DEGREES, _MOST_SHEAR, _MOST_STRETCH = 20, 0.2, 0.2  # about affNIST's
_WARPED_AT_ONCE = 500


def linear_map(degrees: ArrayLike = 0, shear: ArrayLike = 0, stretch: ArrayLike = 1) -> Array:
    """Turns anticlockwise, shears along the rows, and then stretches by one factor or by two."""
    cos, sin = jnp.cos(jnp.radians(degrees)), jnp.sin(jnp.radians(degrees))
    turned = product(jnp.array([[1.0, 0], [shear, 1]]), jnp.array([[cos, -sin], [sin, cos]]))
    return jnp.reshape(stretch, (-1, 1)) * turned


def like_affnist(draws: Array) -> Array:
    """The linear map for four uniform draws from -1 to 1."""
    stretch = 1 + _MOST_STRETCH * draws[2:]
    return linear_map(_MOST_DEGREES * draws[0], _MOST_SHEAR * draws[1], stretch)


def place(image: Array, linear: Array, shift: Array, mode: str = "constant") -> Array:
    """Moves what `[H, W, C]` shows at p to `linear @ p + shift`.

    The shift is `[2]`, or `[2, H, W]` for each pixel of the result. `mode` is `interpolate`'s:
    by default there are zeros around the image.
    """
    sources = product(inverse(linear), jnp.asarray(positions(image.shape)) - shift.reshape(2, -1))
    sources += _centre(image.shape)
    return sampling.interpolate(image, sources, mode).reshape(image.shape)


def warp(images: np.ndarray, linear: ArrayLike, shifts: ArrayLike = 0) -> np.ndarray:
    """`place` for uint8 `[N, H, W, C]`, with one map for all images or one for each."""
    maps = np.broadcast_to(linear, (len(images), 2, 2)), np.broadcast_to(shifts, (len(images), 2))
    return np.asarray(_warp(images, *(x.astype(np.float32) for x in maps)))


def positions(image_shape: tuple[int, ...]) -> np.ndarray:
    """The positions of all pixels, `[2, H W]`."""
    return np.indices(image_shape[:2], np.float32).reshape(2, -1) - _centre(image_shape)


def product(a: ArrayLike, b: ArrayLike) -> Array:
    return jnp.matmul(a, b, precision="highest")


def inverse(m: Array) -> Array:
    (a, b), (c, d) = m
    return jnp.array([[d, -b], [-c, a]]) / (a * d - b * c)


def _centre(image_shape: tuple[int, ...]) -> np.ndarray:
    return (np.array(image_shape[:2], np.float32)[:, None] - 1) / 2


@jax.jit
def _warp(images: Array, linear: Array, shifts: Array) -> Array:
    def one(x: tuple[Array, Array, Array]) -> Array:
        return place(jnp.float32(x[0]), *x[1:]).round().astype(jnp.uint8)

    return lax.map(one, (images, linear, shifts), batch_size=_WARPED_AT_ONCE)
