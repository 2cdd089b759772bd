"""Scales pixel values. Data of over 8 bits, and bands, have a range: the values of 0 and of 1."""

import math
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from caps_jax.support.errors import RunError

# Each end is one number for all channels, or a tuple with a number for each channel.
PixelRange = tuple[Any, Any]

MAX_CHANNELS, MIN_BANDS = 512, 4

_ROUNDING, _PERTURBATION = 1e-3, 0.5  # How far pixels may lie outside their range.
_MIN_LEVELS = 32  # An image that would get fewer grey levels is probably on another scale.
_OUTLYING_PIXELS, _OUTLYING_IMAGES = 0.001, 0.01  # The fractions that count as outliers.
_FLATTENED_IMAGES = 0.1
_LEVEL_ROUNDING = 1e-3
FLAT = 1e-3  # A channel that typically varies by less than this, once it is scaled, is lost.


def is_8_bit_picture(dtype: np.dtype, channels: int) -> bool:
    """Returns whether such pixels are an ordinary picture, which no pixel range applies to."""
    return dtype == np.uint8 and channels < MIN_BANDS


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
        low, high = np.array(pixel_range)
        scaled = (pixels.astype(np.float64) - low) * (255 / (high - low))
        return np.rint(scaled.clip(0, 255)).astype(np.uint8)
    is_integer = pixels.dtype.kind in "iu"
    _check_range(pixels, white if is_integer else 1, f"floats in 0..1 or integers in 0..{white}")
    if is_integer:
        return (pixels >> (white.bit_length() - 8)).astype(np.uint8)
    return np.rint(pixels * np.float32(255)).astype(np.uint8)


def to_float(pixels: np.ndarray, pixel_range: PixelRange | None, white: int) -> np.ndarray:
    """Like `to_uint8`, but gives float32 in 0..1, and so keeps every level of `[..., C]`."""
    if pixels.dtype.kind not in "biuf":
        raise ValueError(f"pixels must be numbers, got {pixels.dtype}")
    if pixels.dtype == bool or is_8_bit_picture(pixels.dtype, pixels.shape[-1]):
        return to_uint8(pixels) / np.float32(255)
    if not pixel_range:
        top = white if pixels.dtype.kind in "iu" else 1
        _check_range(pixels, top, f"floats in 0..1 or integers in 0..{white}")
        pixel_range = 0, top
    if not np.isfinite(pixels).all():
        raise ValueError("pixels must be finite, got NaN or infinity")
    low, high = np.array(pixel_range, np.float64).reshape(2, -1)
    if len(low) not in (1, pixels.shape[-1]) and (len(low), pixels.shape[-1]) != (3, 1):
        raise ValueError(f"the model takes {len(low)} channels, and this has {pixels.shape[-1]}")
    return ((pixels - low) / (high - low)).clip(0, 1).astype(np.float32)


def as_range(low: Any, high: Any) -> PixelRange:
    """Returns a range of plain numbers. If all channels have the same, it is given once."""
    ends = np.array([low, high], np.float64).reshape(2, -1)
    low, high = (x[0] if (ends == ends[:, :1]).all() else tuple(x) for x in ends.tolist())
    return low, high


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
    is_picture = is_8_bit_picture(pixels.dtype, np.atleast_3d(pixels).shape[2])
    if pixels.dtype.kind not in "iuf" or is_picture:
        return None
    low, high = float(pixels.min()), float(pixels.max())
    if pixel_range is None:
        if pixels.dtype.kind != "f" and white > 255 and 0 < high < _MIN_LEVELS * 256:
            return "a 16-bit image is nearly black, since the model has no pixel range"
        return None
    black, top = min(np.ravel(pixel_range[0])), max(np.ravel(pixel_range[1]))
    span, named = top - black, f"the model's pixel range of {black:g} to {top:g}"
    if pixels.dtype.kind == "f" and 0 <= low < high <= 1 and span > _MIN_LEVELS:
        raise ValueError(f"the image is in 0..1, far narrower than {named}: give its raw values")
    bright = np.quantile(pixels, 0.99)
    if bright > top + span:
        return f"an image is far brighter than {named}, and is clipped"
    if low < high and bright < black:
        return f"an image is darker than {named}, and becomes black"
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
    has_8_bits: bool  # Whether any floats are whole numbers divided by 255.
    min: float
    max: float
    low: float
    high: float
    spans: np.ndarray  # of each image's values


class Scaling(NamedTuple):
    """How a data set's values are kept, as in `Decoding`, and what the user should know of that."""

    pixel_range: PixelRange | None
    keeps_depth: bool
    notes: list[str]


def choose_scaling(
    raw_images: Iterable[np.ndarray],
    white: int,
    requested: PixelRange | None,
    inherited: PixelRange | None,
) -> Scaling:
    """Returns no range if the data's type implies a good one. Pictures of 8 bits stay so.

    It raises RunError if no one range suits grey images.

    `raw_images` and `white` are as in `Source`. `requested` is the value of --pixel_range, and
    `inherited` is the range of the --init_from run, which is kept if the data fits it.
    """
    if not (bands := _measure(raw_images)):
        unused = ["Without effect on images of 8 bits: --pixel_range"] if requested else []
        return Scaling(None, False, unused)
    if requested:
        return Scaling(requested, True, [])
    whole, is_grey = _together(bands), len(bands) == 1
    needs_range = len(bands) >= MIN_BANDS or _needs_range(bands, white)
    chosen = as_range(
        [x.low for x in bands], [x.high if x.high > x.low else x.low + 1 for x in bands]
    )
    if inherited and is_near(chosen, inherited):
        chosen = inherited
    elif not needs_range:
        if is_grey:
            _check_levels(whole, (0, white) if whole.is_integer else (0, 1))
        return Scaling(None, white > 255 or not whole.has_8_bits, [])
    if is_grey:
        _check_levels(whole, chosen)
    _check_no_band_is_flat(bands, chosen)
    scale = f"Each of the {len(bands)} bands has a scale of its own"
    if not np.ndim(chosen[0]):
        scale = f"Pixel range: {chosen[0]:g} is black and {chosen[1]:g} is white"
    span = f"The training images span {whole.min:g} to {whole.max:g}"
    return Scaling(chosen, True, [f"{scale}. {span}; --pixel_range=LOW:HIGH sets another"])


def check_range_fits(
    raw_images: Iterable[np.ndarray], white: int, known: PixelRange | None
) -> None:
    """Raises RunError if other data is on another scale than a run's."""
    if bands := _measure(raw_images):
        whole = _together(bands)
        low, high = known or ((0, white) if whole.is_integer else (0, 1))
        if len(bands) == 1:
            _check_levels(whole, (min(np.ravel(low)), max(np.ravel(high))))
            return
        ratio = (np.max(high) - np.min(low)) / (whole.high - whole.low or 1)
        if known and max(ratio, 1 / ratio) >= _MIN_LEVELS:
            raise RunError(
                f"these images span {whole.low:g} to {whole.high:g}, and the run's spanned "
                f"{np.min(low):g} to {np.max(high):g}: save both on one scale"
            )


def is_near(measured: PixelRange, known: PixelRange) -> bool:
    """Returns whether a known range also suits data for which another was measured."""
    ours, theirs = (np.array(x).reshape(2, -1) for x in (measured, known))
    if theirs.shape[1] not in (1, ours.shape[1]):
        return False
    return bool((np.abs(ours - theirs) <= (theirs[1] - theirs[0]) / 4).all())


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


def _check_no_band_is_flat(bands: list[_Extremes], pixel_range: PixelRange) -> None:
    """Refuses a range that a few extreme values have stretched, as a mark for "no data" does."""
    ends = np.broadcast_to(np.reshape(pixel_range, (2, -1)), (2, len(bands)))
    for n, (band, (low, high)) in enumerate(zip(bands, ends.T, strict=True)):
        if 0 < (typical := np.median(band.spans)) < FLAT * (high - low):
            raise RunError(
                f"band {n + 1} spans {low:g} to {high:g}, but only {typical:g} in a typical image. "
                "If an extreme value marks pixels without data, give --pixel_range=LOW:HIGH for "
                "the real values, or replace it with one of those"
            )


def _needs_range(bands: list[_Extremes], white: int) -> bool:
    """Arrays of floats that could be pictures on some scale get none, and are refused later."""
    whole = _together(bands)
    if whole.low == whole.high:
        return False
    if not whole.is_integer:
        may_be_picture = len(bands) == 1 or (
            len(bands) == 3 and whole.min >= 0 and whole.max <= 255
        )
        is_outside = whole.min < -_ROUNDING or whole.max > 1 + _ROUNDING
        return is_outside and (white > 255 or not may_be_picture)
    is_narrow = white > 255 and any(x.high - x.low < white / 2 for x in bands)
    return is_narrow or whole.min < 0 or whole.max > white


def _measure(raw_images: Iterable[np.ndarray]) -> list[_Extremes]:
    """Measures each channel. Among colour files, a grey one counts for all three."""
    ends, is_integer, has_8_bits = [], True, True
    for images in raw_images:
        flat = images.reshape(len(images), -1, images.shape[-1]).swapaxes(1, 2)
        is_integer &= flat.dtype.kind != "f"
        if has_8_bits and flat.dtype.kind == "f":
            levels = flat * np.float64(255)
            has_8_bits = bool((np.abs(levels - np.rint(levels)) < _LEVEL_ROUNDING).all())
        skipped = min(math.ceil(_OUTLYING_PIXELS * flat.shape[2]), (flat.shape[2] - 1) // 2)
        ranks = [0, skipped, -1 - skipped, -1]
        ends.append(np.sort(flat, 2)[..., ranks].astype(np.float64))
    channels = max((x.shape[1] for x in ends), default=0)
    # Images that are not finite, or have other bands, are reported when they are read.
    alike = [np.broadcast_to(x, (len(x), channels, 4)) for x in ends if x.shape[1] in (1, channels)]
    rows = np.concatenate(alike or [np.zeros((0, 0, 4))])
    rows = rows[np.isfinite(rows).all((1, 2))]
    return [_extremes(x, is_integer, has_8_bits) for x in rows.swapaxes(0, 1) if len(rows)]


def _extremes(rows: np.ndarray, is_integer: bool, has_8_bits: bool) -> _Extremes:
    """Outliers extend either end by at most the span of the other pixels."""
    lowest, highest = float(rows[:, 0].min()), float(rows[:, 3].max())
    low = float(np.quantile(rows[:, 1], _OUTLYING_IMAGES, method="higher"))
    high = float(np.quantile(rows[:, 2], 1 - _OUTLYING_IMAGES, method="lower"))
    span = high - low if low < high else math.inf
    low, high = max(lowest, low - span), min(highest, high + span)
    return _Extremes(is_integer, has_8_bits, lowest, highest, low, high, rows[:, 2] - rows[:, 1])


def _together(bands: list[_Extremes]) -> _Extremes:
    lows = {name: min(getattr(x, name) for x in bands) for name in ("min", "low")}
    highs = {name: max(getattr(x, name) for x in bands) for name in ("max", "high")}
    return bands[0]._replace(**lows, **highs)
