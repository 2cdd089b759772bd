"""Lets several calls of the halves (see halves.py) share one pass for the gradients of u and w.

A pass with many pairs of a factor and a probe costs little more than a pass with one. So each call
takes a slot: arrays of zeros that seem to depend on u and w. In a gradient, the call leaves its
pair in the slot as that slot's cotangent, and the slots' own gradient is the pass over all pairs.

JAX computes a gradient by transposing a tangent, so this takes two primitives. `_slots_p` makes the
slots, and its transpose is the shared pass. `_through_votes_p` is the part of a call's tangent that
comes from u and w, and its transpose puts the pair in the slot.

Sharing is right only while a slot gets one pair, since JAX would add several up. Under `vmap` and
`lax.scan`, which could cause that, a call gives up its slot and takes its gradient by itself. A
slot also counts its pairs, so that any other cause gives NaN and not a wrong gradient.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, partial_eval

from caps_jax.derivatives import Function, batch_first, batch_size
from caps_jax.jax_utils import vary_like

_SLOTS_OPERANDS = 4  # `_slots_p` takes zeros like a factor, zeros like a probe, u and w.
_PUSH_OPERANDS = 5  # `push` takes u, w, x, du and dw.


class Slot(NamedTuple):
    """Zeros. The cotangents of `factor` and `probe` are a call's pair, and `uses` counts pairs."""

    factor: Any  # [B, I, J]
    probe: Any  # [B, J, O]
    uses: Any  # [B, J, O]


def slots(from_pairs: Function, u: Array, w: Array, count: int) -> list[Slot]:
    """Returns empty slots. `from_pairs(u, w, factors, probes)` must give the `Gradients`."""
    rows, children, _ = u.shape
    _, parents, _, out_dim = w.shape
    factor = vary_like(jnp.zeros((rows, children, parents), u.dtype), u)
    probe = vary_like(jnp.zeros((rows, parents, out_dim), u.dtype), u)
    return _as_slots(_slots_p.bind(factor, probe, u, w, count=count, from_pairs=from_pairs))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def call_with_slot(
    half: Function, takes_factor: bool, u: Array, w: Array, x: Array, slot: Slot
) -> Array:
    """Returns `half(u, w, x)`, where x is a factor if it `takes_factor`, and else a probe."""
    return half(u, w, x)


def _call_jvp(half: Function, takes_factor: bool, primals: Any, tangents: Any) -> Any:
    u, w, x, _ = primals
    du, dw, dx, dslot = tangents

    def push(u: Array, w: Array, x: Array, du: Array, dw: Array) -> Array:
        """Returns the part of the result's tangent that comes from u and w."""
        return jax.jvp(lambda u, w: half(u, w, x), (u, w), (du, dw))[1]

    # y comes from `jax.jvp` even if x is constant. A direct call would leave its higher derivatives
    # to a `custom_jvp`, whose rule `lax.scan` may drop (see derivatives.py).
    y, through_x = jax.jvp(functools.partial(half, u, w), (x,), (_as_array(dx, x),))
    terms = [] if isinstance(dx, SymbolicZero) else [through_x]
    operands = u, w, x, _as_array(du, u), _as_array(dw, w)
    has_slot = not isinstance(dslot.uses, SymbolicZero)  # A slot that was given up has no tangent.
    if has_slot:
        terms.append(_through_votes_p.bind(*operands, *dslot, push=push, takes_factor=takes_factor))
    elif not isinstance(du, SymbolicZero) or not isinstance(dw, SymbolicZero):
        terms.append(push(*operands))
    return y, functools.reduce(jnp.add, terms)


call_with_slot.defjvp(_call_jvp, symbolic_zeros=True)


def _as_array(tangent: Any, primal: Array) -> Array:
    return jnp.zeros_like(primal) if isinstance(tangent, SymbolicZero) else tangent


def _as_slots(arrays: Sequence[Any]) -> list[Slot]:
    return [Slot(*arrays[n : n + 3]) for n in range(0, len(arrays), 3)]


def _zeros(factor: Any, probe: Any, *_: Any, count: int, from_pairs: Function) -> list[Any]:
    return [*Slot(factor, probe, uses=probe)] * count


def _has_tangents(operands: Sequence[Any]) -> bool:
    """Returns whether du and dw follow the operands, so that the results are slots' tangents."""
    return len(operands) > _SLOTS_OPERANDS


def _slots_jvp(operands: Any, tangents: Any, **params: Any) -> Any:
    results = _slots_p.bind(*operands, **params)
    if _has_tangents(operands):  # In a higher derivative, the calls give up their slots.
        return results, [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results]
    du, dw = map(ad.instantiate_zeros, tangents[2:])
    return results, _slots_p.bind(*operands, du, dw, **params)


def _slots_transpose(cotangents: Any, *operands: Any, count: int, from_pairs: Function) -> Any:
    filled = [slot for slot in _as_slots(cotangents) if not isinstance(slot.uses, ad.Zero)]
    if not filled:
        return [None] * len(operands)
    _, _, u, w, du, dw = operands
    factors = [slot.factor for slot in filled]
    probes = [jnp.where(slot.uses > 1, jnp.nan, slot.probe) for slot in filled]
    u_grad, w_grad, _ = from_pairs(u, w, factors, probes)
    return [None] * _SLOTS_OPERANDS + [
        u_grad if ad.is_undefined_primal(du) else None,
        w_grad if ad.is_undefined_primal(dw) else None,
    ]


def _slots_batch(operands: Any, axes: Any, *, count: int, from_pairs: Function) -> Any:
    batched = batch_first(operands, axes, batch_size(operands, axes))
    results = _slots_p.bind(*batched, count=count, from_pairs=jax.vmap(from_pairs))
    return results, [0] * len(results)


def _slots_partial_eval(trace: Any, *operands: Any, **params: Any) -> Any:
    """Gives the slots up, by returning zeros that do not depend on u and w.

    `lax.scan` uses partial evaluation to lift what is constant out of its loop. All iterations
    would then share the slots that it lifts.
    """
    if _has_tangents(operands):
        return trace.default_process_primitive(_slots_p, operands, params)
    return _zeros(*operands, **params)


# It returns the arrays of `count` slots or, if du and dw follow its operands, their tangents.
_slots_p = Primitive("caps_jax_slots")
_slots_p.multiple_results = True
_slots_p.def_impl(_zeros)
_slots_p.def_abstract_eval(_zeros)
mlir.register_lowering(_slots_p, lambda _context, *operands, **params: _zeros(*operands, **params))
ad.primitive_jvps[_slots_p] = _slots_jvp
ad.primitive_transposes[_slots_p] = _slots_transpose
batching.primitive_batchers[_slots_p] = _slots_batch
partial_eval.custom_partial_eval_rules[_slots_p] = _slots_partial_eval


def _through_votes(*operands: Array, push: Function, takes_factor: bool) -> Array:
    return push(*operands[:_PUSH_OPERANDS])


def _through_votes_shape(*operands: Any, push: Function, takes_factor: bool) -> Any:
    slot = Slot(*operands[_PUSH_OPERANDS:])
    return slot.probe if takes_factor else slot.factor


def _through_votes_jvp(operands: Any, tangents: Any, *, push: Function, takes_factor: bool) -> Any:
    push_tangents = tuple(map(ad.instantiate_zeros, tangents[:_PUSH_OPERANDS]))
    return jax.jvp(push, tuple(operands[:_PUSH_OPERANDS]), push_tangents)


def _through_votes_transpose(dy: Any, *operands: Any, push: Function, takes_factor: bool) -> Any:
    if isinstance(dy, ad.Zero):
        return [None] * len(operands)
    _, _, x, *_ = operands
    factor, probe = (x, dy) if takes_factor else (dy, x)
    filled = Slot(factor, probe, uses=jnp.ones_like(probe))
    return [None] * _PUSH_OPERANDS + list(filled)


def _through_votes_batch(operands: Any, axes: Any, *, push: Function, takes_factor: bool) -> Any:
    slot_axes = Slot(*axes[_PUSH_OPERANDS:])
    if slot_axes.uses is None:  # All the mapped calls would share one slot, so they give it up.
        mapped_push = jax.vmap(push, tuple(axes[:_PUSH_OPERANDS]))
        return mapped_push(*operands[:_PUSH_OPERANDS]), 0
    batched = batch_first(operands, axes, batch_size(operands, axes))
    return _through_votes_p.bind(*batched, push=jax.vmap(push), takes_factor=takes_factor), 0


# Its operands are the arguments of `push`, which evaluates it, and then the slot's tangent. The
# value ignores the slot's tangent, and the transpose gives a cotangent to nothing else.
_through_votes_p = Primitive("caps_jax_through_votes")
_through_votes_p.def_impl(_through_votes)
_through_votes_p.def_abstract_eval(_through_votes_shape)
mlir.register_lowering(_through_votes_p, mlir.lower_fun(_through_votes, multiple_results=False))
ad.primitive_jvps[_through_votes_p] = _through_votes_jvp
ad.primitive_transposes[_through_votes_p] = _through_votes_transpose
batching.primitive_batchers[_through_votes_p] = _through_votes_batch
