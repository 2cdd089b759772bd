"""EM routing (Hinton, Sabour and Frosst, 2018): each parent is a Gaussian fitted to its votes."""

import functools
import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from caps_jax.capsules import Precision, widen
from caps_jax.jax_utils import repeat
from caps_jax.routing.inputs import array_or_default
from caps_jax.routing.of_votes import VoteRouting
from caps_jax.routing.ops import MatrixVotes, VoteOps
from caps_jax.routing.resolved import Request

_VARIANCE_FLOOR = 5e-4  # The authors' value. A parent with one child would have no variance.
_MASS_FLOOR = 1e-6
_COOLING = 0.95
# Adam moves all parameters at one rate, so each is stored at a scale at which that rate suits it.
_BETA_A_GAIN, _BETA_U_GAIN = 3.0, 0.2
_CLASS_REWARD = 30.0


class EM(nnx.Module):
    """Learns the two costs of `em_routing` for each parent.

    Initially about half of the parents are active. An offset in beta_u cancels the logarithm of the
    votes' spread. In the last layer it also adds a reward to the logit of a parent that gets an
    even share of active children, half of which an offset in beta_a subtracts. A class's activation
    then follows its share of the children from the first step.
    """

    class_axes: ClassVar[dict[str, int]] = {"beta_a": 0, "beta_u": 0}

    def __init__(
        self,
        num_children: int,
        num_parents: int,
        in_dim: int,
        out_dim: int,
        *,
        rngs: nnx.Rngs,
        is_last: bool = False,
        vote_spread: float = 1.0,
    ) -> None:
        self.beta_a = nnx.Param(jnp.zeros(num_parents))
        self.beta_u = nnx.Param(jnp.zeros(num_parents))
        reward = _CLASS_REWARD if is_last else 0.0
        self.offsets = reward / 2, math.log(vote_spread) + reward / out_dim

    def __call__(
        self, votes: Array, iters: int, activations: Array, ops: VoteOps
    ) -> tuple[Array, Array]:
        beta_a = _BETA_A_GAIN * self.beta_a[...] - self.offsets[0]
        beta_u = _BETA_U_GAIN * self.beta_u[...] - self.offsets[1]
        return _fit(beta_a, beta_u, votes, iters, activations, ops)


def _fit(
    beta_a: Array, beta_u: Array, votes: Array, iters: int, activations: Array, ops: VoteOps
) -> tuple[Array, Array]:
    def fit_parents(t: Any, assignments: Array) -> tuple[Array, Array, Array, Array]:
        r = assignments * activations[..., None]
        mass = r.sum(1)
        mean, variance = ops.moments(r / (mass + _MASS_FLOOR)[:, None])
        variance += _VARIANCE_FLOOR
        log_std = 0.5 * jnp.log(variance).sum(2)
        cost = mass / ops.even_share * (votes.shape[3] * beta_u[None] + log_std)
        inverse_temperature = 1 - _COOLING ** (jnp.asarray(t, votes.dtype) + 1)
        return mean, variance, log_std, inverse_temperature * (beta_a[None] - cost)

    def reassign(t: Any, assignments: Array) -> Array:
        mean, variance, log_std, logits = fit_parents(t, assignments)
        log_prior = jax.nn.log_sigmoid(logits) - log_std
        return ops.softmax(log_prior[:, None] - ops.distances(mean, 0.5 / variance))

    mean, _, _, logits = fit_parents(iters - 1, repeat(reassign, iters - 1, ops.softmax()))
    return mean, jax.nn.sigmoid(logits)


def em_routing(
    u: ArrayLike,
    activations: ArrayLike,
    w: ArrayLike,
    iters: int = 3,
    *,
    beta_a: ArrayLike | None = None,
    beta_u: ArrayLike | None = None,
    coordinates: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    precision: Precision = None,
    implementation: str | None = None,
) -> tuple[Array, Array]:
    """Routes by expectation-maximisation. With votes V_ij = u_i W_ij and R uniform, for each t:

        S_j = sum_i R_ij a_i;   mu_j, sigma_j^2 = the mean and variance of V_ij under R_ij a_i
        a_j = sigmoid((1 - 0.95^(t+1)) (beta_a - S_j / (I / J) sum_h (beta_u + ln sigma_jh)))
        R_i = softmax_j(ln a_j + ln Normal(V_ij; mu_j, sigma_j^2))

    S_j is divided by I / J, the children per parent, so that large layers do not saturate. 5e-4 is
    added to the variance. The gradient flows through every iteration.

    Args:
        u: The children's poses, `[..., I, 4, 4]`.
        activations: The children's activations, from 0 to 1, `[..., I]`.
        w: A matrix for each child type and parent, `[T, J, 4, 4]`. Child i uses `w[i % T]`.
        iters: The number of times that the parents are fitted. 1 means uniform assignments R.
        beta_a, beta_u: `[J]`, the costs that a parent learns. By default 0.
        coordinates: `[I, 2]`, each child's row and column, which are added to the top two entries
            of the last column of its votes. They get no gradient.
        mask, precision: As in `dynamic_routing`. I counts only the children that are not masked.
        implementation: As in `dynamic_routing`, but only "cpu" avoids storing the votes, and
            there is no "gpu" or "tpu".

    Returns:
        The parents' poses `[..., J, 4, 4]`, and their activations `[..., J]`.

    Example:
        >>> poses, a = em_routing(jnp.ones((5, 6, 4, 4)), jnp.ones((5, 6)), jnp.ones((3, 2, 4, 4)))
        >>> poses.shape, a.shape
        ((5, 2, 4, 4), (5, 2))
    """
    (u, a, w), dtype = widen(u, activations, w)
    if u.ndim < 3 or u.shape != (*a.shape, 4, 4) or w.ndim != 4 or w.shape[2:] != (4, 4):
        raise ValueError(
            "u must be [..., I, 4, 4], activations [..., I] and w [T, J, 4, 4], "
            f"got {u.shape}, {a.shape} and {w.shape}"
        )
    children, zeros = a.shape[-1], jnp.zeros(w.shape[1], w.dtype)
    if 0 in (children, *w.shape) or children % len(w):
        raise ValueError(f"the {len(w)} child types must divide the {children} children")
    betas = array_or_default("beta_a", beta_a, zeros), array_or_default("beta_u", beta_u, zeros)
    places = array_or_default("coordinates", coordinates, jnp.zeros((children, 2), u.dtype))
    matrices = MatrixVotes.of(w, places, precision, implementation)
    routing = VoteRouting(functools.partial(_fit, *betas), "em")
    request = Request(u.reshape(*a.shape, 16), matrices, iters, mask=mask, activations=a)
    poses, a = routing.parents(request)
    return poses.reshape(*a.shape, 4, 4).astype(dtype), a.astype(dtype)
