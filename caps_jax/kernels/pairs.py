"""Lets several calls of the halves (see halves.py) share one pass for the gradients of u and w.

A pass with many pairs of a factor and a probe costs little more than a pass with one. So each call
takes a slot: two arrays of zeros that seem to depend on u and w. In a gradient, the call leaves its
pair in the slot as that slot's cotangent, and the slots' own gradient is the pass over all pairs.

That is right only while a slot gets one pair, since JAX would add several up. Wherever a
transformation could cause that, the call gives up its slot and takes its gradient by itself.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from caps_jax.jax_utils import vary_like
from caps_jax.kernels.passes import Gradients

Slot = tuple[Array, Array]
Half = Callable[[Array, Array, Array], Array]  # (u, w, x) -> y
FromPairs = Callable[[Array, Array, list[Array], list[Array]], Gradients]


def slots(gradients: FromPairs, u: Array, w: Array, count: int) -> list[Slot]:
    """Returns slots for a factor and a probe. `gradients(u, w, factors, probes)` gives du, dw."""
    (rows, children, _), (_, parents, _, out_dim) = u.shape, w.shape
    shapes = (rows, children, parents), (rows, parents, out_dim)
    zeros = [vary_like(jnp.zeros(shape, u.dtype), u) for shape in shapes]
    arrays = _slots_p.bind(*zeros, u, w, count=count, gradients=gradients)
    return list(zip(arrays[::2], arrays[1::2], strict=True))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def call_with_slot(half: Half, u: Array, w: Array, x: Array, slot: Slot) -> Array:
    """Returns `half(u, w, x)`. Its gradient leaves x and the result's cotangent in the slot.

    If `lax.scan` lifts the slots out of a loop and leaves this call inside, it drops the call's
    rule, and with it the use of the slot.
    """
    return half(u, w, x)


def _call_jvp(half: Half, primals: Any, tangents: Any) -> tuple[Array, Array]:
    (u, w, x, _), (du, dw, dx, dslot) = primals, tangents
    # The result comes from `jax.jvp` even if x is constant, as only that one can be differentiated
    # again within `lax.scan`.
    y, through_x = jax.jvp(functools.partial(half, u, w), (x,), (_as_array(dx, x),))
    terms = [] if isinstance(dx, SymbolicZero) else [through_x]

    def push(u: Array, w: Array, x: Array, du: Array, dw: Array) -> Array:
        return jax.jvp(lambda u, w: half(u, w, x), (u, w), (du, dw))[1]

    if not isinstance(dslot[0], SymbolicZero):
        du, dw = _as_array(du, u), _as_array(dw, w)
        terms.append(_through_votes_p.bind(u, w, x, du, dw, *dslot, push=push))
    return y, functools.reduce(jnp.add, terms)


def _as_array(tangent: Any, primal: Array) -> Array:
    return jnp.zeros_like(primal) if isinstance(tangent, SymbolicZero) else tangent


call_with_slot.defjvp(_call_jvp, symbolic_zeros=True)


def _zeros(factor: Any, probe: Any, *_: Any, count: int, gradients: FromPairs) -> list[Any]:
    return [factor, probe] * count


def _slots_jvp(operands: Any, tangents: Any, **params: Any) -> Any:
    results = _slots_p.bind(*operands, **params)
    if len(operands) > 4:  # In a higher derivative, the calls give up their slots.
        return results, [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results]
    return results, _slots_p.bind(*operands, *map(ad.instantiate_zeros, tangents[2:]), **params)


def _slots_transpose(cotangents: Any, *operands: Any, count: int, gradients: FromPairs) -> Any:
    _, _, u, w, *linear = operands
    filled = [x for x in cotangents if not isinstance(x, ad.Zero)]
    if not filled:
        return [None] * len(operands)
    du, dw, _ = gradients(u, w, filled[::2], filled[1::2])
    results = zip((du, dw), linear, strict=True)
    return [*[None] * 4, *(ct if ad.is_undefined_primal(x) else None for ct, x in results)]


def _slots_batch(operands: Any, axes: Any, *, count: int, gradients: FromPairs) -> Any:
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    batched = [batching.bdim_at_front(*x, size) for x in zip(operands, axes, strict=True)]
    return _slots_p.bind(*batched, count=count, gradients=jax.vmap(gradients)), [0] * 2 * count


# Its operands are zeros like a factor and a probe, u and w, and for the slots' tangents du and dw.
_slots_p = Primitive("caps_jax_slots")
_slots_p.multiple_results = True
_slots_p.def_impl(_zeros)
_slots_p.def_abstract_eval(_zeros)
mlir.register_lowering(_slots_p, lambda _context, *operands, **params: _zeros(*operands, **params))
ad.primitive_jvps[_slots_p] = _slots_jvp
ad.primitive_transposes[_slots_p] = _slots_transpose
batching.primitive_batchers[_slots_p] = _slots_batch


def _through_votes(*operands: Array, push: Callable[..., Array]) -> Array:
    return push(*operands[:5])


def _through_votes_jvp(operands: Any, tangents: Any, *, push: Callable[..., Array]) -> Any:
    return jax.jvp(push, tuple(operands[:5]), tuple(map(ad.instantiate_zeros, tangents[:5])))


def _through_votes_transpose(cotangent: Any, *operands: Any, push: Callable[..., Array]) -> Any:
    pair = [None, None] if isinstance(cotangent, ad.Zero) else [operands[2], cotangent]
    return [*[None] * 5, *pair]


def _through_votes_batch(operands: Any, axes: Any, *, push: Callable[..., Array]) -> Any:
    if axes[5] is None:  # All the mapped calls would share one slot.
        return jax.vmap(push, tuple(axes[:5]))(*operands[:5]), 0
    size = operands[5].shape[axes[5]]
    batched = [batching.bdim_at_front(*x, size) for x in zip(operands, axes, strict=True)]
    return _through_votes_p.bind(*batched, push=jax.vmap(push)), 0


# The part of a call's tangent that comes from u and w. Its operands are u, w, x, du, dw and the
# slot's two tangents. It is evaluated from du and dw, and transposed into the slot.
_through_votes_p = Primitive("caps_jax_through_votes")
_through_votes_p.def_impl(_through_votes)
_through_votes_p.def_abstract_eval(lambda *operands, push: operands[-1])
mlir.register_lowering(_through_votes_p, mlir.lower_fun(_through_votes, multiple_results=False))
ad.primitive_jvps[_through_votes_p] = _through_votes_jvp
ad.primitive_transposes[_through_votes_p] = _through_votes_transpose
batching.primitive_batchers[_through_votes_p] = _through_votes_batch
