"""Converts arrays and Matplotlib figures to Pillow images."""

import contextlib
import io
import math
import threading
from collections.abc import Iterator
from pathlib import Path

import matplotlib.style
import numpy as np
from jax.typing import ArrayLike
from matplotlib import font_manager
from matplotlib.figure import Figure
from PIL import Image

from caps_jax.support.writing import replacing, write_png

_PLOT_HEIGHT, _MAX_PLOT_WIDTH, _MAX_LINES = 128, 320, 10

_lock = threading.Lock()  # Matplotlib is not thread-safe, and a sweep has many threads.


@contextlib.contextmanager
def drawing() -> Iterator[None]:
    """Lets one thread draw, in Matplotlib's default style, whatever the user's own plots have."""
    with _lock, matplotlib.style.context("default"):
        yield


def to_picture(pixels: ArrayLike, side: int | None = None) -> Image.Image:
    """Converts `[H, W, C]`, uint8 or in 0..1, to an image whose longer side is `side`.

    Three channels are shown as colour. Of two the first is shown as grey, and of more their mean.
    A series `[L, C]` is drawn as lines.
    """
    x = np.asarray(pixels)
    if x.ndim == 2:
        return _as_lines(x, 2 * (side or _PLOT_HEIGHT))
    if x.shape[2] > 3:
        x = x.mean(2, keepdims=True).astype(x.dtype)
    if x.dtype != np.uint8:
        x = np.rint(x.astype(np.float32).clip(0, 1) * 255).astype(np.uint8)
    image = Image.fromarray(x if x.shape[-1] == 3 else x[..., 0])
    scale = (side or max(image.size)) / max(image.size)
    size = (math.ceil(image.width * scale), math.ceil(image.height * scale))
    return image.resize(size, Image.Resampling.NEAREST if scale >= 1 else Image.Resampling.BOX)


def _as_lines(series: np.ndarray, width: int) -> Image.Image:
    """Plots the first few channels. Padding is left blank."""
    width = min(width, _MAX_PLOT_WIDTH)
    figure = Figure(figsize=(width / 100, width / 200), dpi=100)
    axes = figure.add_axes((0.01, 0.02, 0.98, 0.96), xticks=[], yticks=[])
    axes.plot(series[:, :_MAX_LINES], linewidth=1)
    axes.set_xlim(0, max(1, len(series) - 1))
    return figure_to_picture(figure, dpi=100)


def figure_to_picture(figure: Figure, dpi: int = 130) -> Image.Image:
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=dpi, pil_kwargs={"compress_level": 0})
    return Image.open(file).convert("RGB")


def save_figure(figure: Figure, path: Path) -> Image.Image:
    """Writes a plot as a PNG, and beside it as a PDF for a paper. Returns the picture."""
    write_png(path.with_suffix(".png"), image := figure_to_picture(figure))
    with replacing(path.with_suffix(".pdf")) as file:
        figure.savefig(file, format="pdf", metadata={"CreationDate": None})
    return image


def can_draw(text: str, font_file: str | None = None) -> bool:
    """Returns whether a font, by default Matplotlib's own, has all the letters of a text."""
    font = font_manager.get_font(font_file or font_manager.findfont("DejaVu Sans"))
    return all(font.get_char_index(ord(letter)) for letter in text)


def tinted(image: Image.Image, values: np.ndarray, resampling: Image.Resampling) -> Image.Image:
    """Blends `values [H, W]` from -1 (blue) to 1 (red) over a grey copy of the image."""
    colours = matplotlib.colormaps["bwr"]((values + 1) / 2, bytes=True)[..., :3]
    cells = Image.fromarray(colours).resize(image.size, resampling)
    return Image.blend(image.convert("L").convert("RGB"), cells, 0.65)
