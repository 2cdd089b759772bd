"""Plots a run's log."""

import math
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from caps_jax.reports.pictures import figure_to_picture

_PANELS = {
    "Loss": ("loss", "margin_loss", "spread_loss", "cross_entropy_loss", "validation_loss"),
    "Accuracy": ("accuracy", "validation_accuracy", "validation_balanced_accuracy"),
    "Dice and IoU": ("validation_dice", "validation_iou"),
    "Mean capsule length": ("primary_length", "class_length", "longest_class_length"),
    "Share of dead channels and capsules": ("dead_stem", "dead_primary", "dead_classes"),
    "Coupling entropy (1 is uniform)": ("coupling_entropy",),
    "Learning rate": ("learning_rate",),
}
_COLUMNS, _MAX_MARKED_POINTS = 3, 40
_NOISY_METRICS = {"loss", "margin_loss", "spread_loss", "cross_entropy_loss", "accuracy"}
_MIN_SMOOTHED_POINTS = 15


def plot_curves(log: list[dict[str, Any]], steps_per_epoch: float) -> Image.Image:
    """Plots the log by epoch. Metrics of single batches are drawn faintly, under a running mean."""
    logged = {name for line in log for name in line}
    panels = {title: names for title, names in _PANELS.items() if logged.intersection(names)}
    rows = math.ceil(len(panels) / _COLUMNS)
    figure = Figure(figsize=(12, 3.2 * rows))  # An automatic layout would double the time.
    figure.subplots_adjust(0.055, 0.15 / rows, 0.99, 1 - 0.1 / rows, wspace=0.24, hspace=0.36)
    for n, (title, names) in enumerate(panels.items()):
        axes = figure.add_subplot(rows, _COLUMNS, n + 1)
        for name in names:
            if points := [(x["step"] / steps_per_epoch, x[name]) for x in log if name in x]:
                epochs, values = np.array(points).T
                is_noisy = name in _NOISY_METRICS and len(points) > _MIN_SMOOTHED_POINTS
                marker = "o" if len(points) <= _MAX_MARKED_POINTS and not is_noisy else None
                shown = _smoothed(values) if is_noisy else values
                (curve,) = axes.plot(epochs, shown, label=name, marker=marker, ms=3)
                if is_noisy:
                    axes.plot(epochs, values, color=curve.get_color(), alpha=0.15)
        axes.set(title=title, xlabel="epoch")
        axes.ticklabel_format(useOffset=False)
        if "dead_primary" in names:
            axes.set_ylim(-0.03, 1.03)
        axes.grid(alpha=0.3)
        if len(axes.lines) > 1:
            axes.legend(fontsize="small")
    return figure_to_picture(figure)


def _smoothed(values: np.ndarray) -> np.ndarray:
    """Returns a running mean over a twentieth of the curve. The window narrows at the ends."""
    indices = np.arange(len(values))
    radius = np.minimum(max(2, len(values) // 40), indices)
    first, last = indices - radius, np.minimum(indices + radius + 1, len(values))
    sums = np.concatenate([[0], values.cumsum()])
    return (sums[last] - sums[first]) / (last - first)
