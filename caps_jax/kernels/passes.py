"""What a kernel provides for routing.

With votes V_ij = u_i W_ij, a guide g and the gradient ds of an iteration's sums:

    c_i   = softmax_j(V_ij . g_j)              s_j   = sum_i c_ij V_ij
    a_ij  = V_ij . ds_j                        dg_j  = sum_i db_ij V_ij
    db_ij = c_ij (a_ij - sum_k c_ik a_ik)      dV_ij = c_ij ds_j + db_ij g_j
"""

import abc

import jax.numpy as jnp
from jax import Array


class Passes(abc.ABC):
    """A pytree that holds `u [B, I, D]` and `w [T, J, D, O]` in a kernel's own layout.

    Guides, sums and their gradients are `[B, J, O]`, in float32. A kernel takes them as one stack
    of probes: the arrays that it compares the votes with.
    """

    @abc.abstractmethod
    def sums(self, probes: list[Array]) -> Array:
        """Without probes, s under uniform couplings; for (g), s; for (g, ds), dg."""

    @abc.abstractmethod
    def gradients(self, probes: Array, fixed_couplings: bool = False) -> tuple[Array, Array]:
        """du and dw, for (g, ds) of each later iteration and last the first iteration's ds.

        With fixed couplings, db is 0.
        """

    def route_pass(self, guide: Array | None) -> Array:
        return self.sums([] if guide is None else [guide])

    def guide_grad(self, guide: Array, ds: Array) -> Array:
        return self.sums([guide, ds])

    def input_grads(self, guides: Array, dss: Array) -> tuple[Array, Array]:
        """Takes every iteration's guide and ds, as `[iters, B, J, O]`. The first guide is zero."""
        pairs = [x[r] for r in range(1, len(dss)) for x in (guides, dss)]
        return self.gradients(jnp.stack([*pairs, dss[0]]))

    def input_grads_at_fixed_couplings(self, guide: Array, ds: Array) -> tuple[Array, Array]:
        return self.gradients(jnp.stack([guide, ds, jnp.zeros_like(ds)]), fixed_couplings=True)
