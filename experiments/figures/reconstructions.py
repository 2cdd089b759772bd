"""Draws images beside what the decoder makes of them."""

import math
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from caps_jax import CapsNetOutput
from experiments.data.dataset import Split

EXAMPLES = 30

_COLUMNS = 5
_SIDE = 84
_GAP = 16
_TEXT = 20


def draw_reconstructions(
    split: Split, output: CapsNetOutput, class_names: Sequence[str]
) -> Image.Image:
    """A grid of pairs, each over its label and the prediction, which is red where it is wrong."""
    width, height = 2 * _SIDE + _GAP, _SIDE + _TEXT + _GAP
    size = (_GAP + _COLUMNS * width, 2 * _GAP + _TEXT + math.ceil(split.size / _COLUMNS) * height)
    page = Image.new("RGB", size, "white")
    draw = ImageDraw.Draw(page)
    title = "Test images (left) and their reconstructions from the longest capsule (right)"
    draw.text((_GAP, _GAP), title, fill="black", font_size=16)
    redrawn = np.rint(np.asarray(output.reconstructions, np.float32) * 255).astype(np.uint8)
    for n, lengths in enumerate(np.asarray(output.lengths, np.float32)):
        x, y = _GAP + n % _COLUMNS * width, 2 * _GAP + _TEXT + n // _COLUMNS * height
        page.paste(_enlarged(split.images[n]), (x, y))
        page.paste(_enlarged(redrawn[n]), (x + _SIDE + 2, y))
        label, predicted = split.labels[n], lengths.argmax()
        caption = f"{class_names[label]}, read as {class_names[predicted]} ({lengths.max():.2f})"
        draw.text(
            (x, y + _SIDE + 3), caption, "black" if label == predicted else "red", font_size=13
        )
    return page


def _enlarged(pixels: np.ndarray) -> Image.Image:
    """Three channels are shown as colour; of any other count, the first is shown as grey."""
    image = Image.fromarray(pixels if pixels.shape[-1] == 3 else pixels[..., 0])
    scale = _SIDE / max(image.size)
    size = (math.ceil(image.width * scale), math.ceil(image.height * scale))
    return image.resize(size, Image.Resampling.NEAREST)
