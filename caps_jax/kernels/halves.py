"""The two halves of a routing's pass over the children, as functions with every derivative.

With votes V_ij = u_i W_ij, a probe p `[B, J, O]` and a factor f `[B, I, J]`, the halves are

    agreement(p)_ij = V_ij . p_j        weighted_sum(f)_j = sum_i f_ij V_ij

Each is the other's transpose. In a gradient, a call of either gives a pair of a factor and a probe:
its argument is one of them, and its result's gradient is the other. The pair adds f_ij p_j to the
gradient of V_ij, and `from_pairs` turns that into the gradients of u and w.
"""

import functools
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import get_opaque_trace_state

from caps_jax import capsules
from caps_jax.capsules import Precision
from caps_jax.derivatives import Function, with_every_derivative, with_gradient
from caps_jax.jax_utils import call_sharded, on_local_batch, vary_alike, varying_axes
from caps_jax.kernels import pairs, platforms, table, xla
from caps_jax.kernels.layout import ANY_PLATFORM, Inputs, Layout, Problem, Sizes
from caps_jax.kernels.passes import Gradients, Halves

# The methods of `Halves`.
AGREEMENT, WEIGHTED_SUM, _FROM_PAIRS = "agreement", "weighted_sum", "from_pairs"

# The gradient of u has its batch axis first. That of w has none, as it is a sum over the batch.
_GRADIENT_AXES = Gradients(u=cast(Any, 0), w=cast(Any, None))
_CALLS_IN_GROUP = 10  # Up to this many calls share one pass for the gradients of u and w.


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
    return Kernels(tuple(layouts.items()), capsules.fixed_precision(precision))


class UnstoredVotes:
    """The votes of float32 `u [B, I, D]` and `w [T, J, D, O]`, which each call computes anew."""

    def __init__(self, u: Array, w: Array, kernels: Kernels) -> None:
        self._u, self._w, self._kernels = u, w, kernels
        self._trace = get_opaque_trace_state()
        self._slots: list[pairs.Slot] = []

    def call(self, method: str, x: Array) -> Array:
        """Returns the `AGREEMENT` with a probe, or the `WEIGHTED_SUM` under a factor."""
        half = functools.partial(_run, self._kernels, method)

        def local(batched: tuple[Array, Array], w: Array) -> Array:
            u, x = batched
            may_share = self._may_share_gradient(x)
            u, w, x = vary_alike(u, w, x)
            if not may_share:
                return half(u, w, x)
            takes_factor = method == WEIGHTED_SUM
            return pairs.call_with_slot(half, takes_factor, u, w, x, self._next_slot())

        return on_local_batch(local, 1, (self._u, x.astype(self._u.dtype)), self._w)

    def _may_share_gradient(self, x: Array) -> bool:
        """Returns whether a call on `x` gives just one pair, which is all that a slot can hold."""
        # Inside a transformation that began after `__init__`, such as a loop, it may run often.
        is_same_trace = get_opaque_trace_state() == self._trace
        # If x varies over a mesh axis and the votes do not, each device has a pair of its own.
        of_votes = varying_axes(self._u) | varying_axes(self._w)
        return is_same_trace and varying_axes(x).issubset(of_votes)

    def _next_slot(self) -> pairs.Slot:
        if not self._slots:
            from_pairs = functools.partial(_run, self._kernels, _FROM_PAIRS)
            u, w = vary_alike(self._u, self._w)
            self._slots = pairs.slots(from_pairs, u, w, _CALLS_IN_GROUP)
        return self._slots.pop()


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


@functools.partial(jax.jit, static_argnums=(0, 1))
def _run(kernels: Kernels, method: str, u: Array, w: Array, *args: Any) -> Any:
    """Calls a method of `Halves` with every derivative, on the platform's kernel if it has one."""
    plain = functools.partial(_plain, kernels.precision)
    # The plain branch gets a custom gradient too. JAX's own would save the votes, and since all
    # branches return the same residuals, the kernels' branches would allocate them as well.
    branches = {ANY_PLATFORM: _differentiable(method, plain, plain)}
    for platform, layout in kernels.layouts:
        fast = functools.partial(_on_kernel, layout, kernels.precision)
        branches[platform] = _differentiable(method, fast, plain)
    return platforms.dispatch(branches, u, w, *args)


def _plain(precision: Precision, method: str, u: Array, w: Array, *args: Any) -> Any:
    return getattr(_OnVotes(Inputs(u, w, precision=precision)), method)(*args)


def _differentiable(method: str, fast: Function, plain: Function) -> Function:
    """Returns `fast` bound to `method`, with every derivative.

    Its gradient shares nothing with other calls: it takes a pass of its own for u and w.
    """

    def backward(*args_and_dy: Any) -> tuple[Any, ...]:
        *args, dy = args_and_dy
        if method == _FROM_PAIRS:  # This is a second derivative of the halves.
            _, pull_back = jax.vjp(functools.partial(plain, method), *args)
            return pull_back(dy)
        u, w, x = args
        if method == AGREEMENT:
            transposed, factor, probe = WEIGHTED_SUM, dy, x
        else:
            transposed, factor, probe = AGREEMENT, x, dy
        du, dw, _ = fast(_FROM_PAIRS, u, w, [factor], [probe])
        return du, dw, fast(transposed, u, w, dy)

    function = with_gradient(functools.partial(fast, method), backward)
    return with_every_derivative(function, functools.partial(plain, method))


def _on_kernel(
    layout: Layout, precision: Precision, method: str, u: Array, w: Array, *args: Any
) -> Any:
    def local(u: Array, w: Array, args: Any) -> Any:
        halves = layout.make_passes(Inputs(u, w, precision=precision))
        return getattr(halves, method)(*args)

    out_axes = _GRADIENT_AXES if method == _FROM_PAIRS else 0
    platform = layout.back_end.platform
    return call_sharded(local, (0, None, 0), out_axes, u, w, args, platform=platform)
