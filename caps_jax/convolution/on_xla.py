"""Convolutions of `x [B, H, W, C]` with `w [KH, KW, C, F]` in plain JAX, and their padding."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from caps_jax.capsules import Precision
from caps_jax.jax_utils import on_local_batch, vary_like

Margins = Sequence[tuple[int, int]]  # The zeros around an image: (top, bottom), (left, right).
NO_MARGINS = (0, 0), (0, 0)

_MAX_WHOLE_PATCH = 1024  # values; larger patches are gathered a row of the filter at a time


def by_lax(x: Array, w: Array, stride: int, precision: Precision = None) -> Array:
    """Convolves with XLA's own operation."""
    layout = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(
        x, w, (stride, stride), "VALID", dimension_numbers=layout, precision=precision
    )


def by_depth(x: Array, w: Array, stride: int, precision: Precision = None) -> Array:
    """Turns the phases of the stride into channels, which leaves a smaller filter of stride 1.

    The filter must be square.
    """
    taps = math.ceil(len(w) / stride)
    height, width = ((side - len(w)) // stride + taps for side in x.shape[1:3])

    def in_depth(array: Array, height: int, width: int) -> Array:
        """Maps `[N, H, W, C]` to `[N, height, width, stride stride C]`, padded with zeros."""
        array = array[:, : height * stride, : width * stride]
        count, rows, columns, _ = array.shape
        margins = [(0, 0), (0, height * stride - rows), (0, width * stride - columns), (0, 0)]
        array = jnp.pad(array, margins).reshape(count, height, stride, width, stride, -1)
        return array.swapaxes(2, 3).reshape(count, height, width, -1)

    filters = in_depth(w.reshape(1, *w.shape[:2], -1), taps, taps)
    filters = filters.reshape(taps, taps, -1, w.shape[-1])
    return by_lax(in_depth(x, height, width), filters, 1, precision)


def by_patches(x: Array, w: Array, stride: int, precision: Precision = None) -> Array:
    """Multiplies all patches with one matrix (im2col). The filter must be square."""
    windows, matrix = patches(x, len(w), stride), w.reshape(-1, w.shape[-1])
    products = jnp.dot(windows.reshape(-1, len(matrix)), matrix, precision=precision)
    return products.reshape(*windows.shape[:3], -1)


def by_rows_of_patches(x: Array, w: Array, stride: int) -> Array:
    """Like `by_patches`, in the order that suits a CPU. A large filter goes a row at a time."""
    height, width = ((x.shape[1 + i] - w.shape[i]) // stride + 1 for i in range(2))

    def windows(x: Array, axis: int) -> Array:
        return jnp.concatenate(shifts(x, axis, w.shape[axis - 1], stride), -1)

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


def patches(x: Array, size: int, stride: int) -> Array:
    """Returns the unpadded square windows of `[B, H, W, ...]` as `[B, H', W', size, size, ...]`."""
    strips = jnp.stack(shifts(x, 2, size, stride), 3)
    return jnp.stack(shifts(strips, 1, size, stride), 3)


def shifts(x: Array, axis: int, taps: int, stride: int) -> list[Array]:
    """Returns the values that each tap of an unpadded filter meets along an axis."""
    span = (x.shape[axis] - taps) // stride * stride + 1
    return [lax.slice_in_dim(x, k, k + span, stride, axis) for k in range(taps)]


def zero_pad(x: Array, margins: Margins) -> Array:
    """Pads `[..., H, W, C]` with zeros.

    It uses concatenation, because jax2onnx cannot convert `jnp.pad` with a symbolic batch size.
    """

    def local(x: Array, _: object) -> Array:
        for axis, sizes in enumerate(margins, x.ndim - 3):
            shapes = [(*x.shape[:axis], size, *x.shape[axis + 1 :]) for size in sizes]
            before, after = (jnp.zeros(shape, x.dtype) for shape in shapes)
            parts = [part for part in (before, x, after) if part is x or part.shape[axis]]
            x = jnp.concatenate(parts, axis)
        return x

    return on_local_batch(local, x.ndim - 3, x, ())
