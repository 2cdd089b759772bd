"""Reads every TIFF file, with tifffile."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tifffile
from PIL import Image
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from caps_jax.data.decoding.pixels import with_gaps

NO_VOLUMES = "volumes are not taken: save the slices as images, with the patient as their group"

_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_MAX_PIXELS = 178_956_970  # This is Pillow's limit too.
_MIN_PICTURE_SIDE = 16
# Pillow's mode for the samples of 8 bits, which has a letter for each. Any other kind is grey.
_MODES = {PHOTOMETRIC.RGB: "RGB", PHOTOMETRIC.YCBCR: "RGB", PHOTOMETRIC.PALETTE: "P"}
_MODES |= {PHOTOMETRIC.SEPARATED: "CMYK", PHOTOMETRIC.CIELAB: "LAB"}
_ALPHA = {(EXTRASAMPLE.ASSOCALPHA,): "a", (EXTRASAMPLE.UNASSALPHA,): "A"}


class Tiff(NamedTuple):
    """The one image in an open file: its series, and the axis of its bands if it has one."""

    series: Any
    axis: int | None

    @property
    def size(self) -> tuple[int, int]:
        """The height and width of the upright image."""
        height, width = (n for axis, n in enumerate(self.series.shape) if axis != self.axis)
        return (width, height) if self._orientation > 4 else (height, width)

    @property
    def bands(self) -> int:
        return 1 if self.axis is None else self.series.shape[self.axis]

    def mode(self) -> str | None:
        """Returns Pillow's mode if the file is a picture, and None if it has bands or depth."""
        page = self.series.keyframe
        mode = _MODES.get(page.photometric, "L")
        if self.series.dtype not in (np.uint8, bool) or page.samplesperpixel != self.bands:
            return None
        alpha = _ALPHA.get(page.extrasamples)
        if alpha and self.bands == len(mode) + 1 and _is_alpha(self.values()[..., -1]):
            return mode + alpha
        return mode if self.bands == len(mode) else None

    def values(self) -> np.ndarray:
        """Returns the upright values `[H, W, C]`, as they are stored."""
        return self._upright(self.series.asarray(), self.axis)

    def picture(self, mode: str) -> Image.Image:
        """Returns the stored values as a picture. Those of under 8 bits are spread over 0..255."""
        page, values = self.series.keyframe, self.values().astype(np.uint8)
        if not mode.startswith("P"):
            values *= 255 // (2**page.bitspersample - 1)
        image = Image.frombytes(mode, self.size[::-1], values.tobytes())
        if mode.startswith("P"):
            colours = page.colormap >> 8 if page.colormap.max() > 255 else page.colormap
            image.putpalette(colours.T.astype(np.uint8).tobytes())
        return image.convert(mode.upper())

    def as_seen(self, pixels: np.ndarray, with_mask: bool) -> np.ndarray:
        """Makes higher values whiter, and masks those that the file declares to be no values."""
        page = self.series.keyframe
        mask = self._gaps(pixels) if with_mask else None
        if page.photometric == PHOTOMETRIC.MINISWHITE and pixels.dtype.kind == "u":
            is_spread = pixels.dtype == np.uint8
            pixels = (255 if is_spread else 2**page.bitspersample - 1) - pixels
        return pixels if mask is None else np.ma.masked_array(pixels, mask)

    def _gaps(self, pixels: np.ndarray) -> np.ndarray | None:
        gaps = []
        if text := self.series.keyframe.tags.valueof("GDAL_NODATA"):
            gaps.append(np.ma.getmaskarray(with_gaps(pixels, float(text.replace(",", ".")))))
        for page in self.series.parent.pages:
            if page.aspage().is_mask and not page.aspage().is_reduced:
                gaps.append(self._upright(page.asarray(), None) == 0)
        return np.any([np.broadcast_to(x, pixels.shape) for x in gaps], 0) if gaps else None

    @property
    def _orientation(self) -> int:
        return int(self.series.keyframe.tags.valueof("Orientation", 1))

    def _upright(self, stored: np.ndarray, axis: int | None) -> np.ndarray:
        pixels = stored[..., None] if axis is None else np.moveaxis(stored, axis, -1)
        pixels = pixels.swapaxes(0, 1) if self._orientation > 4 else pixels
        rows, columns = (-1 if self._orientation in x else 1 for x in ((3, 4, 7, 8), (2, 3, 6, 7)))
        return pixels[::rows, ::columns]


def is_tiff(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) in _MAGIC


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Tiff]:
    """Opens a file. Raises ValueError unless it has one image, besides any previews and masks."""
    with tifffile.TiffFile(path) as file:
        series, *others = file.series
        tiff = Tiff(series, _axis_of_bands(series))
        is_stack = any(x.shape == series.shape and not x.keyframe.is_mask for x in others)
        if is_stack or len(series.shape) != (2 if tiff.axis is None else 3):
            raise ValueError(
                f"it has {len(file.pages)} pages, and {NO_VOLUMES}. If they are bands, save them "
                'as the samples of one page, as tifffile does with planarconfig="separate"'
            )
        if tiff.size[0] * tiff.size[1] > _MAX_PIXELS:
            raise ValueError(f"it has over {_MAX_PIXELS:,} pixels, which is the limit")
        yield tiff


def _axis_of_bands(series: Any) -> int | None:
    if len(series.shape) != 3:
        return None
    if named := [n for n, name in enumerate(series.axes) if name in "SC"]:
        return named[0]
    if 1 in series.shape:
        return series.shape.index(1)
    # Given an array [H, W, C] and no more, tifffile writes each row as a page. A stack of
    # slices [Z, H, W] looks the same, but has no narrow last axis, and is not square in Z and H.
    height, width, last = series.shape
    is_narrow = last < min(_MIN_PICTURE_SIDE, height, width) or height == width != last
    return 2 if series.kind == "shaped" and is_narrow else None


def _is_alpha(band: np.ndarray) -> bool:
    """Writers mark a further band as alpha. True alpha is mostly opaque where it is not clear.

    So is one value all over. A band that is mostly 0, as in fluorescence, is neither.
    """
    counts = np.bincount(band.ravel(), minlength=256)
    return bool(counts[-1] > counts[1:].sum() / 2 or counts[1:].max() == counts.sum())
