"""Routing as a JAX user would write it from the paper: einsum, fori_loop and autodiff."""

import jax
import jax.numpy as jnp
from jax import Array, lax


def textbook_routing(u: Array, w: Array, iters: int) -> Array:
    """`u [B, I, D]` and `w [T, J, D, O]` give `[B, J, O]`."""
    votes = jnp.einsum("bptd,tjdo->bjpto", u.reshape(len(u), -1, len(w), u.shape[-1]), w)
    votes = votes.reshape(len(u), w.shape[1], u.shape[1], -1)

    def parents(logits: Array) -> Array:
        s = jnp.einsum("bji,bjio->bjo", jax.nn.softmax(logits, axis=1), votes)
        squares = jnp.square(s).sum(-1, keepdims=True)
        return s * jnp.sqrt(squares) / (1 + squares)

    def agree(_: Array, logits: Array) -> Array:
        return logits + jnp.einsum("bjio,bjo->bji", votes, parents(logits))

    return parents(lax.fori_loop(1, iters, agree, jnp.zeros(votes.shape[:-1], votes.dtype)))
