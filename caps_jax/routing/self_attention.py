"""The self-attention routing of Efficient-CapsNet."""

import math
from typing import ClassVar

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from caps_jax.capsules import Precision, exponential_squash
from caps_jax.routing.fused import route
from caps_jax.routing.rule import RoutingRule


class SelfAttention(RoutingRule):
    """Self-attention in two passes, with the scaled sum of the votes as the guide (dynamic.py).

    A vote's dot products with all votes for a parent add up to its dot product with their sum.
    """

    passes = 2
    class_axes: ClassVar[dict[str, int]] = {"prior": 1}

    prior: Array

    @staticmethod
    def init_params(types: int, parents: int, out_dim: int) -> dict[str, Array]:
        return {"prior": jnp.zeros((types, parents))}

    def advance(self, guide: Array, sums: Array) -> Array:
        parents, out_dim = self.bias.shape
        return sums * (parents + self.leaky) / math.sqrt(out_dim)

    def finish(self, sums: Array, u: Array, w: Array, precision: Precision) -> Array:
        by_type = u.reshape(u.shape[0], u.shape[1] // len(w), len(w), u.shape[2]).sum(1)
        weighted = self.prior[:, :, None, None] * w
        sums += jnp.einsum("btd,tjdo->bjo", by_type, weighted, precision=precision)
        return exponential_squash(sums + self.bias[None])

    @staticmethod
    def expected_length(parents: int, out_dim: int, iters: int, x: float) -> float:
        guide = x * parents / math.sqrt(out_dim)
        return 1 - math.exp(-(x + x * x * guide * parents / out_dim))


def self_attention_routing(
    u: ArrayLike,
    w: ArrayLike,
    *,
    prior: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    leaky: bool = False,
    mask: ArrayLike | None = None,
    stop_gradient: bool = False,
    precision: Precision = None,
    implementation: str | None = None,
) -> Array:
    """The routing of Efficient-CapsNet (Mazzia, Salvetti and Chiaberge, 2021). It has no loop:

        c_i = softmax_j(sum_k votes_ij . votes_kj / sqrt(O))
        s_j = sum_i (c_ij + prior_ij) votes_ij;   v_j = (1 - exp(-|s_j|)) s_j / |s_j|

    Args:
        prior: `[T, J]`, added to the couplings after the softmax. By default 0.
        u, w, bias, leaky, mask, stop_gradient, precision, implementation: As in `dynamic_routing`.

    Returns:
        The parents, `[..., J, O]`.

    Example:
        >>> self_attention_routing(jnp.ones((5, 6, 8)), jnp.ones((6, 10, 8, 16))).shape
        (5, 10, 16)
    """
    return route(
        SelfAttention,
        u,
        w,
        1,
        prior=prior,
        bias=bias,
        leaky=leaky,
        mask=mask,
        stop_gradient=stop_gradient,
        precision=precision,
        implementation=implementation,
    )
