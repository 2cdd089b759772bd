"""Max-min routing (Zhao et al., 2019), which rescales a child's logits in place of a softmax."""

import math
from statistics import NormalDist

import jax.numpy as jnp
from jax import Array, lax

from caps_jax.capsules import squash
from caps_jax.jax_utils import safe_max
from caps_jax.routing.function import RoutingFunction
from caps_jax.routing.rule import RoutingRule

_LEAST_SPREAD = 1e-18  # Its square, in the gradient, is still a float32.


def max_min_routing(votes: Array, iters: int, least_coupling: float = 0.01) -> Array:
    """The parents `[B, J, O]` of votes `[B, I, J, O]`. From b = 0 and c = 1 / J, `iters` times:

        v_j = squash(sum_i c_ij votes_ij);   b_ij += votes_ij . v_j
        c_ij = least + (1 - least) (b_ij - min_k b_ik) / (max_k b_ik - min_k b_ik)

    A child's couplings do not sum to 1, and ignore the scale of its logits. If those are all equal,
    it has the least coupling to every parent.
    """
    by_parent = votes.swapaxes(1, 2)

    def parents(couplings: Array) -> Array:
        return squash(jnp.einsum("bij,bjio->bjo", couplings, by_parent))

    def iterate(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        logits = carry[0] + jnp.einsum("bjio,bjo->bij", by_parent, carry[1])
        above = logits + safe_max(-logits, 2)
        spread = safe_max(above, 2)
        shares = above / jnp.where(spread > _LEAST_SPREAD, spread, 1)
        return logits, parents(least_coupling + (1 - least_coupling) * shares)

    zeros = jnp.zeros_like(votes[..., 0])
    return lax.fori_loop(1, iters, iterate, (zeros, parents(zeros + 1 / votes.shape[2])))[1]


def _vote_std(shape: tuple[int, int, int, int], iters: int) -> float:
    """Far smaller than a softmax's, from which the parents would start saturated.

    A coupling is about 1/2 + z / R, where z is the vote's standard score along its parent and
    R the range of J such scores. So even unrelated votes add up in proportion to I.
    """
    if iters == 1:
        return RoutingRule.vote_std(shape, iters)
    children, parents, _, out_dim = shape
    score_range = 2 * NormalDist().inv_cdf(1 - 0.625 / (max(parents, 2) + 0.25))  # Blom's
    gain = children * (1 - 1 / parents) / score_range + math.sqrt(children * out_dim) / 2
    return math.sqrt(0.6 / (1 - 0.6)) / (0.5 * gain)


MAX_MIN = RoutingFunction(max_min_routing, "max_min", _vote_std)
