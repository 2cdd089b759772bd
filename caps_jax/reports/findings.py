"""What the end of a run hands to its pictures and its report."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from caps_jax import CapsNetOutput
from caps_jax.data.dataset import Split
from caps_jax.models.trained import name_of, predicted


@dataclasses.dataclass(frozen=True, kw_only=True)
class Findings:
    """A classifier's results on the test set.

    Attributes:
        test, names, lengths: Every example as the network saw it, its name, and its scores.
        shown, output: The rows of a few, and their outputs.
        routed: For the first of those shown, a trace's `primary` and `couplings`; none for a CNN.
        perturbed: For the first ones too, the results of `perturb`; none without a decoder.
    """

    title: str
    class_names: Sequence[str]
    summary: list[str]
    result: dict[str, Any]
    log: list[dict[str, Any]]
    test: Split
    names: np.ndarray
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

    def origin(self, row: int) -> str:
        name = self.names[row]
        return name if isinstance(name, str) else f"row {name}"
