"""Inverted dot-product attention routing."""

import math

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from caps_jax.capsules import Precision
from caps_jax.routing.fused import route
from caps_jax.routing.rule import RoutingRule

_LAYER_NORM_EPSILON = 1e-5


class InvertedAttention(RoutingRule):
    """The logits are not accumulated, so the guide (see dynamic.py) is the last output, scaled."""

    length_is_score = False

    scale: Array
    offset: Array

    @staticmethod
    def init_params(types: int, parents: int, out_dim: int) -> dict[str, Array]:
        return {"scale": jnp.ones(out_dim), "offset": jnp.zeros(out_dim)}

    def next_guide(self, guide: Array, sums: Array) -> Array:
        return self.output(sums) / math.sqrt(sums.shape[-1])

    def output(self, sums: Array) -> Array:
        x = sums - sums.mean(-1, keepdims=True)
        x *= lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + _LAYER_NORM_EPSILON)
        return x * self.scale[None, None] + self.offset[None, None]

    @classmethod
    def vote_std(cls, shape: tuple[int, int, int, int], iters: int) -> float:
        """Returns the authors' standard deviation. The layer norm sets the parents' length."""
        children, parents, in_dim, _ = shape
        return math.sqrt(parents / (children * in_dim))


def inverted_attention_routing(
    u: ArrayLike,
    w: ArrayLike,
    iters: int = 3,
    *,
    scale: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    leaky: bool = False,
    mask: ArrayLike | None = None,
    stop_gradient: bool = False,
    precision: Precision = None,
    implementation: str | None = None,
) -> Array:
    """Inverted dot-product attention (Tsai et al., 2020). From uniform c, `iters` times:

        v_j = LayerNorm(sum_i c_ij votes_ij);   c_i = softmax_j(votes_ij . v_j / sqrt(O))

    Nothing is squashed, so a parent's length does not say whether it is present.

    Args:
        scale, offset: The layer norm's parameters, `[O]`, by default 1 and 0. Its epsilon is 1e-5.
        bias: `[J, O]`, added before the layer norm.
        u, w, iters, leaky, mask, stop_gradient, precision, implementation: As in `dynamic_routing`.

    Returns:
        The parents, `[..., J, O]`.

    Example:
        >>> inverted_attention_routing(jnp.ones((5, 6, 8)), jnp.ones((6, 10, 8, 16))).shape
        (5, 10, 16)
    """
    return route(
        InvertedAttention,
        u,
        w,
        iters,
        scale=scale,
        offset=offset,
        bias=bias,
        leaky=leaky,
        mask=mask,
        stop_gradient=stop_gradient,
        precision=precision,
        implementation=implementation,
    )
