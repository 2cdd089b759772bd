"""The task of telling which class, or which classes, an image shows."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike

from caps_jax.capsules import upcast
from caps_jax.data.dataset import Dataset, Split, label_name
from caps_jax.data.decoding.images import centre_crop
from caps_jax.data.decoding.pixels import to_unit_range
from caps_jax.losses import margin_loss, reconstruction_loss, spread_loss
from caps_jax.models.classifier import CapsNetOutput
from caps_jax.support.errors import RunError, some_of
from caps_jax.support.settings import Settings
from caps_jax.tasks import class_scores
from caps_jax.tasks.task import Hyperparameters, Metrics, Result, Task

_CLASSES_LISTED = 20
_BEYOND_CHANCE = 2.33  # in standard deviations
_UNEVEN_RATIO = 2  # of the commonest class's examples to the rarest's


class Classification(Task):
    """A label is a class number, or a multi-hot row."""

    name = "classification"
    default_model = "capsnet"

    @property
    def scores(self) -> tuple[str, ...]:
        return "accuracy", "loss", *class_scores.OVERALL, *self._monitored_class()

    def _monitored_class(self) -> dict[str, tuple[str, int]]:
        """If the monitor is like "recall:crack", maps it to the score's name and the class."""
        kind, _, name = self.monitor.partition(":")
        if kind in class_scores.OF_A_CLASS and name in self.class_names:
            return {self.monitor: (kind, self.class_names.index(name))}
        return {}

    @staticmethod
    def defaults(general: Settings, flags: Settings, dataset: Dataset) -> Settings:
        defaults = general | {"monitor": "accuracy"}
        if dataset.multi_label and general.get("loss") == "spread":
            defaults["loss"] = "margin"  # The spread loss sets no threshold for being present.
        return defaults

    def train_loss(
        self, model: Any, hyper: Hyperparameters, batch: Split, keys: Array, progress: Array
    ) -> Metrics:
        images = self.own_augmented(keys, jax.vmap(self.augmentation)(keys, batch.images))
        for_dropout = jax.vmap(jax.random.fold_in, (0, None))(keys, 2)
        output = model(images, multi_hot(batch.labels, model.num_classes), keys=for_dropout)
        metrics = self.score(output, model.stretched(images), batch.labels, hyper, progress)
        if self.class_weights == "none":
            return metrics
        extra = balancing_weights(batch.labels, self.class_counts) - 1
        return metrics | {"loss": metrics["loss"] + extra * metrics[self._loss_name]}

    def evaluate(self, model: Any, hyper: Hyperparameters, batch: Split) -> tuple[Metrics, Any]:
        images = to_unit_range(centre_crop(batch.images, model.image_shape))
        output = model(images)
        return self.score(output, model.stretched(images), batch.labels, hyper), output

    @property
    def _loss_name(self) -> str:
        return "own_loss" if "loss" in self.own else f"{self.loss}_loss"

    def score(
        self,
        output: CapsNetOutput,
        images: Array,
        labels: np.ndarray,
        hyper: Hyperparameters,
        progress: ArrayLike = 1.0,
    ) -> Metrics:
        """Returns each example's loss, its two terms, its mean length, and whether it is right."""
        is_right = class_scores.predicted_labels(output.lengths, labels.ndim == 2) == labels
        class_loss = self._class_loss(output, labels, hyper, progress)
        if output.reconstructions is None:
            reconstruction = jnp.zeros_like(class_loss)
        else:
            reconstruction = reconstruction_loss(output.reconstructions, images)
        return {
            "loss": class_loss + hyper.reconstruction_weight * reconstruction,
            self._loss_name: class_loss,
            "reconstruction_loss": reconstruction,
            "accuracy": is_right.reshape(len(labels), -1).all(1).astype(jnp.float32),
            "mean_length": output.lengths.mean(-1, dtype=jnp.float32),
        }

    def _class_loss(
        self, output: CapsNetOutput, labels: np.ndarray, hyper: Hyperparameters, progress: ArrayLike
    ) -> Array:
        targets = multi_hot(labels, output.lengths.shape[-1])
        if "loss" in self.own:
            return self.own_loss(output, targets, hyper)
        if self.loss == "margin":
            margins = {"m_plus": hyper.m_plus, "m_minus": hyper.m_minus}
            return margin_loss(output.lengths, targets, down_weight=hyper.down_weight, **margins)
        if self.loss == "spread":
            margin = hyper.spread_start + (hyper.spread_end - hyper.spread_start) * progress
            return spread_loss(output.lengths, targets, margin=margin)
        logits = upcast(output.logits)
        if labels.ndim == 2:
            return optax.sigmoid_binary_cross_entropy(logits, targets).sum(-1)
        return optax.softmax_cross_entropy(logits, targets)

    def eval_outputs(self, output: CapsNetOutput, own_masks: np.ndarray | None) -> np.ndarray:
        return np.asarray(output.lengths)

    def predictions(self, outputs: np.ndarray, labels: np.ndarray) -> list[list[Any]]:
        """The scores keep all their digits, so that the AUROC can be computed from the file."""
        answers, names = class_scores.predicted_labels(outputs, labels.ndim == 2), self.class_names
        examples = zip(labels, answers, outputs, strict=True)
        rows = ([label_name(y, names), label_name(x, names), *scores] for y, x, scores in examples)
        return [["label", "prediction", *names], *rows]

    def check_data(self, dataset: Dataset) -> None:
        labels = dataset.validation.labels
        if len(labels) and self.monitor in self.scores[2:]:
            lengths = np.ones((len(labels), len(self.class_names)), np.float32)
            if self.monitor not in self.overall(lengths, labels):
                absent = np.array(self.class_names)[dataset.counts_in(dataset.validation) == 0]
                raise RunError(
                    f"--monitor: the validation images give no {self.monitor}, as they lack "
                    f"{some_of(absent.tolist()) or 'a class'}: give a larger --validation_size"
                )

    def weighted(
        self, outputs: np.ndarray, labels: np.ndarray, weights: np.ndarray
    ) -> dict[str, np.ndarray]:
        """A class that is never answered has a precision of 0, as in scikit-learn."""
        known = class_scores.weighted(outputs, labels, weights)
        known["class_precision"] = np.nan_to_num(known["class_precision"])
        found = {name: known[name] for name in class_scores.OVERALL}
        for name, (kind, index) in self._monitored_class().items():
            found[name] = known[f"class_{kind}"][:, index]
        return found

    def details(self, outputs: np.ndarray, labels: np.ndarray, groups: np.ndarray | None) -> Result:
        return class_scores.details(outputs, labels, groups, self.class_names)

    def beats_constant(self, outputs: np.ndarray, labels: np.ndarray) -> bool:
        return class_scores.agreement_beyond_chance(outputs, labels) > _BEYOND_CHANCE

    def relabel(
        self, labels: Any, names: tuple[str, ...], multi_label: bool, values: dict[str, int] | None
    ) -> Any:
        """Classes are matched by name. A number keeps its meaning, or else counts from 0."""
        index = {name: n for n, name in enumerate(self.class_names)}
        if values:
            index = {str(value): index[name] for name, value in values.items()} | index
        elif not any(name.isdecimal() for name in index) and (values == {} or "0" in names):
            index |= {str(n): n for n in range(len(self.class_names))}
        if unknown := [name for name in names if name not in index]:
            raise RunError(f"the run knows {some_of(self.class_names)}, and not {some_of(unknown)}")
        if labels.ndim == 2 and not multi_label:
            raise RunError("these images have several classes each, and the run gives only one")
        order = np.array([index[name] for name in names], np.int32)
        if not multi_label:
            return order[labels]
        rows = labels if labels.ndim == 2 else np.eye(len(names), dtype=np.uint8)[labels]
        return rows @ np.eye(len(self.class_names), dtype=np.uint8)[order]

    def describe_data(self, dataset: Dataset) -> list[str]:
        counts = np.array([*map(dataset.counts_in, dataset.splits.values())]).T
        each = [
            f"{x} {'/'.join(map(str, n))}" for x, n in zip(dataset.class_names, counts, strict=True)
        ]
        lines = [f"Classes (train/validation/test): {some_of(each, _CLASSES_LISTED)}"]
        if dataset.groups:
            sizes = (str(len({*dataset.groups.get(x, ())})) for x in dataset.splits)
            lines.append(f"Groups (train/validation/test): {'/'.join(sizes)}")
        trained = counts[:, 0]
        if trained.max() >= _UNEVEN_RATIO * trained.min():
            most, least = (dataset.class_names[n] for n in (trained.argmax(), trained.argmin()))
            cure = ", and consider --class_weights=balanced" if self.class_weights == "none" else ""
            lines.append(
                f"The classes are uneven, with {trained.max() / max(1, trained.min()):.1f} times "
                f"as many of {most} as of {least}: go by the balanced accuracy{cure}"
            )
        return lines

    def summary(self, result: Result) -> str:
        return (
            f"Test accuracy {result['test_accuracy']:.2%} and loss {result['test_loss']:.4f} "
            f"on {result['test_examples']:,} examples, after {result['steps']:,} steps "
            f"at {result['images_per_second']:,.0f} images/s"
        )


def multi_hot(labels: np.ndarray, num_classes: int) -> Array:
    return jax.nn.one_hot(labels, num_classes) if labels.ndim == 1 else jnp.float32(labels)


def balancing_weights(labels: np.ndarray, counts: Sequence[int]) -> Array:
    """Weights an example by N / (J N_j), as scikit-learn's "balanced", averaged over its labels."""
    targets = multi_hot(labels, len(counts))
    weights = (np.mean(counts) / np.maximum(counts, 1)).astype(np.float32)
    count = targets.sum(-1)
    return jnp.where(count > 0, (targets * weights[None]).sum(-1) / jnp.maximum(count, 1), 1)
