"""Augmentation, which runs on the device."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike


def random_shift(key: Array, image: ArrayLike, max_shift: int) -> Array:
    """Moves an image `[H, W, C]` by up to `max_shift` whole pixels each way, filling with zeros."""
    padded = jnp.pad(image, [(max_shift, max_shift), (max_shift, max_shift), (0, 0)])
    row, column = jax.random.randint(key, (2,), 0, 2 * max_shift + 1)
    return lax.dynamic_slice(padded, (row, column, 0), jnp.shape(image))
