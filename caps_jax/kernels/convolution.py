"""The unpadded convolution, in a form that is fast on the platform at hand.

On a CPU, XLA's gradient of a large filter is tens of times slower than the same products as a
matmul, and that of a small one a few times. So the "cpu" back end takes every filter, by
toom_cook.py or direct.py. All forms have the same parameters.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from caps_jax.capsules import Precision, widen
from caps_jax.jax_utils import on_local_batch, vary_like
from caps_jax.kernels import backends, direct, toom_cook

_LARGEST_STOCK_KERNEL = 5
_LEAST_TRANSFORMED_ROW = 512  # taps x channels; below it, the transforms cost more than they save
_LARGEST_THIN_PATCH = 32  # values, as in a first layer
_LARGEST_WHOLE_PATCH = 1024  # values; larger patches are gathered a row of the filter at a time


def convolve(
    x: Array,
    w: Array,
    stride: int,
    *,
    precision: Precision = None,
    implementation: str | None = None,
) -> Array:
    """`x [..., H, W, C]` with `w [KH, KW, C, F]` gives `[..., H', W', F]`, as in `nnx.Conv`.

    Toom-Cook's algorithm rounds more than the direct sum, so the highest precision does without it.
    """
    if x.ndim < 3 or x.shape[-1] != w.shape[2] or x.shape[-3] < len(w) or x.shape[-2] < w.shape[1]:
        height, width, channels, _ = w.shape
        raise ValueError(
            f"the input must be [..., H, W, {channels}] and at least {height}x{width}, "
            f"got {x.shape}"
        )
    stock = functools.partial(direct.stock, stride=stride, precision=precision)
    branches: dict[str, Callable[..., Array]] = {"default": stock}
    if implementation != backends.PLAIN and x.size:
        on_kernel = backends.by_platform(implementation, x.dtype).get("cpu") == "cpu"
        if form := _cpu_form(w.shape, stride, on_kernel, _is_highest(precision)):
            branches["cpu"] = functools.partial(_widened, form, stride=stride)

    def local(x: Array, w: Array) -> Array:
        y = backends.dispatch(branches, x.reshape(math.prod(x.shape[:-3]), *x.shape[-3:]), w)
        return y.reshape(*x.shape[:-3], *y.shape[1:])

    return on_local_batch(local, x.ndim - 3, x, w)


def convolve_axes(x: Array, w: Array, stride: int, **options: Any) -> Array:
    """`convolve` for `w [*window, C, F]`, with a window of one, two or three axes.

    A series is an image of one row. A volume's slices are images, with the next slices as channels.
    """
    if w.ndim == 4:
        return convolve(x, w, stride, **options)
    *window, channels, features = w.shape
    sides = x.shape[-len(window) - 1 : -1]
    if len(sides) < len(window) or x.shape[-1] != channels or np.less(sides, window).any():
        axes = "L" if len(window) == 1 else "Z, H, W"
        raise ValueError(
            f"the input must be [..., {axes}, {channels}] and at least "
            f"{'x'.join(map(str, window))}, got {x.shape}"
        )
    if len(window) == 1:
        return convolve(x[..., None, :, :], w[None], stride, **options)[..., 0, :, :]
    span = (sides[0] - window[0]) // stride * stride + 1
    slices = [lax.slice_in_dim(x, k, k + span, stride, x.ndim - 4) for k in range(window[0])]
    filters = jnp.moveaxis(w, 0, 2).reshape(*window[1:], -1, features)
    return convolve(jnp.concatenate(slices, -1), filters, stride, **options)


def patches(x: Array, size: int, stride: int) -> Array:
    """The unpadded square windows of `[B, H, W, ...]`, as `[B, H', W', size, size, ...]`."""

    def along(x: Array, axis: int) -> Array:
        span = (x.shape[axis] - size) // stride * stride + 1
        return jnp.stack([lax.slice_in_dim(x, k, k + span, stride, axis) for k in range(size)], 3)

    return along(along(x, 2), 1)


def _cpu_form(
    w_shape: tuple[int, ...], stride: int, on_kernel: bool, exact: bool
) -> Callable[[Array, Array, int], Array] | None:
    """None where the stock form is as fast."""
    side = max(w_shape[:2])
    large = side > _LARGEST_STOCK_KERNEL
    if not on_kernel:
        return _by_patches if large or math.prod(w_shape[:3]) <= _LARGEST_THIN_PATCH else None
    dense = stride == 1 and side > 1 and side * min(w_shape[2:]) >= _LEAST_TRANSFORMED_ROW
    transformed = (large or dense) and not exact and toom_cook.suits(w_shape, stride)
    return toom_cook.convolve if transformed else direct.convolve


def _is_highest(precision: Precision) -> bool:
    if precision is None:
        precision = jax.default_matmul_precision.value
    return precision in ("highest", "float32", lax.Precision.HIGHEST)


def _widened(form: Callable[[Array, Array, int], Array], x: Array, w: Array, stride: int) -> Array:
    (x, w), dtype = widen(x, w)
    return form(x, w, stride).astype(dtype)


def _by_patches(x: Array, w: Array, stride: int) -> Array:
    """The direct sum, as patches times a matrix."""
    height, width = ((x.shape[1 + i] - w.shape[i]) // stride + 1 for i in range(2))

    def windows(x: Array, axis: int, count: int, taps: int) -> Array:
        span = (count - 1) * stride + 1
        shifts = [lax.slice_in_dim(x, k, k + span, stride, axis) for k in range(taps)]
        return jnp.concatenate(shifts, -1)

    def product(rows: Array, w: Array) -> Array:
        flat = rows.reshape(-1, rows.shape[-1]) @ w.reshape(-1, w.shape[-1])
        return flat.reshape(len(x), height, width, -1)

    strips = windows(x, 2, width, w.shape[1])  # [B, H, W', KW C]
    if math.prod(w.shape[:3]) <= _LARGEST_WHOLE_PATCH:
        return product(windows(strips, 1, height, len(w)), w)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def add_row(y: Array, row: tuple[Array, Array]) -> tuple[Array, None]:
        k, weights = row
        strips = lax.dynamic_slice_in_dim(x, k, (height - 1) * stride + 1, 1)[:, ::stride]
        return y + product(windows(strips, 2, width, w.shape[1]), weights), None

    zeros = vary_like(jnp.zeros((len(x), height, width, w.shape[-1]), x.dtype), x, w)
    return lax.scan(add_row, zeros, (jnp.arange(len(w)), w))[0]
