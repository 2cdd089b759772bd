"""Routing passes with an example, or in a very small batch a child, in each SIMD lane."""

import math
from typing import Any

import chex
import jax.numpy as jnp
from jax import Array

from caps_jax.kernels import native
from caps_jax.kernels.layout import Inputs, Sizes
from caps_jax.kernels.passes import CachingPasses, Gradients, Halves, RecomputingPasses, Residuals

LANES = 16  # The floats in the widest SIMD vector, and kChildTile in cpp/kernels.h

_MAX_PARTS = 16  # Each part of the work writes its own copy of the result.
_MIN_CHILDREN_IN_PART = 64
_VOTES_IN_PART = 2**18  # A smaller part would finish before another thread could wake.
_WEIGHTS_IN_PART = 2**19  # These stay in cache while the row blocks take turns.
_TARGET_TASKS = 32
_TYPE_TILE = 32  # kTypeTile in cpp/kernels.h


class _LanePasses(RecomputingPasses):
    @property
    def row_blocks(self) -> int:
        return max(1, math.ceil(len(self.u) / LANES))

    def _stack(self, probes: list[Array]) -> Array:
        shape = len(self.u), self.w.shape[1], self.w.shape[3]
        return jnp.stack(probes) if probes else jnp.zeros((0, *shape), self.u.dtype)

    def _sums(self, handler: str, probes: list[Array], parts: int, **options: Any) -> Array:
        stack = self._stack(probes)
        return native.add_parts(*self._call(handler, [(parts, *stack.shape[1:])], stack, **options))

    def _gradients(
        self, handler: str, probes: Array, parts: int, *more: Array, **options: Any
    ) -> Gradients:
        shapes = [self.u.shape, (parts, *self.w.shape)]
        du, dws = self._call(handler, shapes, probes, *more, **options)
        return Gradients(du, native.add_parts(dws))

    def _call(
        self,
        handler: str,
        shapes: list[tuple[int, ...]],
        probes: Array,
        *more: Array,
        **options: Any,
    ) -> list[Array]:
        """Checks the probes' shape, which the C++ does not, and calls a handler."""
        chex.assert_shape(probes, (None, len(self.u), self.w.shape[1], self.w.shape[3]))
        arrays = self.u, self.w, probes, *self.first, *more
        return native.call(handler, shapes, *arrays, leaky=self.leaky, **options)


class Streamed(_LanePasses):
    """The streamed form (cpp/routing.h), which recomputes the votes and couplings in each pass."""

    def sums(self, probes: list[Array]) -> Array:
        return self._pass(probes, [], backward=len(probes) == 2, saves=False)[0]

    def gradients(self, probes: Array, fixed_couplings: bool = False) -> Gradients:
        return self._from_factors(probes, [], fixed_couplings=fixed_couplings)

    @property
    def _parts(self) -> int:
        """The number of parts that a pass cuts the children into."""
        wanted = max(_TARGET_TASKS // self.row_blocks, self.w.size // _WEIGHTS_IN_PART, 1)
        return min(wanted, _MAX_PARTS, math.ceil(self.sizes.children / _MIN_CHILDREN_IN_PART))

    def _pass(
        self, probes: list[Array], given: list[Array], backward: bool, saves: bool
    ) -> tuple[Array, Residuals]:
        """Returns the sums and, if it `saves`, the factors `[B, I, J]`. See `RouteSums`."""
        (rows, children, _), parents, stack = self.u.shape, self.w.shape[1], self._stack(probes)
        self._check_factors(given)
        saved = (saves * rows // self._band, children, parents, self._band)
        shapes, given = [(self._parts, *stack.shape[1:]), saved], self._in_lanes(given)
        sums, factors = self._call("caps_route_sums", shapes, stack, *given, backward=backward)
        by_row = factors.transpose(0, 3, 1, 2).reshape(saves * rows, children, parents)
        return native.add_parts(sums), (by_row,) if saves else ()

    def _from_factors(
        self,
        probes: Array,
        factors: list[Array],
        *,
        fixed_couplings: bool = False,
        by_row: bool = False,
    ) -> Gradients:
        """If `by_row`, the kernel moves the factors into the lanes itself."""
        uses = self.row_blocks * self.sizes.positions
        parts = max(1, min(uses, _MAX_PARTS, _TARGET_TASKS // math.ceil(len(self.w) / _TYPE_TILE)))
        self._check_factors(factors)
        factors = factors if by_row else self._in_lanes(factors)
        options = {"fixed_couplings": fixed_couplings, "by_row": by_row}
        return self._gradients("caps_route_input_grads", probes, parts, *factors, **options)

    def _check_factors(self, factors: list[Array]) -> None:
        chex.assert_shape(factors, [(*self.u.shape[:2], self.w.shape[1])] * len(factors))

    @property
    def _band(self) -> int:
        """The number of rows whose factors lie side by side. It must match `RowsInBand`."""
        return len(self.u) if len(self.u) % LANES else LANES

    def _in_lanes(self, factors: list[Array]) -> list[Array]:
        """Lays out arrays `[B, I, J]` for the kernel. For a saved one, XLA makes no copy."""
        bands = (x.reshape(len(x) // self._band, self._band, *x.shape[1:]) for x in factors)
        return [x.transpose(0, 2, 3, 1) for x in bands]


class Cached(CachingPasses, Streamed, Halves):
    """The cached form, which recomputes the votes but saves each iteration's c and db."""

    def route_pass(self, guide: Array) -> tuple[Array, Residuals]:
        given = [] if self.logits is None else [self.logits]
        return self._pass([guide], given, backward=False, saves=self.has_gradient)

    def guide_grad(self, forward: Residuals, guide: Array, ds: Array) -> tuple[Array, Residuals]:
        return self._pass([ds], [*forward], backward=True, saves=True)

    def from_factors(self, probes: Array, factors: list[Array]) -> Gradients:
        return self._from_factors(probes, factors)

    def agreement(self, probe: Array) -> Array:
        shape = *self.u.shape[:2], self.sizes.parents
        return self._call("caps_agreement", [shape], probe[None], parts=self._parts)[0]

    def weighted_sum(self, factor: Array) -> Array:
        self._check_factors([factor])
        no_probes = self._stack([])
        shape = self._parts, *no_probes.shape[1:]
        return native.add_parts(*self._call("caps_weighted_sum", [shape], no_probes, factor))

    def from_pairs(self, factors: list[Array], probes: list[Array]) -> Gradients:
        stack = jnp.stack([*probes, jnp.zeros_like(probes[0])])
        return self._from_factors(stack, factors, by_row=True)


class Projected(_LanePasses):
    """The projected form for small children (cpp/projected.h), split into tiles and spans."""

    @property
    def tiles(self) -> int:
        """The number of tiles of child types. It must match `TypesInLine` in cpp/kernels.h."""
        return math.ceil(len(self.w) / math.ceil(LANES / self.sizes.in_dim))

    @property
    def spans(self) -> int:
        """The number of spans of positions. Each repeats the projections, so few are used."""
        wanted = _MAX_PARTS // (self.row_blocks * self.tiles)
        return max(1, min(wanted, self.sizes.positions // (4 * self.sizes.out_dim)))

    def sums(self, probes: list[Array]) -> Array:
        parts = min(self.tiles * self.spans, math.ceil(_MAX_PARTS / self.row_blocks))
        return self._sums("caps_projected_sums", probes, parts, spans=self.spans)

    def gradients(self, probes: Array, fixed_couplings: bool = False) -> Gradients:
        parts = min(self.row_blocks * self.spans, math.ceil(_MAX_PARTS / self.tiles))
        options = {"spans": self.spans, "fixed_couplings": fixed_couplings}
        return self._gradients("caps_projected_input_grads", probes, parts, **options)


class Stored(_LanePasses):
    """The stored form for a very small batch, with a child in each lane (cpp/stored.h).

    It requires that each child has its own matrices (T = I). The first pass saves the votes.
    """

    def first_pass(self) -> Array:
        types, parents, _, out_dim = self.w.shape
        shape = (len(self.u), math.ceil(types / LANES) * LANES * parents * out_dim)
        (votes,) = native.call("caps_store_votes", [shape], self.u, self.w, self._stack([]))
        self.first = (votes,)
        return self.sums([])

    def sums(self, probes: list[Array]) -> Array:
        parts = min(_MAX_PARTS, math.ceil(self.first[0].shape[1] / _VOTES_IN_PART))
        return self._sums("caps_stored_sums", probes, parts)

    def gradients(self, probes: Array, fixed_couplings: bool = False) -> Gradients:
        handler, shapes = "caps_stored_input_grads", [self.u.shape, self.w.shape]
        return Gradients(*self._call(handler, shapes, probes, fixed_couplings=fixed_couplings))


def num_folds(sizes: Sizes) -> int:
    """Returns the number of rows that each example is split into, to fill the SIMD lanes."""
    return min(sizes.positions, LANES // math.gcd(sizes.rows, LANES)) if sizes.rows < LANES else 1


def fold_batch(passes_cls: type[_LanePasses], inputs: Inputs) -> RecomputingPasses:
    """Makes the passes. If a small batch would leave lanes empty, each example is split up."""
    return passes_cls(inputs) if num_folds(inputs.sizes) == 1 else _Folded(passes_cls, inputs)


class _Folded(RecomputingPasses):
    """Passes for a batch in which each example's positions are split over `folds` rows."""

    def __init__(self, passes_cls: type[_LanePasses], inputs: Inputs) -> None:
        super().__init__(inputs)
        self.folds = num_folds(self.sizes)
        padding = -self.sizes.positions % self.folds * self.sizes.types
        folded = jnp.pad(self.u, [(0, 0), (0, padding), (0, 0)])
        folded = folded.reshape(self.sizes.rows * self.folds, -1, self.sizes.in_dim)
        self.inner = passes_cls(inputs._replace(u=folded))

    def sums(self, probes: list[Array]) -> Array:
        sums = self.inner.sums([probe.repeat(self.folds, 0) for probe in probes])
        return native.add_parts(sums.reshape(-1, self.folds, *sums.shape[1:]).swapaxes(0, 1))

    def gradients(self, probes: Array, fixed_couplings: bool = False) -> Gradients:
        du, dw, _ = self.inner.gradients(probes.repeat(self.folds, 1), fixed_couplings)
        du = du.reshape(self.sizes.rows, -1, self.sizes.in_dim)
        return Gradients(du[:, : self.sizes.children], dw)
