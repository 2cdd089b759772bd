"""Warps and crops images. A position is (row, column), in pixels from the image's centre.

Sampling at points that differ between examples is a gather, which a TPU does one value at a time.
So on a TPU it is a product with the weights of the rows and of the columns.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.ndimage import map_coordinates
from jax.typing import ArrayLike

_MAX_DEGREES, _MAX_SHEAR, _MAX_STRETCH = 20, 0.2, 0.2  # Roughly those of affNIST.
_WARP_BATCH = 500
_VALUES_AT_ONCE = 2**19  # Bounds each image's intermediate array in `interpolate_by_product`.


def linear_map(degrees: ArrayLike = 0, shear: ArrayLike = 0, stretch: ArrayLike = 1) -> Array:
    """Returns the 2x2 matrix that rotates anticlockwise, shears along rows, and then stretches."""
    cos, sin = jnp.cos(jnp.radians(degrees)), jnp.sin(jnp.radians(degrees))
    sheared = product(jnp.array([[1.0, 0], [shear, 1]]), jnp.array([[cos, -sin], [sin, cos]]))
    return jnp.reshape(stretch, (-1, 1)) * sheared


def like_affnist(draws: Array) -> Array:
    """Returns a linear map like affNIST's, given four uniform draws from -1 to 1."""
    stretch = 1 + _MAX_STRETCH * draws[2:]
    return linear_map(_MAX_DEGREES * draws[0], _MAX_SHEAR * draws[1], stretch)


def place(image: Array, linear: Array, shift: Array, mode: str = "constant") -> Array:
    """Moves what `[H, W, C]` shows at p to `linear @ p + shift`.

    The shift is `[2]`, or `[2, H, W]` for each pixel of the result. `mode` is as in
    `interpolate`.
    """
    sources = product(inverse(linear), jnp.asarray(positions(image.shape)) - shift.reshape(2, -1))
    sources += _centre(image.shape)
    return interpolate(image, sources, mode).reshape(image.shape)


def warp(images: np.ndarray, linear: ArrayLike, shifts: ArrayLike = 0) -> np.ndarray:
    """Applies `place` to uint8 `[N, H, W, C]`, with one map for all images or one for each."""
    maps = np.broadcast_to(linear, (len(images), 2, 2)), np.broadcast_to(shifts, (len(images), 2))
    return np.asarray(_warp(images, *(x.astype(np.float32) for x in maps)))


def positions(image_shape: tuple[int, ...]) -> np.ndarray:
    """Returns the positions of all pixels, `[2, H * W]`."""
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
    def warp_one(x: tuple[Array, Array, Array]) -> Array:
        return place(jnp.float32(x[0]), *x[1:]).round().astype(jnp.uint8)

    return lax.map(warp_one, (images, linear, shifts), batch_size=_WARP_BATCH)


def window(image: Array, corner: Array, size: tuple[int, ...]) -> Array:
    """Crops `[H, W, C]` to `size`, starting at the row and column in `corner`."""
    return lax.platform_dependent(
        tpu=lambda: window_by_product(image, corner, size),
        default=lambda: lax.dynamic_slice(image, (*corner, 0), (*size, image.shape[2])),
    )


def interpolate(image: Array, points: Array, mode: str) -> Array:
    """Returns the bilinear values `[N, C]` of `[H, W, C]` at the rows and columns `points [2, N]`.

    Outside the image there are zeros if `mode` is "constant", and its edges if it is "nearest".
    """
    gather = jax.vmap(lambda plane: map_coordinates(plane, list(points), 1, mode), 2, 1)
    return lax.platform_dependent(
        tpu=lambda: interpolate_by_product(image, points, mode), default=lambda: gather(image)
    )


def window_by_product(image: Array, corner: Array, size: tuple[int, ...]) -> Array:
    rows, columns = (
        jax.nn.one_hot(corner[n] + jnp.arange(size[n]), image.shape[n], dtype=image.dtype)
        for n in range(2)
    )
    return jnp.einsum("yh,hwc,xw->yxc", rows, image, columns, precision="highest")


def interpolate_by_product(image: Array, points: Array, mode: str) -> Array:
    def weights(point: Array, length: int) -> Array:
        point = point.clip(0, length - 1) if mode == "nearest" else point
        return jnp.maximum(0, 1 - jnp.abs(point - jnp.arange(length, dtype=point.dtype)))

    def at_point(point: Array) -> Array:
        rows, columns = (weights(point[n], image.shape[n]) for n in range(2))
        line = jnp.einsum("h,hwc->cw", rows, image, precision="highest")
        return (line * columns[None]).sum(1)

    return lax.map(at_point, points.T, batch_size=max(1, _VALUES_AT_ONCE // image[0].size))
