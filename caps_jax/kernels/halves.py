"""The two halves of a pass as functions that a routing may call freely, with every derivative.

With votes V_ij = u_i W_ij, a probe p `[B, J, O]` and a factor f `[B, I, J]`, the halves are

    agreement(p)_ij = V_ij . p_j        weighted_sum(f)_j = sum_i f_ij V_ij

Each is the other's transpose. The gradient of either adds f_ij p_j to that of the votes, where one
of the pair is the argument and the other is the result's gradient.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import get_opaque_trace_state

from caps_jax import capsules
from caps_jax.capsules import Precision
from caps_jax.derivatives import with_every_derivative
from caps_jax.jax_utils import call_sharded, on_local_batch, vary_like
from caps_jax.kernels import pairs, platforms, table, xla
from caps_jax.kernels.layout import ANY_PLATFORM, Inputs, Layout, Problem, Sizes
from caps_jax.kernels.passes import Gradients, Halves

_AGREEMENT, _WEIGHTED_SUM = "agreement", "weighted_sum"  # the methods of `Halves`
_CALLS_IN_GROUP = 10  # So many calls share a pass for the gradients of u and w.


class Kernels(NamedTuple):
    """The layout for each platform that has one, and the precision of the products."""

    layouts: tuple[tuple[str, Layout], ...]
    precision: Precision


def choose_kernels(
    u: Array, w: Array, iters: int, implementation: str | None, precision: Precision
) -> Kernels | None:
    """Returns the kernels for `u [B, I, D]` and `w`, or None if the votes are better stored."""
    if any(map(jax.export.is_symbolic_dim, u.shape)) or not u.size:
        return None
    problem = Problem(Sizes.from_shapes(u.shape, w.shape), iters)
    layouts = table.choose_halves(implementation, problem, u.dtype)
    if not layouts or (implementation is None and table.current_platform() not in layouts):
        return None
    # A kernel's gradient is traced later, perhaps after the block that set JAX's precision.
    precision = precision or jax.default_matmul_precision.value or "default"
    return Kernels(tuple(layouts.items()), precision)


class UnstoredVotes:
    """The votes of float32 `u [B, I, D]` and `w [T, J, D, O]`, which each call computes anew."""

    def __init__(self, u: Array, w: Array, kernels: Kernels) -> None:
        self._u, self._w, self._kernels = u, w, kernels
        self._trace = get_opaque_trace_state()
        self._slots: list[pairs.Slot] = []

    def agreement(self, probe: Array) -> Array:
        return self._call(_AGREEMENT, probe)

    def weighted_sum(self, factor: Array) -> Array:
        return self._call(_WEIGHTED_SUM, factor)

    def _call(self, method: str, x: Array) -> Array:
        half = functools.partial(_half, self._kernels, method)

        def local(batched: tuple[Array, Array], w: Array) -> Array:
            u, x = batched
            if self._may_share_gradient(x):
                slot = self._next_slot()
                slot = slot if method == _WEIGHTED_SUM else slot[::-1]
                return pairs.call_with_slot(half, *_vary_alike(u, w, x), slot)
            return half(*_vary_alike(u, w, x))

        return on_local_batch(local, 1, (self._u, x.astype(self._u.dtype)), self._w)

    def _may_share_gradient(self, x: Array) -> bool:
        """A slot holds one pair. A call in a loop, or for several devices, would give it more."""
        u, w, x = (jax.typeof(y).manual_axis_type.varying for y in (self._u, self._w, x))
        return get_opaque_trace_state() == self._trace and x <= u | w

    def _next_slot(self) -> pairs.Slot:
        if not self._slots:
            gradients = functools.partial(_gradients, self._kernels)
            self._slots = pairs.slots(gradients, *_vary_alike(self._u, self._w), _CALLS_IN_GROUP)
        return self._slots.pop()


def _vary_alike(*arrays: Array) -> list[Array]:
    return [vary_like(x, *arrays) for x in arrays]


class _OnVotes(Halves):
    """The halves in standard operations, for higher derivatives and for other platforms."""

    def __init__(self, inputs: Inputs) -> None:
        multiply = functools.partial(capsules.votes, precision=inputs.precision)
        self.votes, self.pull_back = jax.vjp(multiply, inputs.u, inputs.w)

    def agreement(self, probe: Array) -> Array:
        return xla.agreement(self.votes, probe)

    def weighted_sum(self, factor: Array) -> Array:
        return xla.weighted_sum(self.votes, factor)

    def from_pairs(self, factors: list[Array], probes: list[Array]) -> Gradients:
        terms = (f[..., None] * p[:, None] for f, p in zip(factors, probes, strict=True))
        return Gradients(*self.pull_back(functools.reduce(jnp.add, terms)))


def _plain(kernels: Kernels, method: str, u: Array, w: Array, *args: Any) -> Any:
    return getattr(_OnVotes(Inputs(u, w, precision=kernels.precision)), method)(*args)


def _on_kernel(kernels: Kernels, method: str, u: Array, w: Array, *args: Any) -> Any:
    """Calls a method of `Halves`, on the platform's kernel if it has one."""
    out_axes = Gradients(*cast(Any, (0, None))) if method == "from_pairs" else 0

    def in_layout(layout: Layout, u: Array, w: Array, args: Any) -> Any:
        def local(u: Array, w: Array, args: Any) -> Any:
            halves = layout.make_passes(Inputs(u, w, precision=kernels.precision))
            return getattr(halves, method)(*args)

        platform = layout.back_end.platform
        return call_sharded(local, (0, None, 0), out_axes, u, w, args, platform=platform)

    branches: dict[str, Callable[..., Any]] = {
        platform: functools.partial(in_layout, layout) for platform, layout in kernels.layouts
    }
    branches[ANY_PLATFORM] = lambda u, w, args: _plain(kernels, method, u, w, *args)
    return platforms.dispatch(branches, u, w, args)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _half(kernels: Kernels, method: str, u: Array, w: Array, x: Array) -> Array:
    """Returns one half. Its gradient takes a pass of its own for `u` and `w`."""

    def backward(args: tuple[Array, Array, Array], dy: Array) -> tuple[Array, Array, Array]:
        u, w, x = args
        if method == _AGREEMENT:
            transposed, factor, probe = _WEIGHTED_SUM, dy, x
        else:
            transposed, factor, probe = _AGREEMENT, x, dy
        du, dw, _ = _on_kernel(kernels, "from_pairs", u, w, [factor], [probe])
        return du, dw, _on_kernel(kernels, transposed, u, w, dy)

    return _differentiable(kernels, method, backward)(u, w, x)


@functools.partial(jax.jit, static_argnums=0)
def _gradients(
    kernels: Kernels, u: Array, w: Array, factors: list[Array], probes: list[Array]
) -> tuple[Array, Array]:
    """Returns du and dw for several pairs, from one pass."""

    def backward(args: tuple[Any, ...], cotangents: Gradients) -> tuple[Any, ...]:
        return jax.vjp(functools.partial(_plain, kernels, "from_pairs"), *args)[1](cotangents)

    du, dw, _ = _differentiable(kernels, "from_pairs", backward)(u, w, factors, probes)
    return du, dw


def _differentiable(
    kernels: Kernels, method: str, backward: Callable[..., Any]
) -> Callable[..., Any]:
    """Returns a method as a function of `u`, `w` and its arguments, with every derivative."""

    @jax.custom_vjp
    def fast(*args: Any) -> Any:
        return _on_kernel(kernels, method, *args)

    fast.defvjp(lambda *args: (fast(*args), args), backward)
    return with_every_derivative(fast, functools.partial(_plain, kernels, method))
