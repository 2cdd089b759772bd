"""Estimates the time of each C++ layout, as a sum of amounts of work times their prices.

The prices are in costs.json, which `python -m experiments.fit_costs` measures and writes. The
letters b, p, t, j, d and o are the sizes B, P, T, J, D and O.
"""

import dataclasses
import functools
import json
import math
from collections.abc import Callable
from pathlib import Path

from caps_jax.kernels.cpu.lanes import LANES, num_folds
from caps_jax.kernels.layout import MAX_UNROLLED_PASSES, Problem, round_up

PRICES_FILE = Path(__file__).with_name("costs.json")

_MAX_CACHED_BYTES = 2**29  # The cached form gains too little to be worth more.
_MAX_FEW_ROWS = 8
_REUSED_BYTES = 30 * 2**20  # By default glibc maps any larger block anew for each call.

Work = dict[str, int]  # An amount of each kind of work, by its name.


@dataclasses.dataclass(frozen=True)
class Cost:
    """A layout's cost, as a function of a problem.

    Attributes:
        name: The layout's name in costs.json.
        work: Returns the work that is particular to the layout.
        applies: Returns whether the layout is meant for a problem. If not, its cost is infinite.
        margin: How many times as fast as another layout it must seem, to be chosen.
    """

    name: str
    work: Callable[[Problem], Work]
    applies: Callable[[Problem], bool] = lambda _: True
    margin: float = 1.0

    def all_work(self, problem: Problem) -> Work:
        b, _, _, j, _, o = problem.sizes
        between_passes = {"passes": problem.later + 1, "sums": (problem.later + 1) * b * j * o}
        return self.work(problem) | between_passes

    def at_prices(self, problem: Problem, prices: dict[str, float]) -> float:
        work = self.all_work(problem)
        return self.margin * sum(prices[kind] * amount for kind, amount in work.items())

    def __call__(self, problem: Problem) -> float:
        if not self.applies(problem):
            return math.inf
        return self.at_prices(problem, _prices()[self.name])


def cached_bytes(problem: Problem) -> int:
    """Each later pass saves its couplings, and its gradient saves that of their logits."""
    return 4 * 2 * problem.later * problem.sizes.couplings


@functools.cache
def _prices() -> dict[str, dict[str, float]]:
    """Returns the seconds that one unit of each kind of work takes, by layout."""
    return json.loads(PRICES_FILE.read_bytes())


def _whole_vectors(count: int) -> int:
    return round_up(count, LANES)


def _folded_rows_and_positions(problem: Problem) -> tuple[int, int]:
    folds = num_folds(problem.sizes)
    return _whole_vectors(problem.sizes.rows * folds), math.ceil(problem.sizes.positions / folds)


def _folding(problem: Problem) -> Work:
    """A folded pass repeats its probes for each fold, and adds up the folds' sums."""
    b, _, _, j, _, o = problem.sizes
    folds = num_folds(problem.sizes)
    return {"folded sums": (problem.later + 1) * folds * b * j * o if folds > 1 else 0}


def _votes_in_lanes(problem: Problem, rows: int, positions: int) -> Work:
    _, _, t, j, d, o = problem.sizes
    children = rows * positions * t
    return {
        "products": problem.sweeps * children * j * d * o,
        "children": problem.sweeps * children * d,
        "weights": problem.sweeps * problem.sizes.weights,
        "votes": problem.later * children * j * o,
        "couplings": problem.later * children * j,
    }


def _streamed(problem: Problem) -> Work:
    return _votes_in_lanes(problem, *_folded_rows_and_positions(problem)) | _folding(problem)


def _cached(problem: Problem) -> Work:
    held = cached_bytes(problem)
    work = _votes_in_lanes(problem, _whole_vectors(problem.sizes.rows), problem.sizes.positions)
    return work | {"fresh bytes": held if held > _REUSED_BYTES else 0}


def _stored(problem: Problem) -> Work:
    b, p, t, j, d, o = problem.sizes
    return {
        "products": b * p * t * d * _whole_vectors(j * o),
        "children": b * p * t * d,
        "weights": problem.sizes.weights,
        "votes": problem.sizes.votes,
        "votes read": problem.later * b * p * t * j * _whole_vectors(o),
        "couplings": problem.later * b * _whole_vectors(p * t) * j,
    }


def _stored_few_rows(problem: Problem) -> Work:
    b, _, t, j, d, o = problem.sizes
    children = _whole_vectors(t)
    return {
        "products": b * children * j * d * o,
        "children": b * children * d,
        "weights": children * j * d * o,
        "votes read": (problem.later + 1) * b * children * j * o,
        "couplings": problem.later * b * children * j,
    }


def _projected_narrow(problem: Problem) -> Work:
    _, _, t, j, d, _ = problem.sizes
    rows, positions = _folded_rows_and_positions(problem)
    children = rows * positions * t
    return {
        "projections": (2 + 3 * problem.later) * rows * problem.sizes.weights,
        "weights": problem.sweeps * problem.sizes.weights,
        "products": problem.later * children * j * d,
        "children": problem.sweeps * children * d,
        "couplings": problem.later * children * j,
        **_folding(problem),
    }


def _projected_wide(problem: Problem) -> Work:
    b, p, t, j, d, o = problem.sizes
    projections = 1 + 2 * problem.later
    return {
        "projections": projections * b * t * j * d * _whole_vectors(o),
        "weights": projections * problem.sizes.weights,
        "queries": problem.later * b * t * j * _whole_vectors(d),
        "products": problem.later * b * t * j * p * _whole_vectors(d),
        "children": problem.sweeps * b * p * t * d,
        "couplings": problem.later * b * t * j * _whole_vectors(p),
    }


def _can_unroll(problem: Problem) -> bool:
    return problem.later < MAX_UNROLLED_PASSES


def _is_worth_caching(problem: Problem) -> bool:
    return _can_unroll(problem) and 0 < cached_bytes(problem) <= _MAX_CACHED_BYTES


def _has_few_rows(problem: Problem) -> bool:
    return problem.sizes.rows <= _MAX_FEW_ROWS


STREAMED = Cost("streamed", _streamed)
CACHED = Cost("cached", _cached, _is_worth_caching)
STORED = Cost("stored", _stored, _can_unroll)
# Where the two stored layouts seem level, this one has been slower by up to two thirds.
STORED_FEW_ROWS = Cost("stored, few rows", _stored_few_rows, _has_few_rows, margin=1.15)
PROJECTED_NARROW = Cost("projected, narrow", _projected_narrow)
PROJECTED_WIDE = Cost("projected, wide", _projected_wide, _can_unroll)
