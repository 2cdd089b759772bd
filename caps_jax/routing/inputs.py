"""Checks and prepares the arguments that the routing functions share."""

import math
import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from caps_jax.capsules import check_children_fit_weights, squash, widen
from caps_jax.jax_utils import on_local_batch
from caps_jax.routing.rule import RoutingRule

MAX_ITERS = 10_000


def prepare(
    kind: type[RoutingRule],
    u: ArrayLike,
    w: ArrayLike,
    iters: int,
    *,
    leaky: bool,
    mask: ArrayLike | None,
    stop_gradient: bool = False,
    agreement_scale: ArrayLike = 1.0,
    **learnt: ArrayLike | None,
) -> tuple[Array, Array, RoutingRule, jnp.dtype]:
    """`u` with its padding zeroed, `w` and the rule, all widened; and the result's type."""
    (u, w), dtype = widen(u, w)
    check_children_fit_weights(u, w)
    check_iters(iters)
    types, parents, _, out_dim = w.shape
    neutral = {"bias": jnp.zeros((parents, out_dim))} | kind.init_params(types, parents, out_dim)
    arrays: Any = {k: given_or(k, learnt.get(k), x.astype(u.dtype)) for k, x in neutral.items()}
    rule = kind.of(
        squash=squash,
        iters=kind.passes or int(iters),
        leaky=bool(leaky),
        stop_gradient=bool(stop_gradient),
        _agreement_scale=as_scale(agreement_scale, u.dtype),
        **arrays,
    )
    return zero_padding(u, mask, 1), w, rule, dtype


def on_rows(
    function: Callable[[Array, Array, Any], Array],
    u: Array,
    w: Array,
    rule: RoutingRule | None,
    axis: int = 0,
) -> Array:
    """Calls a function of `u [B, I, D]` for `[..., I, D]`. Its result has the rows on `axis`."""

    def local(u: Array, shared: tuple[Array, Any]) -> Array:
        batch = u.shape[:-2]
        x = function(u.reshape(math.prod(batch), *u.shape[-2:]), *shared)
        return x.reshape(*x.shape[:axis], *batch, *x.shape[axis + 1 :])

    return on_local_batch(local, u.ndim - 2, u, (w, rule), axis)


def check_iters(iters: int) -> None:
    """Raises ValueError unless the count is a positive integer that is known while tracing."""
    if isinstance(iters, bool) or not isinstance(iters, numbers.Integral) or iters < 1:
        raise ValueError(f"iters must be an integer of at least 1, static under jit, got {iters!r}")
    if iters > MAX_ITERS:
        raise ValueError(f"iters must be at most {MAX_ITERS:,}, got {iters:,}")


def is_scaled(agreement_scale: ArrayLike) -> bool:
    """Whether it may be other than 1."""
    return not (isinstance(agreement_scale, numbers.Real) and agreement_scale == 1)


def as_scale(agreement_scale: ArrayLike, dtype: jnp.dtype) -> Array:
    if isinstance(agreement_scale, numbers.Real) and not math.isfinite(agreement_scale):
        raise ValueError(f"agreement_scale must be finite, got {agreement_scale}")
    return given_or("agreement_scale", agreement_scale, jnp.ones((), dtype))


def given_or(name: str, given: ArrayLike | None, default: Array) -> Array:
    """An optional array, in the type of its default, whose shape it must have."""
    array = default if given is None else jnp.asarray(given, default.dtype)
    if array.shape != default.shape:
        raise ValueError(f"{name} must be of shape {default.shape}, got {array.shape}")
    return array


def zero_padding(
    x: Array, mask: ArrayLike | None, trailing_axes: int, name: str = "mask", axis: str = "I"
) -> Array:
    """Zeroes the children whose mask is False. A zero vote adds nothing, whatever its coupling."""
    if mask is None:
        return x
    (mask, invalid), shape = _as_booleans(mask, name), x.shape[: x.ndim - trailing_axes]
    x = jnp.where(broadcast(name, axis, mask, shape, 1)[(..., *[None] * trailing_axes)], x, 0)
    return x if invalid is None else jnp.where(invalid, jnp.nan, x)


def broadcast(name: str, axes: str, x: Array, shape: tuple[int, ...], exact: int) -> Array:
    """An argument, repeated over the batch axes that it lacks. So many last axes must be whole."""
    fits = all(m in (1, n) for m, n in zip(x.shape[::-1], shape[::-1], strict=False))
    if x.shape[-exact:] != shape[-exact:] or x.ndim > len(shape) or not fits:
        raise ValueError(f"{name} must be [..., {axes}], which is {shape}, got {x.shape}")
    return jnp.broadcast_to(x, shape)


def _as_booleans(mask: ArrayLike, name: str) -> tuple[Array, Array | None]:
    """The mask, and whether it is invalid if only a run can tell. Known values raise ValueError.

    Weights, or the -inf that attention adds to its logits, would all count as True.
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
