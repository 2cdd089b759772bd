"""The "cpu" back end's routing passes, which are in cpp/routing.h.

`u` is `[B, I, D]`, `w` is `[T, J, D, O]`, and guides and sums are `[B, J, O]`, all in float32.
Work is cut into parts by size alone and the parts are added here, so the order of every sum is
fixed, however many threads there are.
"""

import functools
import math

import jax.numpy as jnp
from jax import Array

from caps_jax.kernels import native

_MAX_PARTS = 16  # Each has a result of its own in memory.
_MIN_CHILDREN_IN_PART = 64
_ENOUGH_TASKS = 32
_TILE = 16  # About as many rows, or child types, as one task takes.


def route_pass(u: Array, w: Array, guide: Array | None, *, leaky: bool) -> Array:
    """The sums of the votes, coupled by their agreement with the guide; uniformly without one."""
    probes = jnp.zeros((0, len(u), w.shape[1], w.shape[3])) if guide is None else guide[None]
    return _sums(u, w, probes.astype(u.dtype), leaky)


def guide_grad(u: Array, w: Array, guide: Array, ds: Array, *, leaky: bool) -> Array:
    """The gradient of a pass's guide, given that of its sums."""
    return _sums(u, w, jnp.stack([guide, ds]), leaky)


def input_grads(
    u: Array, w: Array, guides: Array, dss: Array, *, leaky: bool
) -> tuple[Array, Array]:
    """The gradients of `u` and `w` over all passes, given `[iters, B, J, O]` guides and ds."""
    # Pairs of (guide, ds), last iteration first, without the first iteration's zero guide.
    pairs = jnp.stack([guides, dss], 1)[:0:-1].reshape(2 * len(dss) - 2, *dss.shape[1:])
    probes = jnp.concatenate([pairs, dss[:1]])
    uses = math.ceil(len(u) / _TILE) * (u.shape[1] // len(w))
    parts = max(1, min(uses, _MAX_PARTS, _ENOUGH_TASKS // math.ceil(len(w) / _TILE)))
    shapes = [u.shape, (parts, *w.shape)]
    du, dws = native.call("caps_route_input_grads", shapes, u, w, probes, leaky=leaky)
    return du, _add(dws)


def _sums(u: Array, w: Array, probes: Array, leaky: bool) -> Array:
    parts = min(_MAX_PARTS, math.ceil(u.shape[1] / _MIN_CHILDREN_IN_PART))
    shape = (parts, *probes.shape[1:])
    return _add(*native.call("caps_route_sums", [shape], u, w, probes, leaky=leaky))


def _add(parts: Array) -> Array:
    """Unlike XLA's own reduction, this has a fixed order and is fast over a leading axis."""
    return functools.reduce(jnp.add, parts)
