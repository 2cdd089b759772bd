"""Writes a segmentation run's plot and its report.html, with its worst and best masks."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from PIL import Image

from caps_jax.data.tiles import UNLABELLED
from caps_jax.reports.curves import plot_curves
from caps_jax.reports.findings import Findings
from caps_jax.reports.html import Html, page, picture, table_row, tag
from caps_jax.reports.pictures import save_figure, to_picture
from caps_jax.reports.score_tables import score_tables
from caps_jax.support.console import format_shape
from caps_jax.support.writing import write_text
from caps_jax.tasks import mask_scores

_SIDE, _OPACITY = 280, 0.55
_MISSED, _WRONG, _GREY = (40, 110, 255), (255, 40, 40), (128, 128, 128)
_HEADINGS = ("Image", "Mask", "Prediction", "Errors: blue is missed, and red is wrong")


class _Example(NamedTuple):
    name: str
    dice: float
    image: np.ndarray
    truth: np.ndarray
    predicted: np.ndarray


def write(findings: Findings, folder: Path) -> None:
    dice = mask_scores.per_image(findings.outputs, findings.task.has_background)["dice"]
    output = findings.shown_output
    masks = output if findings.dataset.kind.is_tiled else output.probabilities.argmax(-1)
    examples = [
        _Example(str(findings.names[row]), dice[row], *findings.test.take(row), mask)
        for row, mask in zip(findings.shown, masks, strict=True)
    ]
    plot = save_figure(plot_curves(findings.log, findings.steps_per_epoch), folder / "curves")
    write_text(folder / "report.html", _page(findings, examples, plot))


def _page(findings: Findings, examples: list[_Example], plot: Image.Image) -> str:
    class_names, half = findings.dataset.class_names, math.ceil(len(examples) / 2)
    colours = _colours(len(class_names), findings.task.has_background)
    meaning = (
        "Dice and IoU are means over the images, of the mean over each one's classes without any "
        "background. Pooled Dice and mIoU count all pixels together, and mIoU includes the "
        "background. All are measured at each mask's own size. The network saw "
        f"{'tiles of' if findings.dataset.kind.is_tiled else 'the images at'} "
        f"{format_shape(findings.result['test_size'])}."
    )
    shown = {"The worst": examples[:half], "The best": examples[half:]}
    sections = {title: _table(x, colours) for title, x in shown.items() if x} | {
        "The run": tag("ul", *(tag("li", x) for x in findings.summary)),
        "Curves": picture(plot, "Loss, Dice and IoU"),
    }
    return page(
        findings.title,
        *score_tables(findings.result, meaning),
        *(tag("p", line, class_="warning") for line in findings.caveats),
        _legend(class_names, colours),
        *(tag("section", tag("h2", title), body) for title, body in sections.items()),
    )


def _colours(count: int, has_background: bool) -> dict[int, tuple[int, ...]]:
    """Returns a colour for each class but the background."""
    palette, first = matplotlib.colormaps["tab20"], int(has_background)
    order = [*range(4, 20, 2), 0, 2, *range(1, 20, 2)]  # Green is first, and pale colours last.
    return {
        n: tuple(map(int, palette(order[(n - first) % 20], bytes=True)[:3]))
        for n in range(first, count)
    }


def _legend(names: Sequence[str], colours: dict[int, Any]) -> Html:
    keys = (
        tag("span", tag("span", "■ ", style=f"color: rgb{colour}"), names[n], " ")
        for n, colour in colours.items()
    )
    return tag("p", "Classes: ", *keys)


def _table(examples: list[_Example], colours: dict[int, Any]) -> Html:
    def rows(x: _Example) -> list[Html]:
        is_wrong = (x.truth != x.predicted) & (x.truth != UNLABELLED)
        errors = is_wrong * np.where(np.isin(x.predicted, [*colours]), 2, 1)
        pictures = (
            to_picture(x.image, _SIDE),
            _overlay(x.image, x.truth, colours | {UNLABELLED: _GREY}),
            _overlay(x.image, x.predicted, colours),
            _overlay(x.image, errors, {1: _MISSED, 2: _WRONG}),
        )
        caption = tag("td", f"Dice {x.dice:.3f}: {x.name}", colspan=4, class_="caption")
        return [table_row([], map(picture, pictures, _HEADINGS)), tag("tr", caption)]

    body = (row for example in examples for row in rows(example))
    return tag("table", table_row(_HEADINGS), *body, class_="overlays")


def _overlay(image: np.ndarray, labels: np.ndarray, colours: dict[int, Any]) -> Image.Image:
    pixels = np.array(to_picture(image).convert("L").convert("RGB"))
    for n, colour in colours.items():
        pixels[labels == n] = (1 - _OPACITY) * pixels[labels == n] + _OPACITY * np.array(colour)
    return to_picture(pixels, _SIDE)
