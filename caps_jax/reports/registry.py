"""For each task, the function that writes a finished run's report into its folder."""

from collections.abc import Callable
from pathlib import Path

from caps_jax.reports import classification, redrawing, segmentation
from caps_jax.reports.findings import Findings

REPORTS: dict[str, Callable[[Findings, Path], None]] = {
    "classification": classification.write,
    "segmentation": segmentation.write,
    "redrawing": redrawing.write,
}
