"""EM routing of 4x4 pose matrices (Hinton, Sabour and Frosst, 2018).

Each parent is a Gaussian that is fitted to the votes for it. Inside, a pose is 16 numbers H, and
the parents stand at P places, each with its own I children.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from caps_jax.capsules import Precision, widen
from caps_jax.kernels.convolution import patches
from caps_jax.routing.inputs import check_iters, given_or, zero_padding

_VARIANCE_FLOOR = 5e-4  # the authors' own; a parent with one child would have none
_MASS_FLOOR = 1e-6
_COOLING = 0.95


class Parents(NamedTuple):
    """`shares` are each iteration's R_ij, `[iters, ..., I, J]`."""

    poses: Array
    activations: Array
    shares: Array


def em_routing(
    u: ArrayLike,
    activations: ArrayLike,
    w: ArrayLike,
    iters: int = 3,
    *,
    beta_a: ArrayLike | None = None,
    beta_u: ArrayLike | None = None,
    coordinates: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    precision: Precision = None,
) -> tuple[Array, Array]:
    """Routes by expectation-maximisation. With votes V_ij = u_i W_ij and R uniform, for each t:

        S_j = sum_i R_ij a_i;   mu_j, sigma_j^2 = the mean and variance of V_ij under R_ij a_i
        a_j = sigmoid((1 - 0.95^(t+1)) (beta_a - S_j / (I / J) sum_h (beta_u + ln sigma_jh)))
        R_i = softmax_j(ln a_j + ln Normal(V_ij; mu_j, sigma_j^2))

    S_j counts against an even share of the children, so that no layer saturates by its size. The
    variance has 5e-4 added. The gradient flows through every iteration, and the votes are stored.

    Args:
        u: The children's poses, `[..., I, 4, 4]`.
        activations: Theirs, from 0 to 1, `[..., I]`.
        w: A matrix for each child type and parent, `[T, J, 4, 4]`. Child i uses `w[i % T]`.
        iters: How often the parents are fitted. 1 means uniform shares.
        beta_a, beta_u: `[J]`, the costs that a parent learns. By default 0.
        coordinates: `[I, 2]`, each child's row and column, which are added to the top two entries
            of the last column of its votes.
        mask, precision: As in `dynamic_routing`. I counts only the children that are not masked.

    Returns:
        The parents' poses `[..., J, 4, 4]`, and their activations `[..., J]`.

    Example:
        >>> poses, on = em_routing(jnp.ones((5, 6, 4, 4)), jnp.ones((5, 6)), jnp.ones((3, 2, 4, 4)))
        >>> poses.shape, on.shape
        ((5, 2, 4, 4), (5, 2))
    """
    return to_all(u, activations, w, iters, beta_a, beta_u, coordinates, mask, precision)[:2]


def to_all(
    u: ArrayLike,
    activations: ArrayLike,
    w: ArrayLike,
    iters: int,
    beta_a: ArrayLike | None,
    beta_u: ArrayLike | None,
    coordinates: ArrayLike | None,
    mask: ArrayLike | None,
    precision: Precision,
) -> Parents:
    """`em_routing`, with its shares."""
    (u, a, w), dtype = widen(u, activations, w)
    if u.ndim < 3 or u.shape != (*a.shape, 4, 4) or w.ndim != 4 or w.shape[2:] != (4, 4):
        raise ValueError(
            "u must be [..., I, 4, 4], activations [..., I] and w [T, J, 4, 4], "
            f"got {u.shape}, {a.shape} and {w.shape}"
        )
    *batch, children = a.shape
    if 0 in (children, *w.shape) or children % len(w):
        raise ValueError(f"the {len(w)} child types must divide the {children} children")
    check_iters(iters)
    zeros = jnp.zeros(w.shape[1], w.dtype)
    betas = given_or("beta_a", beta_a, zeros), given_or("beta_u", beta_u, zeros)
    places = given_or("coordinates", coordinates, jnp.zeros((children, 2), u.dtype))
    present = zero_padding(jnp.ones_like(a), mask, 0)
    arrays = zero_padding(u, mask, 2), zero_padding(a, mask, 0), present
    rows = (x.reshape(math.prod(batch), 1, *x.shape[len(batch) :]) for x in arrays)
    poses, on, shares = _to_all(*rows, w, places, *betas, iters, precision)
    return Parents(
        poses.reshape(*batch, *w.shape[1:]).astype(dtype),
        on.reshape(*batch, w.shape[1]).astype(dtype),
        shares.reshape(iters, *batch, children, w.shape[1]).astype(dtype),
    )


@functools.partial(jax.jit, static_argnums=(7, 8))
def _to_all(
    u: Array,
    a: Array,
    present: Array,
    w: Array,
    places: Array,
    beta_a: Array,
    beta_u: Array,
    iters: int,
    precision: Precision,
) -> Parents:
    offsets = places @ np.eye(16, dtype=places.dtype)[[3, 7]]
    votes = _votes(u, w, precision) + offsets[None, None, :, None]
    even_share = jnp.maximum(present.sum(-1, keepdims=True), 1) / w.shape[1]
    return _fit(votes, a, beta_a, beta_u, even_share, jax.nn.softmax, iters)


@functools.partial(jax.jit, static_argnums=(5, 6, 7))
def to_neighbours(
    u: Array,
    a: Array,
    w: Array,
    beta_a: Array,
    beta_u: Array,
    stride: int,
    iters: int,
    precision: Precision,
) -> tuple[Array, Array]:
    """The unpadded convolutional form, for `u [B, H, W, T, 4, 4]` and `w [K, K, T, J, 4, 4]`.

    A child's shares sum to 1 over all parent types at all the places that see it.
    """
    (u, a, w, beta_a, beta_u), dtype = widen(u, a, w, beta_a, beta_u)
    size, _, types, parents = w.shape[:4]
    siblings, seen = _siblings(*u.shape[1:3], size, stride)
    u, a = (patches(x, size, stride) for x in (u, a))
    grid, by_place = a.shape[:3], (a.shape[0], math.prod(a.shape[1:3]), size * size * types)

    def share_out(logits: Array) -> Array:
        own = _log_sum_exp(logits, -1).reshape(grid[0], len(siblings), types)
        own = jnp.pad(own, [(0, 0), (0, 1), (0, 0)], constant_values=jnp.finfo(own.dtype).min / 2)
        return jnp.exp(logits - _log_sum_exp(own[:, siblings], 2).reshape(*by_place, 1))

    votes = _votes(u.reshape(*by_place, 4, 4), w.reshape(-1, parents, 4, 4), precision)
    even_share = seen * types / (by_place[1] * parents)
    poses, on, _ = _fit(votes, a.reshape(by_place), beta_a, beta_u, even_share, share_out, iters)
    return poses.reshape(*grid, parents, 4, 4).astype(dtype), on.reshape(*grid, parents).astype(
        dtype
    )


def _siblings(height: int, width: int, size: int, stride: int) -> tuple[np.ndarray, int]:
    """For each slot of each patch, the slots that hold the same pixel; and how many are seen.

    Rows are filled up with the number of slots, which is one past the last.
    """
    pixels = np.arange(height * width).reshape(height, width)
    windows = np.lib.stride_tricks.sliding_window_view(pixels, (size, size))[::stride, ::stride]
    held = windows.ravel()
    order, counts = np.argsort(held, kind="stable"), np.bincount(held)
    table = np.full((len(counts), counts.max()), len(held))
    table[held[order], np.arange(len(held)) - np.searchsorted(held[order], held[order])] = order
    return table[held], np.count_nonzero(counts)


def _log_sum_exp(x: Array, axis: int) -> Array:
    top = lax.stop_gradient(x.max(axis, keepdims=True))
    return jnp.log(jnp.exp(x - top).sum(axis)) + top.squeeze(axis)


def _votes(u: Array, w: Array, precision: Precision) -> Array:
    """`[B, P, I, 4, 4]` gives `[B, P, I, J, H]`."""
    by_type = u.reshape(*u.shape[:2], u.shape[2] // len(w), len(w), 4, 4)
    votes = jnp.einsum("bpntak,tjkc->bpntjac", by_type, w, precision=precision)
    return votes.reshape(*u.shape[:3], w.shape[1], 16)


def _fit(
    votes: Array,
    a: Array,
    beta_a: Array,
    beta_u: Array,
    even_share: Array | float,
    share_out: Callable[[Array], Array],
    iters: int,
) -> Parents:
    """`share_out` turns logits `[B, P, I, J]` into shares. The loop is unrolled: in a rolled one,
    differentiation would keep arrays of the votes' size for every iteration.
    """
    history = [share_out(jnp.zeros(votes.shape[:-1], votes.dtype))]
    for t in range(iters):
        r = history[-1] * a[..., None]
        mass = r.sum(2)
        weights = (r / (mass + _MASS_FLOOR)[:, :, None])[..., None]
        mean = (weights * votes).sum(2)
        squares = jnp.square(votes - mean[:, :, None])
        variance = (weights * squares).sum(2) + _VARIANCE_FLOOR
        log_spread = 0.5 * jnp.log(variance).sum(-1)
        cost = mass / even_share * (16 * beta_u[None, None] + log_spread)
        logits = (1 - _COOLING ** (t + 1)) * (beta_a[None, None] - cost)
        if t + 1 < iters:
            distance = (squares * (0.5 / variance)[:, :, None]).sum(-1)
            history.append(
                share_out((jax.nn.log_sigmoid(logits) - log_spread)[:, :, None] - distance)
            )
    return Parents(mean, jax.nn.sigmoid(logits), jnp.stack(history))
