"""The three forms of a routing pass, and the choice among them.

With votes V_ij = u_i W_tj, and P = I / T children that share a matrix:

    streamed    forms each vote anew in each pass, and keeps none
    stored      forms the votes once
    projected   forms none: V_ij . g_j = u_i . (W_tj g_j), and s_j = sum_t (sum_p c_ij u_i) W_tj
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax

FORMS = ("streamed", "stored", "projected")
LANES = 16  # the most that a vector of the C++ has

_ROOM_ON_CPU, _SMALL_ACCELERATOR = 2**31, 12 * 2**30  # bytes
_MOST_UNROLLED = 32  # passes. The C++'s other forms unroll their loop, which is slow to compile.
# The time of a multiplication and of a kernel launch, in values that could be moved meanwhile.
_IN_MOVES_ON_CPU, _IN_MOVES_ON_ACCELERATOR = (1 / 32, 0), (1 / 128, 2e6)


class Sizes(NamedTuple):
    rows: int
    positions: int
    types: int
    parents: int
    in_dim: int
    out_dim: int

    @classmethod
    def of(cls, u_shape: Sequence[int], w_shape: Sequence[int]) -> "Sizes":
        """For `u [B, I, D]` and `w [T, J, D, O]`."""
        return cls(u_shape[0], u_shape[1] // w_shape[0], *w_shape)

    @property
    def votes(self) -> int:
        """The numbers in all the votes."""
        return math.prod(self) // self.in_dim


def least_multiplications(sizes: Sizes, passes: int) -> int:
    """The products in the cheapest known forward routing. The first pass needs only sum_p u_i."""
    _, positions, _, _, in_dim, out_dim = sizes
    matrix, later = in_dim * out_dim, 2 * (passes - 1)
    stored = positions * (matrix + later * out_dim)
    projected = matrix + later * (matrix + positions * in_dim)
    return sizes.rows * sizes.types * sizes.parents * min(stored, projected)


def choose(back_end: str, platform: str, sizes: Sizes, passes: int) -> str:
    """The form that costs least with gradients, among those that there is room for."""
    if back_end not in ("cpu", "xla") or (back_end == "cpu" and passes > _MOST_UNROLLED):
        return "streamed"
    costs = (
        _kernel_costs(sizes, passes) if back_end == "cpu" else _xla_costs(sizes, passes, platform)
    )
    room = _ROOM_ON_CPU if platform == "cpu" else _accelerator_bytes() // 2
    fitting = [form for form in costs if footprint(back_end, form, sizes, passes) <= room]
    return min(fitting, key=costs.__getitem__, default="streamed")


def footprint(back_end: str, form: str, sizes: Sizes, passes: int) -> int:
    """About the bytes that a form holds for its gradient, besides blocks of a fixed size."""
    if form == "streamed" or (back_end == "cpu" and form == "projected" and is_narrow(sizes)):
        return 0
    couplings, later = sizes.votes // sizes.out_dim, passes - 1
    if form == "stored":
        return 4 * (3 * sizes.votes + 3 * later * couplings)
    queries = sizes.rows * sizes.types * sizes.parents * sizes.in_dim
    return 4 * later * (3 * couplings + 5 * queries)


def is_narrow(sizes: Sizes) -> bool:
    """Whether the C++ projects with an example in each lane, and not along the children."""
    return _projected_in_lanes(sizes, 3) < _projected_as_attention(sizes, 3)


def has_few_rows(sizes: Sizes) -> bool:
    """Whether the C++ stores the votes with a child in each lane, and not by matrix products."""
    return sizes.positions == 1 and sizes.rows <= (6 if sizes.in_dim <= 2 * LANES else 2)


def folds(sizes: Sizes) -> int:
    """Into how many rows the C++ cuts each example's positions, to fill its lanes."""
    return min(sizes.positions, LANES // math.gcd(sizes.rows, LANES)) if sizes.rows < LANES else 1


def _xla_costs(sizes: Sizes, passes: int, platform: str) -> dict[str, float]:
    """Values that pass through memory, as counted in programs that were compiled for an H100.

    Streaming does all that storing does and more, so it serves only for lack of room.
    """
    (b, p, t, j, d, o), later = sizes, passes - 1
    children, couplings, weights = b * p * t * d, b * p * t * j, t * j * d * o
    product, launch = _IN_MOVES_ON_CPU if platform == "cpu" else _IN_MOVES_ON_ACCELERATOR
    stored = (4 + 6 * later) * sizes.votes + 3 * (children + weights + product * b * p * weights)
    projected = 3 * children + 3 * (1 + 2 * later) * weights * (1 + product * b)
    each = 8 * children + (12 + 6 * product * d) * couplings + 13 * b * t * j * d + 10 * launch
    return {"stored": stored, "projected": projected + later * each}


# The kernel's costs are picoseconds on two Skylake cores, fitted to 90 layers. Only ratios matter.


def _kernel_costs(sizes: Sizes, passes: int) -> dict[str, float]:
    (b, p, t, j, d, o), later, sweeps = sizes, passes - 1, 2 * passes + 1
    weights, children = t * j * d * o, _filled(b * folds(sizes)) * -(-p // folds(sizes)) * t
    streamed = sweeps * (children * d * (42 * j * o + 95) + 250 * weights)
    streamed += later * children * j * (160 * o + 5500)
    stored = b * p * t * (d * (53 * j * o + 1500) + 680 * sweeps * j * _filled(o)) + 1800 * weights
    stored += 3700 * later * b * _filled(p * t) * j
    projected = _projected_in_lanes if is_narrow(sizes) else _projected_as_attention
    return {
        "streamed": streamed,
        "stored": stored * (0.6 if has_few_rows(sizes) else 1),
        "projected": projected(sizes, passes),
    }


def _projected_in_lanes(sizes: Sizes, passes: int) -> float:
    (b, p, t, j, d, o), later = sizes, passes - 1
    of_child = later * j * (290 * d + 2700) + 570 * (2 * passes + 1) * d
    of_type = 120 * (2 + 3 * later) * j * d * o + -(-p // folds(sizes)) * of_child
    return _filled(b * folds(sizes)) * t * of_type


def _projected_as_attention(sizes: Sizes, passes: int) -> float:
    (b, p, t, j, d, o), later = sizes, passes - 1
    projections = (1 + 2 * later) * j * d * (61 * b * _filled(o) + 1300 * o)
    of_parent = later * (_filled(d) * (82 * p + 8400) + 14_000 * _filled(p))
    return t * (projections + b * (j * of_parent + 260 * (2 * passes + 1) * p * d))


def _filled(count: int) -> int:
    return -(-count // LANES) * LANES


def _accelerator_bytes() -> int:
    """Whole GiB, so that the hosts of a cluster agree. Without a device, those of a small one."""
    stats = jax.local_devices()[0].memory_stats() or {}
    return stats.get("bytes_limit", _SMALL_ACCELERATOR) >> 30 << 30
