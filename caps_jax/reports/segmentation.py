"""Writes a segmentation run's predictions.csv and report.html, with its worst and best masks."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from PIL import Image

from caps_jax.data.dataset import UNLABELLED
from caps_jax.data.mask_values import has_background
from caps_jax.reports import curves
from caps_jax.reports.findings import Findings
from caps_jax.reports.html import Html, page, picture, table_row, tag
from caps_jax.reports.pictures import to_picture
from caps_jax.reports.score_tables import score_tables
from caps_jax.support.console import format_shape
from caps_jax.support.writing import write_csv, write_text
from caps_jax.tasks import mask_scores

_SIDE, _OPACITY = 250, 0.55
_MISSED, _WRONG, _GREY = (40, 110, 255), (255, 40, 40), (128, 128, 128)
_HEADINGS = ("Image", "Mask", "Prediction", "Errors: blue is missed, and red is wrong")


class _Example(NamedTuple):
    name: str
    dice: float
    image: np.ndarray
    truth: np.ndarray
    predicted: np.ndarray


def write(findings: Findings, folder: Path) -> None:
    scores = mask_scores.per_image(findings.outputs, findings.dataset.class_names)
    rows = zip(findings.names.tolist(), *(scores[x] for x in mask_scores.SCORES), strict=True)
    write_csv(folder / "predictions.csv", [("example", *mask_scores.SCORES), *rows])
    examples = [
        _Example(str(findings.names[row]), scores["dice"][row], *findings.test.take(row), mask)
        for row, mask in zip(findings.shown, findings.shown_output.masks, strict=True)
    ]
    write_text(folder / "report.html", _page(findings, examples))


def _page(findings: Findings, examples: list[_Example]) -> str:
    class_names, half = findings.dataset.class_names, math.ceil(len(examples) / 2)
    meaning = (
        "A score is a mean over the images, of the mean over each one's classes without the "
        f"background. It is measured at {format_shape(findings.result['test_size'])}, as the "
        "network sees them. predictions.csv has each image's."
    )
    shown = {"The worst": examples[:half], "The best": examples[half:]}
    plot = curves.plot_curves(findings.log, findings.steps_per_epoch)
    sections = {title: _table(x, class_names) for title, x in shown.items() if x} | {
        "The run": tag("ul", *(tag("li", x) for x in findings.summary)),
        "Curves": picture(plot, "Loss, Dice and IoU"),
    }
    return page(
        findings.title,
        *score_tables(findings.result, meaning),
        *(tag("p", line, class_="warning") for line in findings.caveats),
        _legend(class_names),
        *(tag("section", tag("h2", title), body) for title, body in sections.items()),
    )


def _colours(names: Sequence[str]) -> dict[int, tuple[int, ...]]:
    """Returns a colour for each class but the background."""
    palette, first = matplotlib.colormaps["tab20"], int(has_background(names))
    order = [*range(4, 20, 2), 0, 2, *range(1, 20, 2)]  # Green is first, and pale colours last.
    return {
        n: tuple(map(int, palette(order[(n - first) % 20], bytes=True)[:3]))
        for n in range(first, len(names))
    }


def _legend(names: Sequence[str]) -> Html:
    keys = (
        tag("span", tag("span", "■ ", style=f"color: rgb{colour}"), names[n], " ")
        for n, colour in _colours(names).items()
    )
    return tag("p", "Classes: ", *keys)


def _table(examples: list[_Example], names: Sequence[str]) -> Html:
    colours = _colours(names)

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
