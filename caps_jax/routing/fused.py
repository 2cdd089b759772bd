"""Runs a routing rule (rule.py), in the layout that kernels/table.py chooses."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from caps_jax.capsules import Precision, check_children_fit_weights, fixed_precision, squash, widen
from caps_jax.derivatives import with_every_derivative
from caps_jax.jax_utils import vary_alike
from caps_jax.kernels import platforms, table
from caps_jax.kernels.layout import ANY_PLATFORM, Layout
from caps_jax.routing import on_kernel, on_xla
from caps_jax.routing.inputs import (
    Operands,
    apply_mask,
    array_or_default,
    as_scale,
    check_iters,
    on_flat_batch,
)
from caps_jax.routing.logits import broadcast_over_parents, initial_logits, mask_parents
from caps_jax.routing.rule import RoutingRule


def route(
    routing: type[RoutingRule],
    u: ArrayLike,
    w: ArrayLike,
    iters: int,
    *,
    precision: Precision,
    implementation: str | None,
    **options: Any,
) -> Array:
    """Returns the parents. Takes the arguments of `dynamic_routing` and the rule's parameters."""
    operands, dtype = _prepare(routing, u, w, iters, **options)
    precision = fixed_precision(precision)

    def route_batch(operands: Operands) -> Array:
        if implementation == table.PLAIN:
            sums, _ = on_xla.plain_loop(operands, precision)
            return operands.rule.finish(sums, operands.u, operands.w, precision)
        layouts = table.choose_by_platform(implementation, operands.problem, operands.w.dtype)
        options = _Options(precision, dtype, tuple(layouts.items()), implementation)
        return _dispatch(operands, options)

    parents = on_flat_batch(route_batch, operands)
    return mask_parents(parents, options.get("parent_mask")).astype(dtype)


def couplings(
    routing: type[RoutingRule],
    u: ArrayLike,
    w: ArrayLike,
    iters: int,
    *,
    mask: ArrayLike | None,
    precision: Precision,
    **options: Any,
) -> Array:
    """Like `routing_couplings`, for any routing rule."""
    operands, dtype = _prepare(routing, u, w, iters, mask=mask, **options)

    def stacked_couplings(operands: Operands) -> Array:
        return jnp.stack(on_xla.plain_loop(operands, precision)[1])

    c = on_flat_batch(stacked_couplings, operands, axis=1)
    by_parent = apply_mask(c, mask, 1).swapaxes(-1, -2)
    return mask_parents(by_parent, options.get("parent_mask")).swapaxes(-1, -2).astype(dtype)


def _prepare(
    rule_cls: type[RoutingRule],
    u: ArrayLike,
    w: ArrayLike,
    iters: int,
    *,
    mask: ArrayLike | None,
    leaky: bool = False,
    stop_gradient: bool = False,
    agreement_scale: ArrayLike = 1.0,
    logits: ArrayLike | None = None,
    parent_mask: ArrayLike | None = None,
    array_options: dict[str, Array] | None = None,
    **params: ArrayLike | None,
) -> tuple[Operands, jnp.dtype]:
    """Validates the arguments, and returns the operands and the result's dtype.

    The arrays are cast to at least float32, and the masked children of `u` are zeroed.
    `array_options` replace the rule's class attributes of their names.
    """
    (u, w), dtype = widen(u, broadcast_over_parents(w, logits))
    check_children_fit_weights(u, w)
    check_iters(iters)
    types, parents, _, out_dim = w.shape
    arrays = {"bias": jnp.zeros((parents, out_dim))} | rule_cls.init_params(types, parents, out_dim)
    arrays = {k: array_or_default(k, params.get(k), x.astype(u.dtype)) for k, x in arrays.items()}
    rule = rule_cls.create(
        squash=squash,
        iters=rule_cls.passes or int(iters),
        leaky=bool(leaky),
        stop_gradient=bool(stop_gradient),
        _agreement_scale=as_scale(agreement_scale, u.dtype),
        **arrays,
        **(array_options or {}),
    )
    u = apply_mask(u, mask, 1)
    if logits is None and parent_mask is None:
        return Operands(u, None, w, rule), dtype
    zeros = jnp.zeros_like(u[..., :1]).repeat(parents, -1)
    return Operands(u, initial_logits(zeros, logits, mask, parent_mask, leaky), w, rule), dtype


class _Options(NamedTuple):
    precision: Precision
    input_dtype: jnp.dtype
    layouts: tuple[tuple[str, Layout], ...]  # (platform, layout) pairs
    implementation: str | None


@functools.partial(jax.jit, static_argnums=1)
def _dispatch(operands: Operands, options: _Options) -> Array:
    (operands,) = vary_alike(operands)
    routes: dict[str, Any] = {}
    for platform, layout in options.layouts:
        run = _on_kernel if layout.back_end.is_kernel else _on_xla
        routes[platform] = functools.partial(run, layout, options)
    if ANY_PLATFORM in routes:
        return platforms.dispatch(routes, operands)
    # A kernel was named, so any other platform must raise. Adding that check to the bias keeps it
    # in a program that computes only gradients.
    ((platform, route_on_kernel),) = routes.items()
    bias = operands.rule.bias + platforms.zero_or_raise(platform, str(options.implementation))
    return route_on_kernel(operands._replace(rule=operands.rule.replace(bias=bias)))


def _on_xla(layout: Layout, options: _Options, operands: Operands) -> Array:
    u, _, w, rule = operands
    sums = on_xla.last_sums(operands.passes(layout, options.precision), rule)
    return rule.finish(sums, u, w, options.precision)


def _on_kernel(layout: Layout, options: _Options, operands: Operands) -> Array:
    back_end = layout.back_end
    keeps_dtype = back_end.takes_bfloat16 and options.input_dtype == jnp.bfloat16
    dtype = jnp.bfloat16 if keeps_dtype else jnp.float32

    def fast(operands: Operands) -> Array:
        u, logits, w, rule = operands
        rule = rule.replace(squash=back_end.squash)
        cast = Operands(u.astype(dtype), logits, w.astype(dtype), rule)
        sums = on_kernel.last_sums(layout, options.precision, cast)
        return rule.finish(sums, u, w, options.precision)

    def plain(operands: Operands) -> Array:
        layout = table.choose("xla", operands.problem, back_end.platform, operands.w.dtype)
        return _on_xla(layout, options, operands)

    return with_every_derivative(fast, plain)(operands)
