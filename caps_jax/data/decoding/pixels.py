"""Brings raw values to 0..1. Unless their type implies it, a range says which become 0 and 1."""

import math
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
EIGHT_BITS = 0.0, 255.0

_ROUNDING, _PERTURBATION = 1e-3, 0.5  # How far pixels may lie outside their range.
_OUTLYING_PIXELS, _OUTLYING_IMAGES = 0.001, 0.01  # The fractions that count as outliers.
# A value this many spans away from all others is taken to mean "no value".
_MARK_DISTANCE, _NEGATIVE_MARK_DISTANCE = 20, 2
_DARK, _DARK_IMAGES, _MANY_LEVELS = 1 / 12, 0.1, 64


def is_8_bit_picture(dtype: np.dtype, channels: int) -> bool:
    """Returns whether such pixels are an ordinary picture, which no pixel range applies to."""
    return dtype == np.uint8 and channels < MIN_BANDS


def with_gaps(raw: np.ndarray, nodata: float | None) -> np.ma.MaskedArray:
    """Masks the values `[..., C]` that are NaN or `nodata`, besides any that are masked already."""
    if raw.dtype.kind not in "biuf":
        raise ValueError(f"the values must be real numbers, got {raw.dtype}")
    values = np.ma.getdata(raw)
    is_gap = np.isnan(values) if raw.dtype.kind == "f" else np.ma.nomask
    if nodata is not None:
        with np.errstate(over="ignore"):
            is_mark = values == nodata
        if is_8_bit_picture(raw.dtype, raw.shape[-1]):  # One channel of a real colour may have it.
            is_mark &= is_mark.all(-1, keepdims=True)
        is_gap = is_gap | is_mark
    return np.ma.masked_array(values, np.ma.getmask(raw) | is_gap)


def as_picture(raw: np.ma.MaskedArray) -> np.ma.MaskedArray:
    """Turns floats that are whole numbers from 0 to 255 into uint8, unless they end at 1."""
    values = raw.filled(0)
    is_picture = raw.dtype.kind == "f" and raw.shape[-1] < MIN_BANDS and values.min() >= 0
    is_picture = is_picture and 1 + _ROUNDING < values.max() <= 255 and _are_whole(values, 1)
    return np.ma.masked_array(values.round().astype(np.uint8), raw.mask) if is_picture else raw


def to_uint8(pixels: np.ndarray, pixel_range: PixelRange | None, white: int) -> np.ndarray:
    """Converts pixels of any shape to uint8. Pixels that are uint8 are returned as they are.

    With a `pixel_range`, that range is mapped to 0..255, and values beyond it are clipped. Without
    one, integers must be in 0..`white`, and floats in 0..1.
    """
    if pixels.dtype == np.uint8:
        return pixels
    if pixel_range and pixels.dtype != bool:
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
    if pixels.dtype == bool or is_8_bit_picture(pixels.dtype, pixels.shape[-1]):
        return to_uint8(pixels, None, white) / np.float32(255)
    if not pixel_range:
        top = white if pixels.dtype.kind in "iu" else 1
        _check_range(pixels, top, f"floats in 0..1 or integers in 0..{white}")
        pixel_range = 0, top
    low, high = np.array(pixel_range)
    if low.ndim and len(low) != pixels.shape[-1] != 1:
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


def _check_range(
    pixels: np.ndarray | Array, white: int, expected: str, margin: float = _ROUNDING
) -> None:
    low, high = float(pixels.min()), float(pixels.max())
    if not -margin < low <= high < white + margin:
        actual = "NaN" if np.isnan(low) else f"values from {low:g} to {high:g}"
        raise ValueError(f"pixels must be {expected}, got {pixels.dtype} with {actual}")


class Ends(NamedTuple):
    """The ends of each example's raw values, `[N, C]`. They are NaN if it has no value.

    Attributes:
        lowest, highest: The extremes.
        next_lowest, next_highest: The nearest values that differ from those.
        low, high: The extremes without a few outliers, such as a hot pixel.
        quartile: The value that three quarters do not exceed.
    """

    lowest: np.ndarray
    next_lowest: np.ndarray
    low: np.ndarray
    quartile: np.ndarray
    high: np.ndarray
    next_highest: np.ndarray
    highest: np.ndarray

    @classmethod
    def of(cls, examples: np.ndarray) -> "Ends":
        """Takes masked values `[N, ..., C]`."""
        flat = examples.reshape(len(examples), -1, examples.shape[-1]).swapaxes(1, 2)
        floats = np.ma.masked_invalid(flat.astype(np.result_type(flat.dtype, np.float32)))
        x, count = np.sort(floats.filled(np.nan), 2), floats.count(2)[..., None]
        skipped = np.minimum(np.ceil(_OUTLYING_PIXELS * count), (count - 1) // 2).astype(int)
        lowest, highest = x[..., :1], np.take_along_axis(x, count - 1, 2)
        above = np.minimum((x == lowest).sum(2, keepdims=True), count - 1)
        below = np.maximum((x < highest).sum(2, keepdims=True) - 1, 0)
        last = count - 1
        ranks = np.dstack([0 * last, above, skipped, 3 * last // 4, last - skipped, below, last])
        return cls(*np.moveaxis(np.take_along_axis(x, ranks, 2).astype(np.float64), 2, 0))

    @classmethod
    def joined(cls, parts: list["Ends"]) -> "Ends":
        """Among colour files, a grey one counts for all three. Other bands are refused later."""
        channels = max(x.low.shape[1] for x in parts)
        alike = (np.array(x) for x in parts if x.low.shape[1] in (1, channels))
        return cls(*np.concatenate([x.repeat(channels // x.shape[2], 2) for x in alike], 1))

    def extremes(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns each channel's lowest and highest value. Both are 0 if it has none."""
        lowest, highest = np.fmin.reduce(self.lowest), np.fmax.reduce(self.highest)
        return np.nan_to_num(lowest), np.nan_to_num(highest)

    def check_no_mark(self, within: PixelRange = (-math.inf, math.inf)) -> None:
        """Refuses one value far from all others, which would flatten them."""
        lowest, highest = self.extremes()
        others = np.array(self)
        above = np.where(others > lowest, others, np.inf).min((0, 1))
        below = np.where(others < highest, others, -np.inf).max((0, 1))
        sides = (
            (lowest, above - lowest, highest - above),
            (highest, highest - below, below - lowest),
        )
        for marks, distances, spans in sides:
            least = np.where(marks < 0, _NEGATIVE_MARK_DISTANCE, _MARK_DISTANCE)
            is_mark = (spans > 0) & (distances > least * spans)
            for mark in marks[is_mark & (marks >= within[0]) & (marks <= within[1])].tolist():
                raise RunError(
                    f"the value {mark:g} lies far from all others. If it marks a place without "
                    f"data, give --nodata={mark!r}. If it is real, give --nocheck_scale"
                )


class Scaling(NamedTuple):
    """A data set's range, whether it is more than pictures, and what the user should know."""

    pixel_range: PixelRange | None
    is_deep: bool
    notes: list[str]


def choose_scaling(
    raw_images: Iterable[np.ndarray],
    white: int,
    requested: PixelRange | None,
    inherited: PixelRange | None,
    is_checked: bool,
) -> Scaling:
    """Measures the training images. Pictures of 8 bits stay so, whatever type holds them.

    Args:
        raw_images, white: As in `Part` and `Source`, with any gaps masked.
        requested: The value of --pixel_range.
        inherited: The range of the --init_from run, which is kept if the data fits it.
        is_checked: Whether to refuse data that no one range suits.
    """
    parts, are_integers, are_whole, are_255ths = [], True, True, True
    for images in raw_images:
        parts.append(Ends.of(images))
        are_integers &= images.dtype.kind != "f"
        are_whole = are_whole and _are_whole(images, 1)
        are_255ths = are_255ths and _are_whole(images, 255)
    if not parts:
        unused = ["Without effect on images of 8 bits: --pixel_range"] if requested else []
        return Scaling(None, False, unused)
    if requested:
        return Scaling(requested, True, [])
    ends = Ends.joined(parts)
    (lowest, highest), chosen = ends.extremes(), _without_outliers(ends)
    is_inherited = inherited is not None and is_near(chosen, inherited)
    is_visible = lowest.min() >= -_ROUNDING * highest.max() and not 0 < highest.max() < 1 / 256
    may_be_pictures = len(lowest) < MIN_BANDS and is_visible and not is_inherited
    if may_be_pictures and not are_integers and highest.max() < 1 + _ROUNDING:
        return Scaling(None, not are_255ths, [])
    if may_be_pictures and are_whole and highest.max() <= 255:
        return Scaling(None if are_integers and white == 255 else EIGHT_BITS, False, [])
    if is_checked:
        ends.check_no_mark(chosen)
        _check_one_scale(ends, are_whole)
    fills_type = np.min(np.subtract(chosen[1], chosen[0])) > white / 2 and highest.max() <= white
    if may_be_pictures and are_integers and fills_type:
        return Scaling(None, True, [])
    chosen = inherited if inherited and is_inherited else chosen
    scale = f"Each of the {len(lowest)} bands has a scale of its own"
    if not np.ndim(chosen[0]):
        scale = f"Pixel range: {chosen[0]:g} is black and {chosen[1]:g} is white"
    span = f"The training images span {lowest.min():g} to {highest.max():g}"
    return Scaling(chosen, True, [f"{scale}. {span}; --pixel_range=LOW:HIGH sets another"])


def is_near(measured: PixelRange, known: PixelRange) -> bool:
    """Returns whether a known range also suits data for which another was measured."""
    ours, theirs = (np.array(x).reshape(2, -1) for x in (measured, known))
    if theirs.shape[1] not in (1, ours.shape[1]):
        return False
    return bool((np.abs(ours - theirs) <= (theirs[1] - theirs[0]) / 4).all())


def _are_whole(values: np.ndarray, factor: int) -> bool:
    if values.dtype.kind != "f":
        return True
    scaled = np.ma.masked_invalid(values).filled(0) * np.float64(factor)
    return bool((np.abs(scaled - np.rint(scaled)) < _ROUNDING * factor / 255).all())


def _without_outliers(ends: Ends) -> PixelRange:
    """Returns each channel's range. Outliers extend either end by at most the others' span."""
    lowest, highest = ends.extremes()
    lows, highs = (np.where(np.isnan(x).all(0), 0, x) for x in (ends.low, ends.high))
    low = np.nanquantile(lows, _OUTLYING_IMAGES, 0, method="higher")
    high = np.nanquantile(highs, 1 - _OUTLYING_IMAGES, 0, method="lower")
    span = np.where(low < high, high - low, math.inf)
    low, high = np.maximum(lowest, low - span), np.minimum(highest, high + span)
    return as_range(low, np.where(high > low, high, low + 1))


def _check_one_scale(ends: Ends, are_whole: bool) -> None:
    """Refuses images of which many are nearly black, as those of 12 bits are among 16.

    If the others are nearly black too, but for some bright objects, all are on one scale.
    """
    blacks, whites = map(np.array, _without_outliers(ends))
    dark = np.minimum(_DARK * whites, blacks + _DARK * (whites - blacks))
    has_levels = (ends.high - ends.low > (_MANY_LEVELS if are_whole else 0)).all(1)
    is_dark, is_bright = (ends.high < dark).all(1), (ends.quartile > dark).any(1)
    share, white = np.mean(has_levels & is_dark), whites.max()
    if share > _DARK_IMAGES and is_bright.sum() > (~is_dark).sum() / 2:
        raise RunError(
            f"the images reach {white:g}, but {share:.0%} of them stay below {_DARK * white:.3g}, "
            "and may be on another scale: save all on one scale, or give --nocheck_scale"
        )
