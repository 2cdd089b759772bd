"""Draws images beside what the decoder makes of them."""

import math

import numpy as np
from PIL import Image, ImageDraw

from caps_jax.models.trained import name_of, predicted
from caps_jax.reports.findings import Findings
from caps_jax.reports.lettering import legible, usual_font
from caps_jax.reports.pixels import to_picture

EXAMPLES = 30

_COLUMNS = 5
_SIDE = 84
_GAP = 16
_TEXT, _LINE = 34, 15
_LETTERS = 32


def draw_reconstructions(found: Findings) -> Image.Image:
    """A grid of pairs, each over its label and the prediction, which is red where it is wrong."""
    tall = to_picture(found.test.images[0], _SIDE).height
    width, height = 2 * _SIDE + _GAP, tall + _TEXT + _GAP
    rows = math.ceil(len(found.shown) / _COLUMNS)
    page = Image.new("RGB", (_GAP + _COLUMNS * width, 3 * _GAP + rows * height), "white")
    draw = ImageDraw.Draw(page)
    numbered = [f"class {n}" for n in range(len(found.class_names))]
    title = "Test images (left) and their reconstructions from the longest capsule (right)"
    draw.text((_GAP, _GAP), title, "black", usual_font().font_variant(size=16))
    for n, redrawn in enumerate(np.asarray(found.output.reconstructions)):
        x, y, row = _GAP + n % _COLUMNS * width, 3 * _GAP + n // _COLUMNS * height, found.shown[n]
        page.paste(to_picture(found.test.images[row], _SIDE), (x, y))
        page.paste(to_picture(redrawn, _SIDE), (x + _SIDE + 2, y))
        truth, answer = found.truth(row), found.answer(row)
        lines = (truth, ""), (answer, f"{found.lengths[row].max():.2f}: ")
        labels = found.test.labels[row], predicted(found.lengths[row], found.multi_label)
        for k, ((name, score), label) in enumerate(zip(lines, labels, strict=True)):
            text, font = legible(score + name[:_LETTERS], score + name_of(label, numbered))
            while font.getlength(text) > 2 * _SIDE + _GAP / 2:
                text = text[:-1]
            draw.text(
                (x, y + tall + 3 + k * _LINE), text, "black" if truth == answer else "red", font
            )
    return page
