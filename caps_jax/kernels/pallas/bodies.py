"""The bodies of the Pallas kernels, in the symbols of kernels/passes.py. The layouts are:

    u, du   [row block, position, type, D, lanes]
    w, dw   [type, tile, D, O x parents in a tile]
    logits  [row block, position, type, tile, parents in a tile, lanes]
    probes  [row block, probe, tile, O, parents in a tile, lanes]

The lanes hold the examples of a row block, and a tile is a group of parents. O precedes both, so a
vote's dot product with a probe adds whole registers. An array over the parents is a list of tiles.
The initial logits, and their gradient, are a list that is empty if there are none.
"""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

Ref = Any
Tiles = list[Array]


@dataclasses.dataclass(frozen=True)
class Bodies:
    parents: int
    leaky: bool
    precision: lax.Precision
    sequential: bool
    fixed_couplings: bool = False

    def sums(self, u: Ref, w: Ref, logits: list[Ref], *refs: Ref) -> None:
        """Computes s or dg for one row block. `refs` holds the probes and then the result."""
        *probes, out = refs
        tiles, positions = range(len(out)), u.shape[0]

        def add_child(n: Array, sums: Tiles) -> Tiles:
            t, p = lax.div(n, positions), lax.rem(n, positions)
            votes = [self._votes(w[t, k], u[p, t], out.shape[1:]) for k in tiles]
            if probes:
                initial = [x[p, t, k] for x in logits for k in tiles]
                factors = self._couplings(votes, [probes[0][k] for k in tiles], initial)
                if len(probes) == 2:
                    factors = _logit_grads(factors, _dots(votes, [probes[1][k] for k in tiles]))
                votes = [f[None] * v for f, v in zip(factors, votes, strict=True)]
            return [s + v for s, v in zip(sums, votes, strict=True)]

        zeros = [jnp.zeros(out.shape[1:], jnp.float32) for _ in tiles]
        sums = lax.fori_loop(0, positions * u.shape[1], add_child, zeros)
        self._clear_on_first_step(out)
        for k in tiles:
            self._write(out, k, sums[k] if probes else sums[k] / (self.parents + self.leaky))

    def gradients(self, u: Ref, w: Ref, logits: list[Ref], probes: Ref, *results: Ref) -> None:
        du, dw, *dlogits = results
        (row_blocks, positions, types), tiles = u.shape[:3], range(w.shape[1])

        def add_child(t: Array, n: Array, dws: Tiles) -> Tiles:
            r, p = lax.div(n, positions), lax.rem(n, positions)
            child, matrices = u[r, p, t], [w[t, k] for k in tiles]
            initial = [x[r, p, t, k] for x in logits for k in tiles]
            dvotes, dinitial = self._vote_grads(child, matrices, initial, probes, r)
            for k, x in enumerate(dinitial):
                dlogits[0][r, p, t, k] = x
            dvotes = [x.astype(child.dtype) for x in dvotes]
            dchild = (self._dot(m, x, 1, 0) for m, x in zip(matrices, dvotes, strict=True))
            du[r, p, t] = functools.reduce(jnp.add, dchild).astype(du.dtype)
            return [total + self._dot(child, x, 1, 1) for total, x in zip(dws, dvotes, strict=True)]

        def process_type(t: Array, _: None) -> None:
            zeros = [jnp.zeros(dw.shape[2:], jnp.float32) for _ in tiles]
            dws = lax.fori_loop(0, row_blocks * positions, functools.partial(add_child, t), zeros)
            for k in tiles:
                self._write(dw, (t, k), dws[k])

        self._clear_on_first_step(dw)
        lax.fori_loop(0, types, process_type, None)

    def _vote_grads(
        self, child: Array, matrices: Tiles, initial: Tiles, probes: Ref, r: Array
    ) -> tuple[Tiles, Tiles]:
        """Returns dV as tiles of `[O x parents in a tile, lanes]`, and `initial`'s gradient."""
        dinitial = [jnp.zeros_like(x) for x in initial]
        tiles, paired = range(len(matrices)), probes.shape[1] - 1
        dvotes = [probes[r, paired, k] / (self.parents + self.leaky) for k in tiles]
        votes = [self._votes(m, child, probes.shape[3:]) for m in matrices] if paired else []
        for n in range(0, paired, 2):
            guide, ds = ([probes[r, n + i, k] for k in tiles] for i in range(2))
            c = self._couplings(votes, guide, initial)
            dvotes = [dvotes[k] + c[k][None] * ds[k] for k in tiles]
            if not self.fixed_couplings:
                db = _logit_grads(c, _dots(votes, ds))
                dvotes = [dvotes[k] + db[k][None] * guide[k] for k in tiles]
                dinitial = [x + db[k] for k, x in enumerate(dinitial)]
        return [x.reshape(-1, x.shape[-1]) for x in dvotes], dinitial

    def _votes(self, matrix: Array, child: Array, shape: tuple[int, ...]) -> Array:
        return self._dot(matrix, child, 0, 0).reshape(shape)

    def _couplings(self, votes: Tiles, guide: Tiles, initial: Tiles) -> Tiles:
        logits = _dots(votes, guide)
        logits = [*map(jnp.add, logits, initial)] if initial else logits
        last, tile = logits[-1], len(logits[-1])  # Only the last tile has padding.
        is_parent = lax.broadcasted_iota(jnp.int32, last.shape, 0) <= (self.parents - 1) % tile
        logits[-1] = jnp.where(is_parent, last, -jnp.inf)
        shift = functools.reduce(jnp.maximum, logits).max(0, keepdims=True)
        shift = jnp.maximum(shift, 0) if self.leaky else shift
        weights = [jnp.exp(b - shift) for b in logits]
        normalizer = 1 / (_sum_over_parents(weights) + (jnp.exp(-shift) if self.leaky else 0))
        return [x * normalizer for x in weights]

    def _dot(self, a: Array, b: Array, a_axis: int, b_axis: int) -> Array:
        axes = (((a_axis,), (b_axis,)), ((), ()))
        return lax.dot_general(a, b, axes, self.precision, jnp.float32)

    def _clear_on_first_step(self, out: Ref) -> None:
        """Zeroes a block of the result before the grid's last two axes accumulate into it."""
        if self.sequential:

            @pl.when((pl.program_id(1) == 0) & (pl.program_id(2) == 0))
            def clear() -> None:
                out[...] = jnp.zeros(out.shape, out.dtype)

    def _write(self, out: Ref, index: Any, value: Array) -> None:
        out[index] = out[index] + value if self.sequential else value


def _dots(votes: Tiles, probe: Tiles) -> Tiles:
    return [(v * x).sum(0) for v, x in zip(votes, probe, strict=True)]


def _sum_over_parents(x: Tiles) -> Array:
    return functools.reduce(jnp.add, x).sum(0, keepdims=True)


def _logit_grads(c: Tiles, a: Tiles) -> Tiles:
    mean = _sum_over_parents([x * y for x, y in zip(c, a, strict=True)])
    return [x * (y - mean) for x, y in zip(c, a, strict=True)]
