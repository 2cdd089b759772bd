"""What the end of a run hands to its pictures and its report."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from caps_jax import CapsNetOutput
from caps_jax.data.dataset import Dataset, Split
from caps_jax.models import images
from caps_jax.models.trained import name_of, predicted


@dataclasses.dataclass(frozen=True, kw_only=True)
class Findings:
    """A classifier's results on the test set.

    Attributes:
        caveats: What a reader of the scores must know.
        source: The data that the run was given.
        test, names, lengths: Every example as the network saw it, its name, and its scores.
        shown, output: The rows of a few, and their outputs.
        routed: For the first of those shown, a trace's `primary` and `couplings`; none for a CNN.
        perturbed: For the first ones too, the results of `perturb`; none without a decoder.
    """

    title: str
    class_names: Sequence[str]
    caveats: list[str]
    summary: list[str]
    result: dict[str, Any]
    log: list[dict[str, Any]]
    source: Dataset
    batch_size: int
    test: Split
    names: np.ndarray
    groups: np.ndarray | None
    lengths: np.ndarray
    shown: np.ndarray
    output: CapsNetOutput
    routed: list[tuple[np.ndarray, np.ndarray]]
    perturbed: list[np.ndarray]

    @property
    def multi_label(self) -> bool:
        return self.test.labels.ndim == 2

    def truth(self, row: int) -> str:
        return name_of(self.test.labels[row], self.class_names)

    def answer(self, row: int) -> str:
        return name_of(predicted(self.lengths[row], self.multi_label), self.class_names)

    def original(self, row: int, side: int) -> np.ndarray:
        """The example's file, for a picture of this size, or else the network's input."""
        if self.source.root:
            with contextlib.suppress(ValueError):  # It may have gone since.
                return images.read(
                    self.source.root / self.names[row], self.source.pixel_range, side
                )
        return self.test.images[row]

    def origin(self, row: int) -> str:
        name = self.names[row]
        return name if isinstance(name, str) else f"row {name}"
