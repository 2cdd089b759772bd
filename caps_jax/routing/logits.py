"""Initial logits and parent masks, for every back end, without any support in the kernels.

A kernel computes a logit as the dot product of a vote with its parent's guide (see dynamic.py). So
each child gets its J initial logits as extra components, and the matrices copy logit j into an
extra component of the vote for parent j. A guide that ends in 1 then adds that logit to the
agreement. A kernel's first pass always has uniform couplings, so one pass is added, and the first
pass's sums are dropped.
"""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from caps_jax.capsules import Precision
from caps_jax.routing.inputs import apply_mask, broadcast_argument
from caps_jax.routing.rule import RoutingRule

_MASKED_LOGIT = -1e9  # Unlike -inf, this gives no NaN when it is multiplied by 0.


def num_parents(parents: int, logits: ArrayLike | None) -> int:
    """Returns J, given the parent axis of the matrices or votes, which may be 1 with logits."""
    if parents == 1 and logits is not None and jnp.ndim(logits):
        return jnp.shape(logits)[-1]
    return parents


def broadcast_over_parents(w: ArrayLike, logits: ArrayLike | None) -> Array:
    """Broadcasts matrices `[T, 1, D, O]` that all parents share to `[T, J, D, O]`."""
    w = jnp.asarray(w)
    if logits is None or w.ndim != 4:
        return w
    return jnp.broadcast_to(w, (len(w), num_parents(w.shape[1], logits), *w.shape[2:]))


def initial_logits(
    zeros: Array, logits: ArrayLike | None, mask: ArrayLike | None, parent_mask: ArrayLike | None
) -> Array:
    """Returns the masked initial logits `[..., I, J]`. `zeros` is the default for `logits`."""
    b = zeros
    if logits is not None:
        b = broadcast_argument("logits", "I, J", jnp.asarray(logits, zeros.dtype), zeros.shape, 2)
    b = apply_mask(jnp.maximum(b, _MASKED_LOGIT), mask, 1)
    present = mask_parents(jnp.ones_like(zeros[..., 0, :, None]), parent_mask)
    return jnp.where(present[..., None, :, 0] == 0, _MASKED_LOGIT, b)


def mask_parents(parents: Array, parent_mask: ArrayLike | None) -> Array:
    """Zeroes the parents `[..., J, O]` whose mask is False."""
    return apply_mask(parents, parent_mask, 1, "parent_mask", "J")


def append_logits(
    u: Array, w: Array, rule: RoutingRule, logits: Array
) -> tuple[Array, Array, RoutingRule]:
    """Returns the children, matrices and rule, extended to carry the initial logits."""
    types, parents, in_dim, out_dim = w.shape
    copy_logit = jnp.eye(parents, in_dim + parents, in_dim, w.dtype)[None, :, :, None]
    padded_w = jnp.concatenate([w, jnp.zeros((types, parents, parents, out_dim), w.dtype)], 2)
    w = jnp.concatenate([padded_w, jnp.broadcast_to(copy_logit, (*padded_w.shape[:3], 1))], 3)
    rule_cls: Any = type(rule)
    fields = vars(rule) | {"iters": rule.iters + 1}
    return jnp.concatenate([u, logits], -1), w, _rule_with_logits(rule_cls).create(**fields)


@functools.cache
def _rule_with_logits(rule_cls: Any) -> type[RoutingRule]:
    """Returns a subclass whose guides and sums have the extra component for the logits."""

    class WithLogits(rule_cls):
        def advance(self, guide: Array, sums: Array) -> Array:
            past_first_pass = guide[..., -1:] > 0
            next_guide = super().advance(guide[..., :-1], sums[..., :-1])
            ones = jnp.ones_like(sums[..., -1:])
            return jnp.concatenate([jnp.where(past_first_pass, next_guide, 0), ones], -1)

        def scale_guide(self, guide: Array) -> Array:
            return jnp.concatenate([super().scale_guide(guide[..., :-1]), guide[..., -1:]], -1)

        def finish(self, sums: Array, u: Array, w: Array, precision: Precision) -> Array:
            in_dim = w.shape[2] - w.shape[1]
            return super().finish(sums[..., :-1], u[..., :in_dim], w[:, :, :in_dim, :-1], precision)

    return WithLogits
