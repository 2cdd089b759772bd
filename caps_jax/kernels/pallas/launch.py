"""Runs the kernels of bodies.py over a grid, on arrays padded as a platform's `Plan` says.

Padding is zero, and a zero vote adds nothing to any sum. Padded parents are masked in the softmax.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from caps_jax.capsules import Precision
from caps_jax.kernels.forms import Sizes
from caps_jax.kernels.pallas.bodies import Bodies
from caps_jax.kernels.passes import Gradients, RecomputingPasses

_FASTEST = (None, "default", "fastest", "bfloat16", lax.Precision.DEFAULT)


class Work(NamedTuple):
    """The size of a block of work, along each axis that the kernels loop over."""

    row_blocks: int
    positions: int
    types: int


@dataclasses.dataclass(frozen=True)
class Plan:
    """The settings in which the platforms differ. bodies.py shows the layouts.

    Attributes:
        lanes: The number of examples in a row block. They are the last axis of all arrays but `w`.
        in_dim, out_dim: D and O, padded.
        tile: The number of parents whose votes one matrix product computes.
        sums_block, gradients_block: The work of one step of each kernel's grid.
        sequential: Whether steps run in order and add to one result, or each writes its own.
        sums_options, gradients_options: Each kernel's compiler parameters.
    """

    lanes: int
    in_dim: int
    out_dim: int
    tile: int
    sums_block: Work
    gradients_block: Work
    sequential: bool
    sums_options: Any
    gradients_options: Any


def even_block(count: int, max_size: int) -> int:
    """Returns a block size from 1 to `max_size` that splits `count` with little padding."""
    return math.ceil(count / math.ceil(count / max(1, max_size)))


def prepare(
    make_plan: Callable[[Sizes], Plan],
    u: Array,
    w: Array,
    logits: Array | None,
    sizes: Sizes,
    leaky: bool,
    precision: Precision,
    interpret: bool = False,
) -> RecomputingPasses:
    """Returns the streamed form's passes, on `u` and `w` padded as the platform's plan says.

    Any precision above the default gives full float32 products, since a TPU has nothing in between.
    """
    sizes = sizes._replace(rows=len(u))
    plan = make_plan(sizes._replace(rows=max(1, len(u))))
    if logits is not None and plan.sequential:  # A block's logits share its memory with `u`.
        wider = sizes._replace(rows=max(1, len(u)), in_dim=sizes.in_dim + sizes.parents)
        plan = dataclasses.replace(make_plan(wider), in_dim=plan.in_dim)
    fast = u.dtype != jnp.float32 or (precision or jax.default_matmul_precision.value) in _FASTEST
    dot_precision = lax.Precision.DEFAULT if fast else lax.Precision.HIGHEST

    # Each axis is padded to a multiple of both kernels' blocks.
    row_blocks, positions, types = map(math.lcm, plan.sums_block, plan.gradients_block)

    def to_lanes(x: Array, multiple: int) -> Array:
        x = x.reshape(*sizes[:3], x.shape[2])
        x = _pad(x, [row_blocks * plan.lanes, positions, types, multiple])
        return x.reshape(-1, plan.lanes, *x.shape[1:]).transpose(0, 2, 3, 4, 1)

    u = to_lanes(u, plan.in_dim)
    given = [] if logits is None else [to_lanes(logits, plan.tile)]
    initial = [x.reshape(*x.shape[:3], -1, plan.tile, plan.lanes) for x in given]
    w = _pad(w, [types, plan.tile, plan.in_dim, plan.out_dim])
    w = w.reshape(len(w), -1, plan.tile, *w.shape[2:]).transpose(0, 1, 3, 4, 2)
    bodies = Bodies(sizes.parents, leaky, dot_precision, plan.sequential)
    return _PallasPasses(u, w.reshape(*w.shape[:3], -1), initial, sizes, plan, bodies, interpret)


@dataclasses.dataclass(frozen=True)
class _PallasPasses(RecomputingPasses):
    u: Array
    w: Array
    logits: list[Array]
    sizes: Sizes
    plan: Plan
    bodies: Bodies
    interpret: bool

    def sums(self, probes: list[Array]) -> Array:
        u, w, plan, (_, positions, types) = self.u, self.w, self.plan, self.plan.sums_block
        grid = (len(u), len(w) // types, u.shape[1] // positions)
        probe = (w.shape[1], plan.out_dim, plan.tile, plan.lanes)
        shape, spec = self._summed_result(grid, (len(u), *probe), (None, *probe))
        u_spec, *logits_specs = (
            _spec((None, positions, types, *x.shape[3:]), lambda r, t, p: (r, p, t))
            for x in (u, *self.logits)
        )
        sums = self._call(self.bodies.sums, "caps_route_sums", plan.sums_options)(
            grid=grid,
            in_specs=[
                u_spec,
                _spec((types, *w.shape[1:]), lambda r, t, p: (t,)),
                logits_specs,
                *[_spec((None, *probe), lambda r, t, p: (r,))] * len(probes),
            ],
            out_shape=shape,
            out_specs=spec,
        )(u, w, self.logits, *map(self._to_tiles, probes))
        sums = sums.sum((0, 1)).transpose(0, 4, 1, 3, 2)  # [row block, lanes, tile, parent, O]
        sums = sums.reshape(len(u) * plan.lanes, -1, plan.out_dim)
        return sums[: self.sizes.rows, : self.sizes.parents, : self.sizes.out_dim]

    def gradients(self, probes: Array, fixed_couplings: bool = False) -> Gradients:
        u, w, plan, sizes = self.u, self.w, self.plan, self.sizes
        rows, positions, types = block = plan.gradients_block
        grid = (len(w) // types, len(u) // rows, u.shape[1] // positions)
        probes = jax.vmap(self._to_tiles, out_axes=1)(probes)
        u_spec, *logits_specs = (
            _spec((*block, *x.shape[3:]), lambda t, r, p: (r, p, t)) for x in (u, *self.logits)
        )
        dw_shape, dw_spec = self._summed_result(grid, w.shape, (types, *w.shape[1:]))
        bodies = dataclasses.replace(self.bodies, fixed_couplings=fixed_couplings)
        du_shape, *logits_shapes = (self._result(x.shape, x.dtype) for x in (u, *self.logits))
        du, dw, *dlogits = self._call(bodies.gradients, "caps_route_grads", plan.gradients_options)(
            grid=grid,
            in_specs=[
                u_spec,
                _spec((types, *w.shape[1:]), lambda t, r, p: (t,)),
                logits_specs,
                _spec((rows, *probes.shape[1:]), lambda t, r, p: (r,)),
            ],
            out_shape=[du_shape, dw_shape, *logits_shapes],
            out_specs=[u_spec, dw_spec, *logits_specs],
        )(u, w, self.logits, probes)
        dw = dw.sum((0, 1)).reshape(*w.shape[:3], plan.out_dim, plan.tile).transpose(0, 1, 4, 2, 3)
        dw = dw.reshape(len(w), -1, plan.in_dim, plan.out_dim)
        dw = dw[: sizes.types, : sizes.parents, : sizes.in_dim, : sizes.out_dim]
        dlogits = [self._from_lanes(x, sizes.parents) for x in dlogits]
        return Gradients(self._from_lanes(du, sizes.in_dim), dw.astype(w.dtype), *dlogits)

    def _from_lanes(self, x: Array, size: int) -> Array:
        """Returns `[B, I, size]`, from the layout of `u` or of the logits."""
        rows, positions, types = self.sizes[:3]
        x = jnp.moveaxis(x, -1, 1).reshape(len(x) * self.plan.lanes, *x.shape[1:3], -1)
        return x[:rows, :positions, :types, :size].reshape(rows, positions * types, size)

    def _to_tiles(self, probe: Array) -> Array:
        plan = self.plan
        probe = _pad(probe, [len(self.u) * plan.lanes, plan.tile, plan.out_dim])
        probe = probe.reshape(len(self.u), plan.lanes, -1, plan.tile, plan.out_dim)
        return probe.transpose(0, 2, 4, 3, 1)

    def _summed_result(
        self, grid: tuple[int, ...], shape: tuple[int, ...], block: tuple[int | None, ...]
    ) -> tuple[jax.ShapeDtypeStruct, pl.BlockSpec]:
        """Returns the shape and spec of a sum over the grid's last two axes, as partial sums."""
        sequential = self.plan.sequential
        spec = _spec((None, None, *block), lambda a, b, c: (0, 0, a) if sequential else (b, c, a))
        return self._result((*((1, 1) if sequential else grid[1:]), *shape), jnp.float32), spec

    def _result(self, shape: tuple[int, ...], dtype: Any) -> jax.ShapeDtypeStruct:
        varying = jax.typeof(self.u).manual_axis_type
        return jax.ShapeDtypeStruct(shape, dtype, manual_axis_type=varying)

    def _call(self, body: Callable[..., None], name: str, options: Any) -> Callable[..., Any]:
        return lambda **grid: pl.pallas_call(
            body, name=name, compiler_params=options, interpret=self.interpret, **grid
        )


def _spec(block: tuple[int | None, ...], leading: Callable[..., tuple[Any, ...]]) -> pl.BlockSpec:
    """Returns a spec for blocks that `leading` indexes. Their other axes are taken whole."""
    return pl.BlockSpec(block, lambda *step: (*leading(*step), *[0] * len(block))[: len(block)])


def _pad(x: Array, multiples: Sequence[int]) -> Array:
    """Pads each axis up to a multiple. An empty batch is padded to one block."""
    return jnp.pad(x, [(0, -n % m if n else m) for n, m in zip(x.shape, multiples, strict=True)])
