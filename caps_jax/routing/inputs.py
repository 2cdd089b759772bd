"""Checks, masks and reshapes the arguments that the routing functions share."""

import math
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from caps_jax.capsules import Precision
from caps_jax.jax_utils import on_local_batch
from caps_jax.kernels.layout import Inputs, Layout, Problem, Sizes
from caps_jax.routing.rule import RoutingRule

MAX_ITERS = 10_000


class Operands(NamedTuple):
    """The children `u [..., I, D]`, any initial logits `[..., I, J]`, the matrices and the rule."""

    u: Array
    logits: Array | None
    w: Array
    rule: RoutingRule

    @property
    def problem(self) -> Problem:
        sizes = Sizes.from_shapes(self.u.shape, self.w.shape)
        return Problem(sizes, self.rule.iters, has_logits=self.logits is not None)

    def passes(self, layout: Layout, precision: Precision) -> Any:
        return layout.make_passes(Inputs(self.u, self.w, self.logits, self.rule.leaky, precision))


def on_flat_batch(
    function: Callable[[Operands], Array], operands: Operands, axis: int = 0
) -> Array:
    """Calls `function(operands)` with the children's batch axes flattened into one.

    The function's result has its batch at `axis`, where the original batch axes are restored.
    """

    def local(children: tuple[Array, Array | None], shared: tuple[Array, RoutingRule]) -> Array:
        batch = children[0].shape[:-2]
        u, logits = jax.tree.map(lambda x: x.reshape(math.prod(batch), *x.shape[-2:]), children)
        x = function(Operands(u, logits, *shared))
        return x.reshape(*x.shape[:axis], *batch, *x.shape[axis + 1 :])

    u, logits, w, rule = operands
    return on_local_batch(local, u.ndim - 2, (u, logits), (w, rule), axis)


def check_iters(iters: int) -> None:
    """Raises ValueError unless `iters` is a static integer from 1 to `MAX_ITERS`."""
    if isinstance(iters, bool) or not isinstance(iters, numbers.Integral) or iters < 1:
        raise ValueError(f"iters must be an integer of at least 1, static under jit, got {iters!r}")
    if iters > MAX_ITERS:
        raise ValueError(f"iters must be at most {MAX_ITERS:,}, got {iters:,}")


def as_scale(agreement_scale: ArrayLike, dtype: jnp.dtype) -> Array:
    if isinstance(agreement_scale, numbers.Real) and not math.isfinite(agreement_scale):
        raise ValueError(f"agreement_scale must be finite, got {agreement_scale}")
    return array_or_default("agreement_scale", agreement_scale, jnp.ones((), dtype))


def array_or_default(name: str, given: ArrayLike | None, default: Array) -> Array:
    """Returns `given` in the dtype of `default`, or `default` for None. The shapes must match."""
    array = default if given is None else jnp.asarray(given, default.dtype)
    if array.shape != default.shape:
        raise ValueError(f"{name} must be of shape {default.shape}, got {array.shape}")
    return array


def apply_mask(
    x: Array, mask: ArrayLike | None, trailing_axes: int, name: str = "mask", axis: str = "I"
) -> Array:
    """Zeroes the entries of `x` whose mask is False. An invalid traced mask makes them all NaN.

    The mask lacks the last `trailing_axes` axes of `x`. `name` and `axis` are for error messages.
    Zeroing is enough to remove a child, since a zero vote adds nothing whatever its coupling.
    """
    if mask is None:
        return x
    (mask, invalid), shape = _as_booleans(mask, name), x.shape[: x.ndim - trailing_axes]
    mask = broadcast_argument(name, axis, mask, shape, 1)
    x = jnp.where(mask[(..., *[None] * trailing_axes)], x, 0)
    return x if invalid is None else jnp.where(invalid, jnp.nan, x)


def broadcast_argument(name: str, axes: str, x: Array, shape: tuple[int, ...], exact: int) -> Array:
    """Broadcasts the argument `name` over the batch axes. The last `exact` axes must match."""
    fits = all(m in (1, n) for m, n in zip(x.shape[::-1], shape[::-1], strict=False))
    if x.shape[-exact:] != shape[-exact:] or x.ndim > len(shape) or not fits:
        raise ValueError(f"{name} must be [..., {axes}], which is {shape}, got {x.shape}")
    return jnp.broadcast_to(x, shape)


def _as_booleans(mask: ArrayLike, name: str) -> tuple[Array, Array | None]:
    """Returns the mask as booleans and, if it is traced, a flag that says whether it is invalid.

    A concrete invalid mask raises ValueError. Without this check, weights or the -inf of an
    additive attention mask would silently count as True.
    """
    with jax.ensure_compile_time_eval():
        values = jnp.asarray(mask)
        if values.dtype == bool:
            return values, None
        is_float = jnp.issubdtype(values.dtype, jnp.floating)
        invalid = ((values != 0) & (values != 1) if is_float else values < 0).any()
    if isinstance(invalid, jax.core.Tracer):
        return values != 0, invalid
    if invalid:
        raise ValueError(
            f"{name} must be booleans, or 0 for padding and 1 for the rest. For a mask that is "
            "added to logits, pass mask == 0; for weights, multiply the capsules by them"
        )
    return values != 0, None
