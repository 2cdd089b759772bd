"""EM routing of 4x4 pose matrices (Hinton, Sabour and Frosst, 2018).

Each parent is a Gaussian that is fitted to its votes. Internally a pose is flattened to H = 16
numbers, and the last axis runs over N rows. A row is one routing problem with I children and J
parents: an example, or one window of an example in a convolutional layer.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from caps_jax.capsules import Precision, widen
from caps_jax.jax_utils import on_local_batch
from caps_jax.kernels import backends
from caps_jax.kernels.gaussians import CpuGaussians, StoredGaussians, Votes
from caps_jax.routing.inputs import apply_mask, array_or_default, check_iters

_VARIANCE_FLOOR = 5e-4  # The authors' value. A parent with one child would have no variance.
_MASS_FLOOR = 1e-6
_COOLING = 0.95


class Parents(NamedTuple):
    """The result of EM routing. `assignments` has each iteration's R_ij, `[iters, ..., I, J]`."""

    poses: Any
    activations: Any
    assignments: Any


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

    S_j is divided by I / J, the children per parent, so that large layers do not saturate. 5e-4 is
    added to the variance. The gradient flows through every iteration.

    Args:
        u: The children's poses, `[..., I, 4, 4]`.
        activations: The children's activations, from 0 to 1, `[..., I]`.
        w: A matrix for each child type and parent, `[T, J, 4, 4]`. Child i uses `w[i % T]`.
        iters: The number of times that the parents are fitted. 1 means uniform assignments R.
        beta_a, beta_u: `[J]`, the costs that a parent learns. By default 0.
        coordinates: `[I, 2]`, each child's row and column, which are added to the top two entries
            of the last column of its votes. They get no gradient.
        mask, precision: As in `dynamic_routing`. I counts only the children that are not masked.
        implementation: As in `dynamic_routing`, but only "cpu" avoids storing the votes, and
            there is no "gpu" or "tpu".

    Returns:
        The parents' poses `[..., J, 4, 4]`, and their activations `[..., J]`.

    Example:
        >>> poses, a = em_routing(jnp.ones((5, 6, 4, 4)), jnp.ones((5, 6)), jnp.ones((3, 2, 4, 4)))
        >>> poses.shape, a.shape
        ((5, 2, 4, 4), (5, 2))
    """
    options = Options(iters, precision, implementation)
    return route_dense(u, activations, w, beta_a, beta_u, coordinates, mask, options)[:2]


def route_dense(
    u: ArrayLike,
    activations: ArrayLike,
    w: ArrayLike,
    beta_a: ArrayLike | None,
    beta_u: ArrayLike | None,
    coordinates: ArrayLike | None,
    mask: ArrayLike | None,
    options: Options,
) -> Parents:
    """Like `em_routing`, but also returns the assignments."""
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
    betas = array_or_default("beta_a", beta_a, zeros), array_or_default("beta_u", beta_u, zeros)
    coords = array_or_default("coordinates", coordinates, jnp.zeros((children, 2), u.dtype))
    num_present = apply_mask(jnp.ones_like(a), mask, 0).sum(-1)
    batched = apply_mask(u, mask, 2), apply_mask(a, mask, 0), num_present
    local = functools.partial(_route_dense, options=options)
    result = on_local_batch(local, a.ndim - 1, batched, (w, coords, *betas), Parents(0, 0, 1))
    return Parents(*(x.astype(dtype) for x in result))


def _route_dense(
    batched: tuple[Array, ...], shared: tuple[Array, ...], options: Options
) -> Parents:
    (u, a, num_present), (w, coords, beta_a, beta_u) = batched, shared
    (*batch, children), parents = a.shape, w.shape[1]
    rows = math.prod(batch)
    votes = Votes(
        u.reshape(rows, children, 16).transpose(1, 2, 0),
        jnp.concatenate([w.reshape(len(w), parents, 16)] * (children // len(w))),
        lax.stop_gradient(coords) @ np.eye(16, dtype=coords.dtype)[[3, 7]],
    )
    a = a.reshape(rows, children).T
    per_parent = jnp.maximum(num_present.reshape(1, rows), 1) / parents
    poses, activations, r = _route(_DenseLayout(), options, votes, a, beta_a, beta_u, per_parent)
    return Parents(
        poses.transpose(2, 0, 1).reshape(*batch, parents, 4, 4),
        activations.T.reshape(*batch, parents),
        r.transpose(0, 3, 1, 2).reshape(len(r), *batch, children, parents),
    )


def route_conv(
    u: Array, a: Array, w: Array, beta_a: Array, beta_u: Array, stride: int, options: Options
) -> tuple[Array, Array]:
    """Routes unpadded windows of `u [B, H, W, T, 4, 4]` with `w [K, K, T, J, 4, 4]`.

    Returns the parents' poses and activations. A child's assignments sum to 1 over all parent types
    in all the windows that contain the child.
    """
    (u, a, w, beta_a, beta_u), dtype = widen(u, a, w, beta_a, beta_u)
    local = functools.partial(_route_conv, stride=stride, options=options)
    poses, activations = on_local_batch(local, 1, (u, a), (w, beta_a, beta_u))
    return poses.astype(dtype), activations.astype(dtype)


def _route_conv(
    capsules: tuple[Array, Array], weights: tuple[Array, ...], stride: int, options: Options
) -> tuple[Array, Array]:
    (u, a), (w, beta_a, beta_u) = capsules, weights
    size, _, types, parents = w.shape[:4]
    layout = _WindowLayout(u.shape[1], u.shape[2], size, stride, types)
    grid, children = layout.pixels.shape[2:], size * size * types
    rows = math.prod(grid) * u.shape[0]
    u = layout.extract(u.reshape(*a.shape, 16).transpose(3, 4, 0, 1, 2)).reshape(children, 16, rows)
    votes = Votes(u, w.reshape(children, parents, 16), jnp.zeros((children, 16), u.dtype))
    per_parent = len(np.unique(layout.pixels)) * types / (math.prod(grid) * parents)
    by_window = layout.extract(a.transpose(3, 0, 1, 2)).reshape(children, rows)
    poses, activations, _ = _route(layout, options, votes, by_window, beta_a, beta_u, per_parent)
    activations = activations.T.reshape(a.shape[0], *grid, parents)
    return poses.transpose(2, 0, 1).reshape(*activations.shape, 4, 4), activations


@dataclasses.dataclass(frozen=True)
class _DenseLayout:
    """Each child is in exactly one row. `_WindowLayout` explains the methods."""

    def row_counts(self, like: Array) -> Array:
        return jnp.ones_like(like)

    def logsumexp_over_rows(self, log_sums: Array) -> Array:
        return log_sums


@dataclasses.dataclass(frozen=True)
class _WindowLayout:
    """Each window is a row, so a child appears in every row whose window contains it.

    A slot is one offset in one window. The rows of an image are adjacent, so that a sharded batch
    stays on its devices.
    """

    height: int
    width: int
    size: int
    stride: int
    types: int

    @property
    def pixels(self) -> np.ndarray:
        """The flat index of the pixel in each slot, `[K, K, H', W']`."""
        numbers = np.arange(self.height * self.width).reshape(self.height, self.width)
        windows = np.lib.stride_tricks.sliding_window_view(numbers, (self.size, self.size))
        return windows[:: self.stride, :: self.stride].transpose(2, 3, 0, 1)

    def extract(self, x: Array) -> Array:
        """Extracts the windows of `[..., H, W]`, as `[K K, ..., H', W']`."""
        spans = [(n - 1) * self.stride + 1 for n in self.pixels.shape[2:]]

        def at(row: int, column: int) -> Array:
            strip = lax.slice_in_dim(x, row, row + spans[0], self.stride, x.ndim - 2)
            return lax.slice_in_dim(strip, column, column + spans[1], self.stride, x.ndim - 1)

        return jnp.stack([at(*offset) for offset in np.ndindex(self.size, self.size)])

    def row_counts(self, like: Array) -> Array:
        """Returns the number of rows that contain each child, in the shape `[I, N]` of `like`."""
        counts = np.bincount(self.pixels.ravel())[self.pixels].reshape(self.size**2, 1, 1, -1)
        broadcast = jnp.broadcast_to(counts.astype(like.dtype), self._by_slot(like).shape)
        return broadcast.reshape(like.shape)

    def logsumexp_over_rows(self, log_sums: Array) -> Array:
        """Replaces each entry of `[I, N]` by the log-sum-exp over the rows with that child."""
        slots = self._by_slot(log_sums).transpose(0, 3, 1, 2)
        x = slots.reshape(self.pixels.size, *slots.shape[2:])
        padding = jnp.full_like(x[:1], jnp.finfo(x.dtype).min / 2)
        x = jnp.concatenate([x, padding])[self._same_pixel_slots()]
        shift = lax.stop_gradient(x.max(0))
        pooled = jnp.log(jnp.exp(x - shift[None]).sum(0)) + shift
        return pooled.reshape(slots.shape).transpose(0, 2, 3, 1).reshape(log_sums.shape)

    def _by_slot(self, x: Array) -> Array:
        windows = math.prod(self.pixels.shape[2:])
        return x.reshape(self.size**2, self.types, x.shape[1] // windows, windows)

    def _same_pixel_slots(self) -> np.ndarray:
        """Returns a table whose column n lists the slots that hold the same pixel as slot n.

        Short columns are padded with the index after the last slot.
        """
        pixels = self.pixels.ravel()
        order, counts = np.argsort(pixels, kind="stable"), np.bincount(pixels)
        rank = np.arange(len(pixels)) - np.searchsorted(pixels[order], pixels[order])
        table = np.full((counts.max(), len(counts)), len(pixels))
        table[rank, pixels[order]] = order
        return table[:, pixels]


def _route(layout: _DenseLayout | _WindowLayout, options: Options, *arrays: Any) -> Parents:
    """Calls `_fit(*arrays)` with the passes of the platform's back end."""
    name, dtype = options.implementation, arrays[0].u.dtype
    if name in ("gpu", "tpu"):
        raise ValueError(f'EM routing has no "{name}" kernel: use "xla" or None')
    names = {"default": "xla"} if name == backends.PLAIN else backends.by_platform(name, dtype)
    fit = functools.partial(_fit, layout=layout, options=options)
    classes = {k: CpuGaussians if x == "cpu" else StoredGaussians for k, x in names.items()}
    branches = {k: functools.partial(fit, gaussians_cls=x) for k, x in classes.items()}
    return backends.dispatch(dict(branches), *arrays)


@functools.partial(jax.jit, static_argnames=("gaussians_cls", "layout", "options"))
def _fit(
    votes: Votes,
    a: Array,
    beta_a: Array,
    beta_u: Array,
    per_parent: Array,
    *,
    gaussians_cls: type[StoredGaussians | CpuGaussians],
    layout: _DenseLayout | _WindowLayout,
    options: Options,
) -> Parents:
    """Returns poses `[J, H, N]`, activations `[J, N]` and assignments `[iters, I, J, N]`.

    `a` is `[I, N]`, and `per_parent` is the number of children for each parent. The loop is
    unrolled, because a `fori_loop` would save the stored votes once for every iteration.
    """
    gaussians, parents = gaussians_cls(votes, options.precision), len(beta_a)
    history = [jnp.repeat(1 / (parents * layout.row_counts(a))[:, None], parents, 1)]
    for t in range(options.iters):
        r = history[-1] * a[:, None]
        mass = r.sum(0)
        mean, variance = gaussians.fit(r / (mass + _MASS_FLOOR)[None])
        variance += _VARIANCE_FLOOR
        log_std = 0.5 * jnp.log(variance).sum(1)
        cost = mass / per_parent * (16 * beta_u[:, None] + log_std)
        logits = (1 - _COOLING ** (t + 1)) * (beta_a[:, None] - cost)
        if t + 1 < options.iters:
            log_prior = jax.nn.log_sigmoid(logits) - log_std
            scores = log_prior[None] - gaussians.distances(mean, 0.5 / variance)
            shift = lax.stop_gradient(scores.max(1))
            odds = jnp.exp(scores - shift[:, None])
            total = layout.logsumexp_over_rows(jnp.log(odds.sum(1)) + shift)
            history.append(odds * jnp.exp(shift - total)[:, None])
    return Parents(mean, jax.nn.sigmoid(logits), jnp.stack(history))
