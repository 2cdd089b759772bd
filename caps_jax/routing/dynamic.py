"""Routing by agreement without storing votes or logits, on the back end that suits."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from caps_jax.capsules import Precision, check_children_fit_weights, votes, widen
from caps_jax.kernels import backends, guard, xla
from caps_jax.routing import streamed
from caps_jax.routing.inputs import bias_or_zeros, check_iters, zero_padding
from caps_jax.routing.plain import route_votes
from caps_jax.varying import vary_like


def dynamic_routing(
    u: ArrayLike,
    w: ArrayLike,
    iters: int = 3,
    *,
    bias: ArrayLike | None = None,
    leaky: bool = False,
    mask: ArrayLike | None = None,
    precision: Precision = None,
    implementation: str | None = None,
) -> Array:
    """`route_votes(votes(u, w), ...)`, fused so that the votes are never stored.

    The gradient flows through every iteration. Sums are in at least float32.

    Args:
        u: Children, `[..., I, D]`.
        w: A matrix for each child type and parent, `[T, J, D, O]`. Child i uses `w[i % T]`.
        iters: How often the output is evaluated. 1 means uniform couplings.
        bias: `[J, O]`, added before each squash.
        leaky: Adds a logit, fixed at zero, whose share is dropped: a child can choose no parent.
        mask: `[..., I]`, False for padding. Padding has no effect, even if it is NaN.
        precision: Of the votes' products, as in `jax.numpy.einsum`. "cpu" always uses float32.
        implementation: "cpu", "gpu" and "tpu" are kernels, with first-order reverse-mode
            gradients. "xla" runs anywhere, and also in forward mode, to any order and in float64.
            "plain" stores the votes, and has only stock operations, for export.
            A named one runs or raises. None takes "cpu" where it can run, and otherwise "xla".

    Returns:
        The parents, `[..., J, O]`.

    Example:
        >>> dynamic_routing(jnp.ones((5, 6, 8)), jnp.ones((6, 10, 8, 16))).shape
        (5, 10, 16)
    """
    (u, w), dtype = widen(u, w)
    check_children_fit_weights(u, w)
    if implementation == backends.PLAIN:
        stored = votes(zero_padding(u, mask, 1), w, precision=precision)
        return route_votes(stored, iters, bias=bias, leaky=leaky).astype(dtype)
    check_iters(iters)
    bias = bias_or_zeros(bias, (w.shape[1], w.shape[3]), u.dtype)
    rows = zero_padding(u, mask, 1).reshape(math.prod(u.shape[:-2]), *u.shape[-2:])
    names = backends.by_platform(implementation, u.dtype)
    kernels = tuple((platform, backends.KERNELS.get(name)) for platform, name in names.items())
    refusal = None if "default" in names else backends.wrong_platform(str(implementation))
    v = _route(rows, w, bias, _Options(int(iters), bool(leaky), precision, dtype, kernels, refusal))
    return v.reshape(*u.shape[:-2], *bias.shape).astype(dtype)


class _Options(NamedTuple):
    iters: int
    leaky: bool
    precision: Precision
    given_dtype: jnp.dtype
    kernels: tuple[tuple[str, backends.Kernel | None], ...]  # by platform; None is "xla"
    refusal: str | None  # for the other platforms, if a kernel was named


@functools.partial(jax.jit, static_argnums=3)
def _route(u: Array, w: Array, bias: Array, options: _Options) -> Array:
    u, w, bias = (vary_like(x, u, w, bias) for x in (u, w, bias))
    routes = {p: functools.partial(_route_on, p, kernel, options) for p, kernel in options.kernels}
    if options.refusal is None:
        return backends.dispatch(dict(routes), u, w, bias)
    ((platform, route),) = routes.items()
    return route(u, w, bias + guard.zero_on(platform, options.refusal))


def _route_on(
    platform: str,
    kernel: backends.Kernel | None,
    options: _Options,
    u: Array,
    w: Array,
    bias: Array,
) -> Array:
    iters, leaky, precision, given_dtype, *_ = options
    if kernel is None:
        return streamed.on_xla(xla.prepare(u, w, leaky, precision, platform == "cpu"), bias, iters)
    if kernel.takes_bfloat16 and given_dtype == jnp.bfloat16:
        u, w = u.astype(given_dtype), w.astype(given_dtype)
    prepare = functools.partial(kernel.prepare, leaky=leaky, precision=precision)
    return streamed.on_kernel(prepare, iters, u, w, bias)
