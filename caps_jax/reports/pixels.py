"""Arrays as pictures."""

import io
import math

import numpy as np
from jax.typing import ArrayLike
from matplotlib.figure import Figure
from PIL import Image


def to_picture(pixels: ArrayLike, side: int | None = None) -> Image.Image:
    """`[H, W, C]`, as uint8 or in 0..1, with its longer side brought to `side`.

    Three channels are shown as colour; of any other count, the first is shown as grey.
    """
    x = np.asarray(pixels)
    if x.dtype != np.uint8:
        x = np.rint(x.astype(np.float32) * 255).astype(np.uint8)
    image = Image.fromarray(x if x.shape[-1] == 3 else x[..., 0])
    scale = (side or max(image.size)) / max(image.size)
    size = (math.ceil(image.width * scale), math.ceil(image.height * scale))
    return image.resize(size, Image.Resampling.NEAREST if scale >= 1 else Image.Resampling.BOX)


def figure_to_picture(figure: Figure) -> Image.Image:
    file = io.BytesIO()
    figure.savefig(file, dpi=130)
    return Image.open(file)
