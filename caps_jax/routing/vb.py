"""Variational-Bayes routing (De Sousa Ribeiro, Leontidis and Kollias, 2020), in diagonal form."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.scipy.special import digamma

from caps_jax.jax_utils import repeat
from caps_jax.routing.ops import VoteOps

_MASS_FLOOR = 1e-6


class _Posterior(NamedTuple):
    """The parents' m and nu / Q, both `[B, J, O]`, and their k, P and L, all `[B, J, 1]`."""

    mean: Array
    precision: Array
    kappa: Array
    log_weight: Array
    log_precision: Array


class VariationalBayes(nnx.Module):
    """Fits a mixture of Gaussians to the votes, under priors that keep a variance from collapsing.

    With r_ij = R_ij a_i, S_j = sum_i r_ij, and the votes' weighted mean mu_j, it repeats:

        k_j = 1 + S_j;   nu_j = O + 1 + S_j;   m_j = S_j mu_j / k_j
        Q_j = 1 + sum_i r_ij (votes_ij - mu_j)^2 + S_j mu_j^2 / k_j
        P_j = digamma(k_j) - digamma(sum_l k_l)
        L_j = sum_o digamma((nu_j - o) / 2) + O ln 2 - sum_o ln Q_jo
        R_i = softmax_j(P_j + L_j / 2 - O / (2 k_j) - nu_j / 2 sum_o (votes_ijo - m_jo)^2 / Q_jo)

    The poses are batch_norm(m_j), and the activations are sigmoid(batch_norm(-exp(P_j) H_j)), with
    the entropy H_j = O / 2 ln(2 pi e) - L_j / 2. The norm would cancel the paper's two costs, so it
    learns a scale and an offset for the activations in their place. As in the authors' code, a
    child's R sum to 1 in each window of a convolutional layer, and the entries of a pose share
    their batch statistics. `share_among_windows` and `norm_each_entry` do otherwise.
    """

    vote_std = 0.02  # Large votes make the responsibilities hard at once, and learning slow.

    def __init__(
        self,
        num_children: int,
        num_parents: int,
        in_dim: int,
        out_dim: int,
        *,
        rngs: nnx.Rngs,
        share_among_windows: bool = False,
        norm_each_entry: bool = False,
    ) -> None:
        self.share_among_windows, self.norm_each_entry = share_among_windows, norm_each_entry
        self.activation_norm = nnx.BatchNorm(num_parents, momentum=0.9, rngs=rngs)
        self.pose_norm = nnx.BatchNorm(
            num_parents * out_dim, momentum=0.9, use_scale=False, use_bias=False, rngs=rngs
        )

    def __call__(
        self, votes: Array, iters: int, activations: Array, ops: VoteOps
    ) -> tuple[Array, Array]:
        dim = votes.shape[3]
        softmax = functools.partial(ops.softmax, among_windows=self.share_among_windows)

        def fit_parents(responsibilities: Array) -> _Posterior:
            r = responsibilities * activations[..., None]
            mass = r.sum(1)[..., None]
            mu, variance = ops.moments(r / (mass.mT + _MASS_FLOOR))
            kappa, nu = 1 + mass, dim + 1 + mass
            mean = mass / kappa * mu
            q = 1 + mass * variance + mean * mu
            log_weight = digamma(kappa) - digamma(kappa.sum(1, keepdims=True))
            log_precision = _digammas(1 + mass / 2, dim) - jnp.log(q / 2).sum(2, keepdims=True)
            return _Posterior(mean, nu / q, kappa, log_weight, log_precision)

        def reassign(_: object, responsibilities: Array) -> Array:
            mean, precision, kappa, log_weight, log_precision = fit_parents(responsibilities)
            log_prior = log_weight + log_precision / 2 - dim / (2 * kappa)
            return softmax(log_prior.mT - ops.distances(mean, precision / 2))

        responsibilities = repeat(reassign, iters - 1, softmax())
        mean, _, _, log_weight, log_precision = fit_parents(responsibilities)
        entropy = dim / 2 * math.log(2 * math.pi * math.e) - log_precision / 2
        logits = self.activation_norm(-(jnp.exp(log_weight) * entropy)[..., 0])
        return self._normalized(mean), jax.nn.sigmoid(logits)

    def _normalized(self, poses: Array) -> Array:
        """The norm has a feature for each entry. To pool them, each is shown all of its pose."""
        rows, parents, dim = poses.shape
        if self.norm_each_entry or self.pose_norm.use_running_average:
            return self.pose_norm(poses.reshape(rows, parents * dim)).reshape(poses.shape)
        return self.pose_norm(poses.mT.repeat(dim, 2))[..., ::dim].mT


def _digammas(x: Array, count: int) -> Array:
    """Returns the sum of digamma(x + n / 2) for n below `count`, given x `[B, J, 1]`.

    The function is slow, so all but two terms follow from digamma(x + 1) = digamma(x) + 1 / x.
    """
    n = jnp.arange(count, dtype=x.dtype)[None, None]
    steps = ((count - 1 - n) // 2 / (x + n / 2)).sum(2, keepdims=True)
    return (count + 1) // 2 * digamma(x) + count // 2 * digamma(x + 0.5) + steps
