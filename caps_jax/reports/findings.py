"""The record from which a run's report and pictures are made."""

import dataclasses
from typing import Any

import numpy as np

from caps_jax.data.dataset import Dataset, Split, label_name
from caps_jax.models.classifier import RoutingTrace
from caps_jax.tasks.class_scores import predicted_labels


@dataclasses.dataclass(frozen=True, kw_only=True)
class Findings:
    """A run's results on its test split, whatever its task.

    Attributes:
        title: The report's heading.
        summary: Lines on the hardware, the data, the network and the training.
        caveats: What a reader of the scores must know.
        result, log: The contents of result.json and of metrics.jsonl.
        steps_per_epoch: The scale of the curves' horizontal axes.
        task, dataset: What the run has learnt, and from which data.
        test, names, groups: Each scored example as the network saw it, its name, and any group.
        outputs: The task's `eval_outputs` for each scored example.
        shown, shown_output: The rows of the few examples to show, and their whole output.
        trace: The routing of the first few shown examples, if the network can be traced.
        decoder: The network's decoder, if it has one.
    """

    title: str
    summary: list[str]
    caveats: list[str]
    result: dict[str, Any]
    log: list[dict[str, Any]]
    steps_per_epoch: float
    task: Any
    dataset: Dataset
    test: Split
    names: np.ndarray
    groups: np.ndarray | None
    outputs: np.ndarray
    shown: np.ndarray
    shown_output: Any
    trace: RoutingTrace | None
    decoder: Any


class ClassFindings(Findings):
    """The findings of a classifier, whose `outputs` are the lengths of the class capsules."""

    @property
    def answers(self) -> np.ndarray:
        return predicted_labels(self.outputs, self.dataset.multi_label)

    def truth(self, row: int) -> str:
        return label_name(self.test.labels[row], self.dataset.class_names)

    def answer(self, row: int) -> str:
        label = predicted_labels(self.outputs[row], self.dataset.multi_label)
        return label_name(label, self.dataset.class_names)

    def origin(self, row: int) -> str:
        """Returns the example's file name, or its row in the source."""
        name = self.names[row]
        return name if isinstance(name, str) else f"row {name}"
