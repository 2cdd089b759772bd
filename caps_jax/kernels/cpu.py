"""The "cpu" back end's routing passes, which are in cpp/routing.h and cpp/stored.h.

Work is cut into parts by size alone and the parts are added here, so the order of every sum is
fixed, however many threads there are.
"""

import dataclasses
import functools
import math

import chex
import jax
import jax.numpy as jnp
from jax import Array

from caps_jax.capsules import Precision
from caps_jax.kernels import native
from caps_jax.kernels.passes import Passes

_MAX_PARTS = 16  # Each has a result of its own in memory.
_MIN_CHILDREN_IN_PART = 64
_ENOUGH_TASKS = 32
_TILE = 16  # kChildTile in cpp/kernels.h, and the most rows in a vector
_MOST_STORED_ROWS = 6  # Beyond this, streaming is faster even with half-empty vectors.
_STORED_VOTES_IN_PART = 2**18  # Fewer are done before another thread could wake.


def prepare(u: Array, w: Array, leaky: bool, precision: Precision) -> Passes:
    """Products are in float32, whatever the precision."""
    rows, positions = len(u), u.shape[1] // len(w)
    if positions > 1 and 0 < rows < _TILE:
        folds = min(positions, _TILE // math.gcd(rows, _TILE))
        folded = jnp.pad(u, [(0, 0), (0, -positions % folds * len(w)), (0, 0)])
        passes = prepare(folded.reshape(rows * folds, -1, u.shape[2]), w, leaky, precision)
        return _Folded(passes, folds, u.shape[1])
    if 0 < rows <= _MOST_STORED_ROWS:
        shape = (rows, math.ceil(len(w) / _TILE) * _TILE * w.shape[1] * w.shape[3])
        (votes,) = native.call("caps_store_votes", [shape], u, w, _stack([], u, w))
        return _Stored(u, w, votes, leaky)
    return _Streamed(u, w, leaky)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Streamed(Passes):
    """An example in each vector lane."""

    u: Array
    w: Array
    leaky: bool = dataclasses.field(metadata={"static": True})

    def sums(self, probes: list[Array]) -> Array:
        u, w = self.u, self.w
        stack = _stack(probes, u, w)
        parts = min(_MAX_PARTS, math.ceil(u.shape[1] / _MIN_CHILDREN_IN_PART))
        shape = (parts, *stack.shape[1:])
        return _add(*native.call("caps_route_sums", [shape], u, w, stack, leaky=self.leaky))

    def gradients(self, probes: Array, fixed_couplings: bool = False) -> tuple[Array, Array]:
        u, w = self.u, self.w
        uses = math.ceil(len(u) / _TILE) * (u.shape[1] // len(w))
        parts = max(1, min(uses, _MAX_PARTS, _ENOUGH_TASKS // math.ceil(len(w) / _TILE)))
        shapes, probes = [u.shape, (parts, *w.shape)], _checked(probes, u, w)
        options = {"leaky": self.leaky, "fixed_couplings": fixed_couplings}
        du, dws = native.call("caps_route_input_grads", shapes, u, w, probes, **options)
        return du, _add(dws)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Stored(Passes):
    """A child in each lane, for a few rows. Their votes take rows / D of the weights' memory."""

    u: Array
    w: Array
    votes: Array
    leaky: bool = dataclasses.field(metadata={"static": True})

    def sums(self, probes: list[Array]) -> Array:
        stack = _stack(probes, self.u, self.w)
        parts = min(_MAX_PARTS, math.ceil(self.votes.shape[1] / _STORED_VOTES_IN_PART))
        return _add(*self._call("caps_stored_sums", [(parts, *stack.shape[1:])], stack))

    def gradients(self, probes: Array, fixed_couplings: bool = False) -> tuple[Array, Array]:
        shapes = [self.u.shape, self.w.shape]
        du, dw = self._call(
            "caps_stored_input_grads", shapes, probes, fixed_couplings=fixed_couplings
        )
        return du, dw

    def _call(
        self, handler: str, shapes: list[tuple[int, ...]], probes: Array, **options: bool
    ) -> list[Array]:
        probes = _checked(probes, self.u, self.w)
        return native.call(
            handler, shapes, self.u, self.w, probes, self.votes, leaky=self.leaky, **options
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Folded(Passes):
    """Fills the lanes of a small batch with positions: each example becomes several rows."""

    rows: Passes
    folds: int = dataclasses.field(metadata={"static": True})
    children: int = dataclasses.field(metadata={"static": True})

    def sums(self, probes: list[Array]) -> Array:
        sums = self.rows.sums([probe.repeat(self.folds, 0) for probe in probes])
        return _add(sums.reshape(-1, self.folds, *sums.shape[1:]).swapaxes(0, 1))

    def gradients(self, probes: Array, fixed_couplings: bool = False) -> tuple[Array, Array]:
        du, dw = self.rows.gradients(probes.repeat(self.folds, 1), fixed_couplings)
        return du.reshape(probes.shape[1], -1, du.shape[2])[:, : self.children], dw


def _stack(probes: list[Array], u: Array, w: Array) -> Array:
    none = jnp.zeros((0, len(u), w.shape[1], w.shape[3]), u.dtype)
    return _checked(jnp.stack(probes), u, w) if probes else none


def _checked(probes: Array, u: Array, w: Array) -> Array:
    """The C++ trusts these sizes."""
    chex.assert_shape(probes, (None, len(u), w.shape[1], w.shape[3]))
    return probes


def _add(parts: Array) -> Array:
    """Unlike XLA's own reduction, this has a fixed order and is fast over a leading axis."""
    return functools.reduce(jnp.add, parts)
