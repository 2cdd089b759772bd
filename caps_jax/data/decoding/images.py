"""Reads the headers of image files, decodes them, and resizes them as `[H, W, C]`."""

import contextlib
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
from jax import Array
from PIL import ExifTags, Image

from caps_jax.data.decoding import dicom, series, tiff
from caps_jax.data.decoding.pixels import (
    EIGHT_BITS,
    PixelRange,
    as_picture,
    is_8_bit_picture,
    to_float,
    to_uint8,
    with_gaps,
)
from caps_jax.data.decoding.tiff import NO_VOLUMES
from caps_jax.data.kind import Kind
from caps_jax.support.errors import RunError

Pixels = TypeVar("Pixels", np.ndarray, Array)

FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "PPM", "AVIF")
_VOLUME_SUFFIXES = (".nii", ".nii.gz", ".nrrd", ".mha", ".mhd", ".mgz")
DIM = (
    "has bands that fill only a part of their 16 bits, of which the top 8 would be read: spread "
    "the values over the whole range, or train on TIFF files, which keep their depth"
)
MAX_16_BIT = 2**16 - 1

_NEARLY_WHITE = 224
_CLIPPING, _MANY_CLIPPED = 0.05, 0.1  # These are shares of the range, and of an image's values.
_MIN_TOP_BYTE = 64  # Below this, a colour file with 16 bits holds 14 or fewer.
_LUMA = np.array([[0.299], [0.587], [0.114]], np.float32)  # as in Pillow
_OVERSAMPLING = 4  # A JPEG is decoded at no less than this many times the size that is needed.
# ImageOps.exif_transpose also writes the EXIF again, which fails on a tag of an unusual type.
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class Decoding(NamedTuple):
    """How a run turns files and arrays into examples.

    Attributes:
        pixel_range: The raw values that become 0 and 1, unless the type implies them. For series
            they are each channel's mean, and that plus its standard deviation.
        is_window: Whether the user gave that range, and so means it to clip.
        nodata: The raw value that means "no value", as NaN does. Such pixels become black.
        reads_gaps: Whether a file's own marks for that count, and white on transparency is seen.
        jpeg_draft: Whether a large JPEG is decoded at a reduced size, which is faster.
        dicom_scaled: Whether DICOM files are on the scale that each declares, or in their units.
    """

    kind: Kind = Kind.PICTURE
    pixel_range: PixelRange | None = None
    is_window: bool = False
    nodata: float | None = None
    reads_gaps: bool = True
    jpeg_draft: bool = True
    dicom_scaled: bool = True

    def raw(self, path: Path, side: int | None = None) -> np.ndarray:
        """Returns a file's pixels as `decode` does, or raises a ValueError that names the file."""
        with naming_errors(path):
            if dicom.is_dicom(path):
                return dicom.decode(path, self.dicom_scaled)
            if tiff.is_tiff(path):
                with tiff.opened(path) as file:
                    mode = file.mode()
                    pixels = self.decode(file.picture(mode)) if mode else file.values()
                    return file.as_seen(pixels, self.reads_gaps)
        with opened(path) as image:
            return self.decode(image, side if self.jpeg_draft else None)

    def decode(self, image: Image.Image, side: int | None = None) -> np.ndarray:
        """Returns upright pixels: grey values `[H, W, 1]` at their own depth, or else RGB.

        What is transparent becomes white, unless all else is. If the pixels will be resized to at
        most `side`, a far larger JPEG is decoded at a reduced size.
        """
        if side:
            image.draft(None, (_OVERSAMPLING * side,) * 2)
        image = upright(image)
        if is_over_8_bits(image) or (image.mode == "L" and not image.has_transparency_data):
            return np.asarray(image)[..., None]
        if not image.has_transparency_data:
            return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
        on_white = _against("white", image)
        if not self.reads_gaps or on_white.min() < _NEARLY_WHITE:
            return on_white
        on_black = _against("black", image)
        return on_black if on_black.any() else on_white

    def scaled(self, raw: np.ndarray, white: int = MAX_16_BIT) -> np.ndarray:
        """Scales raw values. Without a pixel range, integers other than uint8 end at `white`."""
        masked = self._with_gaps(raw)
        if self.kind is Kind.SERIES:
            return series.scaled(masked, self.pixel_range or (0, 1))
        pixels = masked.filled(0)
        if pixels.dtype.kind == "f" and np.isinf(pixels).any():
            raise ValueError("pixels must be finite, or NaN where there is no value")
        if self.kind.dtype != np.uint8:
            scaled = to_float(pixels, self.pixel_range, white)
        else:  # Among pictures, colour of 16 bits is cut to 8, as Pillow does with a PNG.
            is_deep_colour = raw.dtype == np.uint16 and raw.shape[-1] > 1 and white == MAX_16_BIT
            is_cut = is_deep_colour and self.pixel_range != EIGHT_BITS
            scaled = to_uint8(pixels, None if is_cut else self.pixel_range, white)
        return scaled * ~masked.mask if masked.mask.any() else scaled

    def clips(self, raw: np.ndarray, white: int = MAX_16_BIT) -> np.ndarray:
        """Returns which of some raw images `[N, H, W, C]` would be cut off or blank if `scaled`."""
        raw = self._with_gaps(raw)
        if is_8_bit_picture(raw.dtype, raw.shape[-1]) or raw.dtype == bool:
            return np.zeros(len(raw), bool)
        values = raw.reshape(len(raw), -1, raw.shape[-1]).astype(np.float64)
        low, high = np.array(self.pixel_range or (0, 1 if raw.dtype.kind == "f" else white))
        lowest, highest, margin = values.min(1), values.max(1), _CLIPPING * (high - low)
        is_blank = (highest <= low) | (lowest >= high)
        if self.kind.dtype == np.uint8:
            is_blank |= highest - lowest < (high - low) / 256
        beyond = ((values < low - margin) | (values > high + margin)).mean(1)
        is_cut_off = (beyond > _MANY_CLIPPED).any(1) & (not self.is_window)
        return np.ma.filled((is_blank & (lowest < highest)).all(1) | is_cut_off, False)

    def _with_gaps(self, raw: np.ndarray) -> np.ma.MaskedArray:
        masked = with_gaps(raw, self.nodata)
        may_be_picture = self.kind.dtype == np.uint8 and not self.pixel_range
        return as_picture(masked) if may_be_picture else masked

    def read(self, path: str | os.PathLike[str], side: int | None = None) -> np.ndarray:
        """Returns a file's scaled pixels. A grey file gets three channels."""
        with naming_errors(path):
            pixels = self.scaled(self.raw(Path(path), side))
        return pixels.repeat(3, 2) if pixels.shape[2] == 1 else pixels


class Header(NamedTuple):
    """What is known of an image file before it is read.

    Attributes:
        size: The height and width of the upright image.
        is_deep: Whether it has over 8 bits, or over three bands.
        loss: What decoding would drop, if the file is more than a plain picture.
        ids: The PatientID and the StudyInstanceUID of a DICOM file, where it has them.
        units: The unit of a PET file's values.
        bands: Its channels. A grey picture counts as three, since it may stand among colour ones.
    """

    size: tuple[int, int]
    is_deep: bool
    loss: str | None
    ids: tuple[str, ...] = ("", "")
    units: str = ""
    bands: int = 3


def read_header(path: Path) -> Header:
    """Raises a ValueError that names the file, if it is no readable image."""
    with naming_errors(path):
        if dicom.is_dicom(path):
            tags = dicom.read_tags(path)
            frames = int(tags.get("NumberOfFrames") or 1)
            ids = tuple(str(tags.get(x) or "").strip() for x in ("PatientID", "StudyInstanceUID"))
            loss = f"has {frames} frames, and {NO_VOLUMES}" if frames > 1 else None
            size, units = (tags.Rows, tags.Columns), str(tags.get("Units") or "")
            return Header(size, tags.SamplesPerPixel == 1, loss, ids, units)
        if tiff.is_tiff(path):
            with tiff.opened(path) as file:
                if file.mode():
                    return Header(file.size, False, None)
                is_deep = not is_8_bit_picture(file.series.dtype, file.bands)
                return Header(file.size, is_deep, None, bands=file.bands if file.bands > 1 else 3)
    with opened(path) as image:
        # A PNG's own `getexif` would decode the pixels.
        is_turned = Image.Image.getexif(image).get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        size = image.size if is_turned else image.size[::-1]
        return Header(size, is_over_8_bits(image), _loss(image))


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Image.Image]:
    """Opens a file with Pillow. Any error within the block becomes a ValueError that names it."""
    with naming_errors(path), path.open("rb") as file:
        yield Image.open(file, formats=FORMATS)


def allowing_large_images() -> contextlib.AbstractContextManager[object]:
    """Pillow warns at half of its limit on pixels. Only the main thread may enter this."""
    return warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning)


def is_volume(path: Path) -> bool:
    return path.name.lower().endswith(_VOLUME_SUFFIXES)


def is_over_8_bits(image: Image.Image) -> bool:
    """Returns whether the pixels have over 8 bits, which Pillow keeps only in grey images."""
    return image.mode.startswith(("I", "F"))


def is_dim(raw: np.ndarray) -> bool:
    """Returns whether colour of 16 bits would lose most of its levels as 8 bits."""
    is_deep_colour = raw.dtype == np.uint16 and raw.shape[2] == 3
    return is_deep_colour and bool(np.quantile(raw, 0.99) < 256 * _MIN_TOP_BYTE)


def upright(image: Image.Image) -> Image.Image:
    """Loads an image, and rotates or mirrors it as its EXIF orientation says."""
    image.load()
    turn = _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return image if turn is None else image.transpose(turn)


def _against(colour: str, image: Image.Image) -> np.ndarray:
    backdrop = Image.new("RGBA", image.size, colour)
    return np.asarray(Image.alpha_composite(backdrop, image.convert("RGBA")).convert("RGB"))


def conform(pixels: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Stretches `[H, W, C]` to a shape, and converts between grey and colour. It pads a series."""
    if len(shape) == 2:
        return series.with_length(pixels, tuple(shape))
    height, width, channels = shape
    if pixels.shape[:2] != (height, width):
        planes = (Image.fromarray(plane) for plane in np.moveaxis(pixels, -1, 0))
        resized = (plane.resize((width, height), Image.Resampling.BICUBIC) for plane in planes)
        pixels = np.dstack([np.asarray(plane) for plane in resized])
        pixels = pixels if pixels.dtype == np.uint8 else pixels.clip(0, 1)
    if (pixels.shape[2], channels) == (1, 3):
        return pixels.repeat(3, 2)
    if (pixels.shape[2], channels) == (3, 1) and pixels.dtype != np.uint8:
        return pixels[..., 1:2] + (pixels - pixels[..., 1:2]) @ _LUMA  # A grey stays exact.
    if (pixels.shape[2], channels) == (3, 1):
        return np.asarray(Image.fromarray(pixels).convert("L"))[..., None]
    if pixels.shape[2] != channels:
        raise ValueError(f"the model takes {channels} channels, and this has {pixels.shape[2]}")
    return pixels


def centre_crop(images: Pixels, shape: Sequence[int]) -> Pixels:
    """Crops `[..., H, W, C]` to the height and width of `shape`, around the centre. Series stay."""
    if len(shape) == 2:
        return images
    top, left = ((images.shape[axis - 3] - shape[axis]) // 2 for axis in range(2))
    return images[..., top : top + shape[0], left : left + shape[1], :]


def _loss(image: Image.Image) -> str | None:
    """Returns what `decode` would drop. The further frames of a camera's JPEG are previews."""
    if getattr(image, "is_animated", False) and image.format != "MPO":
        return "is an animation: save the frame that you mean"
    is_deep_colour = ";16" in str(getattr(image, "tile", "")) and len(image.getbands()) > 1
    is_dark = is_deep_colour and np.quantile(Decoding().decode(image), 0.99) < _MIN_TOP_BYTE
    return DIM if is_dark else None


class _Unreadable(ValueError):
    """Its message names the file."""


@contextlib.contextmanager
def naming_errors(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except Image.UnidentifiedImageError:
        if is_volume(Path(path)):
            raise _Unreadable(f"{path} is a volume, and {NO_VOLUMES}") from None
        raise _Unreadable(f"{path} is not an image in {', '.join(FORMATS)}") from None
    except (MemoryError, RunError, _Unreadable):
        raise
    except Exception as error:  # Pillow's plug-ins and pydicom raise many types.
        raise _Unreadable(f"{path} cannot be read: {error}") from error
