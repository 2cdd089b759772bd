"""report.html: what a model has learnt, and where it fails."""

import numpy as np

from caps_jax.models.trained import predicted
from caps_jax.reports import routing_maps
from caps_jax.reports.confusion import confusion
from caps_jax.reports.curves import plot_curves
from caps_jax.reports.findings import Findings
from caps_jax.reports.html import Html, page, picture, tag
from caps_jax.reports.perturbations import MOST_DIMS, NUDGES, as_grid
from caps_jax.reports.pixels import to_picture

_SIDE = 96
_ERRORS = 20
_CLASSES_MAPPED, _ITERATIONS_MAPPED = 3, 6


def render(found: Findings) -> str:
    sections = {
        "Curves": [picture(plot_curves(found.log), "Loss, accuracy and capsule health by step")],
        "Confusion matrix": confusion(found),
        "Worst errors": _errors(found),
        "Reconstructions": _reconstructions(found),
        "Perturbations": _perturbations(found),
        "Routing": _routing(found),
    }
    body = (tag("section", tag("h2", title), *parts) for title, parts in sections.items() if parts)
    return page(found.title, *_overview(found), *body)


def _overview(found: Findings) -> list[Html]:
    result = found.result
    score = f"Test accuracy {result['test_accuracy']:.2%} on {result['test_examples']:,} images"
    warnings = (f"Step {x['step']:,}: {x['warning']}" for x in found.log if "warning" in x)
    return [
        tag("p", tag("strong", score), f", with a loss of {result['test_loss']:.4f}."),
        *(tag("p", warning, class_="warning") for warning in warnings),
        tag("ul", *(tag("li", line) for line in found.summary)),
    ]


def _figure(found: Findings, row: int, *beside: Html) -> Html:
    truth, answer = found.truth(row), found.answer(row)
    verdict = f"read as {answer or 'nothing'} ({found.lengths[row].max():.2f})"
    caption = tag(
        "figcaption",
        tag("div", truth),
        tag("div", verdict, class_="right" if truth == answer else "wrong"),
        tag("div", found.origin(row), class_="faint"),
    )
    return tag(
        "figure", picture(to_picture(found.test.images[row], _SIDE), truth), *beside, caption
    )


def _errors(found: Findings) -> list[Html]:
    labels, lengths = found.test.labels, found.lengths
    answers = predicted(lengths, found.multi_label)
    if found.multi_label:
        wrong, gap = (answers != labels).any(1), np.abs(lengths - labels).max(1)
    else:
        wrong, gap = answers != labels, lengths.max(1) - lengths[np.arange(len(labels)), labels]
    rows = [row for row in np.argsort(-gap, kind="stable") if wrong[row]][:_ERRORS]
    text = f"{wrong.sum():,} test images are wrong. The most confident errors come first."
    return [tag("p", text), tag("div", *(_figure(found, row) for row in rows), class_="row")]


def _reconstructions(found: Findings) -> list[Html]:
    if found.output.reconstructions is None:
        return []
    figures = (
        _figure(found, row, picture(to_picture(redrawn, _SIDE), "Its reconstruction"))
        for row, redrawn in zip(found.shown[:20], found.output.reconstructions, strict=False)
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
