"""The "cpu" back end's 3x3 convolution of stride 1. The kernel is cpp/winograd.h."""

import math

from jax import Array

from caps_jax.convolution import trilinear
from caps_jax.convolution.on_xla import Margins
from caps_jax.convolution.toom_cook import CHANNELS
from caps_jax.kernels import native
from caps_jax.kernels.cpu.lanes import LANES
from caps_jax.kernels.layout import round_up

_POINTS = 36  # kPoints in cpp/kernels.h
_MIN_SIDE = 3  # outputs, of the 4 along a tile's side
_TARGET_TASKS = 8
_MIN_PIXELS_IN_PART = 2**11  # Each part of the filter's gradient ends with a transform of its own.


def supports(window: trilinear.Window, channels: tuple[int, ...]) -> bool:
    """Whether the filter is 3x3, and the outputs and the channels (C, F) fill the tiles enough."""
    is_worth_it = min(window.grid) >= _MIN_SIDE and min(channels) >= LANES // 2
    return window.kernel == (3, 3) and window.stride == 1 and is_worth_it


def convolve(x: Array, w: Array, margins: Margins) -> Array:
    """Convolves float32 `x [B, H, W, C]`, padded with zeros, with `w [3, 3, C, F]`."""
    return trilinear.convolve(_product, x, w, 1, margins)


def _product(given: dict[str, Array], window: trilinear.Window) -> Array:
    shapes = window.shapes(given)
    (top, _), (left, _) = window.margins
    if "y" not in given:
        return _filter(given["x"], given["w"], shapes["y"], top, left)
    if "x" not in given:
        # The input's gradient is a convolution too, with the filter turned around. The
        # first input reaches back 2 outputs, less the zeros that lie before it.
        turned = given["w"][::-1, ::-1].swapaxes(2, 3)
        return _filter(given["y"], turned, shapes["x"], 2 - top, 2 - left)
    blocks = math.prod(math.ceil(channels / CHANNELS) for channels in shapes["w"][2:])
    pixels = math.prod(shapes["y"][:3])
    parts = max(1, min(_TARGET_TASKS // blocks, pixels // _MIN_PIXELS_IN_PART))
    results, arrays = [(parts, *shapes["w"])], (given["x"], given["y"])
    (dw,) = native.call("caps_winograd_weight_grad", results, *arrays, top=top, left=left)
    return native.add_parts(dw)


def _filter(x: Array, w: Array, shape: tuple[int, ...], top: int, left: int) -> Array:
    """The result's `shape` implies the zeros below and to the right. `at_points` is scratch."""
    at_points = _POINTS, w.shape[2], round_up(w.shape[3], LANES)
    return native.call("caps_winograd", [shape, at_points], x, w, top=top, left=left)[0]
