"""Tables of which classes are taken for which."""

from collections.abc import Sequence

import numpy as np

from caps_jax.models.trained import predicted
from caps_jax.reports.findings import Findings
from caps_jax.reports.html import Html, tag

_MOST_CLASSES = 30


def confusion(found: Findings) -> list[Html]:
    answers, names = predicted(found.lengths, found.multi_label), found.class_names
    if found.multi_label:
        truth = found.test.labels == 1
        kinds = [truth & answers, truth & ~answers, ~truth & answers, ~truth & ~answers]
        columns = ["found", "missed", "falsely found", "rightly absent"]
        counts = np.stack([kind.sum(0) for kind in kinds], 1)
        right = np.broadcast_to([True, False, False, True], counts.shape)
        text = "An image has several classes, so each class is counted by itself."
        return [tag("p", text), _table(names, columns, counts, right)]
    counts = np.zeros((len(names), len(names)), int)
    np.add.at(counts, (found.test.labels, answers), 1)
    errors = counts.sum(0) + counts.sum(1) - 2 * counts.diagonal()
    kept = np.sort(np.argsort(-errors, kind="stable")[:_MOST_CLASSES])
    text = "Rows are the true classes, and columns the answers."
    if len(kept) < len(names):
        text += f" These are the {len(kept)} most confused of the {len(names)} classes."
    names, right = [names[n] for n in kept], np.eye(len(kept), dtype=bool)
    return [tag("p", text), _table(names, names, counts[np.ix_(kept, kept)], right)]


def _table(
    rows: Sequence[str], columns: Sequence[str], counts: np.ndarray, right: np.ndarray
) -> Html:
    shades = 0.6 * np.sqrt(counts / np.maximum(counts.sum(1, keepdims=True), 1))

    def cell(i: int, j: int) -> Html:
        colour = "40 120 220" if right[i, j] else "220 40 40"
        return tag(
            "td", counts[i, j] or "", style=f"background: rgb({colour} / {shades[i, j]:.2f})"
        )

    head = tag("tr", tag("th"), *(tag("th", name) for name in columns))
    body = (
        tag("tr", tag("th", name), *(cell(i, j) for j in range(len(columns))))
        for i, name in enumerate(rows)
    )
    return tag("div", tag("table", head, *body, class_="counts"), class_="wide")
