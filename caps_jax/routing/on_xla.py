"""The routing loop of the "xla" back end, with derivatives in either mode and of any order."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from caps_jax.capsules import Precision
from caps_jax.jax_utils import vary_like
from caps_jax.kernels import xla
from caps_jax.kernels.xla import Blocks
from caps_jax.routing.rule import RoutingRule

History = tuple[Array, Array]  # Each iteration's guide and sums, both [iters, B, J, O].

_MOST_UNROLLED = 8


def last_sums(
    form: str, u: Array, w: Array, rule: RoutingRule, precision: Precision, on_cpu: bool
) -> Array:
    """The last iteration's sums."""
    if form == "streamed":
        return _streamed(xla.in_blocks(u, w, rule.leaky, precision, on_cpu), rule)
    kind = xla.Stored if form == "stored" else xla.Projected
    passes = kind(u, w, rule.leaky, precision, rule.stop_gradient)

    def iterate(_: Array, last: tuple[Array, Array]) -> tuple[Array, Array]:
        guide = rule.advance(*last)
        return guide, passes.route_pass(rule.scaled(guide))

    # Unrolled, the compiler adds up the iterations' gradients in one sweep over the votes.
    sums, unroll = passes.first_pass(), min(rule.iters, _MOST_UNROLLED)
    return lax.fori_loop(1, rule.iters, iterate, (jnp.zeros_like(sums), sums), unroll=unroll)[1]


def _iterate(route_pass: Callable[[Array | None], Array], rule: RoutingRule) -> History:
    def iterate(r: Array, history: History) -> History:
        guides, sums = history
        guide = rule.advance(guides[r - 1], sums[r - 1])
        return guides.at[r].set(guide), sums.at[r].set(route_pass(rule.scaled(guide)))

    first = route_pass(None)
    zeros = vary_like(jnp.zeros((rule.iters, *first.shape), first.dtype), first)
    return lax.fori_loop(1, rule.iters, iterate, (zeros, zeros.at[0].set(first)))


def _streamed(blocks: Blocks, rule: RoutingRule) -> Array:
    if rule.stop_gradient and rule.iters > 1:
        guides, _ = _history(*lax.stop_gradient((blocks, rule)))
        last_guide = lax.stop_gradient(rule.scaled(guides[-1]))
        return dataclasses.replace(blocks, fixed_couplings=True).route_pass(last_guide)
    return _history(blocks, rule)[1][-1]


@jax.custom_jvp
def _history(blocks: Blocks, rule: RoutingRule) -> History:
    return _iterate(blocks.route_pass, rule)


@_history.defjvp
def _history_jvp(
    primals: tuple[Blocks, RoutingRule], tangents: tuple[Blocks, RoutingRule]
) -> tuple[History, History]:
    """A sum changes directly with the inputs, and through its guide with the earlier sums.

    Transposed, this reaches `u` and `w` once. Differentiating the loop itself would instead keep
    a gradient of each for each iteration, and add them up.
    """
    (blocks, rule), (dblocks, drule) = primals, tangents
    guides, sums = _history(*primals)
    later_guides = rule.scaled(guides[1:])
    _, direct = jax.jvp(lambda x: x.route_passes([None, *later_guides]), (blocks,), (dblocks,))

    def route_pass(rule: RoutingRule, guide: Array) -> Array:
        return blocks.route_pass(rule.scaled(guide))

    def step(dlast: History, known: tuple[History, Array]) -> tuple[History, History]:
        last, direct = known
        guide, dguide = jax.jvp(type(rule).advance, (rule, *last), (drule, *dlast))
        dsum = direct + jax.jvp(route_pass, (rule, guide), (drule, dguide))[1]
        return (dguide, dsum), (dguide, dsum)

    first = jnp.zeros_like(direct[0]), direct[0]
    _, later = lax.scan(step, first, ((guides[:-1], sums[:-1]), direct[1:]))
    dguides, dsums = (jnp.concatenate([a[None], b]) for a, b in zip(first, later, strict=True))
    return (guides, sums), (dguides, dsums)
