"""Routing from given logits, and with a mask over the parents, on any back end and in any form.

Each child carries its J logits as further components, and the matrices pass logit j on to one more
component of its vote for parent j. A guide that ends in 1 then adds it to the agreement. A back
end's first pass is always uniform, so there is one more pass, and the first one's sums are dropped.
"""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from caps_jax.capsules import Precision
from caps_jax.routing.inputs import broadcast, prepare, zero_padding
from caps_jax.routing.rule import RoutingRule

_NEVER = -1e9  # Unlike -inf, it can be multiplied by 0.


def parents_of(parents: int, logits: ArrayLike | None) -> int:
    """J, for matrices or votes that have so many. With logits, one may stand for all."""
    return (
        jnp.shape(logits)[-1]
        if parents == 1 and logits is not None and jnp.ndim(logits)
        else parents
    )


def _for_each_parent(w: ArrayLike, logits: ArrayLike | None) -> Array:
    """`w` as `[T, J, D, O]`."""
    w = jnp.asarray(w)
    if logits is None or w.ndim != 4:
        return w
    return jnp.broadcast_to(w, (len(w), parents_of(w.shape[1], logits), *w.shape[2:]))


def starting(
    like: Array, logits: ArrayLike | None, mask: ArrayLike | None, parent_mask: ArrayLike | None
) -> Array:
    """The logits of the first pass, with the shape `[..., I, J]` and the type of `like`."""
    first = (
        like
        if logits is None
        else broadcast("logits", "I, J", jnp.asarray(logits, like.dtype), like.shape, 2)
    )
    first = zero_padding(jnp.maximum(first, _NEVER), mask, 1)
    present = mask_parents(jnp.ones_like(like[..., 0, :, None]), parent_mask)
    return jnp.where(present[..., None, :, 0] == 0, _NEVER, first)


def mask_parents(parents: Array, parent_mask: ArrayLike | None) -> Array:
    """Zeroes those of `[..., J, O]` whose mask is False."""
    return zero_padding(parents, parent_mask, 1, "parent_mask", "J")


def _carried(
    u: Array, w: Array, rule: RoutingRule, logits: Array
) -> tuple[Array, Array, RoutingRule]:
    """The children, matrices and rule that route as the given ones would from these logits."""
    types, parents, in_dim, out_dim = w.shape
    passing = jnp.eye(parents, in_dim + parents, in_dim, w.dtype)[None, :, :, None]
    voting = jnp.concatenate([w, jnp.zeros((types, parents, parents, out_dim), w.dtype)], 2)
    w = jnp.concatenate([voting, jnp.broadcast_to(passing, (*voting.shape[:3], 1))], 3)
    kind: Any = type(rule)
    fields = vars(rule) | {"iters": rule.iters + 1}
    return jnp.concatenate([u, logits], -1), w, _carrying(kind).of(**fields)


@functools.cache
def _carrying(kind: Any) -> type[RoutingRule]:
    class Carrying(kind):
        def advance(self, guide: Array, sums: Array) -> Array:
            has_begun = guide[..., -1:] > 0
            following = super().advance(guide[..., :-1], sums[..., :-1])
            ones = jnp.ones_like(sums[..., -1:])
            return jnp.concatenate([jnp.where(has_begun, following, 0), ones], -1)

        def scaled(self, guide: Array) -> Array:
            return jnp.concatenate([super().scaled(guide[..., :-1]), guide[..., -1:]], -1)

        def finish(self, sums: Array, u: Array, w: Array, precision: Precision) -> Array:
            in_dim = w.shape[2] - w.shape[1]
            return super().finish(sums[..., :-1], u[..., :in_dim], w[:, :, :in_dim, :-1], precision)

    return Carrying


def prepare_from(
    kind: type[RoutingRule],
    u: ArrayLike,
    w: ArrayLike,
    iters: int,
    *,
    logits: ArrayLike | None = None,
    parent_mask: ArrayLike | None = None,
    **options: Any,
) -> tuple[Array, Array, RoutingRule, jnp.dtype]:
    """As `prepare`, for a routing that may also have these two."""
    u, w, rule, dtype = prepare(kind, u, _for_each_parent(w, logits), iters, **options)
    if logits is None and parent_mask is None:
        return u, w, rule, dtype
    zeros = jnp.zeros_like(u[..., :1]).repeat(w.shape[1], -1)
    return *_carried(u, w, rule, starting(zeros, logits, options["mask"], parent_mask)), dtype
