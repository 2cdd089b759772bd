"""Runs the kernels of bodies.py over a grid, which loads the next block into VMEM meanwhile.

A TPU's registers hold 8 x 128 values: here 8 parents for 128 examples. Padding is zero, and a zero
vote adds nothing to any sum. Padded parents are masked in the softmax.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu

from caps_jax.kernels.layout import Inputs, even_block, round_up
from caps_jax.kernels.passes import Gradients, RecomputingPasses
from caps_jax.kernels.tpu.bodies import Bodies

_SUBLANES, _LANES = 8, 128
_VALUES_IN_BLOCK = 2**18  # 1 MiB each of u, w, du and dw, twice over, in a v4's 16 MiB of VMEM
_FASTEST = (None, "default", "fastest", "bfloat16", lax.Precision.DEFAULT)


def _block(inputs: Inputs) -> tuple[int, int]:
    """Returns the positions and the types in one step of the grid."""
    sizes = inputs.sizes
    logits = 0 if inputs.logits is None else sizes.parents  # They share a block's memory with `u`.
    width = round_up(sizes.in_dim + logits, _SUBLANES)
    votes = round_up(sizes.out_dim * round_up(sizes.parents, _SUBLANES), _LANES)
    children, matrices = _VALUES_IN_BLOCK // (width * _LANES), _VALUES_IN_BLOCK // (width * votes)
    positions = even_block(sizes.positions, children)
    return positions, even_block(sizes.types, min(matrices, children // positions))


class TpuPasses(RecomputingPasses):
    """`children`, `matrices` and `initial` are `u`, `w` and the logits as the bodies take them.

    Any precision above the default gives full float32 products, since a TPU has nothing in between.
    """

    def __init__(self, inputs: Inputs, interpret: bool = False) -> None:
        super().__init__(inputs)
        self.block, self.interpret = _block(inputs), interpret
        _, types = self.block
        w = _pad(self.w, [types, _SUBLANES, _SUBLANES, 1]).transpose(0, 2, 3, 1)
        self.children = self._to_lanes(self.u)
        self.matrices = w.reshape(*w.shape[:2], -1)
        self.initial = [] if self.logits is None else [self._to_lanes(self.logits)]
        precision = self.precision or jax.default_matmul_precision.value
        is_fast = self.u.dtype != jnp.float32 or precision in _FASTEST
        dot_precision = lax.Precision.DEFAULT if is_fast else lax.Precision.HIGHEST
        self.bodies = Bodies(self.sizes.parents, self.leaky, dot_precision)

    def sums(self, probes: list[Array]) -> Array:
        u, w, (positions, types) = self.children, self.matrices, self.block
        probe = (self.sizes.out_dim, round_up(self.sizes.parents, _SUBLANES), _LANES)
        probe_spec = _spec((None, *probe), lambda r, t, p: (r,))
        u_spec, *logits_specs = self._specs_by_child(lambda r, t, p: (r, p, t))
        w_spec = _spec((types, *w.shape[1:]), lambda r, t, p: (t,))
        sums = self._call(
            self.bodies.sums,
            name="caps_route_sums",
            grid=(len(u), len(w) // types, u.shape[1] // positions),
            in_specs=[u_spec, w_spec, logits_specs, *[probe_spec] * len(probes)],
            out_shape=self._result((len(u), *probe), jnp.float32),
            out_specs=probe_spec,
        )(u, w, self.initial, *map(self._probe_in_lanes, probes))
        sums = sums.transpose(0, 3, 2, 1).reshape(len(u) * _LANES, -1, self.sizes.out_dim)
        return sums[: self.sizes.rows, : self.sizes.parents]

    def gradients(self, probes: Array, fixed_couplings: bool = False) -> Gradients:
        u, w, (positions, types), sizes = self.children, self.matrices, self.block, self.sizes
        probes = jax.vmap(self._probe_in_lanes, out_axes=1)(probes)
        probes_spec = _spec((None, *probes.shape[1:]), lambda t, r, p: (r,))
        u_spec, *logits_specs = self._specs_by_child(lambda t, r, p: (r, p, t))
        w_spec = _spec((types, *w.shape[1:]), lambda t, r, p: (t,))
        du_shape, *logits_shapes = (self._result(x.shape, x.dtype) for x in (u, *self.initial))
        du, dw, *dlogits = self._call(
            dataclasses.replace(self.bodies, fixed_couplings=fixed_couplings).gradients,
            name="caps_route_grads",
            grid=(len(w) // types, len(u), u.shape[1] // positions),
            in_specs=[u_spec, w_spec, logits_specs, probes_spec],
            out_shape=[du_shape, self._result(w.shape, jnp.float32), *logits_shapes],
            out_specs=[u_spec, w_spec, *logits_specs],
        )(u, w, self.initial, probes)
        dw = dw.reshape(*w.shape[:2], sizes.out_dim, -1).transpose(0, 3, 1, 2)
        dw = dw[: sizes.types, : sizes.parents, : sizes.in_dim].astype(w.dtype)
        dlogits = [self._from_lanes(x, sizes.parents) for x in dlogits]
        return Gradients(self._from_lanes(du, sizes.in_dim), dw, *dlogits)

    def _specs_by_child(self, index: Callable[..., tuple[Any, ...]]) -> list[pl.BlockSpec]:
        """Returns the specs of the children and of any logits."""
        arrays = self.children, *self.initial
        return [_spec((None, *self.block, *x.shape[3:]), index) for x in arrays]

    def _to_lanes(self, x: Array) -> Array:
        x = _pad(x.reshape(*self.sizes[:3], x.shape[2]), [_LANES, *self.block, _SUBLANES])
        return x.reshape(-1, _LANES, *x.shape[1:]).transpose(0, 2, 3, 4, 1)

    def _from_lanes(self, x: Array, size: int) -> Array:
        """Returns `[B, I, size]`, from the layout of `u` or of the logits."""
        rows, positions, types = self.sizes[:3]
        x = jnp.moveaxis(x, -1, 1).reshape(len(x) * _LANES, *x.shape[1:4])
        return x[:rows, :positions, :types, :size].reshape(rows, positions * types, size)

    def _probe_in_lanes(self, probe: Array) -> Array:
        probe = _pad(probe, [_LANES, _SUBLANES, 1])
        return probe.reshape(-1, _LANES, *probe.shape[1:]).transpose(0, 3, 2, 1)

    def _result(self, shape: tuple[int, ...], dtype: Any) -> jax.ShapeDtypeStruct:
        varying = jax.typeof(self.children).manual_axis_type
        return jax.ShapeDtypeStruct(shape, dtype, manual_axis_type=varying)

    def _call(self, body: Callable[..., None], **grid: Any) -> Callable[..., Any]:
        # A v4's two cores share out the first axis of the grid.
        semantics = (tpu.PARALLEL, tpu.ARBITRARY, tpu.ARBITRARY)
        options = tpu.CompilerParams(dimension_semantics=semantics)
        return pl.pallas_call(body, compiler_params=options, interpret=self.interpret, **grid)


def _spec(block: tuple[int | None, ...], leading: Callable[..., tuple[Any, ...]]) -> pl.BlockSpec:
    """Returns a spec for blocks that `leading` indexes. Their other axes are taken whole."""
    return pl.BlockSpec(block, lambda *step: (*leading(*step), *[0] * len(block))[: len(block)])


def _pad(x: Array, multiples: Sequence[int]) -> Array:
    """Pads each axis up to a multiple. An empty batch is padded to one block."""
    return jnp.pad(x, [(0, -n % m if n else m) for n, m in zip(x.shape, multiples, strict=True)])
