"""The routing loops of "xla" and "plain", with derivatives in either mode and of any order.

The guide is defined in dynamic.py, and the forms in kernels/layout.py.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from caps_jax import capsules
from caps_jax.capsules import Precision
from caps_jax.jax_utils import vary_like
from caps_jax.kernels import xla
from caps_jax.kernels.xla import Blocks
from caps_jax.routing.inputs import Operands
from caps_jax.routing.rule import RoutingRule

History = tuple[Array, Array]  # Each iteration's guide and sums, both [iters, B, J, O].

_MAX_UNROLL = 8


def last_sums(
    passes: Blocks | xla.StoredByParent | xla.Stored | xla.Projected, rule: RoutingRule
) -> Array:
    """Returns the last iteration's sums, `[B, J, O]`."""
    if isinstance(passes, Blocks):
        return _streamed(passes, rule)
    passes.fixed_couplings = rule.stop_gradient
    if isinstance(passes, xla.StoredByParent):
        return _stored_on_cpu(passes, rule)

    def iterate(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        guide = rule.advance(*carry)
        return guide, passes.route_pass(rule.scale_guide(guide))

    # Unrolling lets the compiler add up the iterations' gradients in one sweep over the votes.
    unroll = min(rule.iters, _MAX_UNROLL)
    sums = passes.first_pass()
    sums = sums if passes.logits is None else passes.route_pass(jnp.zeros_like(sums))
    if rule.iters == 1:  # On jax 0.11.2, an empty loop's gradient crashes XLA's partitioner.
        return sums
    return lax.fori_loop(1, rule.iters, iterate, (jnp.zeros_like(sums), sums), unroll=unroll)[1]


def _stored_on_cpu(passes: xla.StoredByParent, rule: RoutingRule) -> Array:
    """All iterations are in one rolled loop. One outside it would need a gradient of its own."""

    def iterate(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        sums = passes.route_pass(rule.scale_guide(carry[0]))
        return rule.advance(carry[0], sums), sums

    passes.store_votes()
    zeros = jnp.zeros_like(passes.votes[:, :, 0])
    return lax.fori_loop(0, rule.iters, iterate, (zeros, zeros))[1]


@functools.partial(jax.jit, static_argnums=1)
def plain_loop(operands: Operands, precision: Precision) -> tuple[Array, list[Array]]:
    """Returns the last sums and each iteration's couplings, using only standard operations."""
    u, initial, w, rule = operands
    votes = capsules.votes(u, w, precision=precision)
    einsum = functools.partial(jnp.einsum, precision="highest")

    def couplings(logits: Array) -> Array:
        c = xla.parent_softmax(logits, rule.leaky)
        return lax.stop_gradient(c) if rule.stop_gradient else c

    # XLA would take seconds to constant-fold a softmax of zeros.
    uniform = jnp.full(votes.shape[:-1], 1 / (w.shape[1] + rule.leaky), votes.dtype)
    history = [uniform if initial is None else couplings(initial)]
    sums = einsum("bij,bijo->bjo", history[0], votes)
    guide = jnp.zeros_like(sums)
    for _ in range(1, rule.iters):
        guide = rule.advance(guide, sums)
        agreement = einsum("bijo,bjo->bij", votes, rule.scale_guide(guide))
        history.append(couplings(agreement if initial is None else initial + agreement))
        sums = einsum("bij,bijo->bjo", history[-1], votes)
    return sums, history


def _streamed(blocks: Blocks, rule: RoutingRule) -> Array:
    if rule.stop_gradient:
        guides, _ = _history(*lax.stop_gradient((blocks, rule)))
        last_guide = lax.stop_gradient(rule.scale_guide(guides[-1]))
        return dataclasses.replace(blocks, fixed_couplings=True).route_pass(last_guide)
    if rule.iters == 1:  # This leaves no empty loop: see `last_sums`.
        return blocks.route_pass(None)
    return _history(blocks, rule)[1][-1]


@jax.custom_jvp
def _history(blocks: Blocks, rule: RoutingRule) -> History:
    def iterate(r: Array, history: History) -> History:
        guides, sums = history
        guide = rule.advance(guides[r - 1], sums[r - 1])
        guides = guides.at[r].set(guide)
        return guides, sums.at[r].set(blocks.route_pass(rule.scale_guide(guide)))

    first = blocks.route_pass(None)
    zeros = vary_like(jnp.zeros((rule.iters, *first.shape), first.dtype), first)
    return lax.fori_loop(1, rule.iters, iterate, (zeros, zeros.at[0].set(first)))


@_history.defjvp
def _history_jvp(
    primals: tuple[Blocks, RoutingRule], tangents: tuple[Blocks, RoutingRule]
) -> tuple[History, History]:
    """Adds the sums' direct tangents to those that reach them through the guides.

    When this is transposed, it computes the gradients of `u` and `w` once. Differentiating the loop
    itself would store both gradients for each iteration, and then add them up.
    """
    (blocks, rule), (dblocks, drule) = primals, tangents
    guides, sums = _history(*primals)
    later_guides = rule.scale_guide(guides[1:])
    _, direct = jax.jvp(lambda x: x.route_passes([None, *later_guides]), (blocks,), (dblocks,))

    def route_pass(rule: RoutingRule, guide: Array) -> Array:
        return blocks.route_pass(rule.scale_guide(guide))

    def step(dprevious: History, inputs: tuple[History, Array]) -> tuple[History, History]:
        previous, direct = inputs
        guide, dguide = jax.jvp(type(rule).advance, (rule, *previous), (drule, *dprevious))
        dsum = direct + jax.jvp(route_pass, (rule, guide), (drule, dguide))[1]
        return (dguide, dsum), (dguide, dsum)

    first = jnp.zeros_like(direct[0]), direct[0]
    _, later = lax.scan(step, first, ((guides[:-1], sums[:-1]), direct[1:]))
    dguides, dsums = (jnp.concatenate([a[None], b]) for a, b in zip(first, later, strict=True))
    return (guides, sums), (dguides, dsums)
