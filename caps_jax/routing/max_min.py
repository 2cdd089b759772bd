"""Max-min routing (Zhao et al., 2019), which rescales a child's logits in place of a softmax."""

import math
from statistics import NormalDist

import jax.numpy as jnp
from jax import Array

from caps_jax.capsules import squash
from caps_jax.jax_utils import repeat, safe_max
from caps_jax.routing.ops import VoteOps
from caps_jax.routing.rule import RoutingRule

_MIN_SPREAD = 1e-18  # The gradient squares the spread, which must not underflow in float32.


def max_min_routing(votes: Array, iters: int, ops: VoteOps, least_coupling: float = 0.01) -> Array:
    """Routes votes `[B, I, J, O]` to parents `[B, J, O]`. From b = 0 and c = 1 / J, it repeats:

        v_j = squash(sum_i c_ij votes_ij);   b_ij += votes_ij . v_j
        c_ij = least + (1 - least) (b_ij - min_k b_ik) / (max_k b_ik - min_k b_ik)

    A child's couplings do not sum to 1, and ignore the scale of its logits. A child whose logits
    are all equal has `least_coupling` to every parent.
    """

    def parents(couplings: Array) -> Array:
        return squash(ops.weighted_sum(couplings))

    def iterate(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        logits = carry[0] + ops.agreement(carry[1])
        shifted = logits + safe_max(-logits, 2)
        spread = safe_max(shifted, 2)
        normalized = shifted / jnp.where(spread > _MIN_SPREAD, spread, 1)
        return logits, parents(least_coupling + (1 - least_coupling) * normalized)

    zeros = jnp.zeros_like(votes[..., 0])
    return repeat(iterate, iters - 1, (zeros, parents(zeros + 1 / votes.shape[2])))[1]


def _vote_std(shape: tuple[int, int, int, int], iters: int) -> float:
    """Returns the initial matrices' standard deviation. The default would saturate the parents.

    A coupling is about 1/2 + z / R, where z is the vote's standard score along its parent and R is
    the expected range of J such scores (by Blom's formula). So even independent votes add up in
    proportion to I.
    """
    if iters == 1:
        return RoutingRule.vote_std(shape, iters)
    children, parents, _, out_dim = shape
    score_range = 2 * NormalDist().inv_cdf(1 - 0.625 / (max(parents, 2) + 0.25))
    gain = children * (1 - 1 / parents) / score_range + math.sqrt(children * out_dim) / 2
    return math.sqrt(0.6 / (1 - 0.6)) / (0.5 * gain)


max_min_routing.vote_std = _vote_std  # type: ignore[attr-defined]
