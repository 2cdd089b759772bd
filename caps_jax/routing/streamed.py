"""The routing loop over a back end's passes, and its derivatives.

The logits are b_ij = votes_ij . g_j, for a guide g_j that a rule makes from the earlier sums. So
an iteration is one pass over the children, and the only state between iterations is `[J, O]` for
each example. Both derivative rules reach `u` and `w` in one pass for all iterations together.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from caps_jax.kernels.passes import Passes
from caps_jax.kernels.xla import Blocks
from caps_jax.routing.rules import Rule
from caps_jax.varying import vary_like

Prepare = Callable[[Array, Array], Passes]
History = tuple[Array, Array]  # Each iteration's guide and sums, both [iters, B, J, O].


def _iterate(route_pass: Callable[[Array | None], Array], rule: Rule) -> History:
    def iterate(r: Array, history: History) -> History:
        guides, sums = history
        guide = rule.next_guide(guides[r - 1], sums[r - 1])
        return guides.at[r].set(guide), sums.at[r].set(route_pass(guide))

    first = route_pass(None)
    zeros = vary_like(jnp.zeros((rule.iters, *first.shape), first.dtype), first)
    return lax.fori_loop(1, rule.iters, iterate, (zeros, zeros.at[0].set(first)))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def on_kernel(prepare: Prepare, u: Array, w: Array, rule: Rule) -> Array:
    """The last sums, with first-order reverse-mode gradients."""
    return _forward(prepare, u, w, rule)[0]


def _forward(
    prepare: Prepare, u: Array, w: Array, rule: Rule
) -> tuple[Array, tuple[Passes, Rule, History]]:
    passes = prepare(u, w)
    guides, sums = _iterate(passes.route_pass, rule)
    return sums[-1], (passes, rule, (guides, sums))


def _backward(
    _: Prepare, saved: tuple[Passes, Rule, History], ds: Array
) -> tuple[Array, Array, Rule]:
    passes, rule, (guides, sums) = saved
    drule = jax.tree.map(jnp.zeros_like, rule)
    if rule.stop_gradient and rule.iters > 1:
        return *passes.input_grads_at_fixed_couplings(guides[-1], ds), drule

    def step_back(n: Array, carry: tuple[Array, Array, Rule]) -> tuple[Array, Array, Rule]:
        dss, dguide, drule = carry
        r = rule.iters - n
        pull_back = jax.vjp(type(rule).next_guide, rule, guides[r - 1], sums[r - 1])[1]
        more, dguide, ds = pull_back(dguide + passes.guide_grad(guides[r], dss[r]))
        return dss.at[r - 1].set(ds), dguide, jax.tree.map(jnp.add, drule, more)

    last = jnp.zeros_like(sums).at[-1].set(ds), jnp.zeros_like(ds), drule
    dss, _dguide, drule = lax.fori_loop(1, rule.iters, step_back, last)
    return *passes.input_grads(guides, dss), drule


on_kernel.defvjp(_forward, _backward)


def on_xla(blocks: Blocks, rule: Rule) -> Array:
    """The last sums, with derivatives in either mode and of any order."""
    if rule.stop_gradient and rule.iters > 1:
        guides, _ = _history(*lax.stop_gradient((blocks, rule)))
        return dataclasses.replace(blocks, fixed_couplings=True).route_pass(guides[-1])
    return _history(blocks, rule)[1][-1]


@jax.custom_jvp
def _history(blocks: Blocks, rule: Rule) -> History:
    return _iterate(blocks.route_pass, rule)


@_history.defjvp
def _history_jvp(
    primals: tuple[Blocks, Rule], tangents: tuple[Blocks, Rule]
) -> tuple[History, History]:
    """A sum changes directly with the inputs, and through its guide with the earlier sums.

    Transposed, this is `_backward`. Differentiating the loop itself would instead keep a gradient
    of `u` and of `w` for each iteration, and add them up.
    """
    (blocks, rule), (dblocks, drule) = primals, tangents
    guides, sums = _history(*primals)
    _, direct = jax.jvp(lambda x: x.route_passes([None, *guides[1:]]), (blocks,), (dblocks,))

    def step(dlast: History, known: tuple[History, Array]) -> tuple[History, History]:
        last, direct = known
        guide, dguide = jax.jvp(type(rule).next_guide, (rule, *last), (drule, *dlast))
        dsum = direct + jax.jvp(blocks.route_pass, (guide,), (dguide,))[1]
        return (dguide, dsum), (dguide, dsum)

    first = jnp.zeros_like(direct[0]), direct[0]
    _, later = lax.scan(step, first, ((guides[:-1], sums[:-1]), direct[1:]))
    dguides, dsums = (jnp.concatenate([a[None], b]) for a, b in zip(first, later, strict=True))
    return (guides, sums), (dguides, dsums)
