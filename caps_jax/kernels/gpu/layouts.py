"""The "gpu" back end's row of the table of layouts."""

import math

from jax import Array

from caps_jax.jax_utils import call_sharded
from caps_jax.kernels.gpu import launch, passes
from caps_jax.kernels.gpu.passes import SHARED_BYTES, TILE, Plan
from caps_jax.kernels.layout import MAX_UNROLLED_PASSES, BackEnd, Layout, Problem
from caps_jax.kernels.passes import make_squash

_MAX_IN_DIM = SHARED_BYTES // (4 * TILE * 4)  # A block stages at least 4 children of one tile.
_MAX_GRID_Y = 2**16 - 1
_MAX_LATER_PASSES = 250  # A kernel's arguments may take 4 KB, and a pass adds two pointers.

# A thread keeps a child's logits and some of a parent in registers. These sizes have been timed or
# checked on a GPU. Larger ones are right too, but spill to memory and compile slowly.
_MAX_TRIED_PARENTS, _MAX_TRIED_OUT_DIM = 100, 64

# Seconds on an H100, fitted to the times in docs/performance.md. Those layers had matrices of at
# most 8x16, and a smaller matrix took hardly less time.
_CALL, _PRODUCT, _LEAST_MATRIX = 69e-6, 3.6e-14, 8 * 16


def _refusal(problem: Problem) -> str | None:
    if problem.sizes.in_dim > _MAX_IN_DIM:
        return f'a child may have {_MAX_IN_DIM} numbers, and has {problem.sizes.in_dim}: use "xla"'
    if Plan.of(problem.sizes).chunks > _MAX_GRID_Y:
        return f'{problem.sizes.children:,} children of this size are too many: use "xla"'
    if problem.later > _MAX_LATER_PASSES:
        return f'it takes at most {_MAX_LATER_PASSES} iterations: use "xla"'
    return None


def _cost(problem: Problem) -> float:
    plan = Plan.of(problem.sizes)
    fits_registers = plan.parents <= _MAX_TRIED_PARENTS and plan.out_dim <= _MAX_TRIED_OUT_DIM
    if not fits_registers or problem.later >= MAX_UNROLLED_PASSES:
        return math.inf
    # Each later pass multiplies twice, as does its gradient, and adds two terms to du and to dw.
    sweeps = 3 + 8 * problem.later
    matrix = max(plan.in_dim * plan.out_dim, _LEAST_MATRIX)
    return _CALL + _PRODUCT * sweeps * plan.rows * plan.children * plan.parents * matrix


def _bytes(problem: Problem) -> int:
    """The saved factors, each chunk's sums, and the matrices' gradient for each child and span."""
    plan = Plan.of(problem.sizes)
    factors = 2 * problem.later * plan.rows * plan.children
    sums = plan.chunks * plan.rows * plan.out_dim
    matrices = plan.spans * plan.children * plan.in_dim * plan.out_dim
    return 4 * plan.parents * (factors + sums + matrices)


def _squash(*arrays: Array) -> Array:
    return call_sharded(passes.squash, 0, 0, *arrays, platform=BACK_END.platform)


BACK_END = BackEnd(
    "gpu", "cuda", precedence=2, load_error=launch.load_error, squash=make_squash(_squash)
)
CACHED = Layout(
    BACK_END,
    "cached",
    make_passes=passes.GpuPasses,
    cost=_cost,
    bytes=_bytes,
    refusal=_refusal,
    halves_cost=_cost,  # The halves do about the same products.
)
