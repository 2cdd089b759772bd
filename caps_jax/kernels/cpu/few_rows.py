"""The stored form for a few examples, with a child in each vector lane, by cpp/stored.h."""

import dataclasses
import math

import chex
import jax.numpy as jnp
from jax import Array

from caps_jax.kernels import native
from caps_jax.kernels.passes import Kept, Recomputing

_MAX_PARTS = 16
_TILE = 16  # kChildTile in cpp/kernels.h
_VOTES_IN_PART = 2**18  # Fewer are done before another thread could wake.


@dataclasses.dataclass(frozen=True)
class Stored(Recomputing):
    """Each child has matrices of its own. The first pass keeps the votes."""

    u: Array
    w: Array
    leaky: bool
    votes: Kept = ()

    def first_pass(self) -> tuple[Array, Kept]:
        types, parents, _, out_dim = self.w.shape
        shape = (len(self.u), math.ceil(types / _TILE) * _TILE * parents * out_dim)
        votes = (*native.call("caps_store_votes", [shape], self.u, self.w, self._stack([])),)
        return self.after(votes).sums([]), votes

    def after(self, first: Kept) -> "Stored":
        return dataclasses.replace(self, votes=first)

    def sums(self, probes: list[Array]) -> Array:
        stack = self._stack(probes)
        parts = min(_MAX_PARTS, math.ceil(self.votes[0].shape[1] / _VOTES_IN_PART))
        return native.add_parts(*self._call("caps_stored_sums", [(parts, *stack.shape[1:])], stack))

    def gradients(self, probes: Array, fixed_couplings: bool = False) -> tuple[Array, Array]:
        handler, shapes = "caps_stored_input_grads", [self.u.shape, self.w.shape]
        du, dw = self._call(handler, shapes, probes, fixed_couplings=fixed_couplings)
        return du, dw

    def _stack(self, probes: list[Array]) -> Array:
        none = jnp.zeros((0, len(self.u), self.w.shape[1], self.w.shape[3]), self.u.dtype)
        return jnp.stack(probes) if probes else none

    def _call(
        self, handler: str, shapes: list[tuple[int, ...]], probes: Array, **options: bool
    ) -> list[Array]:
        """The C++ trusts these sizes."""
        chex.assert_shape(probes, (None, len(self.u), self.w.shape[1], self.w.shape[3]))
        arrays = self.u, self.w, probes, *self.votes
        return native.call(handler, shapes, *arrays, leaky=self.leaky, **options)
