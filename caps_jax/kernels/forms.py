"""The forms of a routing pass (one sweep over the children), and the choice among them.

With votes V_ij = u_i W_tj, guides g_j (see routing/dynamic.py), and P = I / T positions whose
children share a matrix:

    streamed    recomputes each vote in each pass, and stores none
    cached      is streamed, but saves the couplings for the gradient. Only "cpu" has it.
    stored      computes the votes once, and stores them
    projected   has no votes: V_ij . g_j = u_i . (W_tj g_j), and s_j = sum_t (sum_p c_ij u_i) W_tj
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax

FORMS = ("streamed", "stored", "projected")
LANES = 16  # The floats in the widest SIMD vector that the C++ kernels use.

_CPU_MEMORY_LIMIT, _SMALL_ACCELERATOR_BYTES = 2**31, 12 * 2**30
_SPEED_RATIO = 0.36  # from the CPU that the stored and projected costs were fitted on, to the other
_REUSED_BYTES = 30 * 2**20  # By default glibc maps any larger block anew for each call.
_MAX_CACHED_BYTES = 2**29  # The cached form gains too little to be worth more.
_MAX_UNROLLED_PASSES = 32  # Forms that save residuals unroll their loop, which compiles slowly.
# The costs of a multiplication and of a kernel launch, in units of moving one value in memory.
_CPU_COSTS, _ACCELERATOR_COSTS = (1 / 32, 0), (1 / 128, 2e6)


class Sizes(NamedTuple):
    """The sizes B, P, T, J, D and O of a routing. A row is one example of the batch."""

    rows: int
    positions: int
    types: int
    parents: int
    in_dim: int
    out_dim: int

    @classmethod
    def from_shapes(cls, u_shape: Sequence[int], w_shape: Sequence[int]) -> "Sizes":
        """Returns the sizes for `u [B, I, D]` and `w [T, J, D, O]`."""
        return cls(u_shape[0], u_shape[1] // w_shape[0], *w_shape)

    @property
    def votes(self) -> int:
        """The number of values in the votes, B I J O."""
        return math.prod(self) // self.in_dim


def min_multiplications(sizes: Sizes, passes: int) -> int:
    """Counts the multiplications of the cheapest known form. Its first pass uses only sum_p u_i."""
    _, positions, _, _, in_dim, out_dim = sizes
    matrix, later = in_dim * out_dim, 2 * (passes - 1)
    stored = positions * (matrix + later * out_dim)
    projected = matrix + later * (matrix + positions * in_dim)
    return sizes.rows * sizes.types * sizes.parents * min(stored, projected)


def choose(back_end: str, platform: str, sizes: Sizes, passes: int) -> str:
    """Returns the form that is cheapest with gradients, among those that fit in memory."""
    if back_end not in ("cpu", "xla") or (back_end == "cpu" and passes > _MAX_UNROLLED_PASSES):
        return "streamed"
    on_kernel = back_end == "cpu"
    costs = _kernel_costs(sizes, passes) if on_kernel else _xla_costs(sizes, passes, platform)
    limit = _CPU_MEMORY_LIMIT if platform == "cpu" else _accelerator_bytes() // 2
    fitting = [form for form in costs if footprint(back_end, form, sizes, passes) <= limit]
    return min(fitting, key=costs.__getitem__, default="streamed")


def footprint(back_end: str, form: str, sizes: Sizes, passes: int) -> int:
    """Estimates the bytes that a form holds for its gradient, apart from fixed-size blocks."""
    if form == "streamed" or (back_end == "cpu" and form == "projected" and is_narrow(sizes)):
        return 0
    couplings, later = sizes.votes // sizes.out_dim, passes - 1
    if form == "cached":
        return 4 * 2 * later * couplings
    if form == "stored":
        return 4 * (3 * sizes.votes + 3 * later * couplings)
    queries = sizes.rows * sizes.types * sizes.parents * sizes.in_dim
    return 4 * later * (3 * couplings + 5 * queries)


def is_narrow(sizes: Sizes) -> bool:
    """Whether the C++ projected form is faster with an example in each SIMD lane (projected.h)."""
    return _projected_lanes_cost(sizes, 3) < _projected_attention_cost(sizes, 3)


def has_few_rows(sizes: Sizes) -> bool:
    """Whether the batch is so small that the C++ stored form puts a child in each SIMD lane."""
    return sizes.positions == 1 and sizes.rows <= (6 if sizes.in_dim <= 2 * LANES else 2)


def num_folds(sizes: Sizes) -> int:
    """Returns the number of rows that each example is split into, to fill the SIMD lanes."""
    return min(sizes.positions, LANES // math.gcd(sizes.rows, LANES)) if sizes.rows < LANES else 1


def _xla_costs(sizes: Sizes, passes: int, platform: str) -> dict[str, float]:
    """Estimates each form's memory traffic in values, as counted in programs for an H100.

    The streamed form does all the stored form's work and more, so it is used only to save memory.
    """
    (b, p, t, j, d, o), later = sizes, passes - 1
    children, couplings, weights = b * p * t * d, b * p * t * j, t * j * d * o
    product, launch = _CPU_COSTS if platform == "cpu" else _ACCELERATOR_COSTS
    stored = (4 + 6 * later) * sizes.votes + 3 * (children + weights + product * b * p * weights)
    projected = 3 * children + 3 * (1 + 2 * later) * weights * (1 + product * b)
    per_pass = 8 * children + (12 + 6 * product * d) * couplings + 13 * b * t * j * d + 10 * launch
    # On a CPU the stored form is at least a match for textbook JAX. The projected one is so only if
    # its queries and its gradients of the children are few beside the votes.
    if platform == "cpu" and later * (2 * children + 8 * b * t * j * d) > 2 * sizes.votes:
        return {"stored": stored}
    return {"stored": stored, "projected": projected + later * per_pass}


def _kernel_costs(sizes: Sizes, passes: int) -> dict[str, float]:
    """Estimates each C++ form's time in picoseconds. BUILD_NOTES.md says how that was fitted."""
    (b, p, t, j, d, o), later, sweeps = sizes, passes - 1, 2 * passes + 1
    folds, weights = num_folds(sizes), t * j * d * o
    folded, children = round_up(b * folds) * -(-p // folds) * t, round_up(b) * p * t
    streamed = sweeps * (folded * d * (12.3 * j * o + 232) + 176 * weights)
    streamed += later * folded * j * 104 * o
    cached = sweeps * (children * d * (12.4 * j * o + 111) + 171 * weights)
    cached += later * children * j * (16.5 * o + 618)
    stored = b * p * t * (d * (53 * j * o + 1500) + 680 * sweeps * j * round_up(o)) + 1800 * weights
    stored += 3700 * later * b * round_up(p * t) * j
    projected = _projected_lanes_cost if is_narrow(sizes) else _projected_attention_cost
    sums = later * b * j * o  # These values go from one pass to the next.
    others = {
        "stored": stored * (0.6 if has_few_rows(sizes) else 1),
        "projected": projected(sizes, passes),
    }
    costs = {
        "streamed": streamed + 16_600 * sums + 13e6 * passes,
        "cached": cached + 12_700 * sums + 21e6 * passes,
        **{form: _SPEED_RATIO * x + 7_800 * sums + 13e6 * passes for form, x in others.items()},
    }
    held = footprint("cpu", "cached", sizes, passes)
    costs["cached"] += 110 * held if held > _REUSED_BYTES else 0
    if not 0 < held <= _MAX_CACHED_BYTES:
        del costs["cached"]
    return costs


def _projected_lanes_cost(sizes: Sizes, passes: int) -> float:
    (b, p, t, j, d, o), later = sizes, passes - 1
    per_child = later * j * (290 * d + 2700) + 570 * (2 * passes + 1) * d
    per_type = 120 * (2 + 3 * later) * j * d * o + -(-p // num_folds(sizes)) * per_child
    return round_up(b * num_folds(sizes)) * t * per_type


def _projected_attention_cost(sizes: Sizes, passes: int) -> float:
    (b, p, t, j, d, o), later = sizes, passes - 1
    projections = (1 + 2 * later) * j * d * (61 * b * round_up(o) + 1300 * o)
    per_parent = later * (round_up(d) * (82 * p + 8400) + 14_000 * round_up(p))
    return t * (projections + b * (j * per_parent + 260 * (2 * passes + 1) * p * d))


def round_up(count: int, multiple: int = LANES) -> int:
    """Rounds up to a multiple, by default to a whole number of SIMD vectors."""
    return -(-count // multiple) * multiple


def _accelerator_bytes() -> int:
    """Returns the device's memory, rounded down to whole GiB so that all hosts agree."""
    stats = jax.local_devices()[0].memory_stats() or {}
    return stats.get("bytes_limit", _SMALL_ACCELERATOR_BYTES) >> 30 << 30
