"""report.html: what a model has learnt, and where it fails."""

import collections
import itertools
from collections.abc import Iterator

import numpy as np

from caps_jax.data.dataset import fingerprints
from caps_jax.models.classifier import format_shape
from caps_jax.models.trained import predicted
from caps_jax.reports import routing_maps
from caps_jax.reports.confusion import confusion
from caps_jax.reports.curves import plot_curves
from caps_jax.reports.findings import Findings
from caps_jax.reports.html import Html, page, picture, tag
from caps_jax.reports.perturbations import MOST_DIMS, NUDGES, as_grid
from caps_jax.reports.pixels import to_picture
from caps_jax.reports.score_tables import score_tables

_SIDE, _LARGE_SIDE = 96, 256
_ERRORS = 24
_CLASSES_MAPPED, _ITERATIONS_MAPPED = 3, 6
_LAST_LOSSES, _LEFT_BEHIND = 10, 0.9
_ON_LENGTHS = (
    "A capsule's length is a score, and no probability: the lengths need not add up to 1, and 0.9 "
    "does not mean nine times out of ten."
)


def render(found: Findings) -> str:
    errors = _worst_errors(found)
    epoch = found.source.train.size / found.batch_size
    sections = {
        "Errors": _errors(found, errors),
        "Confusion matrix": confusion(found),
        "The run": [
            *_warnings(found, passed=True),
            tag("ul", *(tag("li", x) for x in found.summary)),
        ],
        "Curves": [picture(plot_curves(found.log, epoch), "Loss, accuracy and capsule health")],
        "Reconstructions": _reconstructions(found, errors),
        "Perturbations": _perturbations(found),
        "Routing": _routing(found),
    }
    body = (tag("section", tag("h2", title), *parts) for title, parts in sections.items() if parts)
    caveats = (tag("p", line, class_="warning") for line in found.caveats)
    return page(
        found.title, *score_tables(found.result, _ON_LENGTHS), *caveats, *_warnings(found), *body
    )


def _warnings(found: Findings, passed: bool = False) -> list[Html]:
    """A plateau has passed if the run ended well below it."""
    losses = {x["step"]: x["margin_loss"] for x in found.log if "margin_loss" in x}
    lines = []
    for step, warning in ((x["step"], x["warning"]) for x in found.log if "warning" in x):
        before = [loss for at, loss in losses.items() if at <= step][-_LAST_LOSSES:]
        after = [loss for at, loss in losses.items() if at > step][-_LAST_LOSSES:]
        has_passed = bool(before and after) and np.mean(after) < _LEFT_BEHIND * np.median(before)
        if has_passed and passed:
            text = (
                f"A warning of step {step:,} has passed, as the loss fell later. It was: {warning}"
            )
            lines.append(tag("p", text, class_="faint"))
        elif not has_passed and not passed:
            lines.append(tag("p", f"Step {step:,}: {warning}", class_="warning"))
    return lines


def _figure(found: Findings, row: int, *pictures: Html) -> Html:
    truth, answer = found.truth(row), found.answer(row)
    verdict = f"read as {answer or 'nothing'} ({found.lengths[row].max():.2f})"
    caption = tag(
        "figcaption",
        tag("div", truth),
        tag("div", verdict, class_="right" if truth == answer else "wrong"),
        tag("div", found.origin(row), class_="faint"),
    )
    return tag("figure", *pictures, caption)


def _worst_errors(found: Findings) -> np.ndarray:
    """The rows of all errors, the most confident first."""
    labels, lengths = found.test.labels, found.lengths
    answers = predicted(lengths, found.multi_label)
    if found.multi_label:
        wrong, gap = (answers != labels).any(1), np.abs(lengths - labels).max(1)
    else:
        wrong, gap = answers != labels, lengths.max(1) - lengths[np.arange(len(labels)), labels]
    order = np.argsort(-gap, kind="stable")
    return order[wrong[order]]


def _errors(found: Findings, errors: np.ndarray) -> list[Html]:
    """Each picture is shown once, and each group's first before any group's second."""
    rows = errors[np.sort(np.unique(fingerprints(found.test.images[errors]), return_index=True)[1])]
    if found.groups is not None:
        rows = rows[_in_turn(found.groups[rows])]
    figures = []
    for row in rows[:_ERRORS]:
        image = to_picture(found.original(row, _LARGE_SIDE), _LARGE_SIDE)
        figures.append(_figure(found, row, picture(image, found.truth(row), is_photo=True)))
    text = f"{len(errors):,} test images are wrong. The most confident errors come first"
    text += ", one from each group in turn" * (found.groups is not None)
    size = format_shape(found.test.images.shape[1:3])
    if found.source.root and len(errors):
        text += f". These are the files, which the network saw at {size}"
    return [
        tag("p", f"{text}. predictions.csv has every answer."),
        tag("div", *figures, class_="row large"),
    ]


def _in_turn(groups: np.ndarray) -> np.ndarray:
    turns = collections.defaultdict[str, Iterator[int]](itertools.count)
    return np.argsort([next(turns[group]) for group in groups], kind="stable")


def _reconstructions(found: Findings, errors: np.ndarray) -> list[Html]:
    if found.output.reconstructions is None:
        return []
    pairs = zip(found.shown[:20], found.output.reconstructions, strict=False)
    figures = (
        _figure(
            found,
            row,
            picture(to_picture(found.test.images[row], _SIDE), found.truth(row)),
            picture(to_picture(redrawn, _SIDE), "Its reconstruction"),
        )
        for row, redrawn in pairs
        if row not in errors or len(errors) > len(found.lengths) / 2
    )
    text = "Each test image, and what the decoder draws from its longest capsule."
    return [tag("p", text), tag("div", *figures, class_="row")]


def _perturbations(found: Findings) -> list[Html]:
    text = (
        f"A row for each dimension of the longest capsule, up to {MOST_DIMS}. From left to right, "
        f"that dimension is moved by {NUDGES[0]:.2f} to +{NUDGES[-1]:.2f}."
    )
    grids = [
        tag(
            "details",
            tag("summary", f"{found.answer(row)}: {found.origin(row)}"),
            picture(to_picture(as_grid(drawn)), "Reconstructions", class_="sharp", width=640),
            **({"open": ""} if n == 0 else {}),
        )
        for n, (row, drawn) in enumerate(zip(found.shown, found.perturbed, strict=False))
    ]
    return [tag("p", text), *grids] if grids else []


def _routing(found: Findings) -> list[Html]:
    text = (
        "For the three longest classes of an image: red regions sent that class more than an even "
        "share, and blue ones less. Iteration 1 is always even. The grid of child capsules is "
        "stretched over the image, and each of them sees far more than its own cell."
    )
    # There is no map to draw of one iteration, or of capsules that have no place.
    mapped = [n for n, (_, c) in enumerate(found.routed) if len(c) > 1 and c[0, ..., 0, 0].size > 1]
    tables = [_routing_table(found, n) for n in mapped]
    return [tag("p", text), tag("div", *tables, class_="row wide")] if tables else []


def _routing_table(found: Findings, n: int) -> Html:
    row = found.shown[n]
    classes = np.argsort(-found.lengths[row])[:_CLASSES_MAPPED]
    primary, couplings = found.routed[n]
    iterations = np.unique(np.linspace(0, len(couplings) - 1, _ITERATIONS_MAPPED).round()).astype(
        int
    )
    favour = routing_maps.favour(primary, couplings[iterations])[..., classes]
    scale, image = np.abs(favour).max(), found.test.images[row]

    def line(k: int) -> Html:
        name = found.class_names[classes[k]]
        maps = (routing_maps.overlay(image, x[..., k] / (scale or 1), _SIDE) for x in favour)
        cells = (tag("td", picture(x, f"Routing to {name}")) for x in maps)
        return tag("tr", tag("th", f"{name} ({found.lengths[row, classes[k]]:.2f})"), *cells)

    corner = tag("th", picture(to_picture(image, _SIDE), found.truth(row)))
    head = tag("tr", corner, *(tag("th", f"Iteration {r + 1}") for r in iterations))
    caption = tag("caption", f"{found.truth(row)}. Full colour is {scale:.1%} of an even share.")
    return tag("table", caption, head, *map(line, range(len(classes))))
