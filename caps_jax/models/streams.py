"""A network's random streams, such as `nnx.Dropout`'s. They follow from a key and are not saved."""

import math

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array


def seeded(streams: nnx.State, key: Array) -> nnx.State:
    """Fresh streams like a network's `nnx.RngState`, which may be mere shapes."""
    leaves, structure = jax.tree.flatten(streams)

    def fresh(n: int, like: Array) -> Array:
        if not jnp.issubdtype(like.dtype, jax.dtypes.prng_key):
            return jnp.zeros(like.shape, like.dtype)
        keys = jax.random.split(jax.random.fold_in(key, n), math.prod(like.shape))
        return keys.reshape(like.shape)

    return jax.tree.unflatten(structure, [fresh(n, like) for n, like in enumerate(leaves)])
