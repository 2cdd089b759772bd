"""Brings files and arrays to a model's input: uint8 pixels `[H, W, C]` of one shape."""

import os
from collections.abc import Sequence
from typing import TypeVar

import numpy as np
from jax import Array
from PIL import Image, ImageOps

Pixels = TypeVar("Pixels", np.ndarray, Array)

_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "PPM", "AVIF")


def read(path: str | os.PathLike[str]) -> np.ndarray:
    """A file's upright RGB pixels, with white behind any transparency.

    Raises ValueError, with the path, if it is no readable image.
    """
    try:
        with Image.open(path, formats=_FORMATS) as opened:
            image = ImageOps.exif_transpose(opened)
        if image.mode.startswith("I;16"):  # Pillow's own conversion would clip it to white.
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.mode in ("I", "F"):
            raise ValueError("its 32-bit pixels have no fixed range; save it with 8 or 16 bits")
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return np.asarray(image.convert("RGB"))
    except Image.UnidentifiedImageError:
        raise ValueError(f"{path} is not an image in {', '.join(_FORMATS)}") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"{path} cannot be read: {error}") from error


def to_uint8(pixels: np.ndarray) -> np.ndarray:
    """Takes integers in 0..255, or floats in 0..1. Raises ValueError for anything else."""
    if pixels.dtype == np.uint8:
        return pixels
    if pixels.dtype.kind not in "biuf":
        raise ValueError(f"pixels must be numbers, got {pixels.dtype}")
    white = 255 if pixels.dtype.kind in "iu" else 1
    low, high = float(pixels.min()), float(pixels.max())
    if not -1e-3 < low <= high < white + 1e-3:
        found = "NaN" if np.isnan(low) else f"values from {low:g} to {high:g}"
        raise ValueError(
            f"pixels must be floats in 0..1 or integers in 0..255, got {pixels.dtype} with {found}"
        )
    return np.rint(pixels * np.float32(255 / white)).astype(np.uint8)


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
