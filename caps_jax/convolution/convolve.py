"""Chooses a convolution's algorithm for each platform. All algorithms take the same weights.

On a CPU, XLA's gradient of a large filter is tens of times slower than the same products as a
matmul, and its gradient of a small filter is a few times slower. So the "cpu" back end handles
every filter itself, in toom_cook.py, winograd.py or direct.py. On a GPU, cuDNN is slow on large
filters that have a stride or few channels, so on_xla.py rearranges those.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from caps_jax.capsules import Precision, is_highest, widen
from caps_jax.convolution import direct, on_xla, toom_cook, winograd
from caps_jax.convolution.on_xla import NO_MARGINS, Margins
from caps_jax.convolution.trilinear import Window
from caps_jax.derivatives import with_every_derivative
from caps_jax.jax_utils import on_local_batch
from caps_jax.kernels import platforms, table
from caps_jax.kernels.layout import ANY_PLATFORM

_MAX_LAX_KERNEL_SIZE = 5
_MIN_TOOM_COOK_ROW = 512  # taps x channels; below it, the transforms cost more than they save
_MAX_THIN_PATCH = 32  # values, as in a first layer
_MAX_THIN_CHANNELS = 3

_Algorithm = Callable[[Array, Array], Array]  # (x, w) -> y


def convolve(
    x: Array,
    w: Array,
    stride: int,
    precision: Precision = None,
    implementation: str | None = None,
    margins: Margins = NO_MARGINS,
) -> Array:
    """Convolves `x [..., H, W, C]` with `w [KH, KW, C, F]`, giving `[..., H', W', F]`.

    `margins` are the zeros around each image, ((top, bottom), (left, right)). Toom-Cook's and
    Winograd's algorithms have more rounding error than a direct sum, so the highest precision does
    not use them.
    """
    _check_input(x, w, margins)
    options: dict[str, Any] = {"stride": stride, "precision": precision}
    branches = {ANY_PLATFORM: _padded(on_xla.by_lax, margins, **options)}
    if implementation != table.PLAIN and x.size:
        on_kernel = table.uses_cpu_kernel(implementation, x.dtype)
        window = Window(x.shape[-3:-1], w.shape[:2], stride, margins)
        on_cpu = _cpu_algorithm(window, w.shape[2:], on_kernel, is_highest(precision))
        if on_cpu:
            branches["cpu"] = functools.partial(_widened, on_cpu)
        on_gpu = _gpu_algorithm(w.shape, stride)
        if on_gpu and table.back_end_of(implementation or "") != "cpu":
            branches["cuda"] = _padded(on_gpu, margins, **options)

    def local(x: Array, w: Array) -> Array:
        y = platforms.dispatch(branches, x.reshape(math.prod(x.shape[:-3]), *x.shape[-3:]), w)
        return y.reshape(*x.shape[:-3], *y.shape[1:])

    return on_local_batch(local, x.ndim - 3, x, w)


def convolve_axes(x: Array, w: Array, stride: int, margins: Margins, **options: Any) -> Array:
    """Like `convolve`, for `w [*window, C, F]` with a window of one, two or three axes.

    A series is treated as an image of one row. Each slice of a volume is treated as an image, with
    the following slices as extra channels. Only a window of two axes may have margins.
    """
    if w.ndim == 4:
        return convolve(x, w, stride, margins=margins, **options)
    _check_input(x, w, [(0, 0)] * (w.ndim - 2))
    if w.ndim == 3:
        return convolve(x[..., None, :, :], w[None], stride, **options)[..., 0, :, :]
    depth, height, width, _, features = w.shape
    slices = on_xla.shifts(x, x.ndim - 4, depth, stride)
    filters = jnp.moveaxis(w, 0, 2).reshape(height, width, -1, features)
    return convolve(jnp.concatenate(slices, -1), filters, stride, **options)


def _check_input(x: Array, w: Array, margins: Margins) -> None:
    *window, channels, _ = w.shape
    least = [max(0, taps - sum(zeros)) for taps, zeros in zip(window, margins, strict=True)]
    sides = x.shape[-len(window) - 1 : -1]
    if len(sides) < len(window) or x.shape[-1] != channels or any(map(operator.lt, sides, least)):
        axes = {1: "L", 2: "H, W", 3: "Z, H, W"}[len(window)]
        raise ValueError(
            f"the input must be [..., {axes}, {channels}] and at least "
            f"{'x'.join(map(str, least))}, got {x.shape}"
        )


def _cpu_algorithm(
    window: Window, channels: tuple[int, ...], on_kernel: bool, exact: bool
) -> _Algorithm | None:
    """Returns the algorithm for a CPU, or None where XLA's own convolution is as fast.

    `channels` is (C, F). The batch has no say, so an example's result does not depend on it.
    """
    side, stride, margins = max(window.kernel), window.stride, window.margins
    is_large = side > _MAX_LAX_KERNEL_SIZE
    if not on_kernel:
        if is_large or math.prod(window.kernel) * channels[0] <= _MAX_THIN_PATCH:
            return _padded(on_xla.by_rows_of_patches, margins, stride=stride)
        return None
    is_dense = stride == 1 and side > 1 and side * min(channels) >= _MIN_TOOM_COOK_ROW
    if not exact and (is_large or is_dense) and toom_cook.supports(window, channels):
        return _padded(_toom_cook, margins, stride=stride)
    if not exact and winograd.supports(window, channels):
        return functools.partial(winograd.convolve, margins=margins)  # It pads without a copy.
    return _padded(direct.convolve, margins, stride=stride)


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


def _padded(unpadded: Callable[..., Array], margins: Margins, **options: Any) -> _Algorithm:
    return lambda x, w: unpadded(on_xla.zero_pad(x, margins), w, **options)


def _widened(algorithm: _Algorithm, x: Array, w: Array) -> Array:
    (x, w), dtype = widen(x, w)
    return algorithm(x, w).astype(dtype)
