"""Unpadded convolution, by whichever algorithm is fast on the platform.

On a CPU, XLA's gradient of a large filter is tens of times slower than the same products as a
matmul, and its gradient of a small filter is a few times slower. So the "cpu" back end handles
every filter itself, in toom_cook.py or direct.py. All algorithms take the same weights.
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
from caps_jax.derivatives import with_every_derivative
from caps_jax.jax_utils import on_local_batch, vary_like
from caps_jax.kernels import backends, direct, toom_cook

_MAX_LAX_KERNEL_SIZE = 5
_MIN_TOOM_COOK_ROW = 512  # taps x channels; below it, the transforms cost more than they save
_MAX_THIN_PATCH = 32  # values, as in a first layer
_MAX_WHOLE_PATCH = 1024  # values; larger patches are gathered a row of the filter at a time

_Algorithm = Callable[[Array, Array, int], Array]  # (x, w, stride) -> y


def convolve(
    x: Array, w: Array, stride: int, precision: Precision = None, implementation: str | None = None
) -> Array:
    """Convolves `x [..., H, W, C]` with `w [KH, KW, C, F]`, giving `[..., H', W', F]`.

    Toom-Cook's algorithm has more rounding error than a direct sum, so the highest precision does
    not use it.
    """
    if x.ndim < 3 or x.shape[-1] != w.shape[2] or x.shape[-3] < len(w) or x.shape[-2] < w.shape[1]:
        height, width, channels, _ = w.shape
        raise ValueError(
            f"the input must be [..., H, W, {channels}] and at least {height}x{width}, "
            f"got {x.shape}"
        )
    default = functools.partial(direct.lax_convolve, stride=stride, precision=precision)
    branches: dict[str, Callable[..., Array]] = {"default": default}
    if implementation != backends.PLAIN and x.size:
        on_kernel = backends.by_platform(implementation, x.dtype).get("cpu") == "cpu"
        if algorithm := _cpu_algorithm(w.shape, stride, on_kernel, _is_highest(precision)):
            branches["cpu"] = functools.partial(_widened, algorithm, stride=stride)

    def local(x: Array, w: Array) -> Array:
        y = backends.dispatch(branches, x.reshape(math.prod(x.shape[:-3]), *x.shape[-3:]), w)
        return y.reshape(*x.shape[:-3], *y.shape[1:])

    return on_local_batch(local, x.ndim - 3, x, w)


def convolve_axes(x: Array, w: Array, stride: int, **options: Any) -> Array:
    """Like `convolve`, for `w [*window, C, F]` with a window of one, two or three axes.

    A series is treated as an image of one row. Each slice of a volume is treated as an image, with
    the following slices as extra channels.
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
    slices = _shifts(x, x.ndim - 4, window[0], stride)
    filters = jnp.moveaxis(w, 0, 2).reshape(*window[1:], -1, features)
    return convolve(jnp.concatenate(slices, -1), filters, stride, **options)


def patches(x: Array, size: int, stride: int) -> Array:
    """Returns the unpadded square windows of `[B, H, W, ...]` as `[B, H', W', size, size, ...]`."""
    strips = jnp.stack(_shifts(x, 2, size, stride), 3)
    return jnp.stack(_shifts(strips, 1, size, stride), 3)


def _shifts(x: Array, axis: int, taps: int, stride: int) -> list[Array]:
    """Returns the values that each tap of an unpadded filter meets along an axis."""
    span = (x.shape[axis] - taps) // stride * stride + 1
    return [lax.slice_in_dim(x, k, k + span, stride, axis) for k in range(taps)]


def _cpu_algorithm(
    w_shape: tuple[int, ...], stride: int, on_kernel: bool, exact: bool
) -> _Algorithm | None:
    """Returns the algorithm for a CPU, or None where XLA's own convolution is as fast."""
    side = max(w_shape[:2])
    large = side > _MAX_LAX_KERNEL_SIZE
    if not on_kernel:
        return _im2col if large or math.prod(w_shape[:3]) <= _MAX_THIN_PATCH else None
    dense = stride == 1 and side > 1 and side * min(w_shape[2:]) >= _MIN_TOOM_COOK_ROW
    use_toom_cook = (large or dense) and not exact and toom_cook.supports(w_shape, stride)
    return _toom_cook if use_toom_cook else direct.convolve


def _toom_cook(x: Array, w: Array, stride: int) -> Array:
    fast, plain = (functools.partial(f, stride=stride) for f in (toom_cook.convolve, _im2col))
    return with_every_derivative(fast, plain)(x, w)


def _is_highest(precision: Precision) -> bool:
    if precision is None:
        precision = jax.default_matmul_precision.value
    return precision in ("highest", "float32", lax.Precision.HIGHEST)


def _widened(algorithm: _Algorithm, x: Array, w: Array, stride: int) -> Array:
    (x, w), dtype = widen(x, w)
    return algorithm(x, w, stride).astype(dtype)


def _im2col(x: Array, w: Array, stride: int) -> Array:
    """Convolves by multiplying the patches with a matrix (im2col)."""
    height, width = ((x.shape[1 + i] - w.shape[i]) // stride + 1 for i in range(2))

    def windows(x: Array, axis: int) -> Array:
        return jnp.concatenate(_shifts(x, axis, w.shape[axis - 1], stride), -1)

    def product(rows: Array, w: Array) -> Array:
        flat = rows.reshape(-1, rows.shape[-1]) @ w.reshape(-1, w.shape[-1])
        return flat.reshape(len(x), height, width, -1)

    strips = windows(x, 2)  # [B, H, W', KW C]
    if math.prod(w.shape[:3]) <= _MAX_WHOLE_PATCH:
        return product(windows(strips, 1), w)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def add_row(y: Array, row: tuple[Array, Array]) -> tuple[Array, None]:
        k, weights = row
        strips = lax.dynamic_slice_in_dim(x, k, (height - 1) * stride + 1, 1)[:, ::stride]
        return y + product(windows(strips, 2), weights), None

    zeros = vary_like(jnp.zeros((len(x), height, width, w.shape[-1]), x.dtype), x, w)
    return lax.scan(add_row, zeros, (jnp.arange(len(w)), w))[0]
