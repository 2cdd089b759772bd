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

_Records = list[Array] | Array  # An array from each turn of a `_Loop`.


class _History(NamedTuple):
    """Each pass's guide and sums, `[passes, B, J, O]`, and what it saves for the gradient."""

    guides: Any
    sums: Any
    first: Any  # the first pass's residuals
    later: Any  # a list with the residuals of each later pass


# The batch axes, for `call_sharded`.
_HISTORY_AXES = _History(guides=1, sums=1, first=0, later=0)
_OPERAND_AXES = cast(Any, Operands)(u=0, logits=0, w=None, rule=None)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def last_sums(layout: Layout, precision: Precision, operands: Operands) -> Array:
    """Returns the last iteration's sums `[B, J, O]`.

    It has only a first gradient. fused.py takes the other derivatives from "xla".
    """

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
    count = rule.iters + (passes.logits is not None)  # of passes: see `_advance`
    s = passes.first_pass()
    placeholder = _zero_residuals(jax.eval_shape(passes.route_pass, s)[1], s)
    loop = _Loop.of(count, placeholder)

    def iterate(r: Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
        guide, s, guides, sums, later = carry
        guide = _advance(passes, r, rule, guide, s)
        s, residuals = passes.route_pass(rule.scale_guide(guide))
        guides, sums = loop.record(guides, r, guide), loop.record(sums, r, s)
        return guide, s, guides, sums, [*later[1:], residuals]

    guide = jnp.zeros_like(s)
    init = guide, s, loop.start(guide), loop.start(s), [placeholder] * (count - 1)
    _, _, guides, sums, later = loop.run(iterate, init)
    return _History(jnp.asarray(guides), jnp.asarray(sums), passes.first, later)


def _iterate_backward(
    passes: Passes, rule: RoutingRule, history: _History, ds: Array
) -> tuple[Gradients, RoutingRule]:
    """Returns the gradients of the inputs and the rule, given the gradient of the last sums."""
    guides, sums, saved = history.guides, history.sums, history.later
    count, drule = len(guides), jax.tree.map(jnp.zeros_like, rule)
    if count == 1:
        return passes.input_grads(ds, []), drule
    if rule.stop_gradient:
        last_guide = rule.scale_guide(guides[-1])
        return passes.grads_at_fixed_couplings(saved[-1], last_guide, ds), drule

    _, shapes = jax.eval_shape(passes.guide_grad, saved[0], ds, ds)
    placeholder = _zero_residuals(shapes, ds)
    loop = _Loop.of(count, placeholder)

    def step_back(n: Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
        ds, dguide, drule, dsums, saved, dsaved = carry
        r = count - n  # Turn n undoes pass r, from the last down to pass 1.

        def advance(rule: RoutingRule, guide: Array, sums: Array) -> tuple[Array, Array]:
            guide = _advance(passes, r, rule, guide, sums)
            return guide, rule.scale_guide(guide)

        dscaled, residuals = passes.guide_grad(saved[-1], rule.scale_guide(guides[r]), ds)
        pull_back = jax.vjp(advance, rule, guides[r - 1], sums[r - 1])[1]
        drule_step, dguide, ds = pull_back((dguide, dscaled))
        drule = jax.tree.map(jnp.add, drule, drule_step)
        # `saved` is rotated, so that its last item is always the current pass's. `dsaved` gathers
        # the residuals of the passes' gradients.
        queues = [saved[-1], *saved[:-1]], [residuals, *dsaved[:-1]]
        return ds, dguide, drule, loop.record(dsums, n, ds), *queues

    init = ds, jnp.zeros_like(ds), drule, loop.start(ds), saved, [placeholder] * len(saved)
    _, _, drule, dsums, _, dsaved = loop.run(step_back, init)
    ds_first, *ds_later = reversed(list(dsums))
    later = list(map(Iteration, rule.scale_guide(guides[1:]), ds_later, saved, dsaved))
    return passes.input_grads(ds_first, later), drule


class _Loop(NamedTuple):
    """A loop over turns 1 to `turns - 1`, which can record an array from each turn."""

    turns: int
    unrolled: bool

    @classmethod
    def of(cls, turns: int, residuals: Residuals) -> "_Loop":
        """Returns the loop for passes that leave these residuals.

        Unrolling avoids copying residuals in the carry. Without any, it is still faster for a few
        turns, since a small layer's pass takes no longer than a turn of XLA's loop.
        """
        return cls(turns, unrolled=bool(residuals) or turns - 1 <= MAX_UNROLLED)

    def run(self, body: Callable[..., Any], init: Any) -> Any:
        if self.turns == 1:
            return init
        return lax.fori_loop(1, self.turns, body, init, unroll=self.unrolled)

    def start(self, x: Array) -> _Records:
        """Returns records that hold `x` for turn 0."""
        return [x] * self.turns if self.unrolled else jnp.broadcast_to(x, (self.turns, *x.shape))

    def record(self, records: _Records, turn: Array, x: Array) -> _Records:
        """Adds a turn's `x`. The records are in order only once the loop has ended.

        An unrolled loop shifts a list, which costs nothing, where each update of an array would be
        a call of its own. In a real loop, a shift would copy every record in every turn.
        """
        return [*records[1:], x] if isinstance(records, list) else records.at[turn].set(x)


def _zero_residuals(shapes: Residuals, like: Array) -> Residuals:
    return jax.tree.map(lambda x: vary_like(jnp.zeros(x.shape, x.dtype), like), shapes)
