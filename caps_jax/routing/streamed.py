"""The routing loop over a back end's passes, and its derivatives.

The logits are b_ij = votes_ij . g_j, where the guide g_j is the sum of parent j's earlier outputs.
So an iteration is one pass over the children, and the only state between iterations is `[J, O]`
for each example. Both derivative rules reach `u` and `w` in one pass for all iterations together.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from caps_jax.capsules import squash
from caps_jax.kernels.passes import Passes
from caps_jax.kernels.xla import Blocks
from caps_jax.varying import vary_like

Prepare = Callable[[Array, Array], Passes]
History = tuple[Array, Array]  # Each iteration's guide and biased sum, both [iters, B, J, O].


def _iterate(route_pass: Callable[[Array | None], Array], bias: Array, iters: int) -> History:
    def iterate(r: Array, history: History) -> History:
        guides, sums = history
        guide = guides[r - 1] + squash(sums[r - 1])
        return guides.at[r].set(guide), sums.at[r].set(route_pass(guide) + bias[None])

    first = route_pass(None) + bias[None]
    zeros = vary_like(jnp.zeros((iters, *first.shape), first.dtype), first)
    return lax.fori_loop(1, iters, iterate, (zeros, zeros.at[0].set(first)))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def on_kernel(prepare: Prepare, iters: int, u: Array, w: Array, bias: Array) -> Array:
    """The parents, with first-order reverse-mode gradients."""
    return _forward(prepare, iters, u, w, bias)[0]


def _forward(
    prepare: Prepare, iters: int, u: Array, w: Array, bias: Array
) -> tuple[Array, tuple[Passes, History]]:
    passes = prepare(u, w)
    guides, sums = _iterate(passes.route_pass, bias, iters)
    return squash(sums[-1]), (passes, (guides, sums))


def _backward(
    _: Prepare, iters: int, saved: tuple[Passes, History], dv: Array
) -> tuple[Array, Array, Array]:
    passes, (guides, sums) = saved

    def through_squash(s: Array, dv: Array) -> Array:
        return jax.vjp(squash, s)[1](dv)[0]

    def step_back(n: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        dss, dv = carry
        r = iters - n
        # An output is part of every later guide, so its gradient is the sum of theirs.
        dv += passes.guide_grad(guides[r], dss[r])
        return dss.at[r - 1].set(through_squash(sums[r - 1], dv)), dv

    dss = jnp.zeros_like(sums).at[-1].set(through_squash(sums[-1], dv))
    dss, _ = lax.fori_loop(1, iters, step_back, (dss, jnp.zeros_like(dv)))
    return *passes.input_grads(guides, dss), dss.sum((0, 1))


on_kernel.defvjp(_forward, _backward)


def on_xla(blocks: Blocks, bias: Array, iters: int) -> Array:
    """The parents, with derivatives in either mode and of any order."""
    return squash(_history(iters, blocks, bias)[1][-1])


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _history(iters: int, blocks: Blocks, bias: Array) -> History:
    return _iterate(blocks.route_pass, bias, iters)


@_history.defjvp
def _history_jvp(
    iters: int, primals: tuple[Blocks, Array], tangents: tuple[Blocks, Array]
) -> tuple[History, History]:
    """A sum changes directly with the inputs, and through its guide with the earlier sums.

    Transposed, this is `_backward`. Differentiating the loop itself would instead keep a gradient
    of `u` and of `w` for each iteration, and add them up.
    """
    (blocks, _), (dblocks, dbias) = primals, tangents
    guides, sums = _history(iters, *primals)
    _, direct = jax.jvp(lambda x: x.route_passes([None, *guides[1:]]), (blocks,), (dblocks,))
    direct += dbias[None, None]

    def step(last: History, known: tuple[Array, ...]) -> tuple[History, History]:
        last_sum, guide, direct = known
        dguide = last[0] + jax.jvp(squash, (last_sum,), (last[1],))[1]
        dsum = direct + jax.jvp(blocks.route_pass, (guide,), (dguide,))[1]
        return (dguide, dsum), (dguide, dsum)

    first = jnp.zeros_like(direct[0]), direct[0]
    _, later = lax.scan(step, first, (sums[:-1], guides[1:], direct[1:]))
    dguides, dsums = (jnp.concatenate([a[None], b]) for a, b in zip(first, later, strict=True))
    return (guides, sums), (dguides, dsums)
