"""Reads an image at places that differ between examples.

That is a gather, which a TPU does one value at a time. There it is done as a product with the
weights of the rows and of the columns.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.ndimage import map_coordinates

_VALUES_AT_ONCE = 2**19  # for each image, in the product with the rows' weights


def window(image: Array, corner: Array, size: tuple[int, ...]) -> Array:
    """The part of `[H, W, C]` that has this height and width, from the row and column `corner`."""
    ways = {"tpu": window_by_product, "default": _window_by_slice}
    return lax.platform_dependent(
        image, corner, **{name: functools.partial(way, size=size) for name, way in ways.items()}
    )


def interpolate(image: Array, places: Array, mode: str) -> Array:
    """The bilinear values `[N, C]` of `[H, W, C]` at the rows and columns `places [2, N]`.

    Outside the image there are zeros if `mode` is "constant", and its edges if it is "nearest".
    """
    ways = {"tpu": interpolate_by_product, "default": _interpolate_by_gather}
    return lax.platform_dependent(
        image, places, **{name: functools.partial(way, mode=mode) for name, way in ways.items()}
    )


def window_by_product(image: Array, corner: Array, size: tuple[int, ...]) -> Array:
    rows, columns = (
        jax.nn.one_hot(corner[n] + jnp.arange(size[n]), image.shape[n], dtype=image.dtype)
        for n in range(2)
    )
    return jnp.einsum("yh,hwc,xw->yxc", rows, image, columns, precision="highest")


def interpolate_by_product(image: Array, places: Array, mode: str) -> Array:
    def weights(place: Array, length: int) -> Array:
        place = place.clip(0, length - 1) if mode == "nearest" else place
        return jnp.maximum(0, 1 - jnp.abs(place - jnp.arange(length, dtype=place.dtype)))

    def one(place: Array) -> Array:
        rows, columns = (weights(place[n], image.shape[n]) for n in range(2))
        line = jnp.einsum("h,hwc->cw", rows, image, precision="highest")
        return (line * columns[None]).sum(1)

    return lax.map(one, places.T, batch_size=max(1, _VALUES_AT_ONCE // image[0].size))


def _window_by_slice(image: Array, corner: Array, size: tuple[int, ...]) -> Array:
    return lax.dynamic_slice(image, (*corner, 0), (*size, image.shape[2]))


def _interpolate_by_gather(image: Array, places: Array, mode: str) -> Array:
    return jax.vmap(lambda x: map_coordinates(x, list(places), 1, mode), 2, 1)(image)
