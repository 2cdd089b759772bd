"""Turns lowering for the wrong platform into an error of our own wording."""

import functools
from typing import Any, NoReturn

import jax.numpy as jnp
from jax import Array, core, lax
from jax.extend.core import Primitive
from jax.interpreters import mlir


def _refuse(*_: Any, message: str) -> NoReturn:
    raise ValueError(message)


_refusal = Primitive("caps_jax_refusal")
_refusal.def_abstract_eval(lambda message: core.ShapedArray((), jnp.float32))
_refusal.def_impl(_refuse)
mlir.register_lowering(_refusal, _refuse)


def zero_on(platform: str, message: str) -> Array:
    """A zero that traces anywhere, but raises ValueError when lowered for any other platform."""
    refuse = functools.partial(_refusal.bind, message=message)
    return lax.platform_dependent(**{platform: lambda: jnp.float32(0)}, default=refuse)
