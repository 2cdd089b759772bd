"""Dynamic routing (Sabour, Frosst and Hinton, 2017), as the paper states it and as it runs fast."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from caps_jax.capsules import Precision, squash, widen
from caps_jax.jax_utils import on_local_batch, vary_like
from caps_jax.kernels.xla import couple
from caps_jax.routing.first_logits import mask_parents, parents_of, starting
from caps_jax.routing.fused import route
from caps_jax.routing.inputs import as_scale, check_iters, given_or, zero_padding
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
    """Dynamic routing of given votes: `procedure_1`, with the options of `dynamic_routing`.

    Use it for votes that you make yourself. For `votes(u, w)`, `dynamic_routing` gives the same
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
    shape = *votes.shape[:-2], parents_of(votes.shape[-2], logits), votes.shape[-1]
    votes = jnp.broadcast_to(zero_padding(votes, mask, 2), shape)
    first = starting(jnp.zeros_like(votes[..., 0]), logits, mask, parent_mask)
    bias = given_or("bias", bias, jnp.zeros(shape[-2:], votes.dtype))
    route = functools.partial(_route_votes, iters=iters, leaky=leaky, stop_gradient=stop_gradient)
    rows = jnp.concatenate([votes, first[..., None]], -1)
    parents = on_local_batch(
        route, votes.ndim - 3, rows, (bias, as_scale(agreement_scale, votes.dtype))
    )
    return mask_parents(parents, parent_mask).astype(dtype)


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _route_votes(
    rows: Array, shared: tuple[Array, Array], iters: int, leaky: bool, stop_gradient: bool
) -> Array:
    """In `rows`, each vote is followed by its initial logit."""
    rows, (bias, scale) = vary_like(rows, *shared), shared

    def softmax(b: Array) -> Array:
        return couple(lax.stop_gradient(b) if stop_gradient else b, leaky)

    def squash_with_bias(s: Array) -> Array:
        return squash(s + jnp.broadcast_to(bias, s.shape))

    return procedure_1(rows[..., :-1], iters, rows[..., -1], softmax, squash_with_bias, scale)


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
