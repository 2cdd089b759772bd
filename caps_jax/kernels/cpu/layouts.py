"""The "cpu" back end's rows of the table of layouts. Their costs are in costs.py."""

import dataclasses
import functools

from jax import Array

from caps_jax.jax_utils import call_sharded
from caps_jax.kernels import native
from caps_jax.kernels.cpu import attention, costs, halves_costs, lanes
from caps_jax.kernels.layout import BackEnd, Layout, Problem
from caps_jax.kernels.passes import make_squash


def _squash(*arrays: Array) -> Array:
    def local(*arrays: Array) -> Array:
        return native.call("caps_squash", [arrays[0].shape], *arrays)[0]

    return call_sharded(local, 0, 0, *arrays)


# XLA's squash takes a dozen sweeps, and that of cpp/squash.h takes one.
BACK_END = BackEnd(
    "cpu", "cpu", precedence=0, load_error=native.load_error, squash=make_squash(_squash)
)


def _refuse_logits(problem: Problem) -> str | None:
    """Initial logits are as large as the couplings, so only layouts that save those take them."""
    return "this layout takes no initial logits" if problem.has_logits else None


def _require_logits(problem: Problem) -> str | None:
    return None if problem.has_logits else "this layout is only for initial logits"


def _refuse_shared_matrices(problem: Problem) -> str | None:
    if problem.sizes.positions > 1:
        return "this layout needs matrices for each child"
    return _refuse_logits(problem)


def _stored_bytes(problem: Problem) -> int:
    """The votes and their gradient, and each later pass's couplings and their logits' gradient."""
    return 4 * (2 * problem.sizes.votes + 2 * problem.later * problem.sizes.couplings)


def _projected_bytes(problem: Problem) -> int:
    """Each later pass and its gradient save their factors, their queries and their sums."""
    return 4 * problem.later * (3 * problem.sizes.couplings + 5 * problem.sizes.queries)


STREAMED = Layout(
    BACK_END,
    "streamed",
    make_passes=functools.partial(lanes.fold_batch, lanes.Streamed),
    cost=costs.STREAMED,
    bytes=lambda _: 0,
    refusal=_refuse_logits,
)
CACHED = Layout(
    BACK_END,
    "cached",
    make_passes=lanes.Cached,
    cost=costs.CACHED,
    bytes=costs.cached_bytes,
    halves_cost=halves_costs.in_lanes,
)
STREAMED_WITH_LOGITS = dataclasses.replace(CACHED, form="streamed", refusal=_require_logits)
STORED = Layout(
    BACK_END, "stored", make_passes=attention.Stored, cost=costs.STORED, bytes=_stored_bytes
)
STORED_FEW_ROWS = Layout(
    BACK_END,
    "stored",
    make_passes=lanes.Stored,
    cost=costs.STORED_FEW_ROWS,
    bytes=lambda problem: 4 * problem.sizes.votes,
    refusal=_refuse_shared_matrices,
)
PROJECTED_NARROW = Layout(
    BACK_END,
    "projected",
    make_passes=functools.partial(lanes.fold_batch, lanes.Projected),
    cost=costs.PROJECTED_NARROW,
    bytes=lambda _: 0,
    refusal=_refuse_logits,
)
PROJECTED_WIDE = Layout(
    BACK_END,
    "projected",
    make_passes=attention.Projected,
    cost=costs.PROJECTED_WIDE,
    bytes=_projected_bytes,
    halves_cost=halves_costs.projected,
)
