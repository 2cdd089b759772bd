"""The two passes over the votes of matrix capsules: fitting Gaussians, and measuring distances.

The N rows (independent routing problems) are the last axis, so that no platform pads a short axis.
H is the 16 numbers of a pose. The votes are V_ij = u_i W_ij + offset_i, and D_ij = V_ij - centre_j.
"""

import functools
from typing import Any, NamedTuple, cast

import chex
import jax.numpy as jnp
from jax import Array, lax

from caps_jax.capsules import Precision
from caps_jax.derivatives import Function, with_every_derivative, with_gradient
from caps_jax.jax_utils import call_sharded, vary_alike, vary_like
from caps_jax.kernels import native


class Votes(NamedTuple):
    """The inputs of the votes: `u [I, H, N]`, `w [I, J, H]` and the constant `offsets [I, H]`."""

    u: Array
    w: Array
    offsets: Array


_ROW_AXES = Votes(*cast(Any, (2, None, None)))


class StoredGaussians:
    """Computes the votes once and stores them. It runs on any platform."""

    def __init__(self, votes: Votes, precision: Precision) -> None:
        (children, _, rows), parents = votes.u.shape, votes.w.shape[1]
        u, w = votes.u.reshape(children, 4, 4, rows), votes.w.reshape(children, parents, 4, 4)
        products = jnp.einsum("iakn,ijkc->ijacn", u, w, precision=precision)
        self.votes = products.reshape(children, parents, 16, rows) + votes.offsets[:, None, :, None]

    def sum(self, weights: Array) -> Array:
        """Returns the votes' sum `[J, H, N]`, under `weights [I, J, N]`."""
        return (weights[:, :, None] * self.votes).sum(0)

    def dots(self, vectors: Array) -> Array:
        """Returns each vote's dot product `[I, J, N]` with its parent's `vectors [J, H, N]`."""
        return (vectors[None] * self.votes).sum(2)

    def fit(self, weights: Array) -> tuple[Array, Array]:
        """Returns the votes' mean and variance `[J, H, N]`, for normalised `weights [I, J, N]`."""
        mean = self.sum(weights)
        return mean, (weights[:, :, None] * jnp.square(self.votes - mean[None])).sum(0)

    def distances(self, centre: Array, scales: Array) -> Array:
        """Returns sum_h scales D^2, `[I, J, N]`. Both arguments are `[J, H, N]`."""
        return (scales[None] * jnp.square(self.votes - centre[None])).sum(2)


def on_stored(method: Function, precision: Precision, votes: Votes, *arrays: Array) -> Any:
    """Calls a method of `StoredGaussians`."""
    return method(StoredGaussians(votes, precision), *arrays)


def on_cpu(method: Function, votes: Votes, *arrays: Array) -> Any:
    """Like `on_stored`, but recomputes the votes in each pass, in float32 (cpp/gaussians.h)."""
    plain = functools.partial(on_stored, method, "highest")
    return with_every_derivative(_ON_CPU[method], plain)(*vary_alike(votes, *arrays))


def _sum(votes: Votes, weights: Array) -> Array:
    origin = vary_like(jnp.zeros((weights.shape[1], 16, weights.shape[2]), "float32"), weights)
    return _moments(votes, weights, origin)[0]


def _fit(votes: Votes, weights: Array) -> tuple[Array, Array]:
    """Takes the moments around a first estimate of the mean, which avoids cancellation."""
    centre = _sum(*lax.stop_gradient((votes, weights)))
    first, second = _moments(votes, weights, centre)
    total = weights.sum(0)[:, None]
    mean = first + total * centre
    shift = mean - centre
    return mean, second + shift * (shift * total - 2 * first)


def _moments_backward(votes: Votes, weights: Array, centre: Array, grads: Any) -> tuple:
    """`centre` gets no gradient."""
    d_weights = _run_scores(votes, centre, *grads)
    return _run_grads(votes, weights, centre, *grads), d_weights, None


def _dots(votes: Votes, vectors: Array) -> Array:
    zeros = jnp.zeros_like(vectors)
    return _run_scores(votes, zeros, vectors, zeros)


def _dots_backward(votes: Votes, vectors: Array, weights: Array) -> tuple:
    zeros = jnp.zeros_like(vectors)
    return _run_grads(votes, weights, zeros, vectors, zeros), _sum(votes, weights)


def _distances(votes: Votes, centre: Array, scales: Array) -> Array:
    return _run_scores(votes, centre, jnp.zeros_like(scales), scales)


def _distances_backward(votes: Votes, centre: Array, scales: Array, weights: Array) -> tuple:
    first, second = _run_moments(votes, weights, centre)
    d_votes = _run_grads(votes, weights, centre, jnp.zeros_like(scales), scales)
    return d_votes, -2 * scales * first, second


# The kernels are the derivatives of F = sum_ijh weights_ij (linear_jh D + square_jh D^2).


def _run_moments(votes: Votes, weights: Array, centre: Array) -> tuple[Array, Array]:
    """Returns sum_i weights D and sum_i weights D^2: F's derivatives by `linear` and `square`."""

    def local(votes: Votes, weights: Array, centre: Array) -> list[Array]:
        return _call("caps_em_moments", [centre.shape] * 2, votes, [weights], [centre])

    first, second = call_sharded(local, (_ROW_AXES, 2, 2), 2, votes, weights, centre)
    return first, second


def _run_scores(votes: Votes, centre: Array, linear: Array, square: Array) -> Array:
    """Returns the derivative of F with respect to `weights`."""

    def local(votes: Votes, per_parent: list[Array]) -> Array:
        shape = (*votes.w.shape[:2], votes.u.shape[2])
        return _call("caps_em_scores", [shape], votes, [], per_parent)[0]

    return call_sharded(local, (_ROW_AXES, 2), 2, votes, [centre, linear, square])


def _run_grads(votes: Votes, weights: Array, centre: Array, linear: Array, square: Array) -> Votes:
    """Returns the derivatives of F with respect to `u` and `w`."""

    def local(votes: Votes, weights: Array, affine: list[Array]) -> list[Array]:
        return _call("caps_em_grads", [votes.u.shape, votes.w.shape], votes, [weights], affine)

    affine = [centre, 2 * square, linear]  # dF/dV = weights (2 square D + linear)
    du, dw = call_sharded(local, (_ROW_AXES, 2, 2), [2, None], votes, weights, affine)
    return Votes(du, dw, 0 * votes.offsets)


def _call(
    handler: str,
    shapes: list[tuple[int, ...]],
    votes: Votes,
    per_pair: list[Array],
    per_parent: list[Array],
) -> list[Array]:
    """Checks the shapes, which the C++ does not, and calls a handler."""
    (children, parents, _), rows = votes.w.shape, votes.u.shape[2]
    chex.assert_shape(votes, [(children, 16, rows), (children, parents, 16), (children, 16)])
    chex.assert_shape(per_pair, [(children, parents, rows)] * len(per_pair))
    chex.assert_shape(per_parent, (parents, 16, rows))
    return native.call(handler, shapes, *votes, *per_pair, *per_parent)


_moments = with_gradient(_run_moments, _moments_backward)

_ON_CPU: dict[Function, Function] = {
    StoredGaussians.sum: _sum,
    StoredGaussians.dots: with_gradient(_dots, _dots_backward),
    StoredGaussians.fit: _fit,
    StoredGaussians.distances: with_gradient(_distances, _distances_backward),
}
