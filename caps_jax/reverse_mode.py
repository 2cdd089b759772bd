"""Names the cure when a kernel is asked for more than a first-order reverse-mode gradient.

Both marks are the identity. JAX's own errors speak only of custom_vjp and of FFI calls.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


def _refuse(*_: Any) -> NoReturn:
    raise TypeError(
        "caps_jax's kernels give only first-order reverse-mode gradients: for jvp, jacfwd, hessian "
        'or a gradient of a gradient, pass implementation="xla"'
    )


def _identity(name: str, jvp: Callable[..., Any]) -> Primitive:
    primitive = Primitive(f"caps_jax_{name}")
    primitive.def_abstract_eval(lambda x: x)
    primitive.def_impl(lambda x: x)
    mlir.register_lowering(primitive, lambda _, x: [x])
    batching.defvectorized(primitive)
    ad.defjvp(primitive, jvp)
    return primitive


# Reverse mode transposes a tangent, and forward mode computes it.
_tangent = Primitive("caps_jax_tangent")
_tangent.def_abstract_eval(lambda x: x)
_tangent.def_impl(_refuse)
mlir.register_lowering(_tangent, _refuse)
batching.primitive_batchers[_tangent] = _refuse
ad.deflinear2(_tangent, lambda cotangent, _: [cotangent])

_input = _identity("input", lambda tangent, _: _tangent.bind(tangent))
_operand = _identity("operand", _refuse)


def inputs(tree: Any) -> Any:
    """Marks the arguments of a `custom_vjp`, which has no forward mode."""
    return jax.tree.map(_input.bind, tree)


def operands(tree: Any) -> Any:
    """Marks the arguments of a kernel within its rules, which have no derivative."""
    return jax.tree.map(_operand.bind, tree)
