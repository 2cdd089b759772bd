"""Routing by agreement without storing votes or logits.

The logits are b_ij = votes_ij . g_j, where the guide g_j is the sum of parent j's earlier outputs.
So an iteration is one pass over the children, which a back end provides, and the only state
between iterations is `[J, O]` for each example.
"""

import functools
import math
from collections.abc import Callable
from types import ModuleType

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from caps_jax.capsules import Precision, check_children_fit_weights, squash, widen
from caps_jax.kernels import backends, cpu, xla
from caps_jax.routing.inputs import bias_or_zeros, check_iters, zero_padding
from caps_jax.varying import vary_like

# Each has route_pass, guide_grad and input_grads.
_KERNELS = {"cpu": cpu}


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
        implementation: "cpu" is the C++ kernel, with first-order reverse-mode gradients. "xla"
            runs anywhere, and also in forward mode, to any order and in float64. A named one runs
            or raises. None takes the fastest that the platform and the type allow.

    Returns:
        The parents, `[..., J, O]`.

    Example:
        >>> dynamic_routing(jnp.ones((5, 6, 8)), jnp.ones((6, 10, 8, 16))).shape
        (5, 10, 16)
    """
    (u, w), dtype = widen(u, w)
    check_children_fit_weights(u, w)
    check_iters(iters)
    bias = bias_or_zeros(bias, (w.shape[1], w.shape[3]), u.dtype)
    rows = zero_padding(u, mask, 1).reshape(math.prod(u.shape[:-2]), *u.shape[-2:])
    chosen = tuple(backends.by_platform(implementation, u.dtype).items())
    v = _route(rows, w, bias, int(iters), bool(leaky), precision, chosen)
    return v.reshape(*u.shape[:-2], *bias.shape).astype(dtype)


@functools.partial(jax.jit, static_argnums=(3, 4, 5, 6))
def _route(
    u: Array,
    w: Array,
    bias: Array,
    iters: int,
    leaky: bool,
    precision: Precision,
    chosen: tuple[tuple[str, str], ...],
) -> Array:
    def on_xla(u: Array, w: Array, bias: Array) -> Array:
        blocks = xla.to_blocks(u, w)
        route_pass = functools.partial(xla.route_pass, *blocks, leaky=leaky, precision=precision)
        return squash(_iterate(route_pass, bias, iters)[1][-1])

    routes: dict[str, Callable[..., Array]] = {"xla": on_xla}
    routes |= {name: functools.partial(_on_kernel, k, iters, leaky) for name, k in _KERNELS.items()}
    inputs = [vary_like(x, u, w, bias) for x in (u, w, bias)]
    return backends.dispatch({platform: routes[name] for platform, name in chosen}, *inputs)


def _iterate(
    route_pass: Callable[[Array | None], Array], bias: Array, iters: int
) -> tuple[Array, Array]:
    """Each iteration's guide and biased sum, both `[iters, B, J, O]`."""

    def iterate(r: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        guides, sums = carry
        guide = guides[r - 1] + squash(sums[r - 1])
        return guides.at[r].set(guide), sums.at[r].set(route_pass(guide) + bias[None])

    first = route_pass(None) + bias[None]
    zeros = vary_like(jnp.zeros((iters, *first.shape), first.dtype), first)
    return lax.fori_loop(1, iters, iterate, (zeros, zeros.at[0].set(first)))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _on_kernel(
    kernel: ModuleType, iters: int, leaky: bool, u: Array, w: Array, bias: Array
) -> Array:
    return _forward(kernel, iters, leaky, u, w, bias)[0]


def _forward(
    kernel: ModuleType, iters: int, leaky: bool, u: Array, w: Array, bias: Array
) -> tuple[Array, tuple[Array, ...]]:
    guides, sums = _iterate(functools.partial(kernel.route_pass, u, w, leaky=leaky), bias, iters)
    return squash(sums[-1]), (u, w, guides, sums)


def _backward(
    kernel: ModuleType, iters: int, leaky: bool, saved: tuple[Array, ...], dv: Array
) -> tuple[Array, Array, Array]:
    u, w, guides, sums = saved

    def through_squash(s: Array, dv: Array) -> Array:
        return jax.vjp(squash, s)[1](dv)[0]

    def step_back(n: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        dss, dv = carry
        r = iters - n
        # An output is part of every later guide, so its gradient is the sum of theirs.
        dv += kernel.guide_grad(u, w, guides[r], dss[r], leaky=leaky)
        return dss.at[r - 1].set(through_squash(sums[r - 1], dv)), dv

    dss = jnp.zeros_like(sums).at[-1].set(through_squash(sums[-1], dv))
    dss, _ = lax.fori_loop(1, iters, step_back, (dss, jnp.zeros_like(dv)))
    du, dw = kernel.input_grads(u, w, guides, dss, leaky=leaky)
    return du, dw, dss.sum((0, 1))


_on_kernel.defvjp(_forward, _backward)
