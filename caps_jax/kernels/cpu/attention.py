"""Routing passes that are matrix products around cpp/attention.h, and save their couplings.

The symbols are those of kernels/passes.py. The votes' gradient is a sum of terms, each a factor
times a probe: c times ds for each iteration, and db times g for each iteration after the first.
"""

import functools
import math
from typing import NamedTuple

import chex
import jax.numpy as jnp
from jax import Array

from caps_jax.kernels import native
from caps_jax.kernels.contraction import einsum
from caps_jax.kernels.passes import Gradients, Halves, Iteration, Passes, Residuals

_TARGET_TASKS = 8
_MIN_VALUES_IN_PART = 2**15


class _AttentionPasses(Passes):
    @property
    def children(self) -> Array:
        """The children as `[B, P, T, D]`: P positions of T types."""
        return self.u.reshape(*self.sizes[:3], self.sizes.in_dim)

    @property
    def uniform(self) -> float:
        """The value of every coupling in the first iteration."""
        return 1 / (self.w.shape[1] + self.leaky)

    def _sum_positions(self, keys: Array) -> Array:
        """Sums `keys [B, P, N, E]` over P."""
        rows, positions, count, size = keys.shape
        if positions == 1:
            return keys[:, 0]
        flat = keys.reshape(rows, positions, count * size)
        return native.call("caps_sum_positions", [(rows, count, size)], flat)[0]

    def _attend(
        self, keys: Array, queries: Array, couplings: Array | None, shared_keys: bool
    ) -> tuple[Array, Array]:
        """Returns the factors `[B, T, J, P]` and the keys' weighted sums `[B, T, J, E]`.

        The factors are the couplings c, or the logits' gradient db if `couplings` is given. The
        keys are `[B, P, T, E]` if the parents share them, and otherwise `[B, P, J, E]`.
        """
        (rows, types, parents, size), positions = queries.shape, keys.shape[1]
        chex.assert_shape(keys, (rows, positions, types if shared_keys else parents, size))
        max_parts = positions * parents * size // _MIN_VALUES_IN_PART
        parts = max(1, min(math.ceil(_TARGET_TASKS / max(1, rows * types)), max_parts))
        given = self._logits_by_type(types) if couplings is None else couplings
        factors, sums = native.call(
            "caps_attend",
            [(rows, types, parents, positions), (parts, *queries.shape)],
            *(keys, queries, given),
            backward=couplings is not None,
            leaky=self.leaky,
            shared_keys=shared_keys,
        )
        return factors, native.add_parts(sums)

    def _logits_by_type(self, types: int) -> Array:
        """Returns the initial logits in the layout of the factors, or else an empty array."""
        if self.logits is None:
            return jnp.zeros(0, self.u.dtype)
        rows, children, parents = self.logits.shape
        return self.logits.reshape(rows, children // types, types, parents).transpose(0, 2, 3, 1)

    def _with_logits(self, gradients: Gradients, later: list[Iteration]) -> Gradients:
        if self.logits is None:
            return gradients
        total = functools.reduce(jnp.add, (x.backward[0] for x in later))
        return gradients._replace(logits=total.transpose(0, 3, 1, 2).reshape(self.logits.shape))


class Stored(_AttentionPasses):
    """The stored form. The first pass saves the votes, and each later pass saves its factors."""

    @property
    def votes(self) -> Array:
        return self.first[0]  # [B, I, J, O]

    def first_pass(self) -> Array:
        votes = einsum("bptd,tjdo->bptjo", self.children, self.w)
        self.first = (votes.reshape(*self.u.shape[:2], *votes.shape[3:]),)
        return self.uniform * self._sum_positions(self.votes)

    def route_pass(self, guide: Array) -> tuple[Array, Residuals]:
        couplings, sums = self._attend(self.votes, guide[:, None], None, shared_keys=False)
        return sums[:, 0], (couplings,)

    def guide_grad(self, forward: Residuals, guide: Array, ds: Array) -> tuple[Array, Residuals]:
        dlogits, dguide = self._attend(self.votes, ds[:, None], forward[0], shared_keys=False)
        return dguide[:, 0], (dlogits,)

    def input_grads(self, ds: Array, later: list[Iteration]) -> Gradients:
        rows, children, parents, _ = self.votes.shape
        terms = [jnp.full((rows, 1, parents, children), self.uniform, ds.dtype), ds]
        for iteration in later:
            (couplings,), (dlogits,) = iteration.forward, iteration.backward
            terms += [couplings, iteration.ds, dlogits, iteration.guide]
        return self._with_logits(self._grads(terms), later)

    def grads_at_fixed_couplings(self, forward: Residuals, guide: Array, ds: Array) -> Gradients:
        return self._grads([forward[0], ds])

    def _grads(self, terms: list[Array]) -> Gradients:
        rows, children, parents, out_dim = self.votes.shape
        chex.assert_shape(terms[::2], (rows, 1, parents, children))
        chex.assert_shape(terms[1::2], (rows, parents, out_dim))
        (dvotes,) = native.call("caps_votes_grad", [self.votes.shape], *terms)
        dvotes = dvotes.reshape(*self.children.shape[:3], *dvotes.shape[2:])
        du = einsum("bptjo,tjdo->bptd", dvotes, self.w)
        dw = einsum("bptd,bptjo->tjdo", self.children, dvotes)
        return Gradients(du.reshape(self.u.shape), dw)


class _Projections(NamedTuple):
    """What a later pass of the projected form saves. The queries are the matrices times a probe."""

    factors: Array  # [B, T, J, P]
    queries: Array  # [B, T, J, D]
    sums: Array  # [B, T, J, D], of the children under the factors


class Projected(_AttentionPasses, Halves):
    """The projected form, for children with many components.

    The first pass saves the children's sum over the positions, `[B, T, D]`.
    """

    def first_pass(self) -> Array:
        total = self._sum_positions(self.children)
        self.first = (total,)
        return self.uniform * einsum("btd,tjdo->bjo", total, self.w)

    def route_pass(self, guide: Array) -> tuple[Array, Residuals]:
        return self._pass(guide, None)

    def guide_grad(self, forward: Residuals, guide: Array, ds: Array) -> tuple[Array, Residuals]:
        return self._pass(ds, forward[0])

    def input_grads(self, ds: Array, later: list[Iteration]) -> Gradients:
        (total,) = self.first
        ds = self.uniform * ds
        if not later:
            dtotal = einsum("bjo,tjdo->btd", ds, self.w)
            du = jnp.broadcast_to(dtotal[:, None], self.children.shape)
            return Gradients(du.reshape(self.u.shape), einsum("btd,bjo->tjdo", total, ds))
        example = _Projections(*later[0].forward)
        du_terms = [jnp.ones_like(example.factors), self._project(ds)]
        dw_terms = [jnp.broadcast_to(total[:, :, None], example.sums.shape), ds]
        for iteration in later:
            forward, backward = _Projections(*iteration.forward), _Projections(*iteration.backward)
            du_terms += [forward.factors, backward.queries, backward.factors, forward.queries]
            dw_terms += [forward.sums, iteration.ds, backward.sums, iteration.guide]
        return self._with_logits(self._grads(du_terms, dw_terms), later)

    def grads_at_fixed_couplings(self, forward: Residuals, guide: Array, ds: Array) -> Gradients:
        couplings, _, sums = forward
        return self._grads([couplings, self._project(ds)], [sums, ds])

    def agreement(self, probe: Array) -> Array:
        queries = einsum("bjo,tjdo->btdj", probe, self.w)
        dots = einsum("bptd,btdj->bptj", self.children, queries)
        return dots.reshape(*self.u.shape[:2], self.sizes.parents)

    def weighted_sum(self, factor: Array) -> Array:
        return einsum("btjd,tjdo->bjo", self._sum_children(factor), self.w)

    def from_pairs(self, factors: list[Array], probes: list[Array]) -> Gradients:
        du_terms, dw_terms = [], []
        for factor, probe in zip(factors, probes, strict=True):
            du_terms += [self._by_type(factor), self._project(probe)]
            dw_terms += [self._sum_children(factor), probe]
        du = einsum("bptj,btjd->bptd", *du_terms)
        return Gradients(du.reshape(self.u.shape), einsum("btjd,bjo->tjdo", *dw_terms))

    def _by_type(self, factor: Array) -> Array:
        return factor.reshape(self.sizes[:4])

    def _sum_children(self, factor: Array) -> Array:
        return einsum("bptj,bptd->btjd", self._by_type(factor), self.children)

    def _project(self, probe: Array) -> Array:
        return einsum("bjo,tjdo->btjd", probe, self.w)

    def _pass(self, probe: Array, couplings: Array | None) -> tuple[Array, Residuals]:
        queries = self._project(probe)
        factors, sums = self._attend(self.children, queries, couplings, shared_keys=True)
        return einsum("btjd,tjdo->bjo", sums, self.w), _Projections(factors, queries, sums)

    def _grads(self, du_terms: list[Array], dw_terms: list[Array]) -> Gradients:
        du = einsum("btjp,btjd->bptd", *du_terms)
        return Gradients(du.reshape(self.u.shape), einsum("btjd,bjo->tjdo", *dw_terms))
