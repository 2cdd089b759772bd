"""What pixel values mean: which is black and which is white."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

PixelRange = tuple[float, float]  # the values of black and white in data of over 8 bits

_SLACK = 1e-3
_FEWEST_LEVELS = 32


def to_uint8(
    pixels: np.ndarray, pixel_range: PixelRange | None = None, white: int = 255
) -> np.ndarray:
    """Pixels in 8 bits. uint8 is returned as it is.

    Args:
        pixels: Of any shape.
        pixel_range: Becomes 0..255, and values beyond it are clipped.
        white: Without a range, integers must be in 0..white and floats in 0..1.

    Raises:
        ValueError: They are not finite numbers, or do not fit.
    """
    if pixels.dtype == np.uint8:
        return pixels
    if pixels.dtype.kind not in "biuf":
        raise ValueError(f"pixels must be numbers, got {pixels.dtype}")
    if pixel_range and pixels.dtype != bool:
        if not np.isfinite(pixels).all():
            raise ValueError("pixels must be finite, got NaN or infinity")
        low, high = pixel_range
        scaled = (pixels.astype(np.float64) - low) * (255 / (high - low))
        return np.rint(scaled.clip(0, 255)).astype(np.uint8)
    whole = pixels.dtype.kind in "iu"
    _check(pixels, white if whole else 1, f"floats in 0..1 or integers in 0..{white}")
    if whole:
        return (pixels >> (white.bit_length() - 8)).astype(np.uint8)
    return np.rint(pixels * np.float32(255)).astype(np.uint8)


def to_unit_range(images: ArrayLike) -> Array:
    """Turns uint8 pixels into floats in 0..1, and leaves floats as they are."""
    images = jnp.asarray(images)
    return images.astype(jnp.float32) / 255 if images.dtype == jnp.uint8 else images


def check_unit_range(images: ArrayLike) -> None:
    """Raises ValueError for floats outside 0..1, unless they are traced and so unknown."""
    if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(images)):
        return
    x = images if isinstance(images, Array) else np.asarray(images)
    if x.size and jnp.issubdtype(x.dtype, jnp.floating):
        with jax.ensure_compile_time_eval():
            _check(x, 1, "uint8 or floats in 0..1")


def misfit(pixels: np.ndarray, pixel_range: PixelRange | None, white: int) -> str | None:
    """Why an image seems to be on another scale than the one that `to_uint8` takes, if it does."""
    if pixels.dtype.kind not in "iuf" or pixels.dtype == np.uint8:
        return None
    low, high = float(pixels.min()), float(pixels.max())
    if pixel_range is None:
        dark = pixels.dtype.kind != "f" and white > 255 and 0 < high < _FEWEST_LEVELS * 256
        return "a 16-bit image is nearly black, since the model has no pixel range" * dark or None
    black, top = pixel_range
    span, named = top - black, f"the model's pixel range of {black:g} to {top:g}"
    if pixels.dtype.kind == "f" and 0 <= low < high <= 1 and span > _FEWEST_LEVELS:
        return f"an image is in 0..1, far narrower than {named}: give its raw values, or uint8"
    if np.quantile(pixels, 0.99) > top + span:
        return f"an image is far brighter than {named}, and is clipped"
    return None


def _check(pixels: np.ndarray | Array, white: int, wanted: str) -> None:
    low, high = float(pixels.min()), float(pixels.max())
    if not -_SLACK < low <= high < white + _SLACK:
        found = "NaN" if np.isnan(low) else f"values from {low:g} to {high:g}"
        raise ValueError(f"pixels must be {wanted}, got {pixels.dtype} with {found}")
