"""The passes and the squash on the kernels of cuda/. The block sizes were tuned on an H100.

Padding is zero, and a zero vote adds nothing to any sum. Shared matrices are treated as if each
child had its own, and their gradient is added up afterwards.
"""

import math
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from caps_jax.capsules import is_highest
from caps_jax.kernels.gpu.launch import Kernel, launch
from caps_jax.kernels.layout import Inputs, Sizes, round_up
from caps_jax.kernels.passes import CachingPasses, Gradients, Halves, Residuals

TILE = 16  # the examples in one product of a tensor core
SHARED_BYTES = 48 * 1024  # the static shared memory of a block

_MULTIPROCESSORS = 132  # of an H100
# The values of PASS in cuda/pass.cu.
_UNIFORM, _GUIDE, _GUIDE_GRADIENT, _AGREEMENT, _WEIGHTED_SUM = range(5)


class Plan(NamedTuple):
    """A layer's padded sizes, and how its work is cut into blocks.

    Attributes:
        tiles, chunk: The tiles of examples and the children that a block takes in a pass.
        warps: The warps of such a block.
        span: The examples over which one warp sums the matrices' gradient.
    """

    rows: int
    children: int
    parents: int
    in_dim: int
    out_dim: int
    tiles: int
    chunk: int
    warps: int
    span: int

    @classmethod
    def of(cls, sizes: Sizes) -> Self:
        children, in_dim, out_dim = (
            round_up(size, 8) for size in (sizes.children, sizes.in_dim, sizes.out_dim)
        )
        tiles = 2 if sizes.rows > TILE and out_dim <= 32 and in_dim <= 64 else 1
        block_rows = TILE * tiles
        rows = round_up(max(sizes.rows, 1), block_rows)

        # Each multiprocessor gets one block, if that block's children fit in shared memory.
        fitting = SHARED_BYTES // (4 * block_rows * in_dim) // 4 * 4
        even_share = round_up(math.ceil(children * rows / block_rows / _MULTIPROCESSORS), 4)
        # The warps take the parents in equal rounds. Wide parents need more registers.
        rounds = math.ceil(sizes.parents / (20 if out_dim <= 16 else 8))
        # The batch is cut into spans until each multiprocessor has about eight warps.
        spans = math.ceil(8 * _MULTIPROCESSORS / (sizes.parents * (in_dim // 8) * (children // 8)))
        return cls(
            rows=rows,
            children=children,
            parents=sizes.parents,
            in_dim=in_dim,
            out_dim=out_dim,
            tiles=tiles,
            chunk=min(fitting, even_share),
            warps=max(4, math.ceil(sizes.parents / rounds)),
            span=round_up(math.ceil(rows / spans), TILE),
        )

    @property
    def chunks(self) -> int:
        return math.ceil(self.children / self.chunk)

    @property
    def spans(self) -> int:
        return math.ceil(self.rows / self.span)


def squash(sums: Array, *dv: Array) -> Array:
    """Squashes `sums [B, J, O]` or, given the result's gradient `dv`, returns that of the sums."""
    if not sums.size:
        return sums
    count, warps = math.prod(sums.shape[:-1]), 2
    constants = ("CAPSULES", count), ("SIZE", sums.shape[-1]), ("GRADIENT", len(dv))
    kernel = Kernel("squash.cu", "squash", (math.ceil(count / (32 * warps)), 1), warps, constants)
    return launch(kernel, [sums.shape], sums, *dv)[0]


class GpuPasses(CachingPasses, Halves):
    """A saved factor is `[B, I, J]` to JAX, with I padded, so that it can be sharded by rows.

    If the rows need no padding, XLA cancels the transposes to and from the kernels' layout.
    """

    def __init__(self, inputs: Inputs) -> None:
        super().__init__(inputs)
        self.plan = plan = Plan.of(self.sizes)
        self.padded_u = _pad(self.u, plan.rows, plan.children, plan.in_dim)
        self.padded_w = _pad(self.w, len(self.w), plan.parents, plan.in_dim, plan.out_dim)

    def first_pass(self) -> Array:
        return self._add_chunks(*self._launch_pass(_UNIFORM, [self._sums_shape], None, None))

    def route_pass(self, guide: Array) -> tuple[Array, Residuals]:
        return self._pass(_GUIDE, guide, self.logits)

    def guide_grad(self, forward: Residuals, guide: Array, ds: Array) -> tuple[Array, Residuals]:
        return self._pass(_GUIDE_GRADIENT, ds, forward[0])

    def agreement(self, probe: Array) -> Array:
        (dots,) = self._launch_pass(_AGREEMENT, [self._factor_shape], probe, None)
        return self.as_logits(self._from_tiles(dots))

    def weighted_sum(self, factor: Array) -> Array:
        return self._add_chunks(*self._launch_pass(_WEIGHTED_SUM, [self._sums_shape], None, factor))

    def from_pairs(self, factors: list[Array], probes: list[Array]) -> Gradients:
        return self.from_factors(jnp.stack([*probes, jnp.zeros_like(probes[0])]), factors)

    def as_logits(self, factor: Array) -> Array:
        return factor[:, : self.sizes.children]

    def from_factors(self, probes: Array, factors: list[Array]) -> Gradients:
        plan, sizes = self.plan, self.sizes
        probes = _pad(probes, len(probes), plan.rows, plan.parents, plan.out_dim)
        terms = probes, *map(self._to_tiles, factors)
        names = [f"f{n}," for n in range(len(factors))]
        constants = {
            "PAIRS": len(factors),
            "FACTORS": " ".join(names),
            "FACTOR_ARGUMENTS": " ".join(f"In {name}" for name in names),
            "SPAN": plan.span,
        }

        tasks, warps = (plan.children // 4) * (plan.in_dim // 8) * (plan.rows // TILE), 4
        grid = math.ceil(tasks / warps), 1
        kernel = self._kernel("gradients.cu", "children_grad", grid, warps, **constants)
        (du,) = launch(kernel, [self.padded_u.shape], self.padded_w, *terms)

        tasks, warps = plan.parents * (plan.in_dim // 8) * (plan.children // 8), 2
        grid = math.ceil(tasks / warps), plan.spans
        kernel = self._kernel("gradients.cu", "weights_grad", grid, warps, **constants)
        shape = plan.spans, plan.children, *self.padded_w.shape[1:]
        (dw,) = launch(kernel, [shape], self.padded_u, *terms)

        dw = dw[:, : sizes.children, :, : sizes.in_dim, : sizes.out_dim]
        du = du[: sizes.rows, : sizes.children, : sizes.in_dim]
        return Gradients(du, dw.reshape(-1, *self.w.shape).sum(0))

    def _pass(self, kind: int, probe: Array, given: Array | None) -> tuple[Array, Residuals]:
        shapes = [self._sums_shape, self._factor_shape]
        by_chunk, factor = self._launch_pass(kind, shapes, probe, given)
        return self._add_chunks(by_chunk), (self._from_tiles(factor),)

    def _launch_pass(
        self, kind: int, shapes: list[tuple[int, ...]], probe: Array | None, given: Array | None
    ) -> list[Array]:
        plan = self.plan
        arrays = [self.padded_u, self.padded_w]
        if probe is not None:
            arrays.append(_pad(probe, plan.rows, plan.parents, plan.out_dim))
        if given is not None:
            arrays.append(self._to_tiles(given))
        grid = plan.rows // (TILE * plan.tiles), plan.chunks
        constants = {"M": plan.tiles, "CHUNK": plan.chunk, "PASS": kind}
        constants["GIVEN"] = int(given is not None)
        kernel = self._kernel("pass.cu", "route_pass", grid, plan.warps, **constants)
        return launch(kernel, shapes, *arrays)

    @property
    def _sums_shape(self) -> tuple[int, ...]:
        return self.plan.chunks, self.plan.rows, self.plan.parents, self.plan.out_dim

    @property
    def _factor_shape(self) -> tuple[int, ...]:
        return self.plan.rows // TILE, self.plan.parents, self.plan.children, TILE

    def _add_chunks(self, by_chunk: Array) -> Array:
        return by_chunk.sum(0)[: self.sizes.rows, :, : self.sizes.out_dim]

    def _kernel(
        self, file: str, name: str, grid: tuple[int, int], warps: int, **constants: Any
    ) -> Kernel:
        of_the_layer = {
            "B": self.plan.rows,
            "I": self.plan.children,
            "T": self.sizes.types,
            "J": self.plan.parents,
            "D": self.plan.in_dim,
            "O": self.plan.out_dim,
            "LEAKY": int(self.leaky),
            "EXACT": int(is_highest(self.precision)),
        }
        return Kernel(file, name, grid, warps, tuple((of_the_layer | constants).items()))

    def _to_tiles(self, factor: Array) -> Array:
        """Maps `[B, I, J]` to the kernels' `[B / 16, J, I, 16]`."""
        factor = _pad(factor, self.plan.rows, self.plan.children, self.plan.parents)
        return factor.reshape(-1, TILE, *factor.shape[1:]).transpose(0, 3, 2, 1)

    def _from_tiles(self, factor: Array) -> Array:
        by_row = factor.transpose(0, 3, 2, 1).reshape(self.plan.rows, self.plan.children, -1)
        return by_row[: self.sizes.rows]


def _pad(x: Array, *shape: int) -> Array:
    return jnp.pad(x, [(0, padded - size) for padded, size in zip(shape, x.shape, strict=True)])
