"""Runs a rule in stock JAX operations on stored votes, for export and to read its couplings."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from caps_jax import capsules
from caps_jax.capsules import Precision
from caps_jax.kernels.xla import couple
from caps_jax.routing.first_logits import mask_parents, prepare_from
from caps_jax.routing.function import RoutingFunction
from caps_jax.routing.inputs import on_rows, zero_padding
from caps_jax.routing.rule import RoutingRule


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
    kind: type[RoutingRule] | RoutingFunction,
    u: ArrayLike,
    w: ArrayLike,
    iters: int,
    *,
    mask: ArrayLike | None,
    precision: Precision,
    **options: Any,
) -> Array:
    """`routing_couplings` for any rule."""
    if isinstance(kind, RoutingFunction):
        raise ValueError(f"{kind.name} is a function of the votes, whose couplings are unknown")
    u, w, rule, dtype = prepare_from(kind, u, w, iters, mask=mask, **options)
    c = on_rows(lambda u, w, rule: jnp.stack(iterate(rule, u, w, precision)[1]), u, w, rule, 1)
    by_parent = zero_padding(c[-(kind.passes or iters) :], mask, 1).swapaxes(-1, -2)
    return mask_parents(by_parent, options.get("parent_mask")).swapaxes(-1, -2).astype(dtype)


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
