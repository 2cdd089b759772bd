"""Writes a classifier's plots and its report.html, which shows where the model fails."""

import collections
import contextlib
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from caps_jax.data.dataset import fingerprints
from caps_jax.data.decoding.images import allowing_large_images
from caps_jax.data.kind import Kind
from caps_jax.models.classifier import RoutingTrace
from caps_jax.reports.curves import plot_curves, plot_thresholds
from caps_jax.reports.findings import ClassFindings, Findings
from caps_jax.reports.html import Html, page, picture, table_row, tag
from caps_jax.reports.pictures import save_figure, tinted, to_picture
from caps_jax.reports.reconstructions import (
    MAX_DIMS,
    PERTURBATIONS,
    as_grid,
    draw_reconstructions,
    perturb,
)
from caps_jax.reports.score_tables import score_tables
from caps_jax.support.console import format_shape
from caps_jax.support.writing import write_png, write_text

_MAX_CLASSES = 30  # The confusion matrix shows at most this many.
_EXAMPLES_INSPECTED = 5  # This many examples get perturbations and routing maps.
_SIDE, _LARGE_SIDE = 96, 256  # These are the sides of pictures, in pixels.
_MAX_ERRORS, _MAX_RECONSTRUCTIONS = 24, 20
_CLASSES_MAPPED, _ITERATIONS_MAPPED = 3, 6
# A warning has passed if the run's last losses are below this ratio of those just before it.
_LOSS_WINDOW, _PASSED_RATIO = 10, 0.9
_LENGTHS_CAPTION = (
    "A capsule's length is a score, and no probability: the lengths need not add up to 1, and 0.9 "
    "does not mean nine times out of ten."
)


def write(findings: Findings, folder: Path) -> None:
    findings = ClassFindings(**vars(findings))
    figures = plot_thresholds(findings.outputs, findings.test.labels, findings.dataset.class_names)
    figures["curves"] = plot_curves(findings.log, findings.steps_per_epoch)
    plots = {name: save_figure(figure, folder / name) for name, figure in figures.items()}
    if findings.shown_output.reconstructions is not None:
        write_png(folder / "reconstructions.png", draw_reconstructions(findings))
    # The page is written last, since a run that has it is taken to have the pictures too.
    write_text(folder / "report.html", _page(findings, plots))


def _page(findings: ClassFindings, plots: dict[str, Image.Image]) -> str:
    errors = _worst_errors(findings)
    thresholds = [picture(x, name, width=520) for name, x in plots.items() if name != "curves"]
    summary = tag("ul", *(tag("li", x) for x in findings.summary))
    standing, passed = _warnings(findings)
    sections = {
        "Errors": _errors(findings, errors),
        "Confusion matrix": _confusion(findings),
        "ROC and precision-recall curves": thresholds,
        "The run": [*passed, summary],
        "Curves": [picture(plots["curves"], "Loss, accuracy and capsule health")],
        "Reconstructions": _reconstructions(findings, errors),
        "Perturbations": _perturbations(findings),
        "Routing": _routing(findings),
    }
    body = (tag("section", tag("h2", title), *parts) for title, parts in sections.items() if parts)
    caveats = (tag("p", line, class_="warning") for line in findings.caveats)
    scores = score_tables(findings.result, _LENGTHS_CAPTION)
    return page(findings.title, *scores, *caveats, *standing, *body)


def _warnings(findings: ClassFindings) -> tuple[list[Html], list[Html]]:
    """Returns the log's warnings that still stand, and those that the run outgrew."""
    losses = {x["step"]: x["margin_loss"] for x in findings.log if "margin_loss" in x}
    warnings = [(x["step"], x["warning"]) for x in findings.log if "warning" in x]
    standing, passed = [], []
    for step, warning in warnings:
        before = [loss for at, loss in losses.items() if at <= step][-_LOSS_WINDOW:]
        after = [loss for at, loss in losses.items() if at > step][-_LOSS_WINDOW:]
        if before and after and np.mean(after) < _PASSED_RATIO * np.median(before):
            text = f"A warning of step {step:,} has passed, as the loss fell later. It was: "
            passed.append(tag("p", text, warning, class_="faint"))
        else:
            standing.append(tag("p", f"Step {step:,}: {warning}", class_="warning"))
    return standing, passed


def _figure(findings: ClassFindings, row: int, *pictures: Html) -> Html:
    truth, answer = findings.truth(row), findings.answer(row)
    verdict = f"read as {answer or 'nothing'} ({findings.outputs[row].max():.2f})"
    caption = tag(
        "figcaption",
        tag("div", truth),
        tag("div", verdict, class_="right" if truth == answer else "wrong"),
        tag("div", findings.origin(row), class_="faint"),
    )
    return tag("figure", *pictures, caption)


def _worst_errors(findings: ClassFindings) -> np.ndarray:
    """Returns the rows of all errors, the most confident first."""
    labels, lengths = findings.test.labels, findings.outputs
    answers = findings.answers
    if findings.dataset.multi_label:
        is_wrong = (answers != labels).any(1)
        gap = np.abs(lengths - labels).max(1)
    else:
        is_wrong = answers != labels
        gap = lengths.max(1) - lengths[np.arange(len(labels)), labels]
    order = np.argsort(-gap, kind="stable")
    return order[is_wrong[order]]


def _errors(findings: ClassFindings, errors: np.ndarray) -> list[Html]:
    """Shows each distinct image once, and each group's first error before any group's second."""
    _, firsts = np.unique(fingerprints(findings.test.images[errors]), return_index=True)
    rows = errors[np.sort(firsts)]
    if findings.groups is not None:
        rows = rows[_round_robin(findings.groups[rows])]
    is_series = findings.dataset.kind is Kind.SERIES
    figures = []
    for row in rows[:_MAX_ERRORS]:
        image = to_picture(_original(findings, row), _LARGE_SIDE)
        element = picture(image, findings.truth(row), is_photo=not is_series)
        figures.append(_figure(findings, row, element))
    kind = "series" if is_series else "images"
    text = f"{len(errors):,} test {kind} are wrong. The most confident errors come first"
    if findings.groups is not None:
        text += ", one from each group in turn"
    size = format_shape(findings.test.images.shape[1:3])
    if findings.dataset.root and len(errors):
        text += f". These are the files, which the network saw at {size}"
    text += ". predictions.csv has every answer."
    return [tag("p", text), tag("div", *figures, class_="row large")]


def _original(findings: ClassFindings, row: int) -> np.ndarray:
    """Returns the pixels of the example's file, if it can be read, or else the network's input."""
    if root := findings.dataset.root:
        with contextlib.suppress(ValueError), allowing_large_images():
            path = root / findings.names[row]
            return findings.dataset.decoding.read(path, _LARGE_SIDE)
    return findings.test.images[row]


def _round_robin(groups: np.ndarray) -> np.ndarray:
    """Returns the rows of each group's first example, then of each one's second, and so on."""
    counters = collections.defaultdict[str, Iterator[int]](itertools.count)
    place_in_group = [next(counters[group]) for group in groups]
    return np.argsort(place_in_group, kind="stable")


def _reconstructions(findings: ClassFindings, errors: np.ndarray) -> list[Html]:
    if findings.shown_output.reconstructions is None:
        return []
    drawn = findings.shown_output.reconstructions
    # Errors have a section of their own, but if most answers are wrong, too few rows would be left.
    keeps_errors = len(errors) > len(findings.outputs) / 2
    figures = []
    for row, redrawn in zip(findings.shown[:_MAX_RECONSTRUCTIONS], drawn, strict=False):
        if keeps_errors or row not in errors:
            left = picture(to_picture(findings.test.images[row], _SIDE), findings.truth(row))
            right = picture(to_picture(redrawn, _SIDE), "Its reconstruction")
            figures.append(_figure(findings, row, left, right))
    text = "Each test image, and what the decoder draws from its longest capsule."
    return [tag("p", text), tag("div", *figures, class_="row")]


def _perturbations(findings: ClassFindings) -> list[Html]:
    if findings.decoder is None:
        return []
    output = findings.shown_output
    text = (
        f"A row for each dimension of the longest capsule, up to {MAX_DIMS}. From left to right, "
        f"that dimension is moved by {PERTURBATIONS[0]:.2f} to +{PERTURBATIONS[-1]:.2f}."
    )
    grids = []
    for n, row in enumerate(findings.shown[:_EXAMPLES_INSPECTED]):
        drawn = perturb(findings.decoder, output.capsules[n], output.lengths[n])
        summary = tag("summary", f"{findings.answer(row)}: {findings.origin(row)}")
        grid = picture(to_picture(as_grid(drawn)), "Reconstructions", class_="sharp", width=640)
        attributes = {"open": ""} if n == 0 else {}  # Only the first grid starts unfolded.
        grids.append(tag("details", summary, grid, **attributes))
    return [tag("p", text), *grids]


def _routing(findings: ClassFindings) -> list[Html]:
    text = (
        "For the three longest classes of an example: red regions sent that class more than an "
        "even share, and blue ones less. The grid of child capsules is stretched over the example, "
        "and each of them sees far more than its own cell."
    )
    # There is no map to draw of one iteration, or of capsules that have no position.
    trace = findings.trace
    if trace is None or trace.couplings is None:
        return []
    if len(trace.couplings) == 1 or trace.children.shape[1:3] == (1, 1):
        return []
    count = min(_EXAMPLES_INSPECTED, len(findings.shown), len(trace.children))
    tables = [_routing_table(findings, trace, n) for n in range(count)]
    return [tag("p", text), tag("div", *tables, class_="row wide")]


def _routing_table(findings: ClassFindings, trace: RoutingTrace, n: int) -> Html:
    """Maps the routing of the n-th shown example, with a row for each of its top classes."""
    row = findings.shown[n]
    classes = np.argsort(-findings.outputs[row])[:_CLASSES_MAPPED]
    primary = np.asarray(trace.children[n], np.float32)
    couplings = np.asarray(trace.couplings, np.float32)[:, n]
    spaced = np.linspace(0, len(couplings) - 1, _ITERATIONS_MAPPED)
    iterations = np.unique(spaced.round().astype(int))
    preference = _routing_preference(primary, couplings[iterations])[..., classes]
    scale = np.abs(preference).max()
    image = to_picture(findings.test.images[row], _SIDE)
    caption = tag("caption", f"{findings.truth(row)}. Full colour is {scale:.1%} of an even share.")
    corner = picture(image, findings.truth(row))
    lines = [table_row([corner, *(f"Iteration {r + 1}" for r in iterations)])]
    for rank, label in enumerate(classes):
        name = findings.dataset.class_names[label]
        values = preference[..., rank] / (scale or 1)
        maps = (tinted(image, x, Image.Resampling.NEAREST) for x in values)
        cells = (picture(x, f"Routing to {name}") for x in maps)
        lines.append(table_row([f"{name} ({findings.outputs[row, label]:.2f})"], cells))
    return tag("table", caption, *lines)


def _routing_preference(primary: np.ndarray, couplings: np.ndarray) -> np.ndarray:
    """Returns how much more than an even share each position sent to each class: `[R, H, W, J]`.

    `couplings` is `[R, H, W, T, J]`, for R iterations, T types of child and J classes. A child is
    weighted by its length in `primary [H, W, T]`, since a short one sends next to nothing. The unit
    is the even share of the most active position.
    """
    even = couplings[0].mean(-1, keepdims=True)  # It is 0 for padding.
    extra = np.divide(couplings - even, even, out=np.zeros_like(couplings), where=even > 0)
    sent = np.einsum("hwt,rhwtj->rhwj", primary, extra)
    return sent / (primary.sum(-1).max() or 1)


def _confusion(findings: ClassFindings) -> list[Html]:
    answers, names = findings.answers, list(findings.dataset.class_names)
    if findings.dataset.multi_label:
        truth = findings.test.labels == 1
        kinds = [truth & answers, truth & ~answers, ~truth & answers, ~truth & ~answers]
        columns = ["found", "missed", "falsely found", "rightly absent"]
        counts = np.stack([kind.sum(0) for kind in kinds], 1)
        is_correct = np.broadcast_to([True, False, False, True], counts.shape)
        text = "An image has several classes, so each class is counted by itself."
        return [tag("p", text), _count_table(names, columns, counts, is_correct)]
    counts = np.zeros((len(names), len(names)), int)
    np.add.at(counts, (findings.test.labels, answers), 1)
    # A class's errors are the rest of its row and the rest of its column.
    errors = counts.sum(0) + counts.sum(1) - 2 * counts.diagonal()
    kept = np.sort(np.argsort(-errors, kind="stable")[:_MAX_CLASSES])
    text = "Rows are the true classes, and columns the answers."
    if len(kept) < len(names):
        text += f" These are the {len(kept)} most confused of the {len(names)} classes."
    names = [names[n] for n in kept]
    is_correct = np.eye(len(kept), dtype=bool)
    return [tag("p", text), _count_table(names, names, counts[np.ix_(kept, kept)], is_correct)]


def _count_table(
    rows: Sequence[str], columns: Sequence[str], counts: np.ndarray, is_correct: np.ndarray
) -> Html:
    row_shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    opacity = 0.6 * np.sqrt(row_shares)  # The root keeps small shares visible.

    def cell(i: int, j: int) -> Html:
        colour = "40 120 220" if is_correct[i, j] else "220 40 40"
        style = f"background: rgb({colour} / {opacity[i, j]:.2f})"
        return tag("td", counts[i, j] or "", style=style)

    head = table_row(["", *columns])
    body = (
        tag("tr", tag("th", name), *(cell(i, j) for j in range(len(columns))))
        for i, name in enumerate(rows)
    )
    return tag("div", tag("table", head, *body, class_="counts"), class_="wide")
