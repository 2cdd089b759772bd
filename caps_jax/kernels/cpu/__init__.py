"""The "cpu" back end's routing passes (see kernels/passes.py) and squash, all in float32.

Work is split into parts by the sizes alone, and the parts are added in JAX. So the order of every
sum is fixed, however many threads there are.
"""

import functools
from collections.abc import Callable

import jax
from jax import Array

from caps_jax.capsules import Precision
from caps_jax.jax_utils import call_sharded
from caps_jax.kernels import forms, native
from caps_jax.kernels.cpu import attention, lanes
from caps_jax.kernels.passes import Passes


def make_passes(
    form: str,
    u: Array,
    w: Array,
    logits: Array | None,
    sizes: forms.Sizes,
    leaky: bool,
    precision: Precision,
) -> Passes:
    """Returns a form's passes, in the layout that suits the sizes.

    Initial logits are as large as the couplings, so only the layouts that save those take them.
    """
    if form == "stored":
        has_few_rows = forms.has_few_rows(sizes) and logits is None
        return lanes.Stored(u, w, leaky) if has_few_rows else attention.Stored(u, w, leaky, logits)
    if form == "projected":
        if forms.is_narrow(sizes) and logits is None:
            return lanes.fold_batch(lanes.Projected, u, w, leaky)
        return attention.Projected(u, w, leaky, logits)
    if form == "streamed" and logits is None:
        return lanes.fold_batch(lanes.Streamed, u, w, leaky)
    return lanes.Cached(u, w, leaky, logits=logits)


FORMS: dict[str, Callable[..., Passes]] = {
    form: functools.partial(make_passes, form) for form in (*forms.FORMS, "cached")
}


@jax.custom_vjp
def squash(s: Array) -> Array:
    """Like `caps_jax.squash` for float32 `[B, J, O]`, but it has only a first gradient.

    It runs between the passes, in cpp/squash.h. XLA's squash takes a dozen sweeps.
    """
    return call_sharded(_squash, 0, 0, s)


def _squash(*arrays: Array) -> Array:
    return native.call("caps_squash", [arrays[0].shape], *arrays)[0]


squash.defvjp(lambda s: (squash(s), s), lambda s, dv: (call_sharded(_squash, 0, 0, s, dv),))
