"""What a kernel provides for routing.

With votes V_ij = u_i W_ij, a guide g and the gradient ds of an iteration's sums:

    c_i   = softmax_j(V_ij . g_j)              s_j   = sum_i c_ij V_ij
    a_ij  = V_ij . ds_j                        dg_j  = sum_i db_ij V_ij
    db_ij = c_ij (a_ij - sum_k c_ik a_ik)      dV_ij = c_ij ds_j + db_ij g_j
"""

import abc
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

Kept = tuple[Array, ...]  # What a pass leaves for later ones. Each array has the rows first.


class Iteration(NamedTuple):
    """One after the first, with what `route_pass` and `guide_grad` kept of it."""

    guide: Array
    ds: Array
    forward: Kept
    backward: Kept


class Passes(abc.ABC):
    """One form of routing on a kernel, for `u [B, I, D]` and `w [T, J, D, O]`.

    Guides, sums and their gradients are `[B, J, O]`, in float32. `first` is what the first pass
    kept, and `kept` what the same iteration's forward pass did.
    """

    @abc.abstractmethod
    def first_pass(self) -> tuple[Array, Kept]:
        """s under uniform couplings."""

    @abc.abstractmethod
    def route_pass(self, first: Kept, guide: Array) -> tuple[Array, Kept]:
        """s."""

    @abc.abstractmethod
    def guide_grad(self, first: Kept, kept: Kept, guide: Array, ds: Array) -> tuple[Array, Kept]:
        """dg."""

    @abc.abstractmethod
    def input_grads(self, first: Kept, ds: Array, later: list[Iteration]) -> tuple[Array, Array]:
        """du and dw through all iterations. `ds` is the first one's."""

    @abc.abstractmethod
    def input_grads_at_fixed_couplings(
        self, first: Kept, kept: Kept, guide: Array, ds: Array
    ) -> tuple[Array, Array]:
        """du and dw through one later iteration, where db is 0."""


class Recomputing(Passes):
    """Passes that keep no couplings. They take a stack of probes, to compare the votes with."""

    @abc.abstractmethod
    def sums(self, probes: list[Array]) -> Array:
        """Without probes, s under uniform couplings; for (g), s; for (g, ds), dg."""

    @abc.abstractmethod
    def gradients(self, probes: Array, fixed_couplings: bool = False) -> tuple[Array, Array]:
        """du and dw, for (g, ds) of each later iteration and last the first iteration's ds."""

    def after(self, first: Kept) -> "Recomputing":
        """The passes that follow a first one, for a form in which that keeps something."""
        return self

    def first_pass(self) -> tuple[Array, Kept]:
        return self.sums([]), ()

    def route_pass(self, first: Kept, guide: Array) -> tuple[Array, Kept]:
        return self.after(first).sums([guide]), ()

    def guide_grad(self, first: Kept, kept: Kept, guide: Array, ds: Array) -> tuple[Array, Kept]:
        return self.after(first).sums([guide, ds]), ()

    def input_grads(self, first: Kept, ds: Array, later: list[Iteration]) -> tuple[Array, Array]:
        return self.after(first).gradients(
            jnp.stack([*(x for it in later for x in (it.guide, it.ds)), ds])
        )

    def input_grads_at_fixed_couplings(
        self, first: Kept, kept: Kept, guide: Array, ds: Array
    ) -> tuple[Array, Array]:
        return self.after(first).gradients(
            jnp.stack([guide, ds, jnp.zeros_like(ds)]), fixed_couplings=True
        )
