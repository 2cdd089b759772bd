"""Routing as a JAX user would write it from the papers: einsum, fori_loop and autodiff."""

import jax
import jax.numpy as jnp
from jax import Array, lax


def textbook_routing(u: Array, w: Array, iters: int, routing: str = "dynamic") -> Array:
    """`u [B, I, D]` and `w [T, J, D, O]` give `[B, J, O]`."""
    votes = jnp.einsum("bptd,tjdo->bjpto", u.reshape(len(u), -1, len(w), u.shape[-1]), w)
    votes = votes.reshape(len(u), w.shape[1], u.shape[1], -1)
    scale = votes.shape[-1] ** -0.5

    def sums(logits: Array) -> Array:
        return jnp.einsum("bji,bjio->bjo", jax.nn.softmax(logits, axis=1), votes)

    def agreement(v: Array) -> Array:
        return jnp.einsum("bjio,bjo->bji", votes, v)

    def squashed(logits: Array) -> Array:
        s = sums(logits)
        squares = jnp.square(s).sum(-1, keepdims=True)
        return s * jnp.sqrt(squares) / (1 + squares)

    def normalised(logits: Array) -> Array:
        return jax.nn.standardize(sums(logits), epsilon=1e-5)

    zeros = jnp.zeros(votes.shape[:-1], votes.dtype)
    if routing == "self_attention":
        s = sums(scale * agreement(votes.sum(2)))
        length = jnp.linalg.norm(s, axis=-1, keepdims=True)
        return -jnp.expm1(-length) * s / length
    if routing == "inverted_attention":
        return normalised(
            lax.fori_loop(1, iters, lambda _, b: scale * agreement(normalised(b)), zeros)
        )
    return squashed(lax.fori_loop(1, iters, lambda _, b: b + agreement(squashed(b)), zeros))
