"""Runs the code that belongs to the platform for which a program is lowered."""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import jax.numpy as jnp
from jax import Array, core, lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from caps_jax.kernels.layout import ANY_PLATFORM
from caps_jax.kernels.table import wrong_platform


def dispatch(branches: dict[str, Callable[..., Any]], *args: Any) -> Any:
    """Calls the branch of the platform that the program is lowered for."""
    if branches.keys() == {ANY_PLATFORM}:
        return branches[ANY_PLATFORM](*args)
    return lax.platform_dependent(*args, **branches)


def zero_or_raise(platform: str, implementation: str) -> Array:
    """Returns a zero that raises ValueError when it is lowered for any other platform."""
    fail = partial(_raise_p.bind, implementation=implementation)
    return lax.platform_dependent(**{platform: lambda: jnp.float32(0)}, default=fail)


def _raise(*_: Any, implementation: str) -> NoReturn:
    raise wrong_platform(implementation)


_raise_p = Primitive("caps_jax_refusal")
_raise_p.def_abstract_eval(lambda implementation: core.ShapedArray((), jnp.float32))
_raise_p.def_impl(_raise)
mlir.register_lowering(_raise_p, _raise)
