"""The routings of vector capsules. All are fused, and take the same arguments where they can."""

import jax.numpy as jnp  # noqa: F401, for the examples
from jax import Array
from jax.typing import ArrayLike

from caps_jax.capsules import Precision
from caps_jax.routing import rules
from caps_jax.routing.fused import route


def dynamic_routing(
    u: ArrayLike,
    w: ArrayLike,
    iters: int = 3,
    *,
    bias: ArrayLike | None = None,
    leaky: bool = False,
    mask: ArrayLike | None = None,
    stop_gradient: bool = False,
    precision: Precision = None,
    implementation: str | None = None,
) -> Array:
    """`route_votes(votes(u, w), ...)`, in whichever form costs least at these sizes.

    Sums are in at least float32.

    Args:
        u: Children, `[..., I, D]`.
        w: A matrix for each child type and parent, `[T, J, D, O]`. Child i uses `w[i % T]`.
        iters: How often the output is evaluated. 1 means uniform couplings.
        bias: `[J, O]`, added before each squash.
        leaky: Adds a logit, fixed at zero, whose share is dropped: a child can choose no parent.
        mask: `[..., I]`, False for padding. Padding has no effect, even if it is NaN.
        stop_gradient: Takes the last couplings as constants, as many ports do. By default the
            gradient flows through every iteration, as in the authors' code.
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
        rules.Dynamic,
        u,
        w,
        iters,
        bias=bias,
        leaky=leaky,
        mask=mask,
        stop_gradient=stop_gradient,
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
        rules.Uniform,
        u,
        w,
        1,
        bias=bias,
        leaky=leaky,
        mask=mask,
        precision=precision,
        implementation=implementation,
    )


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
        rules.SelfAttention,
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
        scale, offset: `[O]`, of the layer norm, whose epsilon is 1e-5. By default 1 and 0.
        bias: `[J, O]`, added before the layer norm.
        u, w, iters, leaky, mask, stop_gradient, precision, implementation: As in `dynamic_routing`.

    Returns:
        The parents, `[..., J, O]`.

    Example:
        >>> inverted_attention_routing(jnp.ones((5, 6, 8)), jnp.ones((6, 10, 8, 16))).shape
        (5, 10, 16)
    """
    return route(
        rules.InvertedAttention,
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
