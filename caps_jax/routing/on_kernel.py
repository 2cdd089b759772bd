"""The routing loop over a kernel's passes (kernels/passes.py), and its gradient.

The guide is defined in dynamic.py. The gradients of `u` and `w` take one pass for all iterations.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from caps_jax.capsules import Precision
from caps_jax.jax_utils import MAX_UNROLLED, call_sharded, vary_like
from caps_jax.kernels.layout import Layout
from caps_jax.kernels.passes import Gradients, Iteration, Passes, Residuals
from caps_jax.routing.inputs import Operands
from caps_jax.routing.rule import RoutingRule


class _History(NamedTuple):
    """Each iteration's guide and sums, `[iters, B, J, O]`, and the residuals of the passes."""

    guides: Any
    sums: Any
    first: Any  # the first pass's residuals
    later: Any  # a list with the residuals of each later pass


# The batch axes, for `call_sharded`.
_HISTORY_AXES = _History(guides=1, sums=1, first=0, later=0)
_OPERAND_AXES = cast(Any, Operands)(u=0, logits=0, w=None, rule=None)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def last_sums(layout: Layout, precision: Precision, operands: Operands) -> Array:
    """Returns the last iteration's sums `[B, J, O]`. It has only a first gradient."""

    def local(operands: Operands) -> Array:
        passes = operands.passes(layout, precision)
        passes.has_gradient = False
        return _iterate(passes, operands.rule).sums[-1]

    return call_sharded(local, (_OPERAND_AXES,), 0, operands, platform=layout.back_end.platform)


def _forward(layout: Layout, precision: Precision, operands: Operands) -> tuple[Array, Any]:
    def local(operands: Operands) -> _History:
        return _iterate(operands.passes(layout, precision), operands.rule)

    platform = layout.back_end.platform
    history = call_sharded(local, (_OPERAND_AXES,), _HISTORY_AXES, operands, platform=platform)
    return history.sums[-1], (operands, history)


def _backward(layout: Layout, precision: Precision, residuals: Any, ds: Array) -> tuple[Operands]:
    def local(operands: Operands, history: _History, ds: Array) -> Operands:
        passes = operands.passes(layout, precision)
        passes.first = history.first
        (du, dw, dlogits), drule = _iterate_backward(passes, operands.rule, history, ds)
        if dlogits is None and operands.logits is not None:
            dlogits = jnp.zeros_like(operands.logits)
        return Operands(du, dlogits, dw, drule)

    in_axes, platform = (_OPERAND_AXES, _HISTORY_AXES, 0), layout.back_end.platform
    return (call_sharded(local, in_axes, _OPERAND_AXES, *residuals, ds, platform=platform),)


last_sums.defvjp(_forward, _backward)


def _advance(passes: Passes, r: Array, rule: RoutingRule, guide: Array, sums: Array) -> Array:
    """Returns the guide of pass r.

    A kernel's pass 0 has uniform couplings. With initial logits its sums are dropped, and pass 1 is
    the first iteration, whose guide is zero.
    """
    guide = rule.advance(guide, sums)
    return guide if passes.logits is None else jnp.where(r == 1, 0, guide)


def _iterate(passes: Passes, rule: RoutingRule) -> _History:
    count = rule.iters + (passes.logits is not None)
    sums = passes.first_pass()

    def iterate(r: Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
        guides, sums, later = carry
        guide = _advance(passes, r, rule, guides[r - 1], sums[r - 1])
        s, residuals = passes.route_pass(rule.scale_guide(guide))
        return guides.at[r].set(guide), sums.at[r].set(s), [*later[1:], residuals]

    zeros = vary_like(jnp.zeros((count, *sums.shape), sums.dtype), sums)
    placeholder = _zero_residuals(jax.eval_shape(passes.route_pass, sums)[1], sums)
    init = zeros, zeros.at[0].set(sums), [placeholder] * (count - 1)
    guides, sums, later = _loop(iterate, init, count, placeholder)
    return _History(guides, sums, passes.first, later)


def _iterate_backward(
    passes: Passes, rule: RoutingRule, history: _History, ds: Array
) -> tuple[Gradients, RoutingRule]:
    """Returns the gradients of the inputs and the rule, given the gradient of the last sums."""
    guides, sums, forward = history.guides, history.sums, history.later
    count, drule = len(guides), jax.tree.map(jnp.zeros_like, rule)
    if count == 1:
        return passes.input_grads(ds, []), drule
    if rule.stop_gradient:
        last_guide = rule.scale_guide(guides[-1])
        return passes.grads_at_fixed_couplings(forward[-1], last_guide, ds), drule

    def step_back(n: Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
        dsums, dguide, drule, forward, backward = carry
        r = count - n

        def advance(rule: RoutingRule, guide: Array, sums: Array) -> tuple[Array, Array]:
            guide = _advance(passes, r, rule, guide, sums)
            return guide, rule.scale_guide(guide)

        scaled = rule.scale_guide(guides[r])
        dscaled, residuals = passes.guide_grad(forward[-1], scaled, dsums[r])
        pull_back = jax.vjp(advance, rule, guides[r - 1], sums[r - 1])[1]
        drule_step, dguide, ds = pull_back((dguide, dscaled))
        # `forward` is rotated, so that its last item is always the current iteration's.
        queues = [forward[-1], *forward[:-1]], [residuals, *backward[:-1]]
        return dsums.at[r - 1].set(ds), dguide, jax.tree.map(jnp.add, drule, drule_step), *queues

    _, shapes = jax.eval_shape(passes.guide_grad, forward[0], ds, ds)
    placeholder = _zero_residuals(shapes, ds)
    last = jnp.zeros_like(sums).at[-1].set(ds), jnp.zeros_like(ds), drule
    init = *last, forward, [placeholder] * len(forward)
    dsums, _, drule, _, backward = _loop(step_back, init, count, placeholder)
    later = list(map(Iteration, rule.scale_guide(guides[1:]), dsums[1:], forward, backward))
    return passes.input_grads(dsums[0], later), drule


def _loop(body: Callable[..., Any], init: Any, iters: int, residuals: Residuals) -> Any:
    """Runs iterations 1 to `iters - 1`.

    Unrolling avoids copying any residuals in the carry. Without those, it is still faster for a few
    iterations, since a small layer's pass takes no longer than a turn of XLA's loop.
    """
    unroll = bool(residuals) or iters - 1 <= MAX_UNROLLED
    return lax.fori_loop(1, iters, body, init, unroll=unroll) if iters > 1 else init


def _zero_residuals(shapes: Residuals, like: Array) -> Residuals:
    return jax.tree.map(lambda x: vary_like(jnp.zeros(x.shape, x.dtype), like), shapes)
