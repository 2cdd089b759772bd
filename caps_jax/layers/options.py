"""Handles the options that every layer takes."""

import numbers

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike


def check_sizes(**sizes: int) -> None:
    """Raises ValueError for the first size that is not a positive integer."""
    for name, size in sizes.items():
        if not isinstance(size, numbers.Integral) or size < 1:
            raise ValueError(f"{name} must be an integer of at least 1, got {size!r}")


def promote(dtype: DTypeLike | None, *arrays: ArrayLike) -> list[Array]:
    """The arrays in `dtype` or, as in Flax's own layers, by default in their common type."""
    dtype = jnp.result_type(*arrays) if dtype is None else dtype
    return [jnp.asarray(array, dtype) for array in arrays]
