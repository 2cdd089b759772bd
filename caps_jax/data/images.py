"""Decodes image files, including DICOM, and resizes them to uint8 pixels `[H, W, C]`."""

import contextlib
import importlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy as np
from jax import Array
from PIL import ExifTags, Image

from caps_jax.data.pixels import PixelRange, to_uint8
from caps_jax.support.errors import RunError

Pixels = TypeVar("Pixels", np.ndarray, Array)

FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "PPM", "AVIF")
DICOM_SUFFIXES = {".dcm", ".dicom", ".ima"}
MAX_16_BIT = 2**16 - 1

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


def read(
    path: str | os.PathLike[str], pixel_range: PixelRange | None = None, side: int | None = None
) -> np.ndarray:
    """Reads a file as uint8 RGB. The arguments are as in `to_rgb` and `decode`.

    Raises ValueError, with the path, if it is no readable image.
    """
    with opened(path) as image:
        return to_rgb(decode(image, side), pixel_range)


@contextlib.contextmanager
def opened(path: str | os.PathLike[str]) -> Iterator[Image.Image]:
    """Opens an image file. Any error within the block becomes a ValueError that names the path."""
    try:
        # Given a path, Pillow maps the file into memory, which scrambles a rotated raw TIFF.
        with Path(path).open("rb") as file:
            is_dicom = Path(path).suffix.lower() in DICOM_SUFFIXES
            yield _open_dicom(file) if is_dicom else Image.open(file, formats=FORMATS)
    except Image.UnidentifiedImageError:
        raise ValueError(f"{path} is not an image in {', '.join(FORMATS)}") from None
    except (MemoryError, RunError):
        raise
    except Exception as error:  # Pillow's plug-ins raise many types.
        raise ValueError(f"{path} cannot be read: {error}") from error


def is_over_8_bits(image: Image.Image) -> bool:
    """Returns whether the pixels have over 8 bits, which Pillow keeps only in grey images."""
    return image.mode.startswith(("I", "F"))


def upright(image: Image.Image) -> Image.Image:
    """Loads an image, and rotates or mirrors it as its EXIF orientation says."""
    image.load()
    turn = _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return image if turn is None else image.transpose(turn)


def upright_size(image: Image.Image) -> tuple[int, int]:
    """Returns the height and width of the upright image, without decoding a JPEG."""
    if image.format not in ("JPEG", "MPO"):  # Pillow turns some others only as it loads them.
        return upright(image).size[::-1]
    turned = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    return image.size if turned else image.size[::-1]


def decode(image: Image.Image, side: int | None = None) -> np.ndarray:
    """Returns upright pixels: raw values `[H, W, 1]` if over 8 bits, or else RGB on white.

    If they will be resized to at most `side`, a far larger JPEG is decoded at a reduced size.
    """
    if side:
        image.draft(None, (_OVERSAMPLING * side,) * 2)
    image = upright(image)
    if is_over_8_bits(image):
        return np.asarray(image)[..., None]
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return np.asarray(image.convert("RGB"))


def to_rgb(decoded: np.ndarray, pixel_range: PixelRange | None) -> np.ndarray:
    """Converts `decode`'s output to uint8 RGB. Without a range, wide integers span 16 bits."""
    pixels = to_uint8(decoded, pixel_range, MAX_16_BIT)
    return pixels if pixels.shape[2] == 3 else pixels.repeat(3, 2)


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


def _open_dicom(file: IO[bytes]) -> Image.Image:
    """Returns a DICOM file's first frame. Grey values are in its units, such as Hounsfield's."""
    try:
        pydicom = importlib.import_module("pydicom")
    except ImportError as error:
        raise RunError('DICOM files need the "dicom" extra: pip install -e ".[dicom]"') from error
    header = pydicom.dcmread(file)
    image = Image.fromarray(_dicom_pixels(header, pydicom))
    image.is_animated = int(header.get("NumberOfFrames") or 1) > 1  # type: ignore[attr-defined]
    return image


def _dicom_pixels(header: Any, pydicom: Any) -> np.ndarray:
    stored, kind = pydicom.pixels.pixel_array(header, index=0), header.PhotometricInterpretation
    if kind == "PALETTE COLOR":
        colours = pydicom.pixels.apply_color_lut(stored, header)
        return (colours >> 8 * (colours.itemsize - 1)).astype(np.uint8)
    if stored.ndim == 3:
        return (stored >> max(0, header.BitsStored - 8)).astype(np.uint8)
    if kind == "MONOCHROME1":  # Its lowest value is white.
        top = -1 if header.PixelRepresentation else 2**header.BitsStored - 1
        stored = (top - stored.astype(np.int64)).astype(stored.dtype)
    values = pydicom.pixels.apply_modality_lut(stored, header)
    if stored.dtype == np.uint8 and np.array_equal(values, stored):
        return stored
    return values.astype(np.int32 if (values % 1 == 0).all() else np.float32)
