"""Which regions of an image routed to which class."""

import matplotlib
import numpy as np
from PIL import Image

from caps_jax.reports.pixels import to_picture


def favour(primary: np.ndarray, couplings: np.ndarray) -> np.ndarray:
    """How much more than its even share each class got from each place: `[iters, H, W, J]`.

    A child counts by its length, `primary [H, W, T]`, since a short one sends next to nothing.
    The unit is the even share of the most active place.
    """
    extra = couplings / couplings[0] - 1
    sent = np.einsum("hwt,rhwtj->rhwj", primary, extra)
    return sent / (primary.sum(-1).max() or 1)


def overlay(image: np.ndarray, values: np.ndarray, side: int) -> Image.Image:
    """`values [H, W]` in -1..1, as blue to red, stretched over a faint copy of the image."""
    return tinted(to_picture(image, side), values, Image.Resampling.NEAREST)


def tinted(image: Image.Image, values: np.ndarray, resampling: Image.Resampling) -> Image.Image:
    colours = matplotlib.colormaps["bwr"]((values + 1) / 2, bytes=True)[..., :3]
    cells = Image.fromarray(colours).resize(image.size, resampling)
    return Image.blend(image.convert("L").convert("RGB"), cells, 0.65)
