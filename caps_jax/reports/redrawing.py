"""Writes a transforming auto-encoder's report: its redrawn images, and its predicted shifts."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from caps_jax.reports.findings import Findings
from caps_jax.reports.html import page, picture
from caps_jax.reports.pictures import figure_to_picture, save_figure, to_picture
from caps_jax.support.writing import write_png, write_text

_MAX_POINTS = 2000


def write(findings: Findings, folder: Path) -> None:
    redrawn = _draw_redrawings(*findings.shown_output[:3])
    write_png(folder / "transformed.png", redrawn)
    true, predicted = findings.outputs.swapaxes(0, 1)
    explained = findings.result["test_explained_variance"]
    shifts = save_figure(_plot_shifts(true, predicted, explained), folder / "shifts")
    body = picture(redrawn, "Redrawn images"), picture(shifts, "Shifts")
    write_text(folder / "report.html", page(findings.title, *body))


def _draw_redrawings(inputs: np.ndarray, targets: np.ndarray, outputs: np.ndarray) -> Image.Image:
    figure = Figure(figsize=(0.4 + len(inputs), 3.1), layout="constrained")
    rows = {"input": inputs, "target": targets, "output": outputs}
    grid = figure.subplots(len(rows), len(inputs), squeeze=False)
    for row, (name, images) in zip(grid, rows.items(), strict=True):
        row[0].set_ylabel(name)
        for axes, image in zip(row, images, strict=True):
            axes.imshow(to_picture(image.clip(0, 1)).convert("RGB"))
            axes.set(xticks=[], yticks=[])
    return figure_to_picture(figure)


def _plot_shifts(true: np.ndarray, predicted: np.ndarray, explained: float) -> Figure:
    """Plots predicted against true shifts. Both are `[N, 2]`, in rows and columns."""
    figure = Figure(figsize=(7, 4.4), layout="compressed")
    figure.suptitle(f"The poses explain {explained:.1%} of the variance of the true shift")
    for n, axes in enumerate(figure.subplots(1, 2, sharex=True, sharey=True)):
        axes.axline((0, 0), slope=1, color="grey", linewidth=1)
        axes.scatter(true[:_MAX_POINTS, n], predicted[:_MAX_POINTS, n], s=6, alpha=0.25)
        axes.set(title=("Down", "Right")[n], xlabel="true shift (pixels)", aspect="equal")
        axes.set_ylabel("" if n else "predicted shift (pixels)")
    return figure
