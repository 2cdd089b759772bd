"""A study's results as Markdown tables and as a figure. Scores are percentages, one per seed."""

import dataclasses
import math
import statistics
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from PIL import Image

from caps_jax.reports.pictures import figure_to_picture, to_picture

EXAMPLES = 12

_WIDTH, _PANEL_HEIGHT, _ROW_HEIGHT = 10.0, 3.4, 0.75  # inches


@dataclasses.dataclass(frozen=True)
class Table:
    """A study's scores. If its columns are values of an `axis`, it is drawn as curves."""

    title: str
    axis: str | None = None
    rows: dict[str, dict[str, list[float]]] = dataclasses.field(default_factory=dict)

    def add(self, row: str, column: object, fraction: float) -> None:
        """Appends the next seed's value to a cell."""
        cells = self.rows.setdefault(row, {})
        cells.setdefault(str(column), []).append(round(100 * float(fraction), 4))

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(column for cells in self.rows.values() for column in cells))

    def as_markdown(self) -> str:
        """Formats the means and standard deviations over the seeds."""
        heading = f"{self.title} (%)" + (f", by {self.axis}" if self.axis else "")
        rows = [
            [name, *(_summary(cells.get(column, [])) for column in self.columns)]
            for name, cells in self.rows.items()
        ]
        return _markdown([[heading, *self.columns], *rows])


def budget_table(budgets: dict[str, dict[str, Any]]) -> str:
    rows = [["Network", "Parameters", "Steps", "Chosen rate"]]
    for name, x in budgets.items():
        steps = f"{x['steps']:,} x {x['batch_size']}"
        rows.append([name, f"{x['parameters']:,}", steps, str(x["learning_rate"])])
    return _markdown(rows)


def _markdown(rows: Sequence[Sequence[str]]) -> str:
    """Formats a table whose first row has the headings. The columns line up in a terminal."""
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    ruled = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in ruled)


def _summary(values: list[float]) -> str:
    spread = f" ± {statistics.stdev(values):.2f}" if len(values) > 1 else ""
    return f"{statistics.fmean(values):.2f}{spread}" if values else "-"


def draw_study(tables: list[Table], examples: dict[str, np.ndarray]) -> Image.Image:
    """Draws rows of example images, and a panel for each table."""
    columns = 3 if len(tables) > 4 else min(len(tables), 2)
    rows = math.ceil(len(tables) / columns)
    heights = [_ROW_HEIGHT * len(examples) + 0.1, _PANEL_HEIGHT * rows]
    figure = Figure(figsize=(_WIDTH, sum(heights)), layout="constrained")
    above, below = figure.subfigures(2, height_ratios=heights, squeeze=False)[:, 0]
    _draw_examples(above, examples)
    names = list(dict.fromkeys(row for table in tables for row in table.rows))
    for n, table in enumerate(tables):
        axes = below.add_subplot(rows, columns, n + 1)
        colours = {row: f"C{names.index(row)}" for row in table.rows}
        (_draw_curves if table.axis else _draw_dots)(axes, table, colours)
        axes.set_title(textwrap.fill(f"{table.title} (%)", 100 // columns), fontsize=10)
        axes.grid(alpha=0.3)
        under = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.2), "frameon": False}
        axes.legend(fontsize=7, ncols=6 // columns, **under)
    return figure_to_picture(figure)


def _draw_examples(figure: SubFigure, examples: dict[str, np.ndarray]) -> None:
    for n, (name, images) in enumerate(examples.items()):
        axes = figure.add_subplot(len(examples), 1, n + 1, xticks=[], yticks=[], frameon=False)
        pictures = [np.asarray(to_picture(x).convert("RGB")) for x in images[:EXAMPLES]]
        spaced = [np.pad(x, [(0, 0), (0, 2), (0, 0)], constant_values=255) for x in pictures]
        axes.set_anchor("E")
        axes.imshow(np.hstack(spaced), interpolation="nearest")
        axes.set_ylabel(textwrap.fill(name, 12), fontsize=8, rotation=0, ha="right", va="center")


def _draw_curves(axes: Axes, table: Table, colours: dict[str, str]) -> None:
    """Plots the means, with a band from the lowest seed to the highest, at even spacing."""
    for row, cells in table.rows.items():
        x, y = [table.columns.index(column) for column in cells], np.array(list(cells.values()))
        axes.plot(x, y.mean(1), "o-", markersize=3, color=colours[row], label=row)
        axes.fill_between(x, y.min(1), y.max(1), color=colours[row], alpha=0.2, linewidth=0)
    axes.set_xticks(range(len(table.columns)), table.columns)
    axes.set_xlabel(str(table.axis))


def _draw_dots(axes: Axes, table: Table, colours: dict[str, str]) -> None:
    """Plots a dot for each seed."""
    for n, (row, cells) in enumerate(table.rows.items()):
        offset = 0.6 * ((n + 0.5) / len(table.rows) - 0.5)
        points = [(table.columns.index(c) + offset, y) for c, ys in cells.items() for y in ys]
        axes.plot(*np.transpose(points), "o", color=colours[row], alpha=0.7, label=row)
    labels = [textwrap.fill(column, 12, break_long_words=False) for column in table.columns]
    axes.set_xticks(range(len(labels)), labels, fontsize=8)
    axes.set_xlim(-0.5, len(labels) - 0.5)
