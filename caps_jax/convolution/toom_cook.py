"""The "cpu" back end's Toom-Cook convolution. Its three steps are in cpp/convolution.h.

Along one axis, m outputs of a filter with r taps need only m + r - 1 products: evaluate the signal
and the filter at that many points, multiply, and interpolate. A strided filter is the sum of one
such filter for each phase of the stride. The paper's 9x9 filter at stride 2 takes 19x19 products
for its 6x6 outputs, where the direct sum takes 54x54.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from caps_jax.convolution.trilinear import Window
from caps_jax.jax_utils import call_sharded, vary_like
from caps_jax.kernels import native

# These points and infinity give 6 outputs of 5 taps. Rounding error grows fast with more points.
_POINTS = (0, 1, -1, 2, -2, 1 / 2, -1 / 2, 4 / 3, -3 / 4)
_MAX_OUTPUTS, _MAX_TAPS = 6, 5
_TILE_AXIS = 3  # in the transformed layout, [channel block, row point, column point, tile, channel]
CHANNELS = 64  # kChannels in cpp/kernels.h


class Axis(NamedTuple):
    """How one spatial axis is cut into tiles."""

    size: int
    kernel: int
    stride: int

    @property
    def outputs(self) -> int:
        return (self.size - self.kernel) // self.stride + 1

    @property
    def tiles(self) -> int:
        return math.ceil(self.outputs / _MAX_OUTPUTS)

    @property
    def tile_outputs(self) -> int:
        return math.ceil(self.outputs / self.tiles)

    @property
    def tile_inputs(self) -> int:
        """The inputs of a tile. A single tile covers the whole axis, which saves a copy."""
        return self.size if self.tiles == 1 else (self.tile_outputs - 1) * self.stride + self.kernel


class Matrices(NamedTuple):
    """output = outputs.T @ ((taps @ filter) * (inputs @ signal)). Each has a row per point."""

    inputs: np.ndarray
    taps: np.ndarray
    outputs: np.ndarray


def supports(window: Window, channels: tuple[int, ...]) -> bool:
    """Whether a filter has few enough taps, and enough channels (C, F) to be worth it."""
    return max(window.kernel) <= _MAX_TAPS * window.stride and min(channels) >= CHANNELS // 2


def convolve(x: Array, w: Array, stride: int) -> Array:
    """Convolves float32 `x [B, H, W, C]` with `w [KH, KW, C, F]`. It has only a first gradient."""
    rows, columns = (Axis(x.shape[1 + i], w.shape[i], stride) for i in range(2))
    tiles = _tile(_tile(_pad_channels(x, 1), 2, columns), 1, rows)  # [B, tile, h, tile, w, C]
    tiles = tiles.swapaxes(2, 3).reshape(-1, rows.tile_inputs, columns.tile_inputs, tiles.shape[-1])
    y = _convolve(rows, columns, vary_like(tiles, w), vary_like(_pad_channels(w, 2), x))
    y = y.reshape(len(x), rows.tiles, columns.tiles, *y.shape[1:]).swapaxes(2, 3)
    y = y.reshape(len(x), rows.tiles * rows.tile_outputs, -1, y.shape[-1])
    return y[:, : rows.outputs, : columns.outputs, : w.shape[-1]]


@functools.cache
def matrices(axis: Axis) -> Matrices:
    """Returns the transforms of one tile, with the points of each phase of the stride stacked."""
    phases = []
    for phase in range(min(axis.stride, axis.kernel)):
        pick_taps = np.eye(axis.kernel)[phase :: axis.stride]
        count = axis.tile_outputs + len(pick_taps) - 1
        pick_inputs = np.eye(axis.tile_inputs)[phase :: axis.stride][:count]
        inputs = np.linalg.inv(_evaluation(count, count)).T @ pick_inputs
        inputs[np.abs(inputs) < 1e-12] = 0  # The kernels skip exact zeros.
        taps = _evaluation(count, len(pick_taps)) @ pick_taps
        phases.append((inputs, taps, _evaluation(count, axis.tile_outputs)))
    return Matrices(*(np.vstack(parts).astype(np.float32) for parts in zip(*phases, strict=True)))


def _evaluation(count: int, coefficients: int) -> np.ndarray:
    """Returns the matrix that evaluates a polynomial at `count` points, the last at infinity."""
    finite = np.vander(np.array(_POINTS[: count - 1], float), coefficients, increasing=True)
    return np.vstack([finite, np.eye(coefficients)[-1]])


def _pad_channels(x: Array, axes: int) -> Array:
    return jnp.pad(x, [(0, 0)] * (x.ndim - axes) + [(0, -n % CHANNELS) for n in x.shape[-axes:]])


def _tile(x: Array, dimension: int, axis: Axis) -> Array:
    """Splits a spatial axis into (tiles, tile inputs). Tiles overlap, and are padded with zeros."""
    if axis.tiles == 1:
        return jnp.expand_dims(x, dimension)
    starts = np.arange(axis.tiles) * axis.tile_outputs * axis.stride
    indices = starts[:, None] + np.arange(axis.tile_inputs)
    return jnp.take(x, indices, dimension, mode="fill", fill_value=0)


def _to_points(x: Array, rows: np.ndarray, columns: np.ndarray) -> Array:
    shape = (x.shape[-1] // CHANNELS, len(rows), len(columns), len(x), CHANNELS)
    return native.call("caps_conv_transform", [shape], x, *map(jnp.asarray, (rows, columns)))[0]


def _from_points(x: Array, rows: np.ndarray, columns: np.ndarray) -> Array:
    shape = (x.shape[3], rows.shape[1], columns.shape[1], len(x) * CHANNELS)
    return native.call("caps_conv_transform", [shape], x, *map(jnp.asarray, (rows.T, columns.T)))[0]


def _multiply(x: Array, w: Array, rows: np.ndarray, columns: np.ndarray) -> Array:
    shape = (w.shape[-1] // CHANNELS, *x.shape[1:])
    return native.call("caps_conv_multiply", [shape], x, w, *map(jnp.asarray, (rows, columns)))[0]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _convolve(rows: Axis, columns: Axis, x: Array, w: Array) -> Array:
    return _forward(rows, columns, x, w)[0]


def _forward(rows: Axis, columns: Axis, x: Array, w: Array) -> tuple[Array, tuple[Array, Array]]:
    inputs, taps, outputs = zip(matrices(rows), matrices(columns), strict=True)

    def local(x: Array, w: Array) -> tuple[Array, Array]:
        x = _to_points(x, *inputs)
        return _from_points(_multiply(x, w, *taps), *outputs), x

    y, at_points = call_sharded(local, (0, None), (0, _TILE_AXIS), x, w)
    return y, (at_points, w)


def _backward(
    rows: Axis, columns: Axis, residuals: tuple[Array, Array], dy: Array
) -> tuple[Array, Array]:
    inputs, taps, outputs = zip(matrices(rows), matrices(columns), strict=True)

    def local(x: Array, w: Array, dy: Array) -> tuple[Array, Array]:
        dy = _to_points(dy, *outputs)
        (dw,) = native.call("caps_conv_weight_grad", [w.shape], x, dy, *map(jnp.asarray, taps))
        return _from_points(_multiply(dy, w.swapaxes(2, 3), *taps), *inputs), dw

    return call_sharded(local, (_TILE_AXIS, None, 0), (0, None), *residuals, dy)


_convolve.defvjp(_forward, _backward)
