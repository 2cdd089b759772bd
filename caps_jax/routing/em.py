"""EM routing of 4x4 pose matrices (Hinton, Sabour and Frosst, 2018).

Each parent is a Gaussian that is fitted to the votes for it. Inside, a pose is 16 numbers H, and
each of N rows has its own I children and J parents.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from caps_jax.capsules import Precision, widen
from caps_jax.jax_utils import on_local_batch
from caps_jax.kernels import backends
from caps_jax.kernels.gaussians import Gaussians, OnCpu, Stored, Votes
from caps_jax.routing.inputs import check_iters, given_or, zero_padding

_VARIANCE_FLOOR = 5e-4  # the authors' own; a parent with one child would have none
_MASS_FLOOR = 1e-6
_COOLING = 0.95


class Parents(NamedTuple):
    """`shares` are each iteration's R_ij, `[iters, ..., I, J]`."""

    poses: Any
    activations: Any
    shares: Any


class Options(NamedTuple):
    iters: int
    precision: Precision
    implementation: str | None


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
    implementation: str | None = None,
) -> tuple[Array, Array]:
    """Routes by expectation-maximisation. With votes V_ij = u_i W_ij and R uniform, for each t:

        S_j = sum_i R_ij a_i;   mu_j, sigma_j^2 = the mean and variance of V_ij under R_ij a_i
        a_j = sigmoid((1 - 0.95^(t+1)) (beta_a - S_j / (I / J) sum_h (beta_u + ln sigma_jh)))
        R_i = softmax_j(ln a_j + ln Normal(V_ij; mu_j, sigma_j^2))

    S_j counts against an even share of the children, so that no layer saturates by its size. The
    variance has 5e-4 added. The gradient flows through every iteration.

    Args:
        u: The children's poses, `[..., I, 4, 4]`.
        activations: Theirs, from 0 to 1, `[..., I]`.
        w: A matrix for each child type and parent, `[T, J, 4, 4]`. Child i uses `w[i % T]`.
        iters: How often the parents are fitted. 1 means uniform shares.
        beta_a, beta_u: `[J]`, the costs that a parent learns. By default 0.
        coordinates: `[I, 2]`, each child's row and column, which are added to the top two entries
            of the last column of its votes. They count as constants.
        mask, precision: As in `dynamic_routing`. I counts only the children that are not masked.
        implementation: As in `dynamic_routing`, but only "cpu" does without storing the votes, and
            there is no "gpu" or "tpu".

    Returns:
        The parents' poses `[..., J, 4, 4]`, and their activations `[..., J]`.

    Example:
        >>> poses, on = em_routing(jnp.ones((5, 6, 4, 4)), jnp.ones((5, 6)), jnp.ones((3, 2, 4, 4)))
        >>> poses.shape, on.shape
        ((5, 2, 4, 4), (5, 2))
    """
    options = Options(iters, precision, implementation)
    return to_all(u, activations, w, beta_a, beta_u, coordinates, mask, options)[:2]


def to_all(
    u: ArrayLike,
    activations: ArrayLike,
    w: ArrayLike,
    beta_a: ArrayLike | None,
    beta_u: ArrayLike | None,
    coordinates: ArrayLike | None,
    mask: ArrayLike | None,
    options: Options,
) -> Parents:
    """`em_routing`, with its shares."""
    (u, a, w), dtype = widen(u, activations, w)
    if u.ndim < 3 or u.shape != (*a.shape, 4, 4) or w.ndim != 4 or w.shape[2:] != (4, 4):
        raise ValueError(
            "u must be [..., I, 4, 4], activations [..., I] and w [T, J, 4, 4], "
            f"got {u.shape}, {a.shape} and {w.shape}"
        )
    children, parents = a.shape[-1], w.shape[1]
    if 0 in (children, *w.shape) or children % len(w):
        raise ValueError(f"the {len(w)} child types must divide the {children} children")
    check_iters(options.iters)
    zeros = jnp.zeros(parents, w.dtype)
    betas = given_or("beta_a", beta_a, zeros), given_or("beta_u", beta_u, zeros)
    places = given_or("coordinates", coordinates, jnp.zeros((children, 2), u.dtype))
    present = zero_padding(jnp.ones_like(a), mask, 0).sum(-1)
    batched = zero_padding(u, mask, 2), zero_padding(a, mask, 0), present
    local = functools.partial(_to_all, options=options)
    found = on_local_batch(local, a.ndim - 1, batched, (w, places, *betas), Parents(0, 0, 1))
    return Parents(*(x.astype(dtype) for x in found))


def _to_all(batched: tuple[Array, ...], shared: tuple[Array, ...], options: Options) -> Parents:
    (u, a, present), (w, places, beta_a, beta_u) = batched, shared
    (*batch, children), parents = a.shape, w.shape[1]
    rows = math.prod(batch)
    votes = Votes(
        u.reshape(rows, children, 16).transpose(1, 2, 0),
        jnp.concatenate([w.reshape(len(w), parents, 16)] * (children // len(w))),
        lax.stop_gradient(places) @ np.eye(16, dtype=places.dtype)[[3, 7]],
    )
    a, even_share = a.reshape(rows, children).T, jnp.maximum(present.reshape(1, rows), 1) / parents
    poses, on, shares = _route(votes, a, beta_a, beta_u, even_share, _Everywhere(), options)
    return Parents(
        poses.transpose(2, 0, 1).reshape(*batch, parents, 4, 4),
        on.T.reshape(*batch, parents),
        shares.transpose(0, 3, 1, 2).reshape(len(shares), *batch, children, parents),
    )


def to_neighbours(
    u: Array, a: Array, w: Array, beta_a: Array, beta_u: Array, stride: int, options: Options
) -> tuple[Array, Array]:
    """The unpadded convolutional form, for `u [B, H, W, T, 4, 4]` and `w [K, K, T, J, 4, 4]`.

    A child's shares sum to 1 over all parent types at all the places that see it.
    """
    (u, a, w, beta_a, beta_u), dtype = widen(u, a, w, beta_a, beta_u)
    local = functools.partial(_to_neighbours, stride=stride, options=options)
    poses, on = on_local_batch(local, 1, (u, a), (w, beta_a, beta_u))
    return poses.astype(dtype), on.astype(dtype)


def _to_neighbours(
    capsules: tuple[Array, Array], weights: tuple[Array, ...], stride: int, options: Options
) -> tuple[Array, Array]:
    (u, a), (w, beta_a, beta_u) = capsules, weights
    size, _, types, parents = w.shape[:4]
    reach = _Windows(u.shape[1], u.shape[2], size, stride, types)
    grid, children = reach.pixels.shape[2:], size * size * types
    rows = math.prod(grid) * u.shape[0]
    u = reach.cut(u.reshape(*a.shape, 16).transpose(3, 4, 0, 1, 2)).reshape(children, 16, rows)
    votes = Votes(u, w.reshape(children, parents, 16), jnp.zeros((children, 16), u.dtype))
    even_share = len(np.unique(reach.pixels)) * types / (math.prod(grid) * parents)
    by_window = reach.cut(a.transpose(3, 0, 1, 2)).reshape(children, rows)
    poses, on, _ = _route(votes, by_window, beta_a, beta_u, even_share, reach, options)
    on = on.T.reshape(a.shape[0], *grid, parents)
    return poses.transpose(2, 0, 1).reshape(*on.shape, 4, 4), on


@dataclasses.dataclass(frozen=True)
class _Everywhere:
    """Each child stands in one row."""

    def copies(self, like: Array) -> Array:
        return jnp.ones_like(like)

    def pool(self, log_sums: Array) -> Array:
        return log_sums


@dataclasses.dataclass(frozen=True)
class _Windows:
    """A child stands in a row for each window that holds it.

    An image's rows lie together, so that a sharded batch stays on its devices.
    """

    height: int
    width: int
    size: int
    stride: int
    types: int

    @property
    def pixels(self) -> np.ndarray:
        """The number of the pixel at each offset of each window: `[K, K, H', W']`."""
        numbers = np.arange(self.height * self.width).reshape(self.height, self.width)
        windows = np.lib.stride_tricks.sliding_window_view(numbers, (self.size, self.size))
        return windows[:: self.stride, :: self.stride].transpose(2, 3, 0, 1)

    def cut(self, x: Array) -> Array:
        """`[..., H, W]` gives `[K K, ..., H', W']`."""
        spans = [(n - 1) * self.stride + 1 for n in self.pixels.shape[2:]]

        def at(row: int, column: int) -> Array:
            strip = lax.slice_in_dim(x, row, row + spans[0], self.stride, x.ndim - 2)
            return lax.slice_in_dim(strip, column, column + spans[1], self.stride, x.ndim - 1)

        return jnp.stack([at(*offset) for offset in np.ndindex(self.size, self.size)])

    def copies(self, like: Array) -> Array:
        """How many rows hold each child of `[I, N]`."""
        counts = np.bincount(self.pixels.ravel())[self.pixels].reshape(self.size**2, 1, 1, -1)
        whole = jnp.broadcast_to(counts.astype(like.dtype), self._by_slot(like).shape)
        return whole.reshape(like.shape)

    def pool(self, log_sums: Array) -> Array:
        """Replaces each entry of `[I, N]` by the log-sum-exp over all rows that hold its child."""
        slots = self._by_slot(log_sums).transpose(0, 3, 1, 2)
        x = slots.reshape(self.pixels.size, *slots.shape[2:])
        nothing = jnp.full_like(x[:1], jnp.finfo(x.dtype).min / 2)
        x = jnp.concatenate([x, nothing])[self._siblings()]
        top = lax.stop_gradient(x.max(0))
        pooled = jnp.log(jnp.exp(x - top[None]).sum(0)) + top
        return pooled.reshape(slots.shape).transpose(0, 2, 3, 1).reshape(log_sums.shape)

    def _by_slot(self, x: Array) -> Array:
        places = math.prod(self.pixels.shape[2:])
        return x.reshape(self.size**2, self.types, x.shape[1] // places, places)

    def _siblings(self) -> np.ndarray:
        """A column for each slot, of the slots with its pixel, filled up with one past the last."""
        held = self.pixels.ravel()
        order, counts = np.argsort(held, kind="stable"), np.bincount(held)
        table = np.full((counts.max(), len(counts)), len(held))
        table[np.arange(len(held)) - np.searchsorted(held[order], held[order]), held[order]] = order
        return table[:, held]


def _route(
    votes: Votes,
    a: Array,
    beta_a: Array,
    beta_u: Array,
    even_share: Array | float,
    reach: _Everywhere | _Windows,
    options: Options,
) -> Parents:
    name = options.implementation
    if name in ("gpu", "tpu"):
        raise ValueError(f'EM routing has no "{name}" kernel: use "xla", or name none')
    names = {"default": "xla"} if name == backends.PLAIN else backends.by_platform(name, a.dtype)
    branches = {
        platform: functools.partial(
            _fit, kind=OnCpu if name == "cpu" else Stored, reach=reach, options=options
        )
        for platform, name in names.items()
    }
    return backends.dispatch(dict(branches), votes, a, beta_a, beta_u, even_share)


@functools.partial(jax.jit, static_argnames=("kind", "reach", "options"))
def _fit(
    votes: Votes,
    a: Array,
    beta_a: Array,
    beta_u: Array,
    even_share: Array,
    *,
    kind: Callable[[Votes, Precision], Gaussians],
    reach: _Everywhere | _Windows,
    options: Options,
) -> Parents:
    """From `a [I, N]`, it gives poses `[J, H, N]`, activations `[J, N]` and shares `[.., I, J, N]`.

    The loop is unrolled, since a rolled one would keep stored votes for every iteration.
    """
    gaussians, parents = kind(votes, options.precision), len(beta_a)
    history = [jnp.repeat(1 / (parents * reach.copies(a))[:, None], parents, 1)]
    for t in range(options.iters):
        r = history[-1] * a[:, None]
        mass = r.sum(0)
        mean, variance = gaussians.fit(r / (mass + _MASS_FLOOR)[None])
        variance += _VARIANCE_FLOOR
        log_spread = 0.5 * jnp.log(variance).sum(1)
        cost = mass / even_share * (16 * beta_u[:, None] + log_spread)
        logits = (1 - _COOLING ** (t + 1)) * (beta_a[:, None] - cost)
        if t + 1 < options.iters:
            log_on = jax.nn.log_sigmoid(logits)
            scores = (log_on - log_spread)[None] - gaussians.distances(mean, 0.5 / variance)
            top = lax.stop_gradient(scores.max(1))
            odds = jnp.exp(scores - top[:, None])
            total = reach.pool(jnp.log(odds.sum(1)) + top)
            history.append(odds * jnp.exp(top - total)[:, None])
    return Parents(mean, jax.nn.sigmoid(logits), jnp.stack(history))
