"""The bodies of the Pallas kernels, in the symbols of kernels/passes.py. The layouts are:

    u, du   [row block, position, type, D, lanes]
    w, dw   [type, D, O x J]
    logits  [row block, position, type, J, lanes]
    probes  [row block, probe, O, J, lanes]

The lanes hold the examples of a row block. O precedes J and the lanes, so a vote's dot product with
a probe adds whole registers. The initial logits, and their gradient, are a list that is empty if
there are none.
"""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

Ref = Any


@dataclasses.dataclass(frozen=True)
class Bodies:
    """`parents` is J before padding."""

    parents: int
    leaky: bool
    precision: lax.Precision
    fixed_couplings: bool = False

    def sums(self, u: Ref, w: Ref, logits: list[Ref], *refs: Ref) -> None:
        """Adds a block's part of s or dg. `refs` holds the probes and then the result."""
        *probes, out = refs
        positions, types = u.shape[:2]

        def add_child(n: Array, sums: Array) -> Array:
            t, p = lax.div(n, positions), lax.rem(n, positions)
            votes = self._votes(w[t], u[p, t], out.shape)
            if not probes:
                return sums + votes
            factors = self._couplings(votes, probes[0][...], [x[p, t] for x in logits])
            if len(probes) == 2:
                factors = _logit_grads(factors, _dots(votes, probes[1][...]))
            return sums + factors[None] * votes

        sums = lax.fori_loop(0, positions * types, add_child, jnp.zeros(out.shape, jnp.float32))
        _clear_on_first_step(out)
        out[...] += sums if probes else sums / (self.parents + self.leaky)

    def gradients(self, u: Ref, w: Ref, logits: list[Ref], probes: Ref, *results: Ref) -> None:
        """Writes a block's du and any logits' gradient, and adds its part of dw."""
        du, dw, *dlogits = results
        positions, types = u.shape[:2]

        def add_child(t: Array, p: Array, total: Array) -> Array:
            child, matrix = u[p, t], w[t]
            dvotes, db = self._vote_grads(child, matrix, [x[p, t] for x in logits], probes)
            for x in dlogits:
                x[p, t] = db
            dvotes = dvotes.astype(child.dtype)
            du[p, t] = self._dot(matrix, dvotes, 1, 0).astype(du.dtype)
            return total + self._dot(child, dvotes, 1, 1)

        def process_type(t: Array, _: None) -> None:
            zeros = jnp.zeros(dw.shape[1:], jnp.float32)
            dw[t] += lax.fori_loop(0, positions, functools.partial(add_child, t), zeros)

        _clear_on_first_step(dw)
        lax.fori_loop(0, types, process_type, None)

    def _vote_grads(
        self, child: Array, matrix: Array, initial: list[Array], probes: Ref
    ) -> tuple[Array, Array]:
        """Returns dV as `[O x J, lanes]`, and the gradient of the initial logits."""
        paired = probes.shape[0] - 1
        dvotes = probes[paired] / (self.parents + self.leaky)
        dlogits = jnp.zeros(probes.shape[2:], jnp.float32)
        if paired:
            votes = self._votes(matrix, child, probes.shape[1:])
        for n in range(0, paired, 2):
            guide, ds = probes[n], probes[n + 1]
            c = self._couplings(votes, guide, initial)
            dvotes += c[None] * ds
            if not self.fixed_couplings:
                db = _logit_grads(c, _dots(votes, ds))
                dvotes += db[None] * guide
                dlogits += db
        return dvotes.reshape(-1, dvotes.shape[-1]), dlogits

    def _votes(self, matrix: Array, child: Array, shape: tuple[int, ...]) -> Array:
        return self._dot(matrix, child, 0, 0).reshape(shape)

    def _couplings(self, votes: Array, guide: Array, initial: list[Array]) -> Array:
        logits = functools.reduce(jnp.add, initial, _dots(votes, guide))
        is_parent = lax.broadcasted_iota(jnp.int32, logits.shape, 0) < self.parents
        logits = jnp.where(is_parent, logits, -jnp.inf)
        shift = logits.max(0, keepdims=True)
        shift = jnp.maximum(shift, 0) if self.leaky else shift
        weights = jnp.exp(logits - shift)
        total = weights.sum(0, keepdims=True) + (jnp.exp(-shift) if self.leaky else 0)
        return weights * (1 / total)

    def _dot(self, a: Array, b: Array, a_axis: int, b_axis: int) -> Array:
        axes = (((a_axis,), (b_axis,)), ((), ()))
        return lax.dot_general(a, b, axes, self.precision, jnp.float32)


def _clear_on_first_step(out: Ref) -> None:
    """Zeroes a block of the result before the grid's last two axes accumulate into it."""

    @pl.when((pl.program_id(1) == 0) & (pl.program_id(2) == 0))
    def clear() -> None:
        out[...] = jnp.zeros(out.shape, out.dtype)


def _dots(votes: Array, probe: Array) -> Array:
    return (votes * probe).sum(0)


def _logit_grads(c: Array, a: Array) -> Array:
    return c * (a - (c * a).sum(0, keepdims=True))
