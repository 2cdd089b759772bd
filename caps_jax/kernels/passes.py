"""The interface between the routing loop and a kernel. A pass is one sweep over the children.

With votes V_ij = u_i W_ij, a guide g (see routing/dynamic.py) and the gradient ds of an iteration's
sums, the passes compute:

    c_i   = softmax_j(V_ij . g_j + b_ij)       s_j   = sum_i c_ij V_ij
    a_ij  = V_ij . ds_j                        dg_j  = sum_i db_ij V_ij
    db_ij = c_ij (a_ij - sum_k c_ik a_ik)      dV_ij = c_ij ds_j + db_ij g_j

The initial logits b are optional. Their gradient is the sum of db over the iterations.
"""

import abc
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from caps_jax.derivatives import with_gradient
from caps_jax.kernels.layout import Inputs

Residuals = tuple[Array, ...]  # Arrays that a pass saves for later passes, batch axis first.


class Gradients(NamedTuple):
    """`logits` is None if there are none, or if the couplings are constants."""

    u: Array
    w: Array
    logits: Array | None = None


class Iteration(NamedTuple):
    """An iteration after the first, with the residuals of its `route_pass` and `guide_grad`."""

    guide: Array
    ds: Array
    forward: Residuals
    backward: Residuals


class Passes(abc.ABC):
    """The passes of one layout (see layout.py) on a kernel.

    Guides, sums and their gradients are float32 `[B, J, O]`. The argument `forward` is the
    residuals of the same iteration's `route_pass`.

    Attributes:
        first: What `first_pass` saves for all other passes. A gradient sets it in place of a call.
        has_gradient: If False, a pass need not save what only a gradient reads.
    """

    def __init__(self, inputs: Inputs) -> None:
        self.u, self.w, self.logits, self.leaky, self.precision = inputs
        self.sizes = inputs.sizes
        self.first: Residuals = ()
        self.has_gradient = True

    @abc.abstractmethod
    def first_pass(self) -> Array:
        """Returns the sums s under uniform couplings."""

    @abc.abstractmethod
    def route_pass(self, guide: Array) -> tuple[Array, Residuals]:
        """Returns the sums s under the couplings that the guide gives, and residuals."""

    @abc.abstractmethod
    def guide_grad(self, forward: Residuals, guide: Array, ds: Array) -> tuple[Array, Residuals]:
        """Returns the guide's gradient dg, and residuals."""

    @abc.abstractmethod
    def input_grads(self, ds: Array, later: list[Iteration]) -> Gradients:
        """Returns the gradients through all iterations. `ds` belongs to the first iteration."""

    @abc.abstractmethod
    def grads_at_fixed_couplings(self, forward: Residuals, guide: Array, ds: Array) -> Gradients:
        """Returns du and dw through one later iteration whose couplings are constants (db = 0)."""


class RecomputingPasses(Passes):
    """Passes that recompute the couplings each time, in place of saving them.

    A probe is a `[B, J, O]` array whose dot products with the votes are needed: a g or a ds.
    """

    @abc.abstractmethod
    def sums(self, probes: list[Array]) -> Array:
        """Returns s under uniform couplings for no probes, s for [g], and dg for [g, ds]."""

    @abc.abstractmethod
    def gradients(self, probes: Array, fixed_couplings: bool = False) -> Gradients:
        """The probes are each later iteration's g and ds, and then the first ds."""

    def first_pass(self) -> Array:
        return self.sums([])

    def route_pass(self, guide: Array) -> tuple[Array, Residuals]:
        return self.sums([guide]), ()

    def guide_grad(self, forward: Residuals, guide: Array, ds: Array) -> tuple[Array, Residuals]:
        return self.sums([guide, ds]), ()

    def input_grads(self, ds: Array, later: list[Iteration]) -> Gradients:
        probes = [x for iteration in later for x in (iteration.guide, iteration.ds)]
        return self.gradients(jnp.stack([*probes, ds]))

    def grads_at_fixed_couplings(self, forward: Residuals, guide: Array, ds: Array) -> Gradients:
        return self.gradients(jnp.stack([guide, ds, jnp.zeros_like(ds)]), fixed_couplings=True)


class CachingPasses(Passes):
    """Passes that save each later iteration's couplings c, and their logits' gradient db.

    The votes' gradient is then a sum of terms, each a saved factor times a probe (a g or a ds).
    """

    @abc.abstractmethod
    def from_factors(self, probes: Array, factors: list[Array]) -> Gradients:
        """Returns du and dw for dV = sum_k factors[k] probes[k]. The last probe's is uniform."""

    def as_logits(self, factor: Array) -> Array:
        """Returns a saved factor as `[B, I, J]`."""
        return factor

    def input_grads(self, ds: Array, later: list[Iteration]) -> Gradients:
        probes = [x for iteration in later for x in (iteration.guide, iteration.ds)]
        factors = [x for iteration in later for x in (*iteration.backward, *iteration.forward)]
        gradients = self.from_factors(jnp.stack([*probes, ds]), factors)
        if self.logits is None:
            return gradients
        dlogits = functools.reduce(jnp.add, (iteration.backward[0] for iteration in later))
        return gradients._replace(logits=self.as_logits(dlogits))

    def grads_at_fixed_couplings(self, forward: Residuals, guide: Array, ds: Array) -> Gradients:
        return self.from_factors(jnp.stack([ds, jnp.zeros_like(ds)]), [*forward])


class Halves(abc.ABC):
    """The two halves of a pass, for a routing that makes its own couplings (see halves.py).

    A probe p is `[B, J, O]`, and a factor f is `[B, I, J]`.
    """

    @abc.abstractmethod
    def agreement(self, probe: Array) -> Array:
        """Returns V_ij . p_j, `[B, I, J]`."""

    @abc.abstractmethod
    def weighted_sum(self, factor: Array) -> Array:
        """Returns sum_i f_ij V_ij, `[B, J, O]`."""

    @abc.abstractmethod
    def from_pairs(self, factors: list[Array], probes: list[Array]) -> Gradients:
        """Returns du and dw for dV = sum_k factors[k] probes[k]."""


def make_squash(kernel: Callable[..., Array]) -> Callable[[Array], Array]:
    """Returns a squash of float32 sums `[B, J, O]` that has only a first gradient.

    `kernel(s)` must squash, and `kernel(s, dv)` must return the gradient of s.
    """
    return with_gradient(kernel, lambda s, dv: (kernel(s, dv),))
