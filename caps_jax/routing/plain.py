"""Routing as the papers write it, with all the votes in memory."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from caps_jax import capsules
from caps_jax.capsules import Precision, squash, widen
from caps_jax.kernels.xla import couple
from caps_jax.partitioning import on_local_batch
from caps_jax.routing.first_logits import parents_of, prepare_from, starting, without_absent
from caps_jax.routing.inputs import as_scale, check_iters, given_or, on_rows, zero_padding
from caps_jax.routing.rule import RoutingRule
from caps_jax.support.errors import RunError
from caps_jax.varying import vary_like


def route_votes(
    votes: ArrayLike,
    iters: int = 3,
    *,
    bias: ArrayLike | None = None,
    leaky: bool = False,
    mask: ArrayLike | None = None,
    stop_gradient: bool = False,
    agreement_scale: ArrayLike = 1.0,
    logits: ArrayLike | None = None,
    parent_mask: ArrayLike | None = None,
) -> Array:
    """Procedure 1 of Sabour, Frosst and Hinton (2017). From b = 0, `iters` times:

        c_i = softmax_j(b_ij);   v_j = squash(sum_i c_ij votes_ij);   b_ij += votes_ij . v_j

    Use it for votes that you make yourself. For `votes(u, w)`, `dynamic_routing` gives the same
    result faster and in less memory.

    Args:
        votes: Each child's prediction of each parent, `[..., I, J, O]`.
        iters, bias, leaky, mask, stop_gradient, agreement_scale, logits, parent_mask: As in
            `dynamic_routing`. With `logits`, the votes may be `[..., I, 1, O]`.

    Returns:
        The parents, `[..., J, O]`.

    Example:
        >>> print(route_votes(jnp.ones((2, 2, 1)), iters=1))
        [[0.5]
         [0.5]]
    """
    (votes,), dtype = widen(votes)
    check_iters(iters)
    if votes.ndim < 3:
        raise ValueError(f"votes must be [..., I, J, O], got {votes.shape}")
    shape = *votes.shape[:-2], parents_of(votes.shape[-2], logits), votes.shape[-1]
    votes = jnp.broadcast_to(zero_padding(votes, mask, 2), shape)
    first = starting(jnp.zeros_like(votes[..., 0]), logits, mask, parent_mask)
    bias = given_or("bias", bias, jnp.zeros(shape[-2:], votes.dtype))
    route = functools.partial(_route, iters=iters, leaky=leaky, stop_gradient=stop_gradient)
    rows = jnp.concatenate([votes, first[..., None]], -1)
    parents = on_local_batch(
        route, votes.ndim - 3, rows, (bias, as_scale(agreement_scale, votes.dtype))
    )
    return without_absent(parents, parent_mask).astype(dtype)


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _route(
    rows: Array, shared: tuple[Array, Array], iters: int, leaky: bool, stop_gradient: bool
) -> Array:
    """In `rows`, each vote is followed by its first logit."""
    votes, first, (bias, scale) = rows[..., :-1], rows[..., -1], shared

    def iterate(_: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        b, v = carry
        c = couple(lax.stop_gradient(b) if stop_gradient else b, leaky)
        s = (c[..., None] * votes).sum(-3)
        v = squash(s + jnp.broadcast_to(bias, s.shape))
        return b + (votes * (scale * v)[..., None, :, :]).sum(-1), v

    start = first, jnp.zeros((*votes.shape[:-3], *bias.shape), votes.dtype)
    return lax.fori_loop(0, iters, iterate, tuple(vary_like(x, votes, *shared) for x in start))[1]


def routing_couplings(
    u: ArrayLike,
    w: ArrayLike,
    iters: int = 3,
    *,
    bias: ArrayLike | None = None,
    leaky: bool = False,
    mask: ArrayLike | None = None,
    agreement_scale: ArrayLike = 1.0,
    logits: ArrayLike | None = None,
    parent_mask: ArrayLike | None = None,
    precision: Precision = None,
) -> Array:
    """The couplings c_ij that `dynamic_routing` uses in each iteration.

    It holds all the votes in memory, so give it a few examples at a time.

    Args:
        u, w, iters, bias, leaky, mask, agreement_scale, logits, parent_mask, precision: As in
            `dynamic_routing`.

    Returns:
        Couplings, `[iters, ..., I, J]`. A child's sum to 1; to less if `leaky`; to 0 if masked.

    Example:
        >>> routing_couplings(jnp.ones((5, 6, 8)), jnp.ones((6, 10, 8, 16))).shape
        (3, 5, 6, 10)
    """
    return couplings(
        RoutingRule,
        u,
        w,
        iters,
        bias=bias,
        leaky=leaky,
        mask=mask,
        agreement_scale=agreement_scale,
        logits=logits,
        parent_mask=parent_mask,
        precision=precision,
    )


def couplings(
    kind: type[RoutingRule],
    u: ArrayLike,
    w: ArrayLike,
    iters: int,
    *,
    mask: ArrayLike | None,
    precision: Precision,
    **options: Any,
) -> Array:
    """`routing_couplings` for any rule."""
    if kind.of_votes:
        raise ValueError(f"{kind.__name__} is a function of the votes, whose couplings are unknown")
    u, w, rule, dtype = prepare_from(kind, u, w, iters, mask=mask, **options)
    c = on_rows(lambda u, w, rule: jnp.stack(iterate(rule, u, w, precision)[1]), u, w, rule, 1)
    by_parent = zero_padding(c[-(kind.passes or iters) :], mask, 1).swapaxes(-1, -2)
    return without_absent(by_parent, options.get("parent_mask")).swapaxes(-1, -2).astype(dtype)


@functools.partial(jax.jit, static_argnums=3)
def iterate(
    rule: RoutingRule, u: Array, w: Array, precision: Precision
) -> tuple[Array, list[Array]]:
    """The last sums of `u [B, I, D]`, and each iteration's couplings."""
    votes = capsules.votes(u, w, precision=precision)
    einsum = functools.partial(jnp.einsum, precision="highest")
    # Not a softmax of zeros, which XLA would take seconds to work out while it compiles.
    history = [jnp.full(votes.shape[:-1], 1 / (w.shape[1] + rule.leaky), votes.dtype)]
    sums = einsum("bij,bijo->bjo", history[0], votes)
    guide = jnp.zeros_like(sums)
    for _ in range(1, rule.iters):
        guide = rule.advance(guide, sums)
        c = couple(einsum("bijo,bjo->bij", votes, rule.scaled(guide)), rule.leaky)
        history.append(lax.stop_gradient(c) if rule.stop_gradient else c)
        sums = einsum("bij,bijo->bjo", history[-1], votes)
    return sums, history


def by_function(rule: RoutingRule, u: Array, w: Array, precision: Precision) -> Array:
    """The parents of `u [B, I, D]` under a routing that is a function of the votes."""
    parents = rule.of_votes(capsules.votes(u, w, precision=precision), rule.iters)
    wanted = u.shape[0], w.shape[1], w.shape[3]
    if (found := getattr(parents, "shape", type(parents).__name__)) != wanted:
        raise RunError(
            f"{type(rule).__name__} must return [B, J, O], which is {wanted}, got {found}"
        )
    return parents
