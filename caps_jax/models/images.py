"""Brings files and arrays to a model's input: uint8 pixels `[H, W, C]` of one shape."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np
from jax import Array
from PIL import ExifTags, Image

from caps_jax.models import dicom
from caps_jax.models.pixels import PixelRange, to_uint8
from caps_jax.support.errors import RunError

Pixels = TypeVar("Pixels", np.ndarray, Array)

FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "PPM", "AVIF")
DEEP_WHITE = 2**16 - 1

_OVERSAMPLING = 4  # of a JPEG that is decoded at a reduced size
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
    """A file as uint8 RGB. The arguments are as in `to_rgb` and `decode`.

    Raises ValueError, with the path, if it is no readable image.
    """
    with opened(path) as image:
        return to_rgb(decode(image, side), pixel_range)


@contextlib.contextmanager
def opened(path: str | os.PathLike[str], mapped: bool = False) -> Iterator[Image.Image]:
    """A file whose header has been read. Any fault meanwhile is a ValueError with the path.

    `mapped` lets Pillow map it into memory, which scrambles a turned and uncompressed TIFF.
    """
    try:
        with Path(path).open("rb") as file:
            is_dicom = Path(path).suffix.lower() in dicom.SUFFIXES
            yield (
                dicom.read(file)
                if is_dicom
                else Image.open(path if mapped else file, formats=FORMATS)
            )
    except Image.UnidentifiedImageError:
        raise ValueError(f"{path} is not an image in {', '.join(FORMATS)}") from None
    except (MemoryError, RunError):
        raise
    except Exception as error:  # Pillow's plug-ins raise many types.
        raise ValueError(f"{path} cannot be read: {error}") from error


def is_deep(image: Image.Image) -> bool:
    """Whether it has more than 8 bits. Pillow keeps them only in a grey image."""
    return image.mode.startswith(("I", "F"))


def upright(image: Image.Image) -> Image.Image:
    image.load()
    turn = _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return image if turn is None else image.transpose(turn)


def upright_size(image: Image.Image) -> tuple[int, int]:
    """Its height and width."""
    if image.format not in ("JPEG", "MPO"):  # Pillow turns some others only as it loads them.
        return upright(image).size[::-1]
    turned = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    return image.size if turned else image.size[::-1]


def decode(image: Image.Image, side: int | None = None) -> np.ndarray:
    """Upright pixels: `[H, W, 1]` as they are stored if deep, and else RGB on white.

    If they will be resized to at most `side`, a far larger JPEG is decoded at a reduced size.
    """
    if side:
        image.draft(None, (_OVERSAMPLING * side,) * 2)
    image = upright(image)
    if is_deep(image):
        return np.asarray(image)[..., None]
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return np.asarray(image.convert("RGB"))


def to_rgb(decoded: np.ndarray, pixel_range: PixelRange | None) -> np.ndarray:
    """A decoded file as uint8 RGB. Without a range, deep integers span 16 bits."""
    pixels = to_uint8(decoded, pixel_range, DEEP_WHITE)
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
    """The middle `shape[:2]` of `[..., H, W, C]`."""
    top, left = ((images.shape[axis - 3] - shape[axis]) // 2 for axis in range(2))
    return images[..., top : top + shape[0], left : left + shape[1], :]
