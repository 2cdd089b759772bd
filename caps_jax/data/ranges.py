"""The one place where data of over 8 bits gets its black and its white."""

import math
import re
from typing import NamedTuple

import numpy as np

from caps_jax.data.source import Source
from caps_jax.models.pixels import PixelRange
from caps_jax.support.settings import Constraint

_OUTLYING_PIXELS, _OUTLYING_IMAGES = 0.001, 0.01


class _Levels(NamedTuple):
    """The extremes of the training pixels, and the range that holds all but far outliers."""

    whole: bool
    least: float
    most: float
    low: float
    high: float


def parse(text: str) -> PixelRange | None:
    try:
        low, high = map(float, re.split("[:,]", text))
    except ValueError:
        return None
    return (low, high) if -math.inf < low < high < math.inf else None


RANGE = Constraint("LOW:HIGH, as in 0:4095", lambda x: parse(x) is not None)


def choose(
    source: Source, asked: PixelRange | None, inherited: PixelRange | None
) -> tuple[PixelRange | None, list[str]]:
    """The range, or None if the pixels' type implies a good one; and a note.

    `inherited` is that of the run whose weights will be taken. It is kept if the data fits it.
    """
    if asked:
        if next(iter(source.deep()), None) is None:
            return None, ["Without effect on images of 8 bits: --pixel_range"]
        return asked, []
    if not (levels := _measure(source)):
        return None, []
    found = levels.low, levels.high
    if inherited and np.allclose(found, inherited, rtol=0, atol=np.ptp(inherited) / 4):
        found = inherited
    elif not _needs_range(levels, source.white):
        return None, []
    return found, [
        f"Pixel range: {found[0]:g} is black and {found[1]:g} is white. The training images span "
        f"{levels.least:g} to {levels.most:g}; --pixel_range=LOW:HIGH sets another"
    ]


def _needs_range(levels: _Levels, white: int) -> bool:
    """Float arrays outside 0..1 may have been scaled in any way, so they are left to be refused."""
    if levels.low == levels.high:
        return False
    if not levels.whole:
        return white > 255 and (levels.least < 0 or levels.most > 1)
    narrow = white > 255 and levels.high - levels.low < white / 2
    return narrow or levels.least < 0 or levels.most > white


def _measure(source: Source) -> _Levels | None:
    """A hot pixel, or one image on another scale, at most doubles the range."""
    ends, whole = [], True
    for images in source.deep():
        flat = images.reshape(len(images), -1)
        whole &= flat.dtype.kind != "f"
        if not whole and source.white == 255:
            return None
        skipped = min(math.ceil(_OUTLYING_PIXELS * flat.shape[1]), (flat.shape[1] - 1) // 2)
        places = [0, skipped, -1 - skipped, -1]
        ends.append(np.sort(flat, 1)[:, places].astype(np.float64))
    rows = np.concatenate(ends or [np.zeros((0, 4))])
    if not len(rows := rows[np.isfinite(rows).all(1)]):  # Reading names those that are not finite.
        return None
    least, most = float(rows[:, 0].min()), float(rows[:, 3].max())
    low = float(np.quantile(rows[:, 1], _OUTLYING_IMAGES, method="higher"))
    high = float(np.quantile(rows[:, 2], 1 - _OUTLYING_IMAGES, method="lower"))
    span = high - low if low < high else math.inf
    return _Levels(whole, least, most, max(least, low - span), min(most, high + span))
