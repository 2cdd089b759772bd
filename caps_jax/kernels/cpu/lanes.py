"""Routing passes with an example, or in a very small batch a child, in each SIMD lane."""

import dataclasses
import math
from typing import Any

import chex
import jax.numpy as jnp
from jax import Array

from caps_jax.kernels import forms, native
from caps_jax.kernels.forms import Sizes
from caps_jax.kernels.passes import RecomputingPasses, Residuals

_MAX_PARTS = 16  # Each part of the work writes its own copy of the result.
_MIN_CHILDREN_IN_PART = 64
_VOTES_IN_PART = 2**18  # A smaller part would finish before another thread could wake.
_TARGET_TASKS = 32
_TILE = 16  # kChildTile in cpp/kernels.h, and the lanes in the widest vector


@dataclasses.dataclass(frozen=True)
class _LanePasses(RecomputingPasses):
    u: Array
    w: Array
    leaky: bool
    votes: Residuals = ()  # Only the stored form has any.

    @property
    def sizes(self) -> Sizes:
        return Sizes.from_shapes(self.u.shape, self.w.shape)

    @property
    def row_blocks(self) -> int:
        return max(1, math.ceil(len(self.u) / _TILE))

    def _stack(self, probes: list[Array]) -> Array:
        shape = len(self.u), self.w.shape[1], self.w.shape[3]
        return jnp.stack(probes) if probes else jnp.zeros((0, *shape), self.u.dtype)

    def _sums(self, handler: str, probes: list[Array], parts: int, **options: Any) -> Array:
        stack = self._stack(probes)
        return native.add_parts(*self._call(handler, [(parts, *stack.shape[1:])], stack, **options))

    def _gradients(
        self, handler: str, probes: Array, parts: int, **options: Any
    ) -> tuple[Array, Array]:
        du, dws = self._call(handler, [self.u.shape, (parts, *self.w.shape)], probes, **options)
        return du, native.add_parts(dws)

    def _call(
        self, handler: str, shapes: list[tuple[int, ...]], probes: Array, **options: Any
    ) -> list[Array]:
        """Checks the probes' shape, which the C++ does not, and calls a handler."""
        chex.assert_shape(probes, (None, len(self.u), self.w.shape[1], self.w.shape[3]))
        arrays = self.u, self.w, probes, *self.votes
        return native.call(handler, shapes, *arrays, leaky=self.leaky, **options)


class Streamed(_LanePasses):
    """The streamed form (cpp/routing.h), which recomputes the votes in each pass."""

    def sums(self, probes: list[Array]) -> Array:
        parts = min(_MAX_PARTS, math.ceil(self.u.shape[1] / _MIN_CHILDREN_IN_PART))
        return self._sums("caps_route_sums", probes, parts)

    def gradients(self, probes: Array, fixed_couplings: bool = False) -> tuple[Array, Array]:
        uses = self.row_blocks * self.sizes.positions
        parts = max(1, min(uses, _MAX_PARTS, _TARGET_TASKS // math.ceil(len(self.w) / _TILE)))
        handler = "caps_route_input_grads"
        return self._gradients(handler, probes, parts, fixed_couplings=fixed_couplings)


class Projected(_LanePasses):
    """The projected form for small children (cpp/projected.h), split into tiles and spans."""

    @property
    def tiles(self) -> int:
        """The number of tiles of child types. It must match `TypesInLine` in cpp/kernels.h."""
        return math.ceil(len(self.w) / math.ceil(_TILE / self.sizes.in_dim))

    @property
    def spans(self) -> int:
        """The number of spans of positions. Each repeats the projections, so few are used."""
        wanted = _MAX_PARTS // (self.row_blocks * self.tiles)
        return max(1, min(wanted, self.sizes.positions // (4 * self.sizes.out_dim)))

    def sums(self, probes: list[Array]) -> Array:
        parts = min(self.tiles * self.spans, math.ceil(_MAX_PARTS / self.row_blocks))
        return self._sums("caps_projected_sums", probes, parts, spans=self.spans)

    def gradients(self, probes: Array, fixed_couplings: bool = False) -> tuple[Array, Array]:
        parts = min(self.row_blocks * self.spans, math.ceil(_MAX_PARTS / self.tiles))
        options = {"spans": self.spans, "fixed_couplings": fixed_couplings}
        return self._gradients("caps_projected_input_grads", probes, parts, **options)


class Stored(_LanePasses):
    """The stored form for a very small batch, with a child in each lane (cpp/stored.h).

    It requires that each child has its own matrices (T = I). The first pass saves the votes.
    """

    def first_pass(self) -> tuple[Array, Residuals]:
        types, parents, _, out_dim = self.w.shape
        shape = (len(self.u), math.ceil(types / _TILE) * _TILE * parents * out_dim)
        votes = (*native.call("caps_store_votes", [shape], self.u, self.w, self._stack([])),)
        return self.with_residuals(votes).sums([]), votes

    def with_residuals(self, first: Residuals) -> "Stored":
        return dataclasses.replace(self, votes=first)

    def sums(self, probes: list[Array]) -> Array:
        parts = min(_MAX_PARTS, math.ceil(self.votes[0].shape[1] / _VOTES_IN_PART))
        return self._sums("caps_stored_sums", probes, parts)

    def gradients(self, probes: Array, fixed_couplings: bool = False) -> tuple[Array, Array]:
        handler, shapes = "caps_stored_input_grads", [self.u.shape, self.w.shape]
        du, dw = self._call(handler, shapes, probes, fixed_couplings=fixed_couplings)
        return du, dw


def fold_batch(passes_cls: type[_LanePasses], u: Array, w: Array, leaky: bool) -> RecomputingPasses:
    """Makes the passes. If a small batch would leave lanes empty, each example is split up."""
    sizes = Sizes.from_shapes(u.shape, w.shape)
    (rows, positions, *_), folds = sizes, forms.num_folds(sizes)
    if folds == 1:
        return passes_cls(u, w, leaky)
    folded = jnp.pad(u, [(0, 0), (0, -positions % folds * len(w)), (0, 0)])
    folded = folded.reshape(rows * folds, -1, u.shape[2])
    return _Folded(passes_cls(folded, w, leaky), folds, u.shape[1])


@dataclasses.dataclass(frozen=True)
class _Folded(RecomputingPasses):
    """Passes for a batch in which each example's positions are split over `folds` rows."""

    inner: RecomputingPasses
    folds: int
    children: int

    def sums(self, probes: list[Array]) -> Array:
        sums = self.inner.sums([probe.repeat(self.folds, 0) for probe in probes])
        return native.add_parts(sums.reshape(-1, self.folds, *sums.shape[1:]).swapaxes(0, 1))

    def gradients(self, probes: Array, fixed_couplings: bool = False) -> tuple[Array, Array]:
        du, dw = self.inner.gradients(probes.repeat(self.folds, 1), fixed_couplings)
        return du.reshape(probes.shape[1], -1, du.shape[2])[:, : self.children], dw
