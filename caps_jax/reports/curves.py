"""Plots a run's log, and a classifier's ROC and precision-recall curves."""

import fnmatch
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from caps_jax.reports.pictures import can_draw
from caps_jax.support.console import printable
from caps_jax.tasks.class_scores import threshold_curves

_LOSSES = ("loss", "margin_loss", "spread_loss", "cross_entropy_loss", "own_loss")
_PANELS = {
    "Loss": (*_LOSSES, "validation_loss"),
    "Accuracy": ("accuracy", "validation_accuracy", "validation_balanced_accuracy"),
    "Dice and IoU": ("validation_dice", "validation_iou", "validation_miou"),
    "Mean capsule length": ("primary_length", "class_length", "longest_class_length"),
    "Share of dead channels and capsules": ("dead_*",),
    "Coupling entropy (1 is uniform)": ("coupling_entropy",),
    "Learning rate": ("learning_rate",),
}
_COLUMNS, _MAX_MARKED_POINTS = 3, 40
_NOISY_METRICS = {*_LOSSES, "accuracy"}
_OTHER_METRICS_OF_A_STEP = {"step", "learning_rate", "reconstruction_loss", "mean_length"}
_MIN_SMOOTHED_POINTS = 15
_MAX_CURVES, _MAX_LETTERS = 10, 32


def plot_curves(log: list[dict[str, Any]], steps_per_epoch: float) -> Figure:
    """Plots the log by epoch. Metrics of single batches are drawn faintly, under a running mean."""
    logged = [*dict.fromkeys(name for line in log for name in line)]
    found = {
        k: [name for x in each for name in fnmatch.filter(logged, x)] for k, each in _PANELS.items()
    }
    of_steps = {name for line in log if "loss" in line for name in line}
    found["Auxiliary losses"] = sorted(of_steps - _NOISY_METRICS - _OTHER_METRICS_OF_A_STEP)
    panels = {title: names for title, names in found.items() if names}
    rows = max(1, math.ceil(len(panels) / _COLUMNS))  # The log may have been lost.
    figure = Figure(figsize=(12, 3.2 * rows))  # An automatic layout would double the time.
    figure.subplots_adjust(0.055, 0.15 / rows, 0.99, 1 - 0.1 / rows, wspace=0.24, hspace=0.36)
    for n, (title, names) in enumerate(panels.items()):
        axes = figure.add_subplot(rows, _COLUMNS, n + 1)
        for name in names:
            points = [(x["step"] / steps_per_epoch, x[name]) for x in log if name in x]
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
        if len(axes.lines) > 1 or title not in _PANELS:
            axes.legend(fontsize="small")
    return figure


def plot_thresholds(
    lengths: np.ndarray, labels: np.ndarray, names: Sequence[str]
) -> dict[str, Figure]:
    """Plots each class against the rest, for the ten classes that have the lowest AUROC."""
    curves = threshold_curves(lengths, labels)
    if not curves:
        return {}
    shown = sorted(sorted(curves, key=lambda n: curves[n].auroc)[:_MAX_CURVES])
    figures = {name: Figure(figsize=(5.4, 4.6)) for name in ("roc", "precision_recall")}
    roc, precision = (x.add_axes((0.12, 0.11, 0.85, 0.81)) for x in figures.values())
    for n in shown:
        x, name = curves[n], " ".join(printable(names[n]).split())[:_MAX_LETTERS]
        name = f" {name}" if can_draw(name) else f"class {n}"  # A leading "_" would hide a label.
        roc.plot(x.false_alarms, x.recall, label=f"{name} ({x.auroc:.3f})")
        precision.step(x.recall, x.precision, label=f"{name} ({x.average_precision:.3f})")
    roc.plot([0, 1], [0, 1], ":", color="0.6")
    roc.set(xlabel="false positive rate", ylabel="true positive rate", title="ROC")
    precision.set(xlabel="recall", ylabel="precision", title="Precision and recall")
    some = f"The {len(shown)} worst classes" if len(shown) < len(curves) else "Class"
    for axes, area, corner in (roc, "AUROC", "right"), (precision, "average precision", "left"):
        axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
        axes.grid(alpha=0.3)
        legend = axes.legend(title=f"{some} ({area})", fontsize="small", loc=f"lower {corner}")
        for text in legend.get_texts():
            text.set_parse_math(False)
    return figures


def _smoothed(values: np.ndarray) -> np.ndarray:
    """Returns a running mean over a twentieth of the curve. The window narrows at the ends."""
    indices = np.arange(len(values))
    radius = np.minimum(max(2, len(values) // 40), indices)
    first, last = indices - radius, np.minimum(indices + radius + 1, len(values))
    sums = np.concatenate([[0], values.cumsum()])
    return (sums[last] - sums[first]) / (last - first)
