"""The two passes of EM routing over the votes: stored for any platform, or in cpp/gaussians.h.

The rows N come last, so that no platform pads a short axis. H is the 16 numbers of a pose, and
D_ij = u_i W_ij + offset_i - centre_j.
"""

from typing import Any, NamedTuple, Protocol, cast

import chex
import jax
import jax.numpy as jnp
from jax import Array, lax

from caps_jax.capsules import Precision
from caps_jax.jax_utils import by_rows, mark_custom_vjp_inputs, vary_like
from caps_jax.kernels import native


class Votes(NamedTuple):
    """`u [I, H, N]`, `w [I, J, H]`, and the constant `offsets [I, H]`."""

    u: Array
    w: Array
    offsets: Array


_ROW_AXES = Votes(*cast(Any, (2, None, None)))


class Gaussians(Protocol):
    def fit(self, weights: Array) -> tuple[Array, Array]:
        """For `[I, J, N]`: the mean, sum_i weights V, and sum_i weights D^2 around it."""

    def distances(self, centre: Array, scales: Array) -> Array:
        """For two of `[J, H, N]`: sum_h scales D^2, which is `[I, J, N]`."""


class Stored:
    def __init__(self, votes: Votes, precision: Precision) -> None:
        (children, _, rows), parents = votes.u.shape, votes.w.shape[1]
        u, w = votes.u.reshape(children, 4, 4, rows), votes.w.reshape(children, parents, 4, 4)
        products = jnp.einsum("iakn,ijkc->ijacn", u, w, precision=precision)
        self.votes = products.reshape(children, parents, 16, rows) + votes.offsets[:, None, :, None]

    def fit(self, weights: Array) -> tuple[Array, Array]:
        mean = (weights[:, :, None] * self.votes).sum(0)
        return mean, (weights[:, :, None] * jnp.square(self.votes - mean[None])).sum(0)

    def distances(self, centre: Array, scales: Array) -> Array:
        return (scales[None] * jnp.square(self.votes - centre[None])).sum(2)


class OnCpu:
    def __init__(self, votes: Votes, precision: Precision) -> None:
        """Products are in float32, whatever the precision."""
        self.votes = votes

    def fit(self, weights: Array) -> tuple[Array, Array]:
        """A second pass around the first one's mean loses no digits, and carries the gradient."""
        votes, weights = _alike(self.votes, weights)
        origin = vary_like(jnp.zeros((weights.shape[1], 16, weights.shape[2]), "float32"), weights)
        centre, _ = _run_moments(*lax.stop_gradient((votes, weights)), origin)
        first, second = _moments(votes, weights, centre)
        total = weights.sum(0)[:, None]
        mean = first + total * centre
        shift = mean - centre
        return mean, second + shift * (shift * total - 2 * first)

    def distances(self, centre: Array, scales: Array) -> Array:
        return _distances(*_alike(self.votes, centre, scales))


def _alike(*trees: Votes | Array) -> tuple:
    leaves = jax.tree.leaves(trees)
    return mark_custom_vjp_inputs(jax.tree.map(lambda x: vary_like(x, *leaves), trees))


@jax.custom_vjp
def _moments(votes: Votes, weights: Array, centre: Array) -> tuple[Array, Array]:
    """`centre` counts as a constant."""
    return _run_moments(votes, weights, centre)


def _moments_backward(saved: tuple[Votes, Array, Array], grads: tuple[Array, Array]) -> tuple:
    votes, weights, centre = saved
    d_weights = _run_scores(votes, centre, *grads)
    return _run_grads(votes, weights, centre, *grads), d_weights, None


_moments.defvjp(lambda *args: (_run_moments(*args), args), _moments_backward)


@jax.custom_vjp
def _distances(votes: Votes, centre: Array, scales: Array) -> Array:
    return _run_scores(votes, centre, jnp.zeros_like(scales), scales)


def _distances_backward(saved: tuple[Votes, Array, Array], weights: Array) -> tuple:
    votes, centre, scales = saved
    first, second = _run_moments(votes, weights, centre)
    d_votes = _run_grads(votes, weights, centre, jnp.zeros_like(scales), scales)
    return d_votes, -2 * scales * first, second


_distances.defvjp(lambda *args: (_distances(*args), args), _distances_backward)


# The kernels are the derivatives of F = sum_ijh weights_ij (linear_jh D + square_jh D^2).


def _run_moments(votes: Votes, weights: Array, centre: Array) -> tuple[Array, Array]:
    """By `linear` and `square`."""

    def local(votes: Votes, weights: Array, centre: Array) -> list[Array]:
        return _call("caps_em_moments", [centre.shape] * 2, votes, [weights], [centre])

    first, second = by_rows(local, (_ROW_AXES, 2, 2), 2, votes, weights, centre)
    return first, second


def _run_scores(votes: Votes, centre: Array, linear: Array, square: Array) -> Array:
    """By `weights`."""

    def local(votes: Votes, of_parents: list[Array]) -> Array:
        shape = (*votes.w.shape[:2], votes.u.shape[2])
        return _call("caps_em_scores", [shape], votes, [], of_parents)[0]

    return by_rows(local, (_ROW_AXES, 2), 2, votes, [centre, linear, square])


def _run_grads(votes: Votes, weights: Array, centre: Array, linear: Array, square: Array) -> Votes:
    """By `u` and `w`."""

    def local(votes: Votes, weights: Array, line: list[Array]) -> list[Array]:
        return _call("caps_em_grads", [votes.u.shape, votes.w.shape], votes, [weights], line)

    line = [2 * square, linear - 2 * square * centre]
    du, dw = by_rows(local, (_ROW_AXES, 2, 2), [2, None], votes, weights, line)
    return Votes(du, dw, 0 * votes.offsets)


def _call(
    handler: str,
    shapes: list[tuple[int, ...]],
    votes: Votes,
    of_pairs: list[Array],
    of_parents: list[Array],
) -> list[Array]:
    """The C++ trusts these sizes."""
    (children, parents, _), rows = votes.w.shape, votes.u.shape[2]
    chex.assert_shape(votes, [(children, 16, rows), (children, parents, 16), (children, 16)])
    chex.assert_shape(of_pairs, [(children, parents, rows)] * len(of_pairs))
    chex.assert_shape(of_parents, (parents, 16, rows))
    return native.call(handler, shapes, *votes, *of_pairs, *of_parents)
