"""Dynamic routing, and its control with uniform couplings."""

import jax.numpy as jnp  # noqa: F401, for the examples
from jax import Array
from jax.typing import ArrayLike

from caps_jax.capsules import Precision
from caps_jax.routing.fused import route
from caps_jax.routing.rule import RoutingRule


class Dynamic(RoutingRule):
    """The rule's defaults are this routing."""


class Uniform(RoutingRule):
    passes = 1


def dynamic_routing(
    u: ArrayLike,
    w: ArrayLike,
    iters: int = 3,
    *,
    bias: ArrayLike | None = None,
    leaky: bool = False,
    mask: ArrayLike | None = None,
    stop_gradient: bool = False,
    agreement_scale: ArrayLike = 1.0,
    logits: ArrayLike | None = None,
    parent_mask: ArrayLike | None = None,
    precision: Precision = None,
    implementation: str | None = None,
) -> Array:
    """Routing by agreement: Procedure 1 of Sabour, Frosst and Hinton (2017), "Dynamic Routing
    Between Capsules", arXiv:1710.09829. With votes_ij = u_i @ w_ij and from b = 0, `iters` times:

        c_i   = softmax_j(b_ij)
        s_j   = sum_i c_ij votes_ij
        v_j   = squash(s_j)
        b_ij += agreement_scale * votes_ij . v_j

    It equals `route_votes(votes(u, w), ...)`, and runs in whichever form costs least at these
    sizes. Sums are in at least float32.

    Args:
        u: Children, `[..., I, D]`.
        w: A matrix for each child type and parent, `[T, J, D, O]`. Child i uses `w[i % T]`.
        iters: How often the output is evaluated. 1 means uniform couplings.
        bias: `[J, O]`, added before each squash.
        leaky: Adds a logit, fixed at zero, whose share is dropped: a child can choose no parent.
        mask: `[..., I]`, False for padding. Padding has no effect, even if it is NaN.
        stop_gradient: Takes the last couplings as constants, as many ports do. By default the
            gradient flows through every iteration, as in the authors' code.
        agreement_scale: A scalar, which may be traced and has a gradient. The paper has 1, with
            which a logit is about J |s| |v| / I: with many children the couplings stay uniform.
        logits: `[..., I, J]`, in place of b = 0. With them `w` may be `[T, 1, D, O]`, one matrix
            for all parents, as in MIND (Li et al., 2019).
        parent_mask: `[..., J]`. False takes a parent out of the softmax, and makes it 0.
        precision: Of the votes' products, as in `jax.numpy.einsum`. "cpu" always uses float32.
        implementation: "cpu", "gpu" and "tpu" are kernels, with first-order reverse-mode
            gradients. "xla" runs anywhere, and also in forward mode, to any order and in float64.
            "plain" has only stock operations, for export. "cpu" and "xla" choose their form from
            the sizes, unless ":streamed", ":stored" or ":projected" follows the name.
            A named one runs or raises. None takes "cpu" where it can run, and otherwise "xla".

    Returns:
        The parents, `[..., J, O]`.

    Example:
        >>> dynamic_routing(jnp.ones((5, 6, 8)), jnp.ones((6, 10, 8, 16))).shape
        (5, 10, 16)
    """
    return route(
        Dynamic,
        u,
        w,
        iters,
        bias=bias,
        leaky=leaky,
        mask=mask,
        stop_gradient=stop_gradient,
        agreement_scale=agreement_scale,
        logits=logits,
        parent_mask=parent_mask,
        precision=precision,
        implementation=implementation,
    )


def uniform_routing(
    u: ArrayLike,
    w: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    leaky: bool = False,
    mask: ArrayLike | None = None,
    precision: Precision = None,
    implementation: str | None = None,
) -> Array:
    """The control, with no agreement: v_j = squash(sum_i votes_ij / J).

    The arguments and the result are as in `dynamic_routing`.

    Example:
        >>> print(uniform_routing(jnp.ones((2, 1)), jnp.ones((2, 2, 1, 1))))
        [[0.5]
         [0.5]]
    """
    return route(
        Uniform,
        u,
        w,
        1,
        bias=bias,
        leaky=leaky,
        mask=mask,
        precision=precision,
        implementation=implementation,
    )
