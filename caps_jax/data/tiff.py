"""Reads the TIFF files that Pillow cannot read whole: those with many bands, or deep colour."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tifffile
from PIL import Image

NO_VOLUMES = "volumes are not taken: save the slices as images, with the patient as their group"

_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_MAX_PIXELS = 178_956_970  # This is Pillow's limit too.
_MIN_PICTURE_SIDE = 16
_COLOURS = {tifffile.PHOTOMETRIC[name]: 3 for name in ("RGB", "YCBCR", "CIELAB")}
_COLOURS[tifffile.PHOTOMETRIC.SEPARATED] = 4
_ALPHA = {tifffile.EXTRASAMPLE.ASSOCALPHA, tifffile.EXTRASAMPLE.UNASSALPHA}


class Bands(NamedTuple):
    """The upright `shape` (H, W, C) of a file of bands, its type, and its axis of bands."""

    shape: tuple[int, ...]
    dtype: np.dtype
    axis: int


def bands_of(path: Path) -> Bands | None:
    """Describes a file of bands. It returns None for a plain picture, a volume, or no TIFF."""
    with path.open("rb") as file:
        if file.read(4) not in _MAGIC:
            return None
    with tifffile.TiffFile(path) as file:
        series, *others = file.series
        axis = _axis_of_bands(series)
        if len(series.shape) > 3 or (
            axis is not None and others and others[0].shape == series.shape
        ):
            raise ValueError(f"it has several pages, and {NO_VOLUMES}")
        if axis is None:
            return None
        sides = [n for k, n in enumerate(series.shape) if k != axis]
        if sides[0] * sides[1] > _MAX_PIXELS:
            raise ValueError(f"it has over {_MAX_PIXELS:,} pixels, which is the limit")
        if _is_picture(series, axis):
            return None
        sides = sides[::-1] if _orientation(series) > 4 else sides
        return Bands((*sides, series.shape[axis]), series.dtype, axis)


def read(path: Path, bands: Bands) -> np.ndarray:
    """Returns the upright values `[H, W, C]`."""
    with tifffile.TiffFile(path) as file:
        series = file.series[0]
        if series.keyframe.compression not in tifffile.TIFF.DECOMPRESSORS:
            raise ValueError('its compression needs the "tiff" extra: pip install -e ".[tiff]"')
        pixels, orientation = np.moveaxis(series.asarray(), bands.axis, -1), _orientation(series)
    pixels = pixels.swapaxes(0, 1) if orientation > 4 else pixels
    rows, columns = (-1 if orientation in x else 1 for x in ((3, 4, 7, 8), (2, 3, 6, 7)))
    return pixels[::rows, ::columns]


def _axis_of_bands(series: Any) -> int | None:
    if len(series.shape) != 3:
        return None
    if named := [n for n, name in enumerate(series.axes) if name in "SC"]:
        return named[0]
    # Given an array [H, W, C] and no more, tifffile writes each row as a page. A stack of
    # slices [Z, H, W] looks the same, but has no narrow last axis, and is not square in Z and H.
    height, width, last = series.shape
    is_narrow = last < min(_MIN_PICTURE_SIDE, height, width) or height == width != last
    return 2 if series.kind == "shaped" and is_narrow else None


def _is_picture(series: Any, axis: int) -> bool:
    """Returns whether the samples are those of an 8-bit picture, with any true transparency."""
    page, count = series.keyframe, series.shape[axis]
    if page.samplesperpixel != count or series.dtype != np.uint8:
        return False
    colours = _COLOURS.get(page.photometric, 1)
    if count == colours + 1 and _ALPHA.intersection(page.extrasamples):
        return _has_true_alpha(series.parent.filehandle.path)
    return count == colours


def _has_true_alpha(path: str) -> bool:
    """Writers mark a further band as alpha. True alpha is mostly opaque where it is not clear.

    So is one value all over. A band that is mostly 0, as in fluorescence, is neither.
    """
    with Image.open(path) as image:
        counts = image.getchannel("A").histogram()
    return counts[-1] > sum(counts[1:]) / 2 or max(counts[1:]) == sum(counts)


def _orientation(series: Any) -> int:
    return int(series.keyframe.tags.valueof("Orientation", 1))
