"""Routing as a JAX user would write it from the papers: einsum, fori_loop and autodiff."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from caps_jax.racing.layer import Layer, Route


def textbook_routing(layer: Layer) -> Route:
    """Returns the layer's routing, from `u [B, I, D]` and `w [T, J, D, O]` to `[B, J, O]`."""

    def route(u: Array, w: Array) -> Array:
        votes = jnp.einsum("bptd,tjdo->bjpto", u.reshape(len(u), -1, len(w), u.shape[-1]), w)
        votes = votes.reshape(len(u), w.shape[1], u.shape[1], -1)
        return TEXTBOOK_ROUTINGS[str(layer.routing)](votes, layer.passes)

    return route


def _sums(votes: Array, logits: Array) -> Array:
    return jnp.einsum("bji,bjio->bjo", jax.nn.softmax(logits, axis=1), votes)


def _agreement(votes: Array, v: Array) -> Array:
    return jnp.einsum("bjio,bjo->bji", votes, v)


def _dynamic(votes: Array, iters: int) -> Array:
    def parents(logits: Array) -> Array:
        s = _sums(votes, logits)
        squares = jnp.square(s).sum(-1, keepdims=True)
        return s * jnp.sqrt(squares) / (1 + squares)

    zeros = jnp.zeros(votes.shape[:-1], votes.dtype)
    return parents(lax.fori_loop(1, iters, lambda _, b: b + _agreement(votes, parents(b)), zeros))


def _self_attention(votes: Array, _: int) -> Array:
    s = _sums(votes, votes.shape[-1] ** -0.5 * _agreement(votes, votes.sum(2)))
    length = jnp.linalg.norm(s, axis=-1, keepdims=True)
    return -jnp.expm1(-length) * s / length


def _inverted_attention(votes: Array, iters: int) -> Array:
    def parents(logits: Array) -> Array:
        return jax.nn.standardize(_sums(votes, logits), epsilon=1e-5)

    zeros, scale = jnp.zeros(votes.shape[:-1], votes.dtype), votes.shape[-1] ** -0.5
    logits = lax.fori_loop(1, iters, lambda _, b: scale * _agreement(votes, parents(b)), zeros)
    return parents(logits)


TEXTBOOK_ROUTINGS = {
    "dynamic": _dynamic,
    "uniform": _dynamic,
    "self_attention": _self_attention,
    "inverted_attention": _inverted_attention,
}
