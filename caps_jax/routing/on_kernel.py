"""The routing loop over a kernel's passes, and its gradient.

The logits are b_ij = votes_ij . g_j, for a guide g_j that a rule makes from the earlier sums. So
an iteration is one pass over the children, and the only state between iterations is `[J, O]` for
each example. The gradient reaches `u` and `w` in one pass for all iterations together.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from caps_jax.jax_utils import by_rows, vary_like
from caps_jax.kernels.passes import Iteration, Kept, Passes
from caps_jax.routing.rule import RoutingRule

Prepare = Callable[[Array, Array], Passes]


class _History(NamedTuple):
    """Guides and sums, both `[iters, B, J, O]`, and what the first and each later pass kept."""

    guides: Any
    sums: Any
    first: Any
    later: Any


_ROW_AXES = _History(guides=1, sums=1, first=0, later=0)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def last_sums(platform: str, prepare: Prepare, u: Array, w: Array, rule: RoutingRule) -> Array:
    """The last iteration's sums, with first-order reverse-mode gradients."""

    def local(u: Array, w: Array, rule: RoutingRule) -> Array:
        return _iterate(prepare, u, w, rule).sums[-1]

    return by_rows(local, (0, None, None), 0, u, w, rule, platform=platform)


def _forward(
    platform: str, prepare: Prepare, u: Array, w: Array, rule: RoutingRule
) -> tuple[Array, tuple[Any, ...]]:
    local = functools.partial(_iterate, prepare)
    history = by_rows(local, (0, None, None), _ROW_AXES, u, w, rule, platform=platform)
    return history.sums[-1], (u, w, rule, history)


def _backward(
    platform: str, prepare: Prepare, saved: tuple[Any, ...], ds: Array
) -> tuple[Array, Array, RoutingRule]:
    local = functools.partial(_iterate_back, prepare)
    return by_rows(
        local, (0, None, None, _ROW_AXES, 0), (0, None, None), *saved, ds, platform=platform
    )


last_sums.defvjp(_forward, _backward)


def _iterate(prepare: Prepare, u: Array, w: Array, rule: RoutingRule) -> _History:
    passes = prepare(u, w)
    sums, first = passes.first_pass()

    def iterate(r: Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
        guides, sums, later = carry
        guide = rule.advance(guides[r - 1], sums[r - 1])
        s, kept = passes.route_pass(first, rule.scaled(guide))
        return guides.at[r].set(guide), sums.at[r].set(s), [*later[1:], kept]

    zeros = vary_like(jnp.zeros((rule.iters, *sums.shape), sums.dtype), sums)
    blank = _blank(jax.eval_shape(passes.route_pass, first, sums)[1], sums)
    start = zeros, zeros.at[0].set(sums), [blank] * (rule.iters - 1)
    guides, sums, later = _loop(iterate, start, rule.iters, blank)
    return _History(guides, sums, first, later)


def _iterate_back(
    prepare: Prepare, u: Array, w: Array, rule: RoutingRule, history: _History, ds: Array
) -> tuple[Array, Array, RoutingRule]:
    passes, (guides, sums, first, forward) = prepare(u, w), history
    drule = jax.tree.map(jnp.zeros_like, rule)
    if rule.iters == 1:
        return *passes.input_grads(first, ds, []), drule
    if rule.stop_gradient:
        last_guide = rule.scaled(guides[-1])
        return *passes.input_grads_at_fixed_couplings(first, forward[-1], last_guide, ds), drule

    def advance(rule: RoutingRule, guide: Array, sums: Array) -> tuple[Array, Array]:
        guide = rule.advance(guide, sums)
        return guide, rule.scaled(guide)

    def step_back(n: Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
        dss, dguide, drule, forward, backward = carry
        r = rule.iters - n
        dscaled, kept = passes.guide_grad(first, forward[-1], rule.scaled(guides[r]), dss[r])
        pull_back = jax.vjp(advance, rule, guides[r - 1], sums[r - 1])[1]
        more, dguide, ds = pull_back((dguide, dscaled))
        queues = [forward[-1], *forward[:-1]], [kept, *backward[:-1]]
        return dss.at[r - 1].set(ds), dguide, jax.tree.map(jnp.add, drule, more), *queues

    blank = _blank(jax.eval_shape(passes.guide_grad, first, forward[0], ds, ds)[1], ds)
    last = jnp.zeros_like(sums).at[-1].set(ds), jnp.zeros_like(ds), drule
    start = *last, forward, [blank] * len(forward)
    dss, _, drule, _, backward = _loop(step_back, start, rule.iters, blank)
    later = [*map(Iteration, rule.scaled(guides[1:]), dss[1:], forward, backward)]
    return *passes.input_grads(first, dss[0], later), drule


def _loop(body: Callable[..., Any], start: Any, iters: int, kept: Kept) -> Any:
    """What passes keep moves along queues in the carry. Unrolled, that copies nothing."""
    return lax.fori_loop(1, iters, body, start, unroll=bool(kept)) if iters > 1 else start


def _blank(shapes: Kept, like: Array) -> Kept:
    return tuple(vary_like(jnp.zeros(x.shape, x.dtype), like) for x in shapes)
