"""Reads the headers of image files, decodes them, and resizes them to uint8 `[H, W, C]`."""

import contextlib
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
from jax import Array
from PIL import ExifTags, Image, TiffImagePlugin

from caps_jax.data import dicom
from caps_jax.data.pixels import PixelRange, to_uint8
from caps_jax.support.errors import RunError

Pixels = TypeVar("Pixels", np.ndarray, Array)

FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "PPM", "AVIF")
VOLUME_SUFFIXES = (".nii", ".nii.gz", ".nrrd", ".mha", ".mhd", ".mgz")
NO_VOLUMES = "volumes are not taken: save the slices as images, with the patient as their group"
DIM = (
    "has bands that fill only a part of their 16 bits, of which the top 8 would be read: spread "
    "the values over the whole range, or give the images as an .npz"
)
MAX_16_BIT = 2**16 - 1

_MIN_TOP_BYTE = 64  # Below this, a colour file with 16 bits holds 14 or fewer.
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
    """How a run turns files into pixels of 8 bits.

    Attributes:
        pixel_range: The raw values of black and white in images of over 8 bits, if they have any.
        jpeg_draft: Whether a large JPEG is decoded at a reduced size, which is faster.
        dicom_scaled: Whether DICOM files are on the scale that each declares, or in their units.
    """

    pixel_range: PixelRange | None = None
    jpeg_draft: bool = True
    dicom_scaled: bool = True

    def raw(self, path: Path, side: int | None = None) -> np.ndarray:
        """Returns a file's pixels as `decode` does, or raises a ValueError that names the file."""
        if dicom.is_dicom(path):
            with naming_errors(path):
                return dicom.decode(path, self.dicom_scaled)
        with opened(path) as image:
            return decode(image, side if self.jpeg_draft else None)

    def to_8_bits(self, raw: np.ndarray) -> np.ndarray:
        """Scales the output of `raw`. Without a pixel range, wide integers span 16 bits."""
        return to_uint8(raw, self.pixel_range, MAX_16_BIT)

    def read(self, path: str | os.PathLike[str], side: int | None = None) -> np.ndarray:
        """Returns a file as uint8 RGB."""
        with naming_errors(path):
            pixels = self.to_8_bits(self.raw(Path(path), side))
        return conform(pixels, (*pixels.shape[:2], 3))


class Header(NamedTuple):
    """What is known of an image file before it is read.

    Attributes:
        size: The height and width of the upright image.
        loss: What decoding would drop, if the file is more than a plain picture.
        ids: The PatientID and the StudyInstanceUID of a DICOM file, where it has them.
    """

    size: tuple[int, int]
    is_over_8_bits: bool
    loss: str | None
    ids: tuple[str, ...] = ("", "")


def read_header(path: Path) -> Header:
    """Raises a ValueError that names the file, if it is no readable image."""
    if dicom.is_dicom(path):
        with naming_errors(path):
            tags = dicom.read_tags(path)
            frames = int(tags.get("NumberOfFrames") or 1)
            ids = tuple(str(tags.get(x) or "").strip() for x in ("PatientID", "StudyInstanceUID"))
            loss = f"has {frames} frames, and {NO_VOLUMES}" if frames > 1 else None
            return Header((tags.Rows, tags.Columns), tags.SamplesPerPixel == 1, loss, ids)
    with opened(path) as image:
        return Header(_upright_size(image), is_over_8_bits(image), _loss(image))


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Image.Image]:
    """Opens a file with Pillow. Any error within the block becomes a ValueError that names it."""
    # Given a path, Pillow maps the file into memory, which scrambles a rotated raw TIFF.
    with naming_errors(path), path.open("rb") as file:
        yield Image.open(file, formats=FORMATS)


def allowing_large_images() -> contextlib.AbstractContextManager[object]:
    """Pillow warns at half of its limit on pixels. Only the main thread may enter this."""
    return warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning)


def is_over_8_bits(image: Image.Image) -> bool:
    """Returns whether the pixels have over 8 bits, which Pillow keeps only in grey images."""
    return image.mode.startswith(("I", "F"))


def upright(image: Image.Image) -> Image.Image:
    """Loads an image, and rotates or mirrors it as its EXIF orientation says."""
    image.load()
    turn = _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return image if turn is None else image.transpose(turn)


def decode(image: Image.Image, side: int | None = None) -> np.ndarray:
    """Returns upright pixels: grey values `[H, W, 1]` at their own depth, or else RGB on white.

    If they will be resized to at most `side`, a far larger JPEG is decoded at a reduced size.
    """
    if side:
        image.draft(None, (_OVERSAMPLING * side,) * 2)
    image = upright(image)
    if is_over_8_bits(image) or (image.mode == "L" and not image.has_transparency_data):
        return np.asarray(image)[..., None]
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def conform(pixels: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Stretches `[H, W, C]` to a shape, and converts between grey and colour."""
    height, width, channels = shape
    if pixels.shape[:2] != (height, width):
        planes = (Image.fromarray(plane) for plane in np.moveaxis(pixels, -1, 0))
        resized = (plane.resize((width, height), Image.Resampling.BICUBIC) for plane in planes)
        pixels = np.dstack([np.asarray(plane) for plane in resized])
    if (pixels.shape[2], channels) == (1, 3):
        return pixels.repeat(3, 2)
    if (pixels.shape[2], channels) == (3, 1):
        return np.asarray(Image.fromarray(pixels).convert("L"))[..., None]
    if pixels.shape[2] != channels:
        raise ValueError(f"the model takes {channels} channels, and this has {pixels.shape[2]}")
    return pixels


def centre_crop(images: Pixels, shape: Sequence[int]) -> Pixels:
    """Crops `[..., H, W, C]` to the height and width of `shape`, around the centre."""
    top, left = ((images.shape[axis - 3] - shape[axis]) // 2 for axis in range(2))
    return images[..., top : top + shape[0], left : left + shape[1], :]


def _upright_size(image: Image.Image) -> tuple[int, int]:
    """Pillow gives a TIFF's size upright already. A PNG's `getexif` would decode the pixels."""
    orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    is_turned = image.format != "TIFF" and orientation in (5, 6, 7, 8)
    return image.size if is_turned else image.size[::-1]


def _loss(image: Image.Image) -> str | None:
    """Returns what `decode` would drop: bands, depth, or the slices of a stack."""
    bands, is_deep = len(image.getbands()), ";16" in str(getattr(image, "tile", ""))
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        bands = image.tag_v2.get(TiffImagePlugin.SAMPLESPERPIXEL, 1)
        is_deep = max(image.tag_v2.get(TiffImagePlugin.BITSPERSAMPLE, [1])) > 8
        if bands > len(image.getbands()) or _has_band_as_alpha(image):
            return _too_many(bands)
        if pages := _further_slices(image):
            return f"has {1 + pages} pages, and {NO_VOLUMES}"
    is_dim = is_deep and bands > 1 and np.quantile(decode(image), 0.99) < _MIN_TOP_BYTE
    return DIM if is_dim else None


def _has_band_as_alpha(image: Image.Image) -> bool:
    """Writers mark a fourth band as alpha. True alpha is mostly clear, opaque or of one value."""
    if "A" not in image.getbands():
        return False
    counts = image.getchannel("A").histogram()
    return counts[0] + counts[-1] + max(counts[1:-1]) < sum(counts) / 2


def _further_slices(image: TiffImagePlugin.TiffImageFile) -> int:
    """Counts a TIFF's other pages, unless they are smaller, as previews are."""
    size, pages = image.size, image.n_frames - 1
    image.seek(min(1, pages))
    is_stack = image.size == size
    image.seek(0)
    return pages if is_stack else 0


def _too_many(bands: int) -> str:
    return f"has {bands} bands, and files are read only as grey or RGB: give the images as an .npz"


def _why_unidentified(path: Path) -> str:
    if path.name.lower().endswith(VOLUME_SUFFIXES):
        return f"is a volume, and {NO_VOLUMES}"
    with path.open("rb") as file, contextlib.suppress(Exception):  # It need not be a TIFF.
        start = file.read(16)
        tags = TiffImagePlugin.ImageFileDirectory_v2(start if start[2] == 43 else start[:8])
        file.seek(tags.next)
        tags.load(file)
        if (bands := tags[TiffImagePlugin.SAMPLESPERPIXEL]) == 3:
            return "has colour of a type that is not read, such as floats: save it with 8 bits"
        if bands > 1:
            return _too_many(bands)
    return f"is not an image in {', '.join(FORMATS)}"


class _Unreadable(ValueError):
    """Its message names the file."""


@contextlib.contextmanager
def naming_errors(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except Image.UnidentifiedImageError:
        raise _Unreadable(f"{path} {_why_unidentified(Path(path))}") from None
    except (MemoryError, RunError, _Unreadable):
        raise
    except Exception as error:  # Pillow's plug-ins and pydicom raise many types.
        raise _Unreadable(f"{path} cannot be read: {error}") from error
