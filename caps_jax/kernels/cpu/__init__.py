"""The "cpu" back end's routing passes (see kernels/passes.py) and squash, all in float32.

Work is split into parts by the sizes alone, and the parts are added in JAX. So the order of every
sum is fixed, however many threads there are.
"""

from collections.abc import Callable

import jax
from jax import Array

from caps_jax.capsules import Precision
from caps_jax.jax_utils import call_sharded
from caps_jax.kernels import forms, native
from caps_jax.kernels.cpu import attention, lanes
from caps_jax.kernels.passes import Passes


def _streamed(u: Array, w: Array, sizes: forms.Sizes, leaky: bool, precision: Precision) -> Passes:
    return lanes.fold_batch(lanes.Streamed, u, w, leaky)


def _stored(u: Array, w: Array, sizes: forms.Sizes, leaky: bool, precision: Precision) -> Passes:
    return (lanes.Stored if forms.has_few_rows(sizes) else attention.Stored)(u, w, leaky)


def _projected(u: Array, w: Array, sizes: forms.Sizes, leaky: bool, precision: Precision) -> Passes:
    if forms.is_narrow(sizes):
        return lanes.fold_batch(lanes.Projected, u, w, leaky)
    return attention.Projected(u, w, leaky)


FORMS: dict[str, Callable[..., Passes]] = {
    "streamed": _streamed,
    "stored": _stored,
    "projected": _projected,
}


@jax.custom_vjp
def squash(s: Array) -> Array:
    """Like `caps_jax.squash` for float32 `[B, J, O]`, with only a first-order reverse mode.

    It runs between the passes, in cpp/squash.h. XLA's squash takes a dozen sweeps.
    """
    return call_sharded(_squash, 0, 0, s)


def _squash(*arrays: Array) -> Array:
    return native.call("caps_squash", [arrays[0].shape], *arrays)[0]


squash.defvjp(lambda s: (squash(s), s), lambda s, dv: (call_sharded(_squash, 0, 0, s, dv),))
