"""Scales pixel values. Data of over 8 bits has a pixel range: the values of black and white."""

import math
import re
from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from caps_jax.support.errors import RunError

PixelRange = tuple[float, float]

_ROUNDING, _PERTURBATION = 1e-3, 0.5  # How far pixels may lie outside their range.
_MIN_LEVELS = 32  # An image that would get fewer grey levels is probably on another scale.
_OUTLYING_PIXELS, _OUTLYING_IMAGES = 0.001, 0.01  # The fractions that count as outliers.
_FLATTENED_IMAGES = 0.1


def to_uint8(
    pixels: np.ndarray, pixel_range: PixelRange | None = None, white: int = 255
) -> np.ndarray:
    """Converts pixels of any shape to uint8. Pixels that are uint8 are returned as they are.

    With a `pixel_range`, that range is mapped to 0..255, and values beyond it are clipped. Without
    one, integers must be in 0..`white`, and floats in 0..1.

    Raises:
        ValueError: The pixels are not finite numbers, or are out of range.
    """
    if pixels.dtype == np.uint8:
        return pixels
    if pixels.dtype.kind not in "biuf":
        raise ValueError(f"pixels must be numbers, got {pixels.dtype}")
    if pixel_range and pixels.dtype != bool:
        if not np.isfinite(pixels).all():
            raise ValueError("pixels must be finite, got NaN or infinity")
        low, high = pixel_range
        scaled = (pixels.astype(np.float64) - low) * (255 / (high - low))
        return np.rint(scaled.clip(0, 255)).astype(np.uint8)
    is_integer = pixels.dtype.kind in "iu"
    _check_range(pixels, white if is_integer else 1, f"floats in 0..1 or integers in 0..{white}")
    if is_integer:
        return (pixels >> (white.bit_length() - 8)).astype(np.uint8)
    return np.rint(pixels * np.float32(255)).astype(np.uint8)


def to_unit_range(images: ArrayLike) -> Array:
    """Turns uint8 pixels into floats in 0..1, and leaves floats as they are."""
    images = jnp.asarray(images)
    return images.astype(jnp.float32) / 255 if images.dtype == jnp.uint8 else images


def check_unit_range(images: ArrayLike) -> None:
    """Raises ValueError for floats far outside 0..1, unless they are traced and so unknown.

    An adversarial or noisy image may leave the range by a little.
    """
    if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(images)):
        return
    x = images if isinstance(images, Array) else np.asarray(images)
    if x.size and jnp.issubdtype(x.dtype, jnp.floating):
        with jax.ensure_compile_time_eval():
            _check_range(x, 1, "uint8 or floats in 0..1", _PERTURBATION)


def scale_warning(pixels: np.ndarray, pixel_range: PixelRange | None, white: int) -> str | None:
    """Returns a warning if an image seems to be on another scale than `to_uint8` assumes.

    It raises ValueError where that is certain.
    """
    if pixels.dtype.kind not in "iuf" or pixels.dtype == np.uint8:
        return None
    low, high = float(pixels.min()), float(pixels.max())
    if pixel_range is None:
        if pixels.dtype.kind != "f" and white > 255 and 0 < high < _MIN_LEVELS * 256:
            return "a 16-bit image is nearly black, since the model has no pixel range"
        return None
    black, top = pixel_range
    span, named = top - black, f"the model's pixel range of {black:g} to {top:g}"
    if pixels.dtype.kind == "f" and 0 <= low < high <= 1 and span > _MIN_LEVELS:
        raise ValueError(f"the image is in 0..1, far narrower than {named}: give its raw values")
    if np.quantile(pixels, 0.99) > top + span:
        return f"an image is far brighter than {named}, and is clipped"
    return None


def _check_range(
    pixels: np.ndarray | Array, white: int, expected: str, margin: float = _ROUNDING
) -> None:
    low, high = float(pixels.min()), float(pixels.max())
    if not -margin < low <= high < white + margin:
        actual = "NaN" if np.isnan(low) else f"values from {low:g} to {high:g}"
        raise ValueError(f"pixels must be {expected}, got {pixels.dtype} with {actual}")


def parse_range(text: str | None) -> PixelRange | None:
    """Returns the ends of "LOW:HIGH", or None if the text is no such range."""
    try:
        low, high = map(float, re.split("[:,]", text or ""))
    except ValueError:
        return None
    return (low, high) if -math.inf < low < high < math.inf else None


class _Extremes(NamedTuple):
    """The training pixels' `min` and `max`, and `low` and `high`, which leave out far outliers."""

    is_integer: bool
    min: float
    max: float
    low: float
    high: float
    spans: np.ndarray  # of each image's values


def choose_range(
    raw_images: Iterable[np.ndarray],
    white: int,
    requested: PixelRange | None,
    inherited: PixelRange | None,
) -> tuple[PixelRange | None, list[str]]:
    """Returns a data set's pixel range, or None if its type implies a good one, and any notes.

    It raises RunError if no one range suits the images.

    `raw_images` and `white` are as in `Source`. `requested` is the value of --pixel_range, and
    `inherited` is the range of the --init_from run, which is kept if the data fits it.
    """
    if requested:
        if next(iter(raw_images), None) is None:
            return None, ["Without effect on images of 8 bits: --pixel_range"]
        return requested, []
    if not (extremes := _measure(raw_images, white)):
        return None, []
    chosen = extremes.low, extremes.high
    if inherited and np.allclose(chosen, inherited, rtol=0, atol=np.ptp(inherited) / 4):
        chosen = inherited
    if chosen is not inherited and not _needs_range(extremes, white):
        _check_levels(extremes, (0, white) if extremes.is_integer else (0, 1))
        return None, []
    _check_levels(extremes, chosen)
    return chosen, [
        f"Pixel range: {chosen[0]:g} is black and {chosen[1]:g} is white. The training images span "
        f"{extremes.min:g} to {extremes.max:g}; --pixel_range=LOW:HIGH sets another"
    ]


def check_range_fits(
    raw_images: Iterable[np.ndarray], white: int, known: PixelRange | None
) -> None:
    """Raises RunError if other data is on another scale than a run's."""
    if extremes := _measure(raw_images, white):
        _check_levels(extremes, known or ((0, white) if extremes.is_integer else (0, 1)))


def _check_levels(extremes: _Extremes, pixel_range: PixelRange) -> None:
    """Refuses a range under which many images lose nearly all of their grey levels."""
    levels = 255 * extremes.spans / (pixel_range[1] - pixel_range[0])
    has_levels = extremes.spans > (2 * _MIN_LEVELS if extremes.is_integer else 0)
    if (fraction := np.mean(has_levels & (levels < _MIN_LEVELS / 2))) > _FLATTENED_IMAGES:
        raise RunError(
            f"with {pixel_range[0]:g} as black and {pixel_range[1]:g} as white, {fraction:.0%} of "
            f"the images keep under {_MIN_LEVELS // 2} grey levels, so they may be on another "
            "scale than the rest. Save all on one scale, or confirm it with --pixel_range=LOW:HIGH"
        )


def _needs_range(extremes: _Extremes, white: int) -> bool:
    """Float arrays get no range: any outside 0..1 have an unknown scale, and are refused later."""
    if extremes.low == extremes.high:
        return False
    if not extremes.is_integer:
        return white > 255 and (extremes.min < 0 or extremes.max > 1)
    narrow = white > 255 and extremes.high - extremes.low < white / 2
    return narrow or extremes.min < 0 or extremes.max > white


def _measure(raw_images: Iterable[np.ndarray], white: int) -> _Extremes | None:
    """Measures the pixels. Outliers extend either end by at most the span of the other pixels."""
    ends, is_integer = [], True
    for images in raw_images:
        flat = images.reshape(len(images), -1)
        is_integer &= flat.dtype.kind != "f"
        if not is_integer and white == 255:
            return None
        skipped = min(math.ceil(_OUTLYING_PIXELS * flat.shape[1]), (flat.shape[1] - 1) // 2)
        ranks = [0, skipped, -1 - skipped, -1]
        ends.append(np.sort(flat, 1)[:, ranks].astype(np.float64))
    rows = np.concatenate(ends or [np.zeros((0, 4))])
    rows = rows[np.isfinite(rows).all(1)]  # The others are reported when the images are read.
    if not len(rows):
        return None
    lowest, highest = float(rows[:, 0].min()), float(rows[:, 3].max())
    low = float(np.quantile(rows[:, 1], _OUTLYING_IMAGES, method="higher"))
    high = float(np.quantile(rows[:, 2], 1 - _OUTLYING_IMAGES, method="lower"))
    span = high - low if low < high else math.inf
    low, high = max(lowest, low - span), min(highest, high + span)
    return _Extremes(is_integer, lowest, highest, low, high, rows[:, 2] - rows[:, 1])
