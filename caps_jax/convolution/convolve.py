"""Chooses a convolution's algorithm for each platform. All algorithms take the same weights.

On a CPU, XLA's gradient of a large filter is tens of times slower than the same products as a
matmul, and its gradient of a small filter is a few times slower. So the "cpu" back end handles
every filter itself, in toom_cook.py or direct.py. On a GPU, cuDNN is slow on large filters that
have a stride or few channels, so on_xla.py rearranges those.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from caps_jax.capsules import Precision, is_highest, widen
from caps_jax.convolution import direct, on_xla, toom_cook
from caps_jax.derivatives import with_every_derivative
from caps_jax.jax_utils import on_local_batch
from caps_jax.kernels import platforms, table
from caps_jax.kernels.layout import ANY_PLATFORM

_MAX_LAX_KERNEL_SIZE = 5
_MIN_TOOM_COOK_ROW = 512  # taps x channels; below it, the transforms cost more than they save
_MAX_THIN_PATCH = 32  # values, as in a first layer
_MAX_THIN_CHANNELS = 3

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
    options: dict[str, Any] = {"stride": stride, "precision": precision}
    branches: dict[str, Any] = {ANY_PLATFORM: functools.partial(on_xla.by_lax, **options)}
    if implementation != table.PLAIN and x.size:
        on_kernel = table.uses_cpu_kernel(implementation, x.dtype)
        on_cpu = _cpu_algorithm(w.shape, stride, on_kernel, is_highest(precision))
        if on_cpu:
            branches["cpu"] = functools.partial(_widened, on_cpu, stride=stride)
        on_gpu = _gpu_algorithm(w.shape, stride)
        if on_gpu and table.back_end_of(implementation or "") != "cpu":
            branches["cuda"] = functools.partial(on_gpu, **options)

    def local(x: Array, w: Array) -> Array:
        y = platforms.dispatch(branches, x.reshape(math.prod(x.shape[:-3]), *x.shape[-3:]), w)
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
    slices = on_xla.shifts(x, x.ndim - 4, window[0], stride)
    filters = jnp.moveaxis(w, 0, 2).reshape(*window[1:], -1, features)
    return convolve(jnp.concatenate(slices, -1), filters, stride, **options)


def _cpu_algorithm(
    w_shape: tuple[int, ...], stride: int, on_kernel: bool, exact: bool
) -> _Algorithm | None:
    """Returns the algorithm for a CPU, or None where XLA's own convolution is as fast."""
    side = max(w_shape[:2])
    large = side > _MAX_LAX_KERNEL_SIZE
    if not on_kernel:
        return (
            on_xla.by_rows_of_patches
            if large or math.prod(w_shape[:3]) <= _MAX_THIN_PATCH
            else None
        )
    dense = stride == 1 and side > 1 and side * min(w_shape[2:]) >= _MIN_TOOM_COOK_ROW
    use_toom_cook = (large or dense) and not exact and toom_cook.supports(w_shape, stride)
    return _toom_cook if use_toom_cook else direct.convolve


def _gpu_algorithm(w_shape: tuple[int, ...], stride: int) -> Callable[..., Array] | None:
    """Returns the algorithm for an NVIDIA GPU, or None where cuDNN's own choice is good."""
    height, width, channels, _ = w_shape
    if height != width or height <= _MAX_LAX_KERNEL_SIZE:
        return None
    if channels <= _MAX_THIN_CHANNELS:
        return on_xla.by_patches
    return on_xla.by_depth if stride > 1 else None


def _toom_cook(x: Array, w: Array, stride: int) -> Array:
    fast = functools.partial(toom_cook.convolve, stride=stride)
    plain = functools.partial(on_xla.by_rows_of_patches, stride=stride)
    return with_every_derivative(fast, plain)(x, w)


def _widened(algorithm: _Algorithm, x: Array, w: Array, stride: int) -> Array:
    (x, w), dtype = widen(x, w)
    return algorithm(x, w, stride).astype(dtype)
