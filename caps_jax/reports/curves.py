"""Plots a run's log."""

import math
from typing import Any

from matplotlib.figure import Figure
from PIL import Image

from caps_jax.reports.pixels import figure_to_picture

_PANELS = {
    "Loss": ("loss", "margin_loss", "spread_loss", "cross_entropy_loss", "validation_loss"),
    "Accuracy": ("accuracy", "validation_accuracy"),
    "Mean capsule length": ("primary_length", "class_length", "longest_class_length"),
    "Share of dead channels and capsules": ("dead_stem", "dead_primary", "dead_classes"),
    "Coupling entropy (1 is uniform)": ("coupling_entropy",),
    "Learning rate": ("learning_rate",),
}
_COLUMNS, _MOST_MARKED = 3, 40


def plot_curves(log: list[dict[str, Any]]) -> Image.Image:
    logged = {name for line in log for name in line}
    panels = {title: names for title, names in _PANELS.items() if logged.intersection(names)}
    rows = math.ceil(len(panels) / _COLUMNS)
    figure = Figure(figsize=(12, 3 * rows), layout="constrained")
    for n, (title, names) in enumerate(panels.items()):
        axes = figure.add_subplot(rows, _COLUMNS, n + 1)
        for name in names:
            if points := [(line["step"], line[name]) for line in log if name in line]:
                marker = "o" if len(points) <= _MOST_MARKED else None
                axes.plot(*zip(*points, strict=True), label=name, marker=marker, markersize=3)
        axes.set(title=title, xlabel="step")
        axes.ticklabel_format(useOffset=False)
        if "dead_primary" in names:
            axes.set_ylim(-0.03, 1.03)
        axes.grid(alpha=0.3)
        if len(axes.lines) > 1:
            axes.legend()
    return figure_to_picture(figure)
