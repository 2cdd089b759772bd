"""The squash between the "cpu" back end's passes, by cpp/squash.h. XLA's takes a dozen sweeps."""

import jax
from jax import Array

from caps_jax.jax_utils import by_rows
from caps_jax.kernels import native


@jax.custom_vjp
def squash(s: Array) -> Array:
    """`caps_jax.squash` of float32 `[B, J, O]`, with a first-order reverse-mode gradient."""
    return by_rows(_call, 0, 0, s)


def _call(*arrays: Array) -> Array:
    return native.call("caps_squash", [arrays[0].shape], *arrays)[0]


squash.defvjp(lambda s: (squash(s), s), lambda s, dv: (by_rows(_call, 0, 0, s, dv),))
