"""Passes with an example in each vector lane, by cpp/routing.h and cpp/projected.h."""

import dataclasses
import math
from typing import Any

import chex
import jax.numpy as jnp
from jax import Array

from caps_jax.kernels import forms, native
from caps_jax.kernels.forms import Sizes
from caps_jax.kernels.passes import Recomputing

_MAX_PARTS = 16  # Each has a result of its own in memory.
_MIN_CHILDREN_IN_PART = 64
_ENOUGH_TASKS = 32
_TILE = 16  # kChildTile in cpp/kernels.h, and the most rows in a vector


@dataclasses.dataclass(frozen=True)
class _InLanes(Recomputing):
    u: Array
    w: Array
    leaky: bool

    @property
    def sizes(self) -> Sizes:
        return Sizes.of(self.u.shape, self.w.shape)

    @property
    def row_blocks(self) -> int:
        return max(1, math.ceil(len(self.u) / _TILE))

    def _sums(self, handler: str, probes: list[Array], parts: int, **options: Any) -> Array:
        shape = len(self.u), self.w.shape[1], self.w.shape[3]
        stack = jnp.stack(probes) if probes else jnp.zeros((0, *shape), self.u.dtype)
        return native.add_parts(*self._call(handler, [(parts, *shape)], stack, **options))

    def _gradients(
        self, handler: str, probes: Array, parts: int, **options: Any
    ) -> tuple[Array, Array]:
        du, dws = self._call(handler, [self.u.shape, (parts, *self.w.shape)], probes, **options)
        return du, native.add_parts(dws)

    def _call(
        self, handler: str, shapes: list[tuple[int, ...]], probes: Array, **options: Any
    ) -> list[Array]:
        """The C++ trusts these sizes."""
        chex.assert_shape(probes, (None, len(self.u), self.w.shape[1], self.w.shape[3]))
        return native.call(handler, shapes, self.u, self.w, probes, leaky=self.leaky, **options)


class Streamed(_InLanes):
    """The streamed form."""

    def sums(self, probes: list[Array]) -> Array:
        parts = min(_MAX_PARTS, math.ceil(self.u.shape[1] / _MIN_CHILDREN_IN_PART))
        return self._sums("caps_route_sums", probes, parts)

    def gradients(self, probes: Array, fixed_couplings: bool = False) -> tuple[Array, Array]:
        uses = self.row_blocks * self.sizes.positions
        parts = max(1, min(uses, _MAX_PARTS, _ENOUGH_TASKS // math.ceil(len(self.w) / _TILE)))
        handler = "caps_route_input_grads"
        return self._gradients(handler, probes, parts, fixed_couplings=fixed_couplings)


class Projected(_InLanes):
    """The projected form, for narrow children. A strip is a few types at a span of positions."""

    @property
    def tiles(self) -> int:
        """As by `TypesInLine` in cpp/kernels.h."""
        return math.ceil(len(self.w) / math.ceil(_TILE / self.sizes.in_dim))

    @property
    def spans(self) -> int:
        """Each span pays for the projections again, so it must be long beside O."""
        wanted = _MAX_PARTS // (self.row_blocks * self.tiles)
        return max(1, min(wanted, self.sizes.positions // (4 * self.sizes.out_dim)))

    def sums(self, probes: list[Array]) -> Array:
        parts = min(self.tiles * self.spans, math.ceil(_MAX_PARTS / self.row_blocks))
        return self._sums("caps_projected_sums", probes, parts, spans=self.spans)

    def gradients(self, probes: Array, fixed_couplings: bool = False) -> tuple[Array, Array]:
        parts = min(self.row_blocks * self.spans, math.ceil(_MAX_PARTS / self.tiles))
        options = {"spans": self.spans, "fixed_couplings": fixed_couplings}
        return self._gradients("caps_projected_input_grads", probes, parts, **options)


def filled(kind: type[_InLanes], u: Array, w: Array, leaky: bool) -> Recomputing:
    """Fills the lanes of a small batch with positions: each example becomes several rows."""
    sizes = Sizes.of(u.shape, w.shape)
    (rows, positions, *_), folds = sizes, forms.folds(sizes)
    if folds == 1:
        return kind(u, w, leaky)
    folded = jnp.pad(u, [(0, 0), (0, -positions % folds * len(w)), (0, 0)])
    return _Folded(kind(folded.reshape(rows * folds, -1, u.shape[2]), w, leaky), folds, u.shape[1])


@dataclasses.dataclass(frozen=True)
class _Folded(Recomputing):
    rows: Recomputing
    folds: int
    children: int

    def sums(self, probes: list[Array]) -> Array:
        sums = self.rows.sums([probe.repeat(self.folds, 0) for probe in probes])
        return native.add_parts(sums.reshape(-1, self.folds, *sums.shape[1:]).swapaxes(0, 1))

    def gradients(self, probes: Array, fixed_couplings: bool = False) -> tuple[Array, Array]:
        du, dw = self.rows.gradients(probes.repeat(self.folds, 1), fixed_couplings)
        return du.reshape(probes.shape[1], -1, du.shape[2])[:, : self.children], dw
