"""`jax.checkpoint` that also saves memory on a CPU, whose compiler merges the two computations."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array

Function = Callable[[Any, Array], tuple[Array, Any]]


def recomputed(function: Function) -> Function:
    """`function(state, x)`, whose gradient keeps only the arguments. It has no forward mode."""

    def backward(saved: tuple[Any, Array], cotangents: tuple[Array, Any]) -> Any:
        state, x = saved
        # XLA keeps a product with 0. So it sees another input, which is not known before now.
        late = x + (0 * cotangents[0]).sum().astype(x.dtype)
        return jax.vjp(function, state, late)[1](cotangents)

    wrapped = jax.custom_vjp(function)
    wrapped.defvjp(lambda *arguments: (function(*arguments), arguments), backward)
    return wrapped
