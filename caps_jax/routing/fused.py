"""Runs a routing rule (rule.py), choosing the back end and the form (kernels/forms.py)."""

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
from caps_jax.kernels import backends, forms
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

    def route_batch(children: Children, w: Array, rule: RoutingRule) -> Array:
        if implementation == backends.PLAIN:
            sums, _ = on_xla.plain_loop(rule, children, w, precision)
            return rule.finish(sums, children.u, w, precision)
        sizes = forms.Sizes.from_shapes(children.u.shape, w.shape)
        choices = _choose(implementation, sizes, rule.iters, w.dtype)
        required = None if "default" in choices else implementation
        static = _Options(precision, dtype, tuple(choices.items()), required)
        return _dispatch(children, w, rule, static)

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
    leaky: bool,
    mask: ArrayLike | None,
    stop_gradient: bool = False,
    agreement_scale: ArrayLike = 1.0,
    logits: ArrayLike | None = None,
    parent_mask: ArrayLike | None = None,
    **params: ArrayLike | None,
) -> tuple[Children, Array, RoutingRule, jnp.dtype]:
    """Validates the arguments, and returns the children, `w`, a rule and the result's dtype.

    The arrays are cast to at least float32, and the masked children of `u` are zeroed.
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
    )
    u = apply_mask(u, mask, 1)
    if logits is None and parent_mask is None:
        return Children(u), w, rule, dtype
    zeros = jnp.zeros_like(u[..., :1]).repeat(parents, -1)
    return Children(u, initial_logits(zeros, logits, mask, parent_mask, leaky)), w, rule, dtype


class _Choice(NamedTuple):
    kernel: backends.Kernel | None  # None means the "xla" back end.
    form: str


class _Options(NamedTuple):
    precision: Precision
    input_dtype: jnp.dtype
    choices: tuple[tuple[str, _Choice], ...]  # (platform, choice) pairs
    required: str | None  # The kernel that was named, if any. All other platforms then raise.


def _choose(
    implementation: str | None, sizes: forms.Sizes, passes: int, dtype: jnp.dtype
) -> dict[str, _Choice]:
    """Returns the kernel and the form to use on each platform."""
    _, form = backends.parse_implementation(implementation)
    return {
        platform: _Choice(
            backends.KERNELS.get(name), form or forms.choose(name, platform, sizes, passes)
        )
        for platform, name in backends.by_platform(implementation, dtype).items()
    }


@functools.partial(jax.jit, static_argnums=3)
def _dispatch(children: Children, w: Array, rule: RoutingRule, options: _Options) -> Array:
    arrays = jax.tree.leaves((children, w, rule))
    children, w, rule = jax.tree.map(lambda x: vary_like(x, *arrays), (children, w, rule))
    routes = {platform: _routing_on(platform, x, options) for platform, x in options.choices}
    if options.required is None:
        return backends.dispatch(routes, children, w, rule)
    ((platform, route_on),) = routes.items()
    # Adding the check to the bias keeps it in a program that computes only gradients.
    zero = backends.zero_or_raise(platform, options.required)
    return route_on(children, w, rule.replace(bias=rule.bias + zero))


def _routing_on(platform: str, choice: _Choice, options: _Options) -> Callable[..., Array]:
    """Returns the function from the children, `w` and the rule to the parents, on one platform."""
    (precision, input_dtype, *_), (kernel, form) = options, choice

    def plain(children: Children, w: Array, rule: RoutingRule) -> Array:
        sizes = forms.Sizes.from_shapes(children.u.shape, w.shape)
        own_form = forms.choose("xla", platform, sizes, rule.iters) if kernel else form
        sums = on_xla.last_sums(own_form, children, w, rule, precision, platform == "cpu")
        return rule.finish(sums, children.u, w, precision)

    if kernel is None:
        return plain
    make_form, squash = kernel.forms[form], kernel.squash
    dtype = input_dtype if kernel.takes_bfloat16 and input_dtype == jnp.bfloat16 else jnp.float32

    def fast(children: Children, w: Array, rule: RoutingRule) -> Array:
        u, rule = children.u, rule.replace(squash=squash)
        static = {"sizes": forms.Sizes.from_shapes(u.shape, w.shape), "leaky": rule.leaky}
        make_passes = functools.partial(make_form, precision=precision, **static)
        inputs = children._replace(u=u.astype(dtype)), w.astype(dtype), rule
        return rule.finish(on_kernel.last_sums(platform, make_passes, *inputs), u, w, precision)

    return with_every_derivative(fast, plain)
