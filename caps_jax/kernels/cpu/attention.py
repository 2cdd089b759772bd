"""Passes that are matrix products around cpp/attention.h, and keep their couplings.

The votes' gradient is a sum of terms, factors times probe: (c, ds) for each iteration, and (db, g)
for each after the first.
"""

import dataclasses
import math

import chex
import jax.numpy as jnp
import numpy as np
from jax import Array

from caps_jax.kernels import native
from caps_jax.kernels.contraction import einsum
from caps_jax.kernels.forms import Sizes
from caps_jax.kernels.passes import Iteration, Kept, Passes

_ENOUGH_TASKS = 8
_LEAST_VALUES_IN_PART = 2**15


@dataclasses.dataclass(frozen=True)
class _Attending(Passes):
    u: Array
    w: Array
    leaky: bool

    @property
    def children(self) -> Array:
        """`[B, P, T, D]`."""
        return self.u.reshape(*Sizes.of(self.u.shape, self.w.shape)[:3], self.u.shape[2])

    @property
    def uniform(self) -> float:
        """The first iteration's couplings."""
        return 1 / (self.w.shape[1] + self.leaky)

    def _sum_positions(self, keys: Array) -> Array:
        """The uniformly coupled sum of `[B, P, N, E]` over P."""
        rows, positions, count, size = keys.shape
        flat, factor = keys.reshape(rows, positions, count * size), np.float32(self.uniform)
        return native.call("caps_sum_positions", [(rows, count, size)], flat, factor=factor)[0]

    def _attend(
        self, keys: Array, queries: Array, couplings: Array | None, shared_keys: bool
    ) -> tuple[Array, Array]:
        """The factors `[B, T, J, P]`, and the weighted keys, in the queries' shape `[B, T, J, E]`.

        The keys are `[B, P, T, E]` if the parents share them, and otherwise `[B, P, J, E]`.
        """
        (rows, types, parents, size), positions = queries.shape, keys.shape[1]
        chex.assert_shape(keys, (rows, positions, types if shared_keys else parents, size))
        most = positions * parents * size // _LEAST_VALUES_IN_PART
        parts = max(1, min(math.ceil(_ENOUGH_TASKS / max(1, rows * types)), most))
        factors, sums = native.call(
            "caps_attend",
            [(rows, types, parents, positions), (parts, *queries.shape)],
            *(keys, queries, jnp.zeros(0, keys.dtype) if couplings is None else couplings),
            leaky=self.leaky,
            shared_keys=shared_keys,
        )
        return factors, native.add_parts(sums)


class Stored(_Attending):
    """The stored form. The first pass keeps the votes, and each later one its factors."""

    def first_pass(self) -> tuple[Array, Kept]:
        (rows, children, _), (_, parents, _, out_dim) = self.u.shape, self.w.shape
        votes = einsum("bptd,tjdo->bptjo", self.children, self.w)
        first = (votes.reshape(rows, children, parents, out_dim),)
        return self._sum_positions(first[0]), first

    def route_pass(self, first: Kept, guide: Array) -> tuple[Array, Kept]:
        couplings, sums = self._attend(first[0], guide[:, None], None, shared_keys=False)
        return sums[:, 0], (couplings,)

    def guide_grad(self, first: Kept, kept: Kept, guide: Array, ds: Array) -> tuple[Array, Kept]:
        dlogits, dguide = self._attend(first[0], ds[:, None], kept[0], shared_keys=False)
        return dguide[:, 0], (dlogits,)

    def input_grads(self, first: Kept, ds: Array, later: list[Iteration]) -> tuple[Array, Array]:
        rows, children, parents, _ = first[0].shape
        terms = [jnp.full((rows, 1, parents, children), self.uniform, ds.dtype), ds]
        for guide, ds, (couplings,), (dlogits,) in later:
            terms += [couplings, ds, dlogits, guide]
        return self._grads(terms)

    def input_grads_at_fixed_couplings(
        self, first: Kept, kept: Kept, guide: Array, ds: Array
    ) -> tuple[Array, Array]:
        return self._grads([kept[0], ds])

    def _grads(self, terms: list[Array]) -> tuple[Array, Array]:
        dvotes = einsum("btji,bjo->btijo", *terms)[:, 0]
        dvotes = dvotes.reshape(*self.children.shape[:3], *dvotes.shape[2:])
        du = einsum("bptjo,tjdo->bptd", dvotes, self.w)
        return du.reshape(self.u.shape), einsum("bptd,bptjo->tjdo", self.children, dvotes)


class Projected(_Attending):
    """The projected form, for wide children.

    The first pass keeps the children's uniform sum `[B, T, D]`. Each later one keeps its factors,
    its queries W probe, and its sums of the children.
    """

    def first_pass(self) -> tuple[Array, Kept]:
        total = self._sum_positions(self.children)
        return einsum("btd,tjdo->bjo", total, self.w), (total,)

    def route_pass(self, first: Kept, guide: Array) -> tuple[Array, Kept]:
        return self._pass(guide, None)

    def guide_grad(self, first: Kept, kept: Kept, guide: Array, ds: Array) -> tuple[Array, Kept]:
        return self._pass(ds, kept[0])

    def input_grads(self, first: Kept, ds: Array, later: list[Iteration]) -> tuple[Array, Array]:
        (total,) = first
        if not later:
            dtotal = einsum("bjo,tjdo->btd", self.uniform * ds, self.w)
            du = jnp.broadcast_to(dtotal[:, None], self.children.shape)
            return du.reshape(self.u.shape), einsum("btd,bjo->tjdo", total, ds)
        like_couplings, _, like_sums = later[0].forward
        for_u = [jnp.full_like(like_couplings, self.uniform), self._project(ds)]
        for_w = [jnp.broadcast_to(total[:, :, None], like_sums.shape), ds]
        for guide, ds, (couplings, of_guide, by_c), (dlogits, of_ds, by_db) in later:
            for_u += [couplings, of_ds, dlogits, of_guide]
            for_w += [by_c, ds, by_db, guide]
        return self._grads(for_u, for_w)

    def input_grads_at_fixed_couplings(
        self, first: Kept, kept: Kept, guide: Array, ds: Array
    ) -> tuple[Array, Array]:
        couplings, _, sums = kept
        return self._grads([couplings, self._project(ds)], [sums, ds])

    def _project(self, probe: Array) -> Array:
        return einsum("bjo,tjdo->btjd", probe, self.w)

    def _pass(self, probe: Array, couplings: Array | None) -> tuple[Array, Kept]:
        queries = self._project(probe)
        factors, sums = self._attend(self.children, queries, couplings, shared_keys=True)
        return einsum("btjd,tjdo->bjo", sums, self.w), (factors, queries, sums)

    def _grads(self, for_u: list[Array], for_w: list[Array]) -> tuple[Array, Array]:
        du = einsum("btjp,btjd->bptd", *for_u)
        return du.reshape(self.u.shape), einsum("btjd,bjo->tjdo", *for_w)
