"""Tells the class of each pixel."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from caps_jax.data.dataset import Dataset, Split
from caps_jax.data.mask_values import has_background
from caps_jax.models.classifier import format_shape
from caps_jax.models.pixels import to_unit_range
from caps_jax.models.segmenter import SegmentationOutput
from caps_jax.reports import overlays
from caps_jax.reports.score_tables import score_lines
from caps_jax.support.errors import some_of
from caps_jax.support.spreadsheet import open_csv, write_rows
from caps_jax.support.writing import write_text
from caps_jax.tasks import overlaps
from caps_jax.tasks.task import Result, Task
from caps_jax.training.config import Config
from caps_jax.training.hyperparameters import Hyperparameters, Metrics
from caps_jax.training.identity import Settings
from caps_jax.training.results import on_scores

if TYPE_CHECKING:
    from caps_jax.training.run import Run

_EXAMPLES_IN_A_RUN, _BATCH_SIZE, _SMALLEST_CROP = 32_000, 8, 48
_SHOWN, _CLASSES_COUNTED = 6, 20


class Segmented(NamedTuple):
    """The predicted class numbers, and `overlaps.count` of them."""

    masks: Array
    counts: Array


class Segmentation(Task):
    """It trains on crops, and is scored on whole images."""

    scores = (*overlaps.SCORES, "loss")
    losses = ("dice", "cross_entropy")
    served: ClassVar[dict[str, str]] = {"probabilities": "height, width, classes"}
    gives_masks = True

    @staticmethod
    def defaults(usual: Settings, asked: Config, dataset: Dataset) -> Settings:
        """With more than two classes, one may be another's mirror image."""
        side = min(dataset.image_shape[:2])
        if side > _SMALLEST_CROP:
            usual = usual | {"crop": max(_SMALLEST_CROP, side // 3), "max_shift": 0}
        return usual | {
            "epochs": float(max(1, round(_EXAMPLES_IN_A_RUN / dataset.train.size))),
            "batch_size": _BATCH_SIZE,
            "loss": "dice",
            "flip": len(dataset.class_names) == 2,
            "brightness": 0.0,
            "contrast": 0.2,
        }

    def train_loss(
        self, model: Any, hyper: Hyperparameters, batch: Split, keys: Array, progress: Array
    ) -> Metrics:
        images = jax.vmap(self.config.augmentation)(keys, batch.images)
        one_hot = jax.nn.one_hot(batch.labels, model.num_classes)
        targets = jax.vmap(self.config.augmentation.moved)(keys, one_hot)
        counts = np.maximum(self.classes.counts, 1)
        weights = np.mean(counts) / counts if self.config.class_weights == "balanced" else 1.0
        output = model(images, targets, whole=to_unit_range(batch.images))
        return {"loss": self._loss(model, output, images, targets, hyper, weights)}

    def evaluate(self, model: Any, hyper: Hyperparameters, batch: Split) -> tuple[Metrics, Any]:
        images = to_unit_range(batch.images)
        output, targets = model(images), jax.nn.one_hot(batch.labels, model.num_classes)
        masks = output.logits.argmax(-1)
        found = Segmented(masks.astype(jnp.uint8), overlaps.count(masks, targets))
        return {"loss": self._loss(model, output, images, targets, hyper)}, found

    def _loss(
        self,
        model: Any,
        output: SegmentationOutput,
        images: Array,
        targets: Array,
        hyper: Hyperparameters,
        class_weights: Any = 1.0,
    ) -> Array:
        """A pixel counts as much as its targets sum to, which is 0 where it has no label."""
        labelled, true = targets.sum(-1, keepdims=True), targets.sum((1, 2))
        surprise = -(targets * jax.nn.log_softmax(output.logits)).sum((1, 2))
        weighted = surprise * jnp.broadcast_to(jnp.float32(class_weights), surprise.shape)
        loss = weighted.sum(-1) / jnp.maximum(true.sum(-1), 1)
        if self.config.loss == "dice":
            both, found = ((output.probabilities * x).sum((1, 2)) for x in (targets, labelled))
            dice = (2 * both + 1) / (true + found + 1)
            loss += 1 - dice[:, int(has_background(self.classes.names)) :].mean(-1)
        if output.reconstructions is None:
            return loss
        foreground = targets[..., 1:].sum(-1, keepdims=True)
        error = (foreground * jnp.square(output.reconstructions - images)).mean((1, 2, 3))
        # A crop's errors count as a whole image's would.
        return loss + hyper.reconstruction_weight * math.prod(model.image_shape) * error

    def eval_outputs(self, output: Segmented) -> np.ndarray:
        return np.asarray(output.counts)

    def overall(self, outputs: np.ndarray, labels: np.ndarray) -> dict[str, float]:
        each = overlaps.of_each(outputs, self.classes.names)
        return {name: float(each[name].mean()) for name in overlaps.SCORES}

    def details(self, outputs: np.ndarray, labels: np.ndarray, groups: np.ndarray | None) -> Result:
        about = overlaps.details(outputs, groups, self.classes.names)
        return about | {"size": list(labels.shape[1:])}

    def on_data(self, dataset: Dataset) -> list[str]:
        names, shares = dataset.class_names, dataset.class_counts / dataset.class_counts.sum()
        each = [f"{name} {share:.1%}" for name, share in zip(names, shares, strict=True)]
        lines = [f"Values of the masks: {some_of(each, _CLASSES_COUNTED)}"]
        if not has_background(names):
            lines.append("No class is 0 or black, so none is taken for background: all are scored")
        elif shares.argmax():
            lines.append(
                f"{names[0]} is taken for the background and is not scored, though "
                f"{names[shares.argmax()]} is commoner. If it marks the objects, invert the masks"
            )
        return lines

    def conclude(self, run: "Run", result: Result, outputs: np.ndarray) -> Callable[[], None]:
        rows, test = run.scored_rows("test"), run.scored("test")
        names, each = run.dataset.names["test"][rows], overlaps.of_each(outputs, self.classes.names)
        order = np.argsort(each["dice"], kind="stable")
        # An empty image that is left empty is right, and shows nothing.
        shows = outputs[order, int(has_background(self.classes.names)) :].any((1, 2))
        worst, others = np.split(
            order[shows] if shows.any() else order, [min(_SHOWN, (shows.sum() + 1) // 2)]
        )
        shown = np.concatenate([worst, others[::-1][:_SHOWN]])
        masks = run.steps.predict(run.state, run.hyper, test.take(shown)).masks

        def draw() -> None:
            with open_csv(run.folder.path / "predictions.csv") as file:
                table = zip(names.tolist(), *(each[x] for x in overlaps.SCORES), strict=True)
                write_rows(file, [("example", *overlaps.SCORES), *table])
            examples = [
                overlays.Example(str(names[n]), each["dice"][n], *test.take(n), mask)
                for n, mask in zip(shown, masks, strict=True)
            ]
            sections = {"The worst": examples[: len(worst)], "The best": examples[len(worst) :]}
            page = overlays.render(run, result, on_scores(result), sections)
            write_text(run.folder.path / "report.html", page)

        return draw

    def summary(self, result: Result) -> str:
        sentence = (
            f"Test Dice {result['test_dice']:.3f} and IoU {result['test_iou']:.3f} on "
            f"{result['test_examples']:,} images at {format_shape(result['test_size'])}, after "
            f"{result['steps']:,} steps at {result['images_per_second']:,.0f} images/s"
        )
        return "\n".join([*score_lines(result, "test"), sentence])
