"""The routing passes of the "xla" back end, which are the forms of layout.py in plain JAX.

The passes use einsums, because on a CPU jaxlib 0.10.2 miscompiles the gradient of the equivalent
products and sums once they are large.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from caps_jax.capsules import Precision
from caps_jax.jax_utils import vary_like
from caps_jax.kernels.layout import ANY_PLATFORM, BackEnd, Inputs, Layout, Problem

# On a CPU a block should stay in cache. An accelerator needs few blocks that each fill the chip.
_VOTES_IN_CPU_BLOCK, _VOTES_IN_BLOCK = 2**20, 2**23


def parent_softmax(logits: Array, leaky: bool, axis: int = -1) -> Array:
    """Applies a softmax over the parents. If `leaky`, the denominator has an extra logit of 0."""
    shift = lax.stop_gradient(logits.max(axis, keepdims=True, initial=0 if leaky else -jnp.inf))
    weights = jnp.exp(logits - shift)
    return weights / (weights.sum(axis, keepdims=True) + (jnp.exp(-shift) if leaky else 0))


def agreement(votes: Array, probe: Array) -> Array:
    """Returns V_ij . p_j for stored votes. With the parents first, a CPU does not copy those."""
    return jnp.einsum("bjio,bjo->bij", votes.swapaxes(1, 2), probe, precision="highest")


def weighted_sum(votes: Array, factor: Array) -> Array:
    """Returns sum_i f_ij V_ij for stored votes `[B, I, J, O]`."""
    return jnp.einsum("bij,bjio->bjo", factor, votes.swapaxes(1, 2), precision="highest")


class _Unblocked:
    """The base of the forms that process all of `u [B, I, D]` and `w [T, J, D, O]` at once.

    `first_pass` has uniform couplings, and `route_pass` adds any initial `logits [B, I, J]`.
    """

    def __init__(self, inputs: Inputs) -> None:
        sizes = inputs.sizes
        self.u = inputs.u.reshape(sizes.rows, sizes.positions, sizes.types, sizes.in_dim)
        self.w = inputs.w
        self.logits = inputs.logits
        self.leaky = inputs.leaky
        self.einsum = functools.partial(jnp.einsum, precision=inputs.precision)
        self.fixed_couplings = False  # Whether the gradient takes the couplings as constants.

    def _couplings(self, agreement: Array, axes: str) -> Array:
        """`axes` names those of the agreement, with p and t for the children, or i for both."""
        if self.logits is not None:
            by_type = self.logits.reshape(*self.u.shape[:3], self.w.shape[1])
            own_axes, logits = ("bij", self.logits) if "i" in axes else ("bptj", by_type)
            agreement += jnp.einsum(f"{own_axes}->{axes}", logits)
        couplings = parent_softmax(agreement, self.leaky, axes.index("j"))
        return lax.stop_gradient(couplings) if self.fixed_couplings else couplings


class Stored(_Unblocked):
    """The stored form for an accelerator. `first_pass` computes the votes, and must come first."""

    def first_pass(self) -> Array:
        votes = self.einsum("bptd,tjdo->bptjo", self.u, self.w)
        rows, positions, types, parents, out_dim = votes.shape
        self.votes = votes.reshape(rows, positions * types, parents, out_dim)
        return self.votes.sum(1) / (parents + self.leaky)

    def route_pass(self, guide: Array) -> Array:
        einsum = functools.partial(jnp.einsum, precision="highest")
        couplings = self._couplings(einsum("bijo,bjo->bij", self.votes, guide), "bij")
        return einsum("bij,bijo->bjo", couplings, self.votes)


class StoredByParent(_Unblocked):
    """The stored form for a CPU, where a product with the other layout would copy the votes."""

    def store_votes(self) -> None:
        votes = self.einsum("bptd,tjdo->bjpto", self.u, self.w)
        rows, parents, positions, types, out_dim = votes.shape
        self.votes = votes.reshape(rows, parents, positions * types, out_dim)

    def route_pass(self, guide: Array) -> Array:
        couplings = self._couplings(jnp.einsum("bjio,bjo->bji", self.votes, guide), "bji")
        return jnp.einsum("bji,bjio->bjo", couplings, self.votes)


class Projected(_Unblocked):
    """The projected form: attention, with a query for each type and parent."""

    def first_pass(self) -> Array:
        return self.einsum("btd,tjdo->bjo", self.u.sum(1), self.w) / (self.w.shape[1] + self.leaky)

    def route_pass(self, guide: Array) -> Array:
        queries = self.einsum("bjo,tjdo->btjd", guide, self.w)
        couplings = self._couplings(self.einsum("btjd,bptd->btjp", queries, self.u), "btjp")
        sums = self.einsum("btjp,bptd->btjd", couplings, self.u)
        return self.einsum("btjd,tjdo->bjo", sums, self.w)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Blocks:
    """The streamed form: the children and their weights, in blocks of t types at p positions.

    Each block's votes are recomputed for the gradient, so they never exist all at once. Padding is
    zero, and a zero vote adds nothing to any sum.
    """

    u: Array  # [type block, position block, B, p, t, D]
    w: Array  # [type block, t, J, D, O]
    logits: Array | None  # [type block, position block, B, p, t, J]
    leaky: bool = dataclasses.field(metadata={"static": True})
    precision: Precision = dataclasses.field(metadata={"static": True})
    fixed_couplings: bool = dataclasses.field(default=False, metadata={"static": True})

    def route_pass(self, guide: Array | None) -> Array:
        """Returns the sums `[B, J, O]` of the votes, coupled by their agreement with the guide."""
        return self.route_passes([guide])[0]

    def route_passes(self, guides: Sequence[Array | None]) -> Array:
        """Returns the stacked sums for several guides. A guide of None stands for zeros."""

        def add_types(sums: Array, blocks: tuple[Any, Array]) -> tuple[Array, None]:
            children, w = blocks

            @functools.partial(jax.checkpoint, prevent_cse=False)
            def add_block(sums: Array, block: Any) -> tuple[Array, None]:
                # Votes are the same in every iteration, so differentiation would lift them out of
                # the routing loop and store them all. Tying them to the guides prevents that.
                (u, logits), tied = lax.optimization_barrier((block, guides))
                return sums + self._block_sums(u, w, logits, tied), None

            return lax.scan(add_block, sums, children)

        shape = (len(guides), self.u.shape[2], self.w.shape[2], self.w.shape[4])
        zeros = vary_like(jnp.zeros(shape, self.u.dtype), *jax.tree.leaves((self, guides)))
        return lax.scan(add_types, zeros, ((self.u, self.logits), self.w))[0]

    def _block_sums(
        self, u: Array, w: Array, logits: Array | None, guides: Sequence[Array | None]
    ) -> Array:
        einsum = functools.partial(jnp.einsum, precision=self.precision)
        votes = einsum("bptd,tjdo->bjpto", u, w)

        def sums(guide: Array | None) -> Array:
            terms = [] if logits is None else [logits.transpose(0, 3, 1, 2)]
            terms += [] if guide is None else [einsum("bjpto,bjo->bjpt", votes, guide)]
            if not terms:
                return einsum("btd,tjdo->bjo", u.sum(1), w) / (w.shape[1] + self.leaky)
            couplings = parent_softmax(functools.reduce(jnp.add, terms), self.leaky, axis=1)
            couplings = lax.stop_gradient(couplings) if self.fixed_couplings else couplings
            return einsum("bjpt,bjpto->bjo", couplings, votes)

        return jnp.stack([sums(guide) for guide in guides])


def to_blocks(inputs: Inputs, votes_in_block: int) -> Blocks:
    """Splits the children, the weights and any logits into blocks of about so many votes."""
    u, w, logits, leaky, precision = inputs
    types, parents, _, out_dim = w.shape
    rows, positions = len(u), u.shape[1] // types
    children_in_block = max(1, votes_in_block // max(1, rows * parents * out_dim))

    def by_position(x: Array) -> Array:
        return _split(x.reshape(rows, positions, types, x.shape[2]), 1, children_in_block)

    def by_type(x: Array) -> Array:
        return _split(x, 3, types_in_block).transpose(3, 1, 0, 2, 4, 5)

    u, logits = jax.tree.map(by_position, (u, logits))
    types_in_block = max(1, children_in_block // u.shape[2])
    u, logits = jax.tree.map(by_type, (u, logits))
    return Blocks(u, _split(w, 0, types_in_block), logits, leaky, precision)


def _split(x: Array, axis: int, max_size: int) -> Array:
    """Splits an axis into blocks of at most `max_size`, preferring a size that needs no padding."""
    length = x.shape[axis]
    fewest = math.ceil(length / max_size)
    blocks = next((n for n in range(fewest, 2 * fewest) if length % n == 0), fewest)
    size = math.ceil(length / blocks)
    padding = [(0, blocks * size - n if i == axis else 0) for i, n in enumerate(x.shape)]
    return jnp.pad(x, padding).reshape(*x.shape[:axis], blocks, size, *x.shape[axis + 1 :])


class _Machine(NamedTuple):
    """The seconds that a call, a kernel's launch, a product and moving one value take."""

    call: float
    launch: float
    product: float
    value: float


_H100 = _Machine(call=45e-6, launch=3e-6, product=1.5e-12 / 128, value=1.5e-12)
_CPU = _Machine(call=0, launch=0, product=2e-10 / 32, value=2e-10)


def _stored_cost(machine: _Machine, problem: Problem) -> float:
    """The values are the operands that were counted in programs compiled for an H100."""
    sizes = problem.sizes
    children = sizes.rows * sizes.children * sizes.in_dim
    values = (4 + 6 * problem.later) * sizes.votes + 3 * (children + sizes.weights)
    products = 3 * sizes.votes * sizes.in_dim
    return machine.call + machine.value * values + machine.product * products


def _projected_cost(machine: _Machine, problem: Problem) -> float:
    sizes, later = problem.sizes, problem.later
    children = sizes.rows * sizes.children * sizes.in_dim
    weights = 3 * (1 + 2 * later) * sizes.weights
    per_pass = 8 * children + 12 * sizes.couplings + 13 * sizes.queries
    values = 3 * children + weights + later * per_pass
    products = sizes.rows * weights + 6 * later * sizes.couplings * sizes.in_dim
    launches = machine.call + 10 * later * machine.launch
    return launches + machine.value * values + machine.product * products


def _projected_cost_on_cpu(problem: Problem) -> float:
    """On a CPU this form beats textbook JAX only if it moves little beside the votes' size."""
    sizes = problem.sizes
    moved = problem.later * (sizes.rows * sizes.children * sizes.in_dim + 4 * sizes.queries)
    return _projected_cost(_CPU, problem) if moved <= sizes.votes else math.inf


def _stored_bytes(problem: Problem) -> int:
    return 4 * (3 * problem.sizes.votes + 3 * problem.later * problem.sizes.couplings)


def _projected_bytes(problem: Problem) -> int:
    return 4 * problem.later * (3 * problem.sizes.couplings + 5 * problem.sizes.queries)


# The streamed form does all the stored form's work and more, so it is taken only to save memory.
_LAST_RESORT = 1e9  # seconds

_ANYWHERE = BackEnd("xla", ANY_PLATFORM, precedence=2, is_kernel=False)
_ON_CPU = BackEnd("xla", "cpu", precedence=1, is_kernel=False)

STREAMED = Layout(
    _ANYWHERE,
    "streamed",
    make_passes=functools.partial(to_blocks, votes_in_block=_VOTES_IN_BLOCK),
    cost=lambda _: _LAST_RESORT,
    bytes=lambda _: 0,
)
STORED = Layout(
    _ANYWHERE,
    "stored",
    make_passes=Stored,
    cost=functools.partial(_stored_cost, _H100),
    bytes=_stored_bytes,
)
PROJECTED = Layout(
    _ANYWHERE,
    "projected",
    make_passes=Projected,
    cost=functools.partial(_projected_cost, _H100),
    bytes=_projected_bytes,
)
STREAMED_ON_CPU = dataclasses.replace(
    STREAMED,
    back_end=_ON_CPU,
    make_passes=functools.partial(to_blocks, votes_in_block=_VOTES_IN_CPU_BLOCK),
)
STORED_ON_CPU = dataclasses.replace(
    STORED, back_end=_ON_CPU, make_passes=StoredByParent, cost=functools.partial(_stored_cost, _CPU)
)
PROJECTED_ON_CPU = dataclasses.replace(PROJECTED, back_end=_ON_CPU, cost=_projected_cost_on_cpu)
