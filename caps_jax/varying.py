"""Keeps loops and custom gradients well typed under a caller's `jax.shard_map`."""

import jax
from jax import Array, lax


def vary_like(x: Array, *others: Array) -> Array:
    """Marks `x` as differing between devices wherever one of the others does. It costs nothing.

    A loop's carry needs this to keep its type. So does an input of a `custom_vjp`: the mark's own
    gradient is the sum over devices that a replicated weight must get.
    """
    missing = frozenset().union(*map(_axes, others)) - _axes(x)
    return lax.pcast(x, tuple(sorted(missing, key=str)), to="varying") if missing else x


def _axes(x: Array) -> frozenset[str]:
    return jax.typeof(x).manual_axis_type.varying
