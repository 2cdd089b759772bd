"""The "xla" back end's routing pass: plain JAX, scanned over blocks of children.

Each block's votes are recomputed for the gradient, so they never exist all at once.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from caps_jax.capsules import Precision
from caps_jax.varying import vary_like

# A CPU wants a block to stay in cache. An accelerator wants few steps, which each fill the chip.
VOTES_IN_BLOCK = {"cpu": 2**20, "default": 2**23}


def couple(logits: Array, leaky: bool, axis: int = -1) -> Array:
    """A softmax over the parents; if leaky, with one more logit of zero, whose share is dropped."""
    top = lax.stop_gradient(logits.max(axis, keepdims=True, initial=0 if leaky else -jnp.inf))
    weights = jnp.exp(logits - top)
    return weights / (weights.sum(axis, keepdims=True) + (jnp.exp(-top) if leaky else 0))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Blocks:
    """The children and their weights, in blocks of t types at p positions.

    Padding is zero, and a zero vote adds nothing to any sum.
    """

    u: Array  # [type block, position block, B, p, t, D]
    w: Array  # [type block, t, J, D, O]
    leaky: bool = dataclasses.field(metadata={"static": True})
    precision: Precision = dataclasses.field(metadata={"static": True})
    fixed_couplings: bool = dataclasses.field(default=False, metadata={"static": True})

    def route_pass(self, guide: Array | None) -> Array:
        """The sums `[B, J, O]` of the votes, coupled by their agreement with the guide."""
        return self.route_passes([guide])[0]

    def route_passes(self, guides: Sequence[Array | None]) -> Array:
        """One pass for each guide, on the same votes. None stands for uniform couplings."""

        def add_types(sums: Array, blocks: tuple[Array, Array]) -> tuple[Array, None]:
            us, w = blocks

            @functools.partial(jax.checkpoint, prevent_cse=False)
            def add_block(sums: Array, u: Array) -> tuple[Array, None]:
                # Votes are the same in every iteration, so differentiation would lift them out of
                # the routing loop and store them all. Tying them to the guides prevents that.
                u, tied = lax.optimization_barrier((u, guides))
                return sums + self._block_sums(u, w, tied), None

            return lax.scan(add_block, sums, us)

        shape = (len(guides), self.u.shape[2], self.w.shape[2], self.w.shape[4])
        zeros = vary_like(jnp.zeros(shape, self.u.dtype), *jax.tree.leaves((self, guides)))
        return lax.scan(add_types, zeros, (self.u, self.w))[0]

    def _block_sums(self, u: Array, w: Array, guides: Sequence[Array | None]) -> Array:
        # These are einsums, since jaxlib 0.10.2 miscompiles the gradient of the same products and
        # sums on a CPU once they are large.
        einsum = functools.partial(jnp.einsum, precision=self.precision)
        votes = einsum("bptd,tjdo->bjpto", u, w)

        def sums(guide: Array | None) -> Array:
            if guide is None:
                return einsum("btd,tjdo->bjo", u.sum(1), w) / (w.shape[1] + self.leaky)
            couplings = couple(einsum("bjpto,bjo->bjpt", votes, guide), self.leaky, axis=1)
            couplings = lax.stop_gradient(couplings) if self.fixed_couplings else couplings
            return einsum("bjpt,bjpto->bjo", couplings, votes)

        return jnp.stack([sums(guide) for guide in guides])


def prepare(u: Array, w: Array, leaky: bool, precision: Precision, on_cpu: bool) -> Blocks:
    """Cuts `u [B, I, D]` and `w [T, J, D, O]` into blocks."""
    types, parents, in_dim, out_dim = w.shape
    rows, positions = len(u), u.shape[1] // types
    votes_in_block = VOTES_IN_BLOCK["cpu" if on_cpu else "default"]
    children_in_block = max(1, votes_in_block // max(1, rows * parents * out_dim))
    u = _split(u.reshape(rows, positions, types, in_dim), 1, children_in_block)
    types_in_block = max(1, children_in_block // u.shape[2])
    u, w = _split(u, 3, types_in_block), _split(w, 0, types_in_block)
    return Blocks(u.transpose(3, 1, 0, 2, 4, 5), w, leaky, precision)


def _split(x: Array, axis: int, most: int) -> Array:
    """Turns an axis into (blocks, at most `most`), without a padded copy if that is near."""
    length = x.shape[axis]
    fewest = math.ceil(length / most)
    blocks = next((n for n in range(fewest, 2 * fewest) if length % n == 0), fewest)
    size = math.ceil(length / blocks)
    padding = [(0, blocks * size - n if i == axis else 0) for i, n in enumerate(x.shape)]
    return jnp.pad(x, padding).reshape(*x.shape[:axis], blocks, size, *x.shape[axis + 1 :])
