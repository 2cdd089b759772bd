"""Runs a routing rule on the back end, and in the form, that suit the platform and the sizes."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from caps_jax.capsules import Precision
from caps_jax.jax_utils import mark_custom_vjp_inputs, vary_like
from caps_jax.kernels import backends, forms, guard
from caps_jax.routing import on_kernel, on_xla, plain
from caps_jax.routing.first_logits import mask_parents, prepare_from
from caps_jax.routing.function import RoutingFunction
from caps_jax.routing.inputs import on_rows
from caps_jax.routing.rule import RoutingRule


def route(
    kind: type[RoutingRule] | RoutingFunction,
    u: ArrayLike,
    w: ArrayLike,
    iters: int,
    *,
    precision: Precision,
    implementation: str | None,
    **options: Any,
) -> Array:
    """Takes the arguments of `dynamic_routing`, and the arrays that the rule learns."""
    if isinstance(kind, RoutingFunction):
        return kind.route(u, w, iters, precision=precision, **options)
    u, w, rule, dtype = prepare_from(kind, u, w, iters, **options)

    def parents(rows: Array, w: Array, rule: RoutingRule) -> Array:
        if implementation == backends.PLAIN:
            return rule.finish(plain.iterate(rule, rows, w, precision)[0], rows, w, precision)
        ways = _ways(implementation, forms.Sizes.of(rows.shape, w.shape), rule.iters, rows.dtype)
        refusal = None if "default" in ways else backends.wrong_platform(str(implementation))
        return _parents(rows, w, rule, _Options(precision, dtype, (*ways.items(),), refusal))

    return mask_parents(on_rows(parents, u, w, rule), options.get("parent_mask")).astype(dtype)


class _Way(NamedTuple):
    kernel: backends.Kernel | None  # None is "xla"
    form: str


class _Options(NamedTuple):
    precision: Precision
    given_dtype: jnp.dtype
    ways: tuple[tuple[str, _Way], ...]  # by platform
    refusal: str | None  # for the other platforms, if a kernel was named


def _ways(
    implementation: str | None, sizes: forms.Sizes, passes: int, dtype: jnp.dtype
) -> dict[str, _Way]:
    _, form = backends.split(implementation)
    return {
        platform: _Way(
            backends.KERNELS.get(name), form or forms.choose(name, platform, sizes, passes)
        )
        for platform, name in backends.by_platform(implementation, dtype).items()
    }


@functools.partial(jax.jit, static_argnums=3)
def _parents(u: Array, w: Array, rule: RoutingRule, options: _Options) -> Array:
    arrays = jax.tree.leaves((u, w, rule))
    u, w, rule = jax.tree.map(lambda x: vary_like(x, *arrays), (u, w, rule))
    routes = {p: functools.partial(_route_on, p, way, options) for p, way in options.ways}
    if options.refusal is None:
        return backends.dispatch(dict(routes), u, w, rule)
    ((platform, route_on),) = routes.items()
    zero = guard.zero_on(platform, options.refusal)  # On the bias, it reaches the gradient too.
    return route_on(u, w, rule.replace(bias=rule.bias + zero))


def _route_on(
    platform: str, way: _Way, options: _Options, u: Array, w: Array, rule: RoutingRule
) -> Array:
    (precision, given_dtype, *_), (kernel, form) = options, way
    if kernel is None:
        sums = on_xla.last_sums(form, u, w, rule, precision, platform == "cpu")
    else:
        narrow = kernel.takes_bfloat16 and given_dtype == jnp.bfloat16
        inputs = [x.astype(given_dtype) if narrow else x for x in (u, w)]
        fixed = {"sizes": forms.Sizes.of(u.shape, w.shape), "leaky": rule.leaky}
        prepared = functools.partial(kernel.forms[form], precision=precision, **fixed)
        rule = rule.replace(squash=kernel.squash)
        sums = on_kernel.last_sums(platform, prepared, *mark_custom_vjp_inputs((*inputs, rule)))
    return rule.finish(sums, u, w, precision)
