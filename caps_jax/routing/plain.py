"""Routing by agreement as the paper writes it, with all the votes in memory."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from caps_jax import capsules
from caps_jax.capsules import Precision, squash, widen
from caps_jax.kernels.xla import couple
from caps_jax.routing.inputs import bias_or_zeros, check_iters, zero_padding
from caps_jax.varying import vary_like


def route_votes(
    votes: ArrayLike,
    iters: int = 3,
    *,
    bias: ArrayLike | None = None,
    leaky: bool = False,
    mask: ArrayLike | None = None,
) -> Array:
    """Procedure 1 of Sabour, Frosst and Hinton (2017). From b = 0, `iters` times:

        c_i = softmax_j(b_ij);   v_j = squash(sum_i c_ij votes_ij);   b_ij += votes_ij . v_j

    Use it for votes that you make yourself. For `votes(u, w)`, `dynamic_routing` gives the same
    result faster and in less memory.

    Args:
        votes: Each child's prediction of each parent, `[..., I, J, O]`.
        iters, bias, leaky, mask: As in `dynamic_routing`.

    Returns:
        The parents, `[..., J, O]`.

    Example:
        >>> print(route_votes(jnp.ones((2, 2, 1)), iters=1))
        [[0.5]
         [0.5]]
    """
    (votes,), dtype = widen(votes)
    return _route(*_prepare(votes, iters, bias, mask), iters, leaky)[0].astype(dtype)


def routing_couplings(
    u: ArrayLike,
    w: ArrayLike,
    iters: int = 3,
    *,
    bias: ArrayLike | None = None,
    leaky: bool = False,
    mask: ArrayLike | None = None,
    precision: Precision = None,
) -> Array:
    """The couplings c_ij that `dynamic_routing` uses in each iteration.

    It holds all the votes in memory, so give it a few examples at a time.

    Args:
        u, w, iters, bias, leaky, mask, precision: As in `dynamic_routing`.

    Returns:
        Couplings, `[iters, ..., I, J]`. A child's sum to 1; to less if `leaky`; to 0 if masked.

    Example:
        >>> routing_couplings(jnp.ones((5, 6, 8)), jnp.ones((6, 10, 8, 16))).shape
        (3, 5, 6, 10)
    """
    (u, w), dtype = widen(u, w)
    votes = capsules.votes(zero_padding(u, mask, 1), w, precision=precision)
    couplings = _route(*_prepare(votes, iters, bias, None), iters, leaky)[1]
    return zero_padding(couplings, mask, 1).astype(dtype)


def _prepare(
    votes: Array, iters: int, bias: ArrayLike | None, mask: ArrayLike | None
) -> tuple[Array, Array]:
    check_iters(iters)
    if votes.ndim < 3:
        raise ValueError(f"votes must be [..., I, J, O], got {votes.shape}")
    return zero_padding(votes, mask, 2), bias_or_zeros(bias, votes.shape[-2:], votes.dtype)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _route(votes: Array, bias: Array, iters: int, leaky: bool) -> tuple[Array, Array]:
    """The parents, and every iteration's couplings, which the compiler drops if they go unused."""

    def iterate(r: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        b, v, history = carry
        c = couple(b, leaky)
        s = (c[..., None] * votes).sum(-3)
        v = squash(s + jnp.broadcast_to(bias, s.shape))
        b += (votes * v[..., None, :, :]).sum(-1)
        return b, v, history.at[r].set(c)

    logits, parents = votes.shape[:-1], (*votes.shape[:-3], *bias.shape)
    shapes = logits, parents, (iters, *logits)
    zeros = tuple(vary_like(jnp.zeros(shape, votes.dtype), votes, bias) for shape in shapes)
    _, v, history = lax.fori_loop(0, iters, iterate, zeros)
    return v, history
