"""Initial logits and parent masks. A masked parent is one whose initial logit is very low."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from caps_jax.routing.inputs import apply_mask, broadcast_argument

_LOWEST_LOGIT = -1e30  # Unlike -inf, this gives no NaN when it is multiplied by 0.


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
    zeros: Array,
    logits: ArrayLike | None,
    mask: ArrayLike | None,
    parent_mask: ArrayLike | None,
    leaky: bool,
) -> Array:
    """Returns the masked initial logits `[..., I, J]`. `zeros` is the default for `logits`.

    Each child's highest logit becomes 0, which leaves its couplings as they are unless it is leaky.
    Otherwise rounding would lose the agreement beside logits such as -1e9.
    """
    b = zeros
    if logits is not None:
        b = broadcast_argument("logits", "I, J", jnp.asarray(logits, zeros.dtype), zeros.shape, 2)
    b = apply_mask(jnp.maximum(b, _LOWEST_LOGIT), mask, 1)
    present = mask_parents(jnp.ones_like(zeros[..., 0, :, None]), parent_mask)
    b = jnp.where(present[..., None, :, 0] == 0, 2 * _LOWEST_LOGIT, b)
    return b if leaky or logits is None else b - lax.stop_gradient(b.max(-1, keepdims=True))


def mask_parents(parents: Array, parent_mask: ArrayLike | None) -> Array:
    """Zeroes the parents `[..., J, O]` whose mask is False."""
    return apply_mask(parents, parent_mask, 1, "parent_mask", "J")
