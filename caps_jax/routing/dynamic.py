"""Dynamic routing (Sabour, Frosst and Hinton, 2017), as the paper states it and as it runs fast."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from caps_jax.capsules import Precision, squash, widen
from caps_jax.jax_utils import on_local_batch, vary_like
from caps_jax.kernels.xla import parent_softmax
from caps_jax.routing.fused import couplings, route
from caps_jax.routing.inputs import apply_mask, array_or_default, as_scale, check_iters
from caps_jax.routing.logits import initial_logits, mask_parents, num_parents
from caps_jax.routing.rule import RoutingRule


def procedure_1(
    votes: Array,
    r: int,
    b: Array | None = None,
    softmax: Callable[[Array], Array] = jax.nn.softmax,
    squash: Callable[[Array], Array] = squash,
    scale: ArrayLike = 1.0,
) -> Array:
    """Procedure 1 of the paper, with its line numbers. The defaults are the paper's.

    It takes the votes û_j|i as `[..., I, J, O]`, and returns the parents v_j as `[..., J, O]`.
    `b` holds any initial logits, and `scale` multiplies the agreement. `softmax` and `squash` can
    replace the paper's.
    """
    b = jnp.zeros_like(votes[..., 0]) if b is None else b  # 2: b_ij ← 0

    def iterate(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        b = carry[0]
        c = softmax(b)  # 4: c_i ← softmax(b_i)
        s = (c[..., None] * votes).sum(-3)  # 5: s_j ← Σ_i c_ij û_j|i
        v = squash(s)  # 6: v_j ← squash(s_j)
        b += scale * (votes * v[..., None, :, :]).sum(-1)  # 7: b_ij ← b_ij + û_j|i · v_j
        return b, v

    _, v = lax.fori_loop(0, r, iterate, (b, jnp.zeros_like(votes[..., 0, :, :])))  # 3: r times
    return v


class Dynamic(RoutingRule):
    """Procedure 1 without its logits, which is the form that the kernels run.

    Line 7 is linear in v, and b starts at 0. So after any number of iterations,

        b_ij = û_j|i · v_j(1) + û_j|i · v_j(2) + ... = û_j|i · g_j,   g_j = v_j(1) + v_j(2) + ...

    The sum g of a parent's earlier outputs is called its guide. A kernel computes each child's
    logits from the guides, uses them and drops them. So an iteration is one pass over the children,
    and only `[J, O]` numbers for each example pass to the next, in place of `[I, J]`.

    `RoutingRule.next_guide` is that sum by default, so this class overrides nothing.
    """


class Uniform(RoutingRule):
    """One pass with equal couplings, which is the control for any claim about routing."""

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

    The result equals `route_votes(votes(u, w), ...)`. It is computed in the cheapest form for these
    sizes: streamed, cached, stored or projected. Sums are in at least float32.

    Args:
        u: Children, `[..., I, D]`.
        w: A matrix for each child type and parent, `[T, J, D, O]`. Child i uses `w[i % T]`.
        iters: The number of times that the output is computed. 1 means uniform couplings.
        bias: `[J, O]`, added before each squash.
        leaky: Adds a logit of zero to each softmax, so that a child can choose no parent.
        mask: `[..., I]`, False for padding. Padding has no effect, even if it is NaN.
        stop_gradient: Takes the last couplings as constants, as many ports do. By default the
            gradient flows through every iteration, as in the authors' code.
        agreement_scale: A scalar, which may be traced and has a gradient. The paper has 1. A
            vote is then about J / I of its parent's sum, so with many children the logits are
            small, and the couplings stay nearly uniform.
        logits: Initial logits `[..., I, J]`, in place of b = 0. With them `w` may be
            `[T, 1, D, O]`, one matrix for all parents, as in MIND (Li et al., 2019).
        parent_mask: `[..., J]`. False removes a parent from the softmax, and zeroes its output.
        precision: As in `jax.numpy.einsum`, for the votes' products. "cpu" always uses float32.
        implementation: "cpu", "gpu" and "tpu" are kernels for values and gradients, whose other
            derivatives come from "xla". That runs anywhere, and also in float64. "plain" uses only
            standard operations, for export. "cpu" and "xla" choose their form from the sizes,
            unless one follows the name, as in "cpu:streamed". A named implementation never falls
            back. None means "xla", unless "cpu" or "gpu" can run and should be faster.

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


def routing_couplings(
    u: ArrayLike,
    w: ArrayLike,
    iters: int = 3,
    *,
    bias: ArrayLike | None = None,
    leaky: bool = False,
    mask: ArrayLike | None = None,
    agreement_scale: ArrayLike = 1.0,
    logits: ArrayLike | None = None,
    parent_mask: ArrayLike | None = None,
    precision: Precision = None,
) -> Array:
    """Returns the couplings c_ij that `dynamic_routing` uses in each iteration.

    All the votes are held in memory, so pass a few examples at a time.

    Args:
        u, w, iters, bias, leaky, mask, agreement_scale, logits, parent_mask, precision: As in
            `dynamic_routing`.

    Returns:
        Couplings, `[iters, ..., I, J]`. A child's couplings sum to 1, to less if `leaky`, and to 0
        if the child is masked.

    Example:
        >>> routing_couplings(jnp.ones((5, 6, 8)), jnp.ones((6, 10, 8, 16))).shape
        (3, 5, 6, 10)
    """
    return couplings(
        Dynamic,
        u,
        w,
        iters,
        bias=bias,
        leaky=leaky,
        mask=mask,
        agreement_scale=agreement_scale,
        logits=logits,
        parent_mask=parent_mask,
        precision=precision,
    )


def route_votes(
    votes: ArrayLike,
    iters: int = 3,
    *,
    bias: ArrayLike | None = None,
    leaky: bool = False,
    mask: ArrayLike | None = None,
    stop_gradient: bool = False,
    agreement_scale: ArrayLike = 1.0,
    logits: ArrayLike | None = None,
    parent_mask: ArrayLike | None = None,
) -> Array:
    """Runs dynamic routing on given votes, with the options of `dynamic_routing`.

    Use it for votes that you compute yourself. For `votes(u, w)`, `dynamic_routing` gives the same
    result faster and in less memory.

    Args:
        votes: Each child's prediction of each parent, `[..., I, J, O]`.
        iters, bias, leaky, mask, stop_gradient, agreement_scale, logits, parent_mask: As in
            `dynamic_routing`. With `logits`, the votes may be `[..., I, 1, O]`.

    Returns:
        The parents, `[..., J, O]`.

    Example:
        >>> print(route_votes(jnp.ones((2, 2, 1)), iters=1))
        [[0.5]
         [0.5]]
    """
    (votes,), dtype = widen(votes)
    check_iters(iters)
    if votes.ndim < 3:
        raise ValueError(f"votes must be [..., I, J, O], got {votes.shape}")
    shape = *votes.shape[:-2], num_parents(votes.shape[-2], logits), votes.shape[-1]
    votes = jnp.broadcast_to(apply_mask(votes, mask, 2), shape)
    b = initial_logits(jnp.zeros_like(votes[..., 0]), logits, mask, parent_mask, leaky)
    bias = array_or_default("bias", bias, jnp.zeros(shape[-2:], votes.dtype))
    route = functools.partial(_route_votes, iters=iters, leaky=leaky, stop_gradient=stop_gradient)
    scale = as_scale(agreement_scale, b.dtype)
    parents = on_local_batch(route, votes.ndim - 3, (votes, b), (bias, scale))
    return mask_parents(parents, parent_mask).astype(dtype)


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _route_votes(
    inputs: tuple[Array, Array],
    shared: tuple[Array, Array],
    iters: int,
    leaky: bool,
    stop_gradient: bool,
) -> Array:
    votes, b = (vary_like(x, *inputs, *shared) for x in inputs)
    bias, scale = shared

    def softmax(b: Array) -> Array:
        return parent_softmax(lax.stop_gradient(b) if stop_gradient else b, leaky)

    def squash_with_bias(s: Array) -> Array:
        return squash(s + jnp.broadcast_to(bias, s.shape))

    return procedure_1(votes, iters, b, softmax, squash_with_bias, scale)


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
    """Routes with equal couplings, as a baseline: v_j = squash(sum_i votes_ij / J).

    The arguments and the result are as in `dynamic_routing`.

    Example:
        >>> print(uniform_routing(jnp.ones((2, 1)), jnp.ones((2, 2, 1, 1))))
        [[0.5]
         [0.5]]
    """
    options: dict[str, Any] = {"precision": precision, "implementation": implementation}
    return route(Uniform, u, w, 1, bias=bias, leaky=leaky, mask=mask, **options)
