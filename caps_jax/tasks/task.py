"""The interface of a task. The step, the loop, sweeps, `predict` and `export` know no other."""

import abc
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
from jax import Array

from caps_jax.data.dataset import Dataset, Split
from caps_jax.models.trained import TrainedModel
from caps_jax.support.errors import RunError
from caps_jax.training.config import Config
from caps_jax.training.hyperparameters import Hyperparameters, Metrics
from caps_jax.training.identity import Settings

if TYPE_CHECKING:
    from caps_jax.training.run import Run

Result = dict[str, Any]


class Classes(NamedTuple):
    """The classes' names, and their examples or pixels in training."""

    names: tuple[str, ...] = ()
    counts: tuple[int, ...] = ()


class Task(abc.ABC):
    """What a network is trained to do with a data set's examples.

    Attributes:
        scores: The metrics that result.json and sweeps give. A sweep ranks by the first.
        losses: The values of --loss that it takes.
        served: The fields of the network's output that `predict` and `export` give, with their
            axes: the scores, and then any poses.
        gives_masks: Whether its answer is a class for each pixel, and not a row of a table.
    """

    scores: tuple[str, ...]
    losses: ClassVar[tuple[str, ...]] = ("margin", "spread", "cross_entropy")
    served: ClassVar[dict[str, str]]
    gives_masks: ClassVar[bool] = False

    def __init__(self, config: Config, classes: Classes) -> None:
        if config.loss not in self.losses:
            raise RunError(
                f"--loss must be one of {', '.join(self.losses)} for this task, got {config.loss}"
            )
        self.config, self.classes = config, classes

    @staticmethod
    @abc.abstractmethod
    def defaults(usual: Settings, asked: Config, dataset: Dataset) -> Settings:
        """The run's defaults, given those of its data and network. It may raise RunError."""

    @abc.abstractmethod
    def train_loss(
        self, model: Any, hyper: Hyperparameters, batch: Split, keys: Array, progress: Array
    ) -> Metrics:
        """Each example's "loss" and other metrics, after augmenting it with a key of its own.

        `progress` is the share of the run that has passed.
        """

    @abc.abstractmethod
    def evaluate(self, model: Any, hyper: Hyperparameters, batch: Split) -> tuple[Metrics, Any]:
        """Each example's metrics and outputs. The model never sees the labels."""

    @abc.abstractmethod
    def eval_outputs(self, output: Any) -> np.ndarray:
        """The part of the outputs that is small enough to keep for a whole split."""

    def overall(self, outputs: np.ndarray, labels: np.ndarray) -> dict[str, float]:
        """The scores that are no means over examples, from a split's `eval_outputs`."""
        return {}

    def details(self, outputs: np.ndarray, labels: np.ndarray, groups: np.ndarray | None) -> Result:
        """What else result.json has on the test split."""
        return {}

    def on_data(self, dataset: Dataset) -> list[str]:
        """What the user should know before training."""
        return []

    def class_shares(self, dataset: Dataset) -> np.ndarray:
        """How often each class is among the targets in training."""
        return dataset.class_counts / dataset.train.size

    @abc.abstractmethod
    def conclude(self, run: "Run", result: Result, outputs: np.ndarray) -> Callable[[], None]:
        """Adds its own scores to the result, and returns a function that writes its pictures.

        `outputs` are the test split's `eval_outputs`. All processes call this; the first draws.
        """

    @abc.abstractmethod
    def summary(self, result: Result) -> str:
        """The result in a sentence."""

    @staticmethod
    def score_names(model: TrainedModel) -> list[str]:
        """The headings of the scores that are served."""
        return list(model.class_names)

    @staticmethod
    def label(model: TrainedModel, scores: np.ndarray) -> str | None:
        """The answer for one image, if the task has answers."""
        return None
