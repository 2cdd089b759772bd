"""`VoteOps`: the sums over a layer's votes, and the softmax over a child's parents.

A row is one routing problem: an example, or one window of an example in a convolutional layer.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import get_opaque_trace_state

from caps_jax.capsules import Precision, upcast
from caps_jax.jax_utils import on_local_batch
from caps_jax.kernels import gaussians, platforms, table, xla
from caps_jax.kernels.gaussians import StoredGaussians, Votes
from caps_jax.kernels.halves import AGREEMENT, WEIGHTED_SUM, UnstoredVotes
from caps_jax.kernels.layout import ANY_PLATFORM


@dataclasses.dataclass(frozen=True)
class Windows:
    """The unpadded, square windows of a map with `types` children at each position.

    A child is in every row whose window contains it. A slot is one offset in one window. The rows
    of an image are adjacent, so that a sharded batch stays on its devices.
    """

    height: int
    width: int
    size: int
    stride: int
    types: int

    @property
    def pixels(self) -> np.ndarray:
        """The flat index of the pixel in each slot, `[H', W', K, K]`."""
        numbers = np.arange(self.height * self.width).reshape(self.height, self.width)
        windows = np.lib.stride_tricks.sliding_window_view(numbers, (self.size, self.size))
        return windows[:: self.stride, :: self.stride]

    @property
    def children_per_row(self) -> float:
        return len(np.unique(self.pixels)) * self.types / math.prod(self.pixels.shape[:2])

    def row_counts(self, like: Array) -> Array:
        """Returns the number of rows that contain each child, `[B, I]`."""
        counts = np.bincount(self.pixels.ravel())[self.pixels].astype(like.dtype).reshape(1, -1, 1)
        return jnp.broadcast_to(counts, self._by_slot(like)).reshape(like.shape[:2])

    def logsumexp_over_rows(self, log_sums: Array) -> Array:
        """Replaces each entry of `[B, I]` by the log-sum-exp over the rows with that child."""
        x = log_sums.reshape(self._by_slot(log_sums))
        padding = jnp.full_like(x[:, :1], jnp.finfo(x.dtype).min / 2)
        x = jnp.concatenate([x, padding], 1)[:, self._same_pixel_slots()]
        shift = lax.stop_gradient(x.max(1))
        return (jnp.log(jnp.exp(x - shift[:, None]).sum(1)) + shift).reshape(log_sums.shape)

    def _by_slot(self, x: Array) -> tuple[int, int, int]:
        return x.shape[0] // math.prod(self.pixels.shape[:2]), self.pixels.size, self.types

    def _same_pixel_slots(self) -> np.ndarray:
        """Returns a table whose column n lists the slots that hold the same pixel as slot n.

        Short columns are padded with the index after the last slot.
        """
        pixels = self.pixels.ravel()
        order, counts = np.argsort(pixels, kind="stable"), np.bincount(pixels)
        rank = np.arange(len(pixels)) - np.searchsorted(pixels[order], pixels[order])
        slots = np.full((counts.max(), len(counts)), len(pixels))
        slots[rank, pixels[order]] = order
        return slots[:, pixels]


class VoteOps:
    """What a routing is given as `ops`, if its call names that argument.

    This class sums stored votes. A layer gives a subclass if a kernel can take some of the sums
    without them. `weights` are `[B, I, J]`.
    """

    def __init__(
        self, votes: Array, present: Array | None = None, windows: Windows | None = None
    ) -> None:
        self._votes, self._present, self._windows = votes, present, windows
        self.history: list[Array] = []  # The results of `softmax`, which are shown as couplings.
        self._trace = get_opaque_trace_state()

    @property
    def even_share(self) -> Array:
        """The number of children for each parent, without padding, as an array `[B, 1]`."""
        _, children, parents, _ = self._votes.shape
        if self._present is not None:
            return jnp.maximum(self._present.sum(1, keepdims=True), 1) / parents
        count = self._windows.children_per_row if self._windows else children
        return jnp.full((self._votes.shape[0], 1), count / parents, self._votes.dtype)

    def softmax(self, logits: Array | None = None, *, among_windows: bool = True) -> Array:
        """Returns couplings `[B, I, J]` that sum to 1 over all of a child's parents.

        Without logits they are uniform. Padding gets couplings of 0. In a convolutional layer of
        matrix capsules, a child's parents are those of all the windows that contain it or,
        without `among_windows`, those of one window.
        """
        local = _uniform if logits is None else _softmax
        given = self._votes[..., 0] if logits is None else self._for_each_vote(logits)
        windows = self._windows if among_windows else None
        couplings = on_local_batch(lambda x, _: local(x, windows), 1, given, ())
        couplings = couplings if self._present is None else couplings * self._present[..., None]
        # A value from within a user's transformation, such as jax.checkpoint, cannot leave it.
        if get_opaque_trace_state() == self._trace:
            self.history.append(couplings)
        return couplings

    def _for_each_vote(self, x: Array) -> Array:
        shape = self._votes.shape[:3]
        return x if x.shape == shape else x + jnp.zeros_like(self._votes[..., 0])

    def _for_each_parent(self, x: Array) -> Array:
        shape = self._votes.shape[0], *self._votes.shape[2:]
        return x if x.shape == shape else x + jnp.zeros_like(self._votes[:, 0])

    def agreement(self, v: Array) -> Array:
        """Returns votes_ij . v_j, `[B, I, J]`, for a vector for each parent, `[B, J, O]`."""
        return xla.agreement(self._votes, self._for_each_parent(v))

    def weighted_sum(self, weights: Array) -> Array:
        """Returns sum_i weights_ij votes_ij, `[B, J, O]`."""
        return xla.weighted_sum(self._votes, self._for_each_vote(weights))

    def moments(self, weights: Array) -> tuple[Array, Array]:
        """Returns the votes' mean and variance `[B, J, O]`, under weights that sum to 1 over I."""
        mean = (weights[..., None] * self._votes).sum(1)
        return mean, (weights[..., None] * jnp.square(self._votes - mean[:, None])).sum(1)

    def distances(self, centres: Array, scales: Array) -> Array:
        """Returns sum_o scales_jo (votes_ijo - centres_jo)^2, `[B, I, J]`, for two `[B, J, O]`."""
        return (scales[:, None] * jnp.square(self._votes - centres[:, None])).sum(3)


class VectorOps(VoteOps):
    """Takes `agreement` and `weighted_sum` on a kernel, in a layer of vector capsules."""

    def __init__(self, votes: Array, present: Array | None, unstored: UnstoredVotes) -> None:
        super().__init__(votes, present)
        self._unstored = unstored

    def agreement(self, v: Array) -> Array:
        return self._unstored.call(AGREEMENT, self._for_each_parent(v))

    def weighted_sum(self, weights: Array) -> Array:
        return self._unstored.call(WEIGHTED_SUM, self._for_each_vote(weights))


@dataclasses.dataclass(frozen=True)
class MatrixVotes:
    """The votes u_i W_ij + offset_i of 4x4 poses, which are flattened to 16 numbers.

    Attributes:
        w: A matrix for each child and parent, `[I, J, 16]`.
        offsets: `[I, 16]`. They get no gradient.
        precision, implementation: As in `em_routing`.
    """

    w: Array
    offsets: Array
    precision: Precision
    implementation: str | None

    @classmethod
    def of(
        cls, w: Array, coordinates: Array, precision: Precision, implementation: str | None
    ) -> Self:
        """Takes `w [T, J, 4, 4]` and `coordinates [I, 2]`, as `em_routing` does."""
        each = jnp.concatenate([w.reshape(*w.shape[:2], 16)] * (len(coordinates) // len(w)))
        offsets = lax.stop_gradient(coordinates) @ np.eye(16, dtype=coordinates.dtype)[[3, 7]]
        return cls(each, offsets, precision, implementation)

    def votes(self, u: Array) -> Array:
        """Returns `[B, I, J, 16]` for poses `[B, I, 16]`. Under jit, unused votes cost nothing."""
        return self.on_rows_last(table.PLAIN, lambda x: x.votes, u)

    def on_rows_last(
        self, name: str | None, method: Callable[..., Any], u: Array, *arrays: Array
    ) -> Any:
        """Calls a method of `StoredGaussians` on a back end. Its passes have the rows last."""
        if name in ("gpu", "tpu"):
            raise ValueError(f'matrix capsules have no "{name}" kernel: use "xla" or None')

        def run(function: Callable[..., Any], batched: Any, shared: Any) -> Any:
            u, *arrays = (jnp.moveaxis(x, 0, -1) for x in batched)
            results = function(Votes(u, *shared), *arrays)
            return jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0), results)

        on_stored = functools.partial(gaussians.on_stored, method, self.precision)
        branches: dict[str, Any] = {ANY_PLATFORM: functools.partial(run, on_stored)}
        if name != table.PLAIN and table.uses_cpu_kernel(name, u.dtype):
            branches["cpu"] = functools.partial(run, functools.partial(gaussians.on_cpu, method))
        local = functools.partial(platforms.dispatch, branches)
        return on_local_batch(local, 1, (u, *arrays), (self.w, self.offsets))


class MatrixOps(VoteOps):
    """Takes the sums with the passes of kernels/gaussians.py, for poses `u [B, I, 16]`."""

    def __init__(
        self, votes: Array, present: Array | None, windows: Windows | None, u: Array, w: MatrixVotes
    ) -> None:
        super().__init__(votes, present, windows)
        self._u, self._w = u, w

    def agreement(self, v: Array) -> Array:
        return self._run(StoredGaussians.dots, self._for_each_parent(v))

    def weighted_sum(self, weights: Array) -> Array:
        return self._run(StoredGaussians.sum, self._for_each_vote(weights))

    def moments(self, weights: Array) -> tuple[Array, Array]:
        return self._run(StoredGaussians.fit, self._for_each_vote(weights))

    def distances(self, centres: Array, scales: Array) -> Array:
        return self._run(StoredGaussians.distances, *map(self._for_each_parent, (centres, scales)))

    def _run(self, method: Callable[..., Any], *arrays: Array) -> Any:
        return self._w.on_rows_last(self._w.implementation, method, self._u, *arrays)


def _uniform(like: Array, windows: Windows | None) -> Array:
    ones, parents = jnp.ones_like(like), like.shape[2]
    return ones / (parents if windows is None else parents * windows.row_counts(like)[..., None])


@jax.custom_jvp
def _over_parents(logits: Array) -> Array:
    """A softmax whose gradient saves only its result, which a weighted sum saves anyway."""
    return xla.parent_softmax(logits, leaky=False)


@_over_parents.defjvp
def _over_parents_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    couplings, (change,) = _over_parents(*primals), tangents
    return couplings, couplings * (change - (couplings * change).sum(2, keepdims=True))


def _softmax(logits: Array, windows: Windows | None) -> Array:
    if windows is None:
        return _over_parents(upcast(logits))
    shift = lax.stop_gradient(logits.max(2))
    odds = jnp.exp(logits - shift[..., None])
    total = jnp.log(odds.sum(2)) + shift
    return odds * jnp.exp(shift - windows.logsumexp_over_rows(total))[..., None]
