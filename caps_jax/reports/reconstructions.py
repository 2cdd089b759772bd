"""Draws the decoder's output: reconstructions of test images, and of perturbed capsules."""

import functools
import math

import numpy as np
from flax import nnx
from matplotlib import font_manager
from PIL import Image, ImageDraw, ImageFont

from caps_jax.data.dataset import label_name
from caps_jax.reports.findings import ClassFindings
from caps_jax.reports.pictures import can_draw, to_picture
from caps_jax.support.console import printable

PERTURBATIONS = np.linspace(-0.25, 0.25, 11, dtype=np.float32)
MAX_DIMS = 32

_MAX_PERTURBED_SIDE = 48
_decode = nnx.jit(lambda decoder, capsules, targets: decoder(capsules, targets))

_FONT_SIZE = 12
_COLUMNS = 5
_SIDE = 84
_GAP = 16
_CAPTION_HEIGHT, _LINE_HEIGHT = 34, 15
_MAX_LETTERS = 32


def draw_reconstructions(findings: ClassFindings) -> Image.Image:
    """Draws each image and its reconstruction, over its label and prediction (red if wrong)."""
    image_height = to_picture(findings.test.images[0], _SIDE).height
    width, height = 2 * _SIDE + _GAP, image_height + _CAPTION_HEIGHT + _GAP
    rows = math.ceil(len(findings.shown) / _COLUMNS)
    page = Image.new("RGB", (_GAP + _COLUMNS * width, 3 * _GAP + rows * height), "white")
    draw = ImageDraw.Draw(page)
    numbered = [f"class {n}" for n in range(len(findings.dataset.class_names))]
    title = "Test images (left) and their reconstructions from the longest capsule (right)"
    draw.text((_GAP, _GAP), title, "black", _default_font().font_variant(size=16))
    for n, redrawn in enumerate(np.asarray(findings.shown_output.reconstructions)):
        x, y = _GAP + n % _COLUMNS * width, 3 * _GAP + n // _COLUMNS * height
        row = findings.shown[n]
        page.paste(to_picture(findings.test.images[row], _SIDE), (x, y))
        page.paste(to_picture(redrawn, _SIDE), (x + _SIDE + 2, y))
        colour = "black" if findings.truth(row) == findings.answer(row) else "red"
        labels = findings.test.labels[row], findings.answers[row]
        prefixes = "", f"{findings.outputs[row].max():.2f}: "
        for k, (prefix, label) in enumerate(zip(prefixes, labels, strict=True)):
            name = label_name(label, findings.dataset.class_names)[:_MAX_LETTERS]
            text, font = legible(prefix + name, prefix + label_name(label, numbered))
            while font.getlength(text) > 2 * _SIDE + _GAP / 2:
                text = text[:-1]
            draw.text((x, y + image_height + 3 + k * _LINE_HEIGHT), text, colour, font)
    return page


def perturb(decoder: nnx.Module, capsules: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Decodes the longest of `capsules [J, O]`, with each of its first dimensions shifted in turn.

    Returns small uint8 images, `[dimensions, perturbations, H, W, C]`.
    """
    capsules = np.asarray(capsules, np.float32)
    targets = np.tile(np.arange(len(lengths)) == lengths.argmax(), (len(PERTURBATIONS), 1))
    rows = []
    for direction in np.eye(min(capsules.shape[1], MAX_DIMS), capsules.shape[1], dtype=np.float32):
        shifted = capsules + PERTURBATIONS[:, None, None] * direction
        drawn = np.asarray(_decode(decoder, shifted, targets))
        side = min(max(drawn.shape[1:3]), _MAX_PERTURBED_SIDE)
        rows.append([np.atleast_3d(np.asarray(to_picture(image, side))) for image in drawn])
    return np.array(rows)


def as_grid(drawn: np.ndarray) -> np.ndarray:
    """Tiles the output of `perturb` into one image, with white lines between the tiles."""
    drawn = np.pad(drawn, [(0, 0), (0, 0), (0, 1), (0, 1), (0, 0)], constant_values=255)
    rows, columns, height, width, channels = drawn.shape
    return drawn.swapaxes(1, 2).reshape(rows * height, columns * width, channels)


def _default_font() -> ImageFont.FreeTypeFont:
    """Returns Matplotlib's own font, which has accented letters."""
    return ImageFont.truetype(font_manager.findfont("DejaVu Sans"), _FONT_SIZE)


def legible(text: str, fallback: str) -> tuple[str, ImageFont.FreeTypeFont]:
    """Returns the text on one line and an installed font that can draw it, or else `fallback`."""
    line = " ".join(printable(text).split())
    path = _font_with("".join(sorted({*line})))
    return (line, ImageFont.truetype(path, _FONT_SIZE)) if path else (fallback, _default_font())


@functools.cache
def _font_with(letters: str) -> str | None:
    installed = (x.fname for x in font_manager.fontManager.ttflist if "Last Resort" not in x.name)
    paths = str(font_manager.findfont("DejaVu Sans")), *sorted(installed)
    return next((path for path in paths if can_draw(letters, path)), None)
