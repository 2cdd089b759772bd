"""report.html of a segmentation run: its scores, and its worst and best masks."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import matplotlib
import numpy as np
from PIL import Image

from caps_jax.data.dataset import UNLABELLED
from caps_jax.data.mask_values import has_background
from caps_jax.models.classifier import format_shape
from caps_jax.reports import curves
from caps_jax.reports.html import Html, page, picture, tag
from caps_jax.reports.pixels import to_picture
from caps_jax.reports.score_tables import score_tables

if TYPE_CHECKING:
    from caps_jax.training.run import Run

_SIDE, _OPACITY = 250, 0.55
_MISSED, _WRONG, _GREY = (40, 110, 255), (255, 40, 40), (128, 128, 128)
_HEADINGS = ("Image", "Mask", "Prediction", "Errors: blue is missed, and red is wrong")


class Example(NamedTuple):
    name: str
    dice: float
    image: np.ndarray
    truth: np.ndarray
    predicted: np.ndarray


def render(
    run: "Run", result: dict[str, Any], caveats: list[str], shown: dict[str, list[Example]]
) -> str:
    data, program = run.dataset, run.program
    meaning = (
        "A score is a mean over the images, of the mean over each one's classes without the "
        f"background. It is measured at {format_shape(result['test_size'])}, as the network sees "
        "them. predictions.csv has each image's."
    )
    log = curves.plot_curves(run.folder.log.read(), data.train.size / run.config.batch_size)
    about = [program.hardware, *program.summary(), *data.notes]
    sections = {title: _table(x, data.class_names) for title, x in shown.items() if x} | {
        "The run": tag("ul", *(tag("li", x) for x in about)),
        "Curves": picture(log, "Loss, Dice and IoU"),
    }
    return page(
        f"{run.config.network.title} on {data.name}",
        *score_tables(result, meaning),
        *(tag("p", line, class_="warning") for line in caveats),
        _legend(data.class_names),
        *(tag("section", tag("h2", title), body) for title, body in sections.items()),
    )


def _colours(names: Sequence[str]) -> dict[int, tuple[int, ...]]:
    """The background has none."""
    palette, first = matplotlib.colormaps["tab20"], int(has_background(names))
    order = [*range(4, 20, 2), 0, 2, *range(1, 20, 2)]  # green first, and the pale ones last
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


def _table(examples: list[Example], names: Sequence[str]) -> Html:
    colours = _colours(names)

    def rows(x: Example) -> list[Html]:
        is_wrong = (x.truth != x.predicted) & (x.truth != UNLABELLED)
        errors = is_wrong * np.where(np.isin(x.predicted, [*colours]), 2, 1)
        pictures = (
            to_picture(x.image, _SIDE),
            _overlay(x.image, x.truth, colours | {UNLABELLED: _GREY}),
            _overlay(x.image, x.predicted, colours),
            _overlay(x.image, errors, {1: _MISSED, 2: _WRONG}),
        )
        cells = (tag("td", picture(y, alt)) for y, alt in zip(pictures, _HEADINGS, strict=True))
        caption = tag("td", f"Dice {x.dice:.3f}: {x.name}", colspan=4, class_="caption")
        return [tag("tr", *cells), tag("tr", caption)]

    head = tag("tr", *(tag("th", x) for x in _HEADINGS))
    return tag("table", head, *(row for x in examples for row in rows(x)), class_="overlays")


def _overlay(image: np.ndarray, labels: np.ndarray, colours: dict[int, Any]) -> Image.Image:
    pixels = np.array(to_picture(image).convert("L").convert("RGB"))
    for n, colour in colours.items():
        pixels[labels == n] = (1 - _OPACITY) * pixels[labels == n] + _OPACITY * np.array(colour)
    return to_picture(pixels, _SIDE)
