"""The "xla" back end's routing pass: plain JAX, scanned over blocks of children.

Each block's votes are recomputed for the gradient, so they never exist all at once. Nothing here
has a custom derivative, so it serves forward mode, higher derivatives and float64 too.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from caps_jax.capsules import Precision
from caps_jax.varying import vary_like

_VOTES_IN_BLOCK = 2**20


def couple(logits: Array, leaky: bool, axis: int = -1) -> Array:
    """A softmax over the parents; if leaky, with one more logit of zero, whose share is dropped."""
    top = lax.stop_gradient(logits.max(axis, keepdims=True, initial=0 if leaky else -jnp.inf))
    weights = jnp.exp(logits - top)
    return weights / (weights.sum(axis, keepdims=True) + (jnp.exp(-top) if leaky else 0))


def to_blocks(u: Array, w: Array) -> tuple[Array, Array]:
    """Cuts `u [B, I, D]` and `w [T, J, D, O]` into blocks of t types at p positions.

    Returns `[type block, position block, B, p, t, D]` and `[type block, t, J, D, O]`. Padding is
    zero, and a zero vote adds nothing to any sum.
    """
    types, parents, in_dim, out_dim = w.shape
    rows, positions = len(u), u.shape[1] // types
    children_in_block = max(1, _VOTES_IN_BLOCK // max(1, rows * parents * out_dim))
    u = _split(u.reshape(rows, positions, types, in_dim), 1, children_in_block)
    types_in_block = max(1, children_in_block // u.shape[2])
    u, w = _split(u, 3, types_in_block), _split(w, 0, types_in_block)
    return u.transpose(3, 1, 0, 2, 4, 5), w


def route_pass(
    u: Array, w: Array, guide: Array | None, *, leaky: bool, precision: Precision
) -> Array:
    """The sums `[B, J, O]` of the votes, coupled by their agreement with the guide.

    Without a guide the couplings are uniform. `u` and `w` come from `to_blocks`.
    """
    if guide is None:
        sums = jnp.einsum("nbtd,ntjdo->bjo", u.sum((1, 3)), w, precision=precision)
        return sums / (w.shape[2] + leaky)

    def add_types(sums: Array, blocks: tuple[Array, Array]) -> tuple[Array, None]:
        us, w = blocks

        @functools.partial(jax.checkpoint, prevent_cse=False)
        def add_block(sums: Array, u: Array) -> tuple[Array, None]:
            # Votes are the same in every iteration, so differentiation would lift them out of the
            # routing loop and store them all. Tying them to the guide prevents that.
            u, g = lax.optimization_barrier((u, guide))
            votes = jnp.einsum("bptd,tjdo->bjpto", u, w, precision=precision)
            logits = jnp.einsum("bjpto,bjo->bjpt", votes, g, precision=precision)
            couplings = couple(logits, leaky, axis=1)
            return sums + jnp.einsum("bjpt,bjpto->bjo", couplings, votes, precision=precision), None

        return lax.scan(add_block, sums, us)

    return lax.scan(add_types, vary_like(jnp.zeros_like(guide), u, w, guide), (u, w))[0]


def _split(x: Array, axis: int, most: int) -> Array:
    """Turns an axis into (blocks, at most `most`), with as little padding as that allows."""
    blocks = math.ceil(x.shape[axis] / most)
    size = math.ceil(x.shape[axis] / blocks)
    padding = [(0, blocks * size - n if i == axis else 0) for i, n in enumerate(x.shape)]
    return jnp.pad(x, padding).reshape(*x.shape[:axis], blocks, size, *x.shape[axis + 1 :])
