"""Gives a function that has only a fast gradient every other derivative too.

A `custom_vjp` has no forward mode, and a kernel inside it cannot be differentiated again. So two
primitives stand around it. One gives the kernel's results the derivatives of plain JAX. The other
is the tangent, which plain JAX evaluates and the kernel transposes, since JAX computes a gradient
by transposing a tangent. A `custom_jvp` cannot be the first, as `lax.scan` may drop its rule.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

Function = Callable[..., Any]  # Its arguments and results are pytrees of float arrays.
StatefulFn = Callable[[Any, Array], tuple[Array, Any]]  # (state, x) -> (y, new state)


def with_every_derivative(fast: Function, plain: Function) -> Function:
    """Returns a function whose values and first gradients are computed by `fast`.

    Forward mode and higher orders differentiate `plain`, which must be the same function, written
    in standard operations. It is traced only if they are asked for. Neither may capture a tracer.
    """

    @jax.custom_jvp
    def function(*args: Any) -> Any:
        return fast(*args)

    @function.defjvp
    def jvp(args: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
        result, pull_back = jax.vjp(fast, *lax.stop_gradient(args))
        known, known_tree = jax.tree.flatten((args, pull_back))
        (linear, in_tree), (like, out_tree) = map(jax.tree.flatten, (tangents, result))

        def push(known: list[Array], tangents: list[Array]) -> list[Array]:
            args, _ = jax.tree.unflatten(known_tree, known)
            return jax.tree.leaves(jax.jvp(plain, args, jax.tree.unflatten(in_tree, tangents))[1])

        def pull(known: list[Array], cotangents: list[Array]) -> list[Array]:
            args, pull_back = jax.tree.unflatten(known_tree, known)
            given = jax.tree.unflatten(out_tree, cotangents)
            gradients = lax.stop_gradient(pull_back)(lax.stop_gradient(given))
            return jax.tree.leaves(_as_result_of(plain_gradients, gradients, args, given))

        counts = len(like), len(known)
        tangent = _tangent_p.bind(*like, *known, *linear, counts=counts, push=push, pull=pull)
        return _as_result_of(plain, result, *args), jax.tree.unflatten(out_tree, tangent)

    def plain_gradients(args: tuple[Any, ...], cotangents: Any) -> Any:
        return jax.vjp(plain, *args)[1](cotangents)

    return function


def with_gradient(function: Function, backward: Function) -> Function:
    """Gives `function` a first gradient, `backward(*args, dy)`, that saves only the arguments."""
    wrapped = jax.custom_vjp(function)
    wrapped.defvjp(lambda *args: (wrapped(*args), args), lambda args, dy: backward(*args, dy))
    return wrapped


def rematerialize(function: StatefulFn) -> StatefulFn:
    """Wraps `function(state, x)` so that its gradient saves only the arguments.

    The backward pass runs the function again. On a CPU, XLA would undo `jax.checkpoint`.
    """

    def backward(state: Any, x: Array, cotangents: tuple[Array, Any]) -> Any:
        # XLA does not simplify a product with 0, so it cannot merge this call with the forward one.
        delayed_x = x + (0 * cotangents[0]).sum().astype(x.dtype)
        return jax.vjp(function, state, delayed_x)[1](cotangents)

    return with_every_derivative(with_gradient(function, backward), function)


def _as_result_of(function: Function, result: Any, *args: Any) -> Any:
    """Returns `result`, which equals `function(*args)`, and gives it that call's derivatives."""
    (results, out_tree), (leaves, in_tree) = map(jax.tree.flatten, (result, args))

    def flat(*leaves: Array) -> list[Array]:
        return jax.tree.leaves(function(*jax.tree.unflatten(in_tree, leaves)))

    outputs = _result_p.bind(*results, *leaves, count=len(results), function=flat)
    return jax.tree.unflatten(out_tree, outputs)


def _result_jvp(operands: Any, tangents: Any, *, count: int, function: Function) -> Any:
    given = tuple(map(ad.instantiate_zeros, tangents[count:]))
    _, result_tangents = jax.jvp(function, tuple(operands[count:]), given)
    return _result_p.bind(*operands, count=count, function=function), result_tangents


def _result_batch(operands: Any, axes: Any, *, count: int, function: Function) -> Any:
    size = batch_size(operands, axes)
    results = batch_first(operands[:count], axes[:count], size)
    mapped = jax.vmap(function, tuple(axes[count:]), axis_size=size)
    return _result_p.bind(*results, *operands[count:], count=count, function=mapped), [0] * count


# Its operands are `count` results, and then the arguments of the function that would give them.
_result_p = Primitive("caps_jax_result")
_result_p.multiple_results = True
_result_p.def_impl(lambda *operands, count, **_: operands[:count])
_result_p.def_abstract_eval(lambda *operands, count, **_: operands[:count])
mlir.register_lowering(_result_p, lambda _context, *operands, count, **_: operands[:count])
ad.primitive_jvps[_result_p] = _result_jvp
batching.primitive_batchers[_result_p] = _result_batch


def _split(operands: Any, counts: tuple[int, int]) -> tuple[list[Any], list[Any], list[Any]]:
    items, end = [*operands], sum(counts)
    return items[: counts[0]], items[counts[0] : end], items[end:]


def _tangent(*operands: Array, counts: tuple[int, int], push: Function, pull: Function) -> Any:
    return push(*_split(operands, counts)[1:])


def _tangent_jvp(operands: Any, tangents: Any, **params: Any) -> Any:
    given = tuple(map(ad.instantiate_zeros, tangents))
    return jax.jvp(functools.partial(_tangent, **params), tuple(operands), given)


def _tangent_transpose(
    cotangents: Any, *operands: Any, counts: tuple[int, int], push: Function, pull: Function
) -> list[Array | None]:
    _, known, linear = _split(operands, counts)
    pairs = zip(pull(known, [*map(ad.instantiate_zeros, cotangents)]), linear, strict=True)
    return [*[None] * sum(counts), *(ct if ad.is_undefined_primal(x) else None for ct, x in pairs)]


def _tangent_batch(
    operands: Any, axes: Any, *, counts: tuple[int, int], push: Function, pull: Function
) -> Any:
    parts = zip(_split(operands, counts), _split(axes, counts), strict=True)
    first, (known, known_axes), last = parts
    like, linear = (batch_first(*x, batch_size(operands, axes)) for x in (first, last))
    push, pull = (jax.vmap(f, (known_axes, 0)) for f in (push, pull))
    outputs = _tangent_p.bind(*like, *known, *linear, counts=counts, push=push, pull=pull)
    return outputs, [0] * len(like)


# It computes `push(known, linear)`, which is linear in the second list, and `pull` transposes that.
# Its operands are arrays that are like its results, then `known` and then `linear`.
_tangent_p = Primitive("caps_jax_tangent")
_tangent_p.multiple_results = True
_tangent_p.def_impl(_tangent)
_tangent_p.def_abstract_eval(lambda *operands, counts, **_: operands[: counts[0]])
mlir.register_lowering(_tangent_p, mlir.lower_fun(_tangent))
ad.primitive_jvps[_tangent_p] = _tangent_jvp
ad.primitive_transposes[_tangent_p] = _tangent_transpose
batching.primitive_batchers[_tangent_p] = _tangent_batch


def batch_size(operands: Sequence[Array], axes: Sequence[int | None]) -> int:
    return next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)


def batch_first(operands: Sequence[Array], axes: Sequence[int | None], size: int) -> list[Array]:
    return [batching.bdim_at_front(x, axis, size) for x, axis in zip(operands, axes, strict=True)]
