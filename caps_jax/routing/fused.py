"""Runs a routing rule (rule.py), in the layout that kernels/table.py chooses."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from caps_jax.capsules import Precision, check_children_fit_weights, squash, widen
from caps_jax.derivatives import with_every_derivative
from caps_jax.jax_utils import vary_like
from caps_jax.kernels import platforms, table
from caps_jax.kernels.layout import ANY_PLATFORM, Inputs, Layout, Problem, Sizes
from caps_jax.routing import on_kernel, on_xla
from caps_jax.routing.inputs import (
    Children,
    apply_mask,
    array_or_default,
    as_scale,
    check_iters,
    on_flat_batch,
)
from caps_jax.routing.logits import (
    broadcast_over_parents,
    initial_logits,
    mask_parents,
)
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
    children, w, rule, dtype = _prepare(routing, u, w, iters, **options)
    # A kernel's gradient is traced later, perhaps after the block that set JAX's precision.
    precision = precision or jax.default_matmul_precision.value or "default"

    def route_batch(children: Children, w: Array, rule: RoutingRule) -> Array:
        if implementation == table.PLAIN:
            sums, _ = on_xla.plain_loop(rule, children, w, precision)
            return rule.finish(sums, children.u, w, precision)
        layouts = table.choose_by_platform(implementation, _problem(children, w, rule), w.dtype)
        options = _Options(precision, dtype, tuple(layouts.items()), implementation)
        return _dispatch(children, w, rule, options)

    parents = on_flat_batch(route_batch, children, w, rule)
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
    children, w, rule, dtype = _prepare(routing, u, w, iters, mask=mask, **options)

    def stacked_couplings(children: Children, w: Array, rule: RoutingRule) -> Array:
        return jnp.stack(on_xla.plain_loop(rule, children, w, precision)[1])

    c = on_flat_batch(stacked_couplings, children, w, rule, axis=1)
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
) -> tuple[Children, Array, RoutingRule, jnp.dtype]:
    """Validates the arguments, and returns the children, `w`, a rule and the result's dtype.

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
        return Children(u), w, rule, dtype
    zeros = jnp.zeros_like(u[..., :1]).repeat(parents, -1)
    return Children(u, initial_logits(zeros, logits, mask, parent_mask, leaky)), w, rule, dtype


class _Options(NamedTuple):
    precision: Precision
    input_dtype: jnp.dtype
    layouts: tuple[tuple[str, Layout], ...]  # (platform, layout) pairs
    implementation: str | None


def _problem(children: Children, w: Array, rule: RoutingRule) -> Problem:
    sizes = Sizes.from_shapes(children.u.shape, w.shape)
    return Problem(sizes, rule.iters, has_logits=children.logits is not None)


@functools.partial(jax.jit, static_argnums=3)
def _dispatch(children: Children, w: Array, rule: RoutingRule, options: _Options) -> Array:
    arrays = jax.tree.leaves((children, w, rule))
    children, w, rule = jax.tree.map(lambda x: vary_like(x, *arrays), (children, w, rule))
    routes = {platform: _routing_in(layout, options) for platform, layout in options.layouts}
    if ANY_PLATFORM in routes:
        return platforms.dispatch(routes, children, w, rule)
    # A kernel was named, so any other platform must raise. Adding that check to the bias keeps it
    # in a program that computes only gradients.
    ((platform, route_on_kernel),) = routes.items()
    zero = platforms.zero_or_raise(platform, str(options.implementation))
    return route_on_kernel(children, w, rule.replace(bias=rule.bias + zero))


def _routing_in(layout: Layout, options: _Options) -> Callable[..., Array]:
    """Returns the function from the children, `w` and the rule to the parents, in one layout."""
    back_end, precision = layout.back_end, options.precision

    def on_xla_in(layout: Layout, children: Children, w: Array, rule: RoutingRule) -> Array:
        passes = layout.make_passes(Inputs(children.u, w, children.logits, rule.leaky, precision))
        return rule.finish(on_xla.last_sums(passes, rule), children.u, w, precision)

    if not back_end.is_kernel:
        return functools.partial(on_xla_in, layout)

    def plain(children: Children, w: Array, rule: RoutingRule) -> Array:
        layout = table.choose("xla", _problem(children, w, rule), back_end.platform, w.dtype)
        return on_xla_in(layout, children, w, rule)

    def fast(children: Children, w: Array, rule: RoutingRule) -> Array:
        keeps_dtype = back_end.takes_bfloat16 and options.input_dtype == jnp.bfloat16
        dtype = jnp.bfloat16 if keeps_dtype else jnp.float32
        cast = children._replace(u=children.u.astype(dtype))
        rule = rule.replace(squash=back_end.squash)
        sums = on_kernel.last_sums(on_kernel.Kernel(layout, precision), cast, w.astype(dtype), rule)
        return rule.finish(sums, children.u, w, precision)

    return with_every_derivative(fast, plain)
