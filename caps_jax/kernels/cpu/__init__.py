"""The "cpu" back end's routing passes. Products are in float32, whatever the precision.

Work is cut into parts by size alone and the parts are added in JAX, so the order of every sum is
fixed, however many threads there are.
"""

from collections.abc import Callable

from jax import Array

from caps_jax.capsules import Precision
from caps_jax.kernels import forms
from caps_jax.kernels.cpu import attention, few_rows, lanes
from caps_jax.kernels.passes import Passes


def _streamed(u: Array, w: Array, sizes: forms.Sizes, leaky: bool, precision: Precision) -> Passes:
    return lanes.filled(lanes.Streamed, u, w, leaky)


def _stored(u: Array, w: Array, sizes: forms.Sizes, leaky: bool, precision: Precision) -> Passes:
    return (few_rows.Stored if forms.has_few_rows(sizes) else attention.Stored)(u, w, leaky)


def _projected(u: Array, w: Array, sizes: forms.Sizes, leaky: bool, precision: Precision) -> Passes:
    if forms.is_narrow(sizes):
        return lanes.filled(lanes.Projected, u, w, leaky)
    return attention.Projected(u, w, leaky)


FORMS: dict[str, Callable[..., Passes]] = {
    "streamed": _streamed,
    "stored": _stored,
    "projected": _projected,
}
