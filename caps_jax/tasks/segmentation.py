"""The task of telling the class of each pixel."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from caps_jax.data.dataset import Dataset, Split
from caps_jax.data.mask_values import has_background, renumbered
from caps_jax.data.pixels import to_unit_range
from caps_jax.models.segmenter import SegmentationOutput
from caps_jax.support.console import format_shape
from caps_jax.support.errors import some_of
from caps_jax.support.settings import Settings
from caps_jax.tasks import mask_scores
from caps_jax.tasks.task import Hyperparameters, Metrics, Result, Scores, Task

_EXAMPLES_IN_A_RUN, _SMALLEST_CROP = 32_000, 48
_EXAMPLES_SHOWN, _CLASSES_LISTED = 6, 20


class Segmented(NamedTuple):
    """The predicted class of each pixel, and the pixel counts of `mask_scores.count`."""

    masks: Array
    counts: Array


class Segmentation(Task):
    """A label is a mask. The network is trained on crops, and evaluated on whole images."""

    name = "segmentation"
    default_model = "segcaps"
    losses = ("dice", "cross_entropy")
    reads_masks = True
    scores = (*mask_scores.SCORES, "loss")

    @staticmethod
    def defaults(general: Settings, flags: Settings, dataset: Dataset) -> Settings:
        defaults = general | {
            "epochs": float(max(1, round(_EXAMPLES_IN_A_RUN / dataset.train.size))),
            "batch_size": 8,
            "loss": "dice",
            "monitor": "dice",
            # With more than two classes, one may be the mirror image of another.
            "flip": len(dataset.class_names) == 2,
            "brightness": 0.0,
            "contrast": 0.2,
        }
        if (side := min(dataset.image_shape[:2])) > _SMALLEST_CROP:
            defaults |= {"crop": max(_SMALLEST_CROP, side // 3), "max_shift": 0}
        return defaults

    @staticmethod
    def network_shape(image_shape: tuple[int, ...], crop: int | None) -> tuple[int, ...]:
        return image_shape

    def train_loss(
        self, model: Any, hyper: Hyperparameters, batch: Split, keys: Array, progress: Array
    ) -> Metrics:
        images = jax.vmap(self.augmentation)(keys, batch.images)
        one_hot = jax.nn.one_hot(batch.labels, model.num_classes)
        targets = jax.vmap(self.augmentation.moved)(keys, one_hot)
        counts = np.maximum(self.class_counts, 1)
        weights = np.mean(counts) / counts if self.class_weights == "balanced" else 1.0
        output = model(images, targets, whole=to_unit_range(batch.images))
        return {"loss": self._loss(model, output, images, targets, hyper, weights)}

    def evaluate(self, model: Any, hyper: Hyperparameters, batch: Split) -> tuple[Metrics, Any]:
        images = to_unit_range(batch.images)
        output, targets = model(images), jax.nn.one_hot(batch.labels, model.num_classes)
        masks = output.logits.argmax(-1)
        found = Segmented(masks.astype(jnp.uint8), mask_scores.count(masks, targets))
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
        if self.loss == "dice":
            both, found = ((output.probabilities * x).sum((1, 2)) for x in (targets, labelled))
            dice = (2 * both + 1) / (true + found + 1)
            loss += 1 - dice[:, int(has_background(self.class_names)) :].mean(-1)
        if output.reconstructions is None:
            return loss
        foreground = targets[..., 1:].sum(-1, keepdims=True)
        error = (foreground * jnp.square(output.reconstructions - images)).mean((1, 2, 3))
        # A crop's errors count as a whole image's would.
        return loss + hyper.reconstruction_weight * math.prod(model.image_shape) * error

    def eval_outputs(self, output: Segmented) -> np.ndarray:
        return np.asarray(output.counts)

    def overall(self, outputs: np.ndarray, labels: np.ndarray) -> Scores:
        each = mask_scores.per_image(outputs, self.class_names)
        return {name: float(each[name].mean()) for name in mask_scores.SCORES}

    def details(self, outputs: np.ndarray, labels: np.ndarray, groups: np.ndarray | None) -> Result:
        about = mask_scores.details(outputs, groups, self.class_names)
        return about | {"size": list(labels.shape[1:])}

    def relabel(self, labels: np.ndarray, names: tuple[str, ...], multi_label: bool) -> np.ndarray:
        return renumbered(labels, names, self.class_names)

    def describe_data(self, dataset: Dataset) -> list[str]:
        names, shares = dataset.class_names, dataset.class_counts / dataset.class_counts.sum()
        each = [f"{name} {share:.1%}" for name, share in zip(names, shares, strict=True)]
        lines = [f"Values of the masks: {some_of(each, _CLASSES_LISTED)}"]
        if not has_background(names):
            lines.append("No class is 0 or black, so none is taken for background: all are scored")
        elif shares.argmax():
            lines.append(
                f"{names[0]} is taken for the background and is not scored, though "
                f"{names[shares.argmax()]} is commoner. If it marks the objects, invert the masks"
            )
        return lines

    def rows_to_show(self, outputs: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """The first half of the rows are the worst by Dice, and the rest are the best."""
        order = np.argsort(mask_scores.per_image(outputs, self.class_names)["dice"], kind="stable")
        # An empty mask that is predicted as empty is right, but shows nothing.
        has_objects = outputs[order, int(has_background(self.class_names)) :].any((1, 2))
        order = order[has_objects] if has_objects.any() else order
        worst, others = np.split(order, [min(_EXAMPLES_SHOWN, (len(order) + 1) // 2)])
        return np.concatenate([worst, others[::-1][:_EXAMPLES_SHOWN]])

    def summary(self, result: Result) -> str:
        return (
            f"Test Dice {result['test_dice']:.3f} and IoU {result['test_iou']:.3f} on "
            f"{result['test_examples']:,} images at {format_shape(result['test_size'])}, after "
            f"{result['steps']:,} steps at {result['images_per_second']:,.0f} images/s"
        )
