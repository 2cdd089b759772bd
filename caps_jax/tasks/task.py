"""The interface of a task. The training loop and sweeps know a task only through it."""

import abc
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from caps_jax.data.augmentation.augment import Augmentation
from caps_jax.data.dataset import Dataset, Split
from caps_jax.data.splits.holding_out import each_class_in_turn
from caps_jax.support.errors import RunError
from caps_jax.support.settings import Settings

Metrics = dict[str, Array]  # A value for each example of a batch, by name.
Scores = dict[str, float]  # A value for a whole batch or split, by name.
Result = dict[str, Any]  # The contents of result.json, or a part of them.


class Hyperparameters(NamedTuple):
    """The settings that a step takes as arrays, so that changing them compiles nothing again.

    `options` has any traced options of a user's "routing" and "loss".
    """

    learning_rate: Array
    weight_decay: Array
    clip_norm: Array
    m_plus: Array
    m_minus: Array
    down_weight: Array
    spread_start: Array
    spread_end: Array
    reconstruction_weight: Array
    agreement_scale: Array
    seed: Array
    options: dict[str, dict[str, Any]]

    @classmethod
    def of(cls, config: Any, options: dict[str, dict[str, Any]] | None = None) -> Self:
        """Takes the settings of these names from a resolved `Config`."""
        values: dict[str, Any] = {x: np.float32(getattr(config, x)) for x in TRACED_SETTINGS}
        values["seed"] = np.uint32(config.seed)
        return cls(**values, options=jax.tree.map(np.float32, options or {}))


TRACED_SETTINGS = tuple(name for name in Hyperparameters._fields if name != "options")


class Monitor(NamedTuple):
    """The validation score that picks a checkpoint or a trial. Only a loss is better if lower."""

    name: str

    @property
    def sign(self) -> int:
        return -1 if self.name.endswith("loss") else 1

    @property
    def is_fraction(self) -> bool:
        """Whether the score lies in 0..1, and so is shown in percent."""
        return self.sign > 0

    @property
    def column(self) -> str:
        """The score's name in result.json and in the log."""
        return f"validation_{self.name}"

    @property
    def sample_column(self) -> str:
        """Its name in the log where it was taken on a sample of the validation split."""
        return f"sample_{self.name}"

    def merit(self, scores: Scores) -> tuple[float, float]:
        """Returns a key that is higher for better scores. The loss breaks ties."""
        return self.sign * scores[self.name], -scores["loss"]

    def in_words(self, value: float) -> str:
        return f"{value:.4f}" if self.sign < 0 else f"{value:.2%}"

    def difference_in_words(self, value: float) -> str:
        """Formats a difference of scores. That of two percentages is in points."""
        return f"{value:.4f}" if self.sign < 0 else f"{100 * value:.2f}"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Task(abc.ABC):
    """What a network is trained to do with the examples of a data set.

    Attributes:
        class_names, class_counts: The classes, and their examples or pixels in the training split.
        loss, class_weights, monitor, background, augmentation: The run's settings of these names.
        own: Any "loss" and "augment" of the user's, with their options bound.
    """

    name: ClassVar[str]
    default_model: ClassVar[str]
    losses: ClassVar[tuple[str, ...]] = ("margin", "spread", "cross_entropy")  # for --loss
    reads_masks: ClassVar[bool] = False  # Whether a label is a mask, and not a class.
    has_predictions: ClassVar[bool] = True  # Whether a run writes predictions.csv.
    examples_shown: ClassVar[int] = 30
    unused_settings: ClassVar[frozenset[str]] = frozenset()

    class_names: tuple[str, ...]
    class_counts: tuple[int, ...]
    loss: str
    class_weights: str
    monitor: str
    background: str | None
    augmentation: Augmentation
    own: Mapping[str, Callable[..., Any]] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        for flag, choices in {"loss": self.losses, "monitor": self.scores}.items():
            if (value := getattr(self, flag)) not in choices and flag not in self.own:
                raise RunError(f"--{flag} must be one of {', '.join(choices)}, got {value!r}")

    def own_loss(self, output: Any, targets: Array, hyper: Hyperparameters) -> Array:
        """Returns the user's loss of each example."""
        loss = self.own["loss"](output, targets, **hyper.options.get("loss", {}))
        if (found := getattr(loss, "shape", type(loss).__name__)) != targets.shape[:1]:
            raise RunError(
                f"--loss={self.loss} must return a loss for each example, "
                f"{targets.shape[:1]}, got {found}"
            )
        return loss.astype(jnp.float32)

    def own_augmented(self, keys: Array, examples: Any) -> Any:
        """Applies any augmentation of the user's to each example, with a key of its own."""
        if "augment" not in self.own:
            return examples

        def augment(key: Array, example: Any) -> Any:
            changed = self.own["augment"](jax.random.fold_in(key, 6), example)
            before, after = (jax.tree.map(jnp.shape, x) for x in (example, changed))
            if before != after:
                raise RunError(f"--augment must keep an example's shape {before}, got {after}")
            return jax.tree.map(lambda x, like: x.astype(like.dtype), changed, example)

        return jax.vmap(augment)(keys, examples)

    @property
    @abc.abstractmethod
    def scores(self) -> tuple[str, ...]:
        """The names of the scores that result.json and a sweep's results.csv hold."""

    @staticmethod
    @abc.abstractmethod
    def defaults(general: Settings, flags: Settings, dataset: Dataset) -> Settings:
        """Adapts the defaults of the data and the model to the task, and adds a `monitor`.

        Raises:
            RunError: The flags or the data do not suit the task.
        """

    @staticmethod
    def network_shape(image_shape: tuple[int, ...], crop: int | None) -> tuple[int, ...]:
        """Returns the shape of the images that the network is built for, and evaluated on."""
        return (crop, crop, image_shape[2]) if crop else image_shape

    @abc.abstractmethod
    def train_loss(
        self, model: Any, hyper: Hyperparameters, batch: Split, keys: Array, progress: Array
    ) -> Metrics:
        """Augments each example with its key, and returns its "loss" and any other metrics.

        `progress` is the fraction of the run's steps that have been taken.
        """

    @abc.abstractmethod
    def evaluate(self, model: Any, hyper: Hyperparameters, batch: Split) -> tuple[Metrics, Any]:
        """Returns each example's metrics and output. The model never sees the labels."""

    @abc.abstractmethod
    def eval_outputs(self, output: Any, own_masks: np.ndarray | None) -> np.ndarray:
        """Returns the part of `evaluate`'s output that is small enough to keep for a split.

        `own_masks` are the examples' masks at their own size, if `evaluate` had resized ones.
        """

    def crop_size(self, model: Any) -> tuple[int, ...]:
        """Returns the size to which images at their own sizes are cut for a training step.

        A network that standardises its input must see as much in training as in evaluation.
        """
        crop = self.augmentation.crop
        if crop and not getattr(model, "standardize", False):
            return crop, crop
        return model.image_shape[:2]

    def predictions(self, outputs: np.ndarray, labels: np.ndarray) -> list[list[Any]]:
        """Returns a header and each example's row of predictions.csv, if the task has that."""
        return []

    def overall(self, outputs: np.ndarray, labels: np.ndarray) -> Scores:
        """Returns the scores that are not means of `evaluate`'s metrics, from `eval_outputs`."""
        found = self.weighted(outputs, labels, np.ones((len(labels), 1)))
        return {name: float(x[0]) for name, x in found.items() if not np.isnan(x[0])}

    def weighted(
        self, outputs: np.ndarray, labels: np.ndarray, weights: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Returns the scores of `overall`, `[R]`, if examples count as `weights [N, R]` says."""
        return {}

    def details(self, outputs: np.ndarray, labels: np.ndarray, groups: np.ndarray | None) -> Result:
        """Returns what else result.json holds on a split, such as intervals."""
        return {}

    def beats_constant(self, outputs: np.ndarray, labels: np.ndarray) -> bool:
        """Returns whether the answers are better than one that ignores the input would be."""
        return True

    def calibrate(self, outputs: np.ndarray, validation: np.ndarray) -> tuple[np.ndarray, Result]:
        """Returns the test outputs after any fit on validation data, and the scores of the fit."""
        return outputs, {}

    def relabel(
        self, labels: Any, names: tuple[str, ...], multi_label: bool, values: dict[str, int] | None
    ) -> Any:
        """Converts the labels of other data, whose classes are `names`, to this task's classes.

        `multi_label` and `values` are the run's `multi_label` and `label_values`.
        """
        return labels

    def check_data(self, dataset: Dataset) -> None:
        """Raises RunError if the monitored score cannot be had from the validation split."""
        return

    def describe_data(self, dataset: Dataset) -> list[str]:
        """Returns what the user should know of the labels before training."""
        return []

    def class_frequencies(self, dataset: Dataset) -> np.ndarray:
        """Returns the fraction of the training targets that hold each class."""
        return dataset.class_counts / dataset.train.size

    def rows_to_show(self, outputs: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Returns the rows of the few test examples that the run's pictures show."""
        return each_class_in_turn(labels)[: self.examples_shown]

    @abc.abstractmethod
    def summary(self, result: Result) -> str:
        """Returns the result in one sentence."""
