"""Runs a routing rule without storing votes or logits, on the back end that suits."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from caps_jax.capsules import Precision
from caps_jax.kernels import backends, guard, xla
from caps_jax.routing import plain, streamed
from caps_jax.routing.inputs import prepare
from caps_jax.routing.rules import Rule
from caps_jax.varying import vary_like


def route(
    kind: type[Rule],
    u: ArrayLike,
    w: ArrayLike,
    iters: int,
    *,
    precision: Precision,
    implementation: str | None,
    **options: Any,
) -> Array:
    """Takes the arguments of `dynamic_routing`, and the arrays that the rule learns."""
    rows, w, rule, batch_shape, dtype = prepare(kind, u, w, iters, **options)
    if implementation == backends.PLAIN:
        sums = plain.iterate(rule, rows, w, precision)[0]
    else:
        names = backends.by_platform(implementation, rows.dtype)
        kernels = tuple((platform, backends.KERNELS.get(name)) for platform, name in names.items())
        refusal = None if "default" in names else backends.wrong_platform(str(implementation))
        sums = _last_sums(rows, w, rule, _Options(precision, dtype, kernels, refusal))
    v = _output(rule, sums, rows, w, precision)
    return v.reshape(*batch_shape, *rule.bias.shape).astype(dtype)


class _Options(NamedTuple):
    precision: Precision
    given_dtype: jnp.dtype
    kernels: tuple[tuple[str, backends.Kernel | None], ...]  # by platform; None is "xla"
    refusal: str | None  # for the other platforms, if a kernel was named


@functools.partial(jax.jit, static_argnums=4)
def _output(rule: Rule, sums: Array, u: Array, w: Array, precision: Precision) -> Array:
    return rule.output(sums, u, w, precision)


@functools.partial(jax.jit, static_argnums=3)
def _last_sums(u: Array, w: Array, rule: Rule, options: _Options) -> Array:
    arrays = jax.tree.leaves((u, w, rule))
    u, w, rule = jax.tree.map(lambda x: vary_like(x, *arrays), (u, w, rule))
    routes = {p: functools.partial(_sums_on, p, kernel, options) for p, kernel in options.kernels}
    if options.refusal is None:
        return backends.dispatch(dict(routes), u, w, rule)
    ((platform, sums_on),) = routes.items()
    zero = guard.zero_on(platform, options.refusal)
    return sums_on(u, w, rule) + zero


def _sums_on(
    platform: str, kernel: backends.Kernel | None, options: _Options, u: Array, w: Array, rule: Rule
) -> Array:
    precision, given_dtype, *_ = options
    if kernel is None:
        return streamed.on_xla(xla.prepare(u, w, rule.leaky, precision, platform == "cpu"), rule)
    if kernel.takes_bfloat16 and given_dtype == jnp.bfloat16:
        u, w = u.astype(given_dtype), w.astype(given_dtype)
    prepared = functools.partial(kernel.prepare, leaky=rule.leaky, precision=precision)
    return streamed.on_kernel(prepared, u, w, rule)
