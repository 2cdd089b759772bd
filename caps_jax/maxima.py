"""Maxima whose gradients are always finite.

The gradient of `max` looks for the input that equals the result. Where XLA computes the input twice
and rounds it differently there is none, and the gradient is 0 / 0. `where` is safe.
"""

import jax.numpy as jnp
from jax import Array, lax


def largest(x: Array, axis: int) -> Array:
    """The maximum over an axis, which is kept. The first of equals gets the gradient."""
    places = lax.broadcasted_iota(int, x.shape, axis)
    return jnp.where(places == x.argmax(axis, keepdims=True), x, 0).sum(axis, keepdims=True)


def max_pool(x: Array) -> Array:
    """2x2, of `[B, H, W, C]`. An odd side keeps its last row or column."""
    for axis in (1, 2):
        if x.shape[axis] % 2:
            x = jnp.concatenate([x, lax.slice_in_dim(x, -1, None, 1, axis)], axis)
        even, odd = (lax.slice_in_dim(x, start, None, 2, axis) for start in (0, 1))
        x = jnp.where(even < odd, odd, even)
    return x
