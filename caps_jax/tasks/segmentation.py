"""The task of telling the class of each pixel."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from caps_jax.data.dataset import Dataset, Split
from caps_jax.data.decoding.mask_values import renumbered
from caps_jax.data.decoding.pixels import to_unit_range
from caps_jax.data.tiles import Ragged
from caps_jax.models.segmenter import SegmentationOutput
from caps_jax.support.errors import RunError, some_of
from caps_jax.support.settings import Settings
from caps_jax.tasks import mask_scores
from caps_jax.tasks.bootstrap import float_or_none
from caps_jax.tasks.task import Hyperparameters, Metrics, Result, Task

_EXAMPLES_IN_A_RUN, _SMALLEST_CROP, _LARGEST_CROP = 32_000, 48, 64
_CLASSES_LISTED = 20
_LEAST_GAIN = 0.01  # in Dice


class Segmented(NamedTuple):
    """Each pixel's `probabilities [B, H, W, J]`, and its true class `[B, H, W]`."""

    probabilities: Any
    labels: Any


class Segmentation(Task):
    """A label is a mask. The network is trained on crops, and scored on all of each image."""

    name = "segmentation"
    default_model = "segcaps"
    losses = ("dice", "cross_entropy")
    reads_masks = True
    examples_shown = 12
    scores = (*mask_scores.SCORES, "loss")

    @property
    def has_background(self) -> bool:
        """Whether the first class is a background, which is not scored."""
        return self.background != "none"

    @staticmethod
    def defaults(general: Settings, flags: Settings, dataset: Dataset) -> Settings:
        if ":" in flags.get("loss", "") and flags.get("class_weights") == "balanced":
            raise RunError("--class_weights cannot weigh the pixels inside a --loss of your own")
        defaults = general | {
            "epochs": float(max(1, round(_EXAMPLES_IN_A_RUN / dataset.train.size))),
            "batch_size": 8,
            "loss": "dice",
            "monitor": "dice",
            "background": dataset.class_names[0],
        }
        if (side := min(dataset.image_shape[:2])) > _SMALLEST_CROP:
            crop = int(np.clip(side // 3, _SMALLEST_CROP, _LARGEST_CROP))
            defaults |= {"crop": crop, "max_shift": 0}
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
        try:
            images, targets = self.own_augmented(keys, (images, targets))
        except (TypeError, AttributeError) as error:
            raise RunError(
                "in segmentation, --augment takes and gives a pair of an image and its one-hot "
                f"mask, so that both can be moved: {error}"
            ) from error
        counts = np.maximum(self.class_counts, 1)
        weights = np.mean(counts) / counts if self.class_weights == "balanced" else 1.0
        output = model(images, targets, whole=to_unit_range(batch.images))
        return {"loss": self._loss(model, output, images, targets, hyper, weights)}

    def evaluate(self, model: Any, hyper: Hyperparameters, batch: Split) -> tuple[Metrics, Any]:
        images = to_unit_range(batch.images)
        output, targets = model(images), jax.nn.one_hot(batch.labels, model.num_classes)
        found = Segmented(output.probabilities, batch.labels)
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
        if "loss" in self.own:
            loss = self.own_loss(output, targets, hyper)
        elif self.loss == "dice":
            both, found = ((output.probabilities * x).sum((1, 2)) for x in (targets, labelled))
            dice = (2 * both + 1) / (true + found + 1)
            loss += 1 - dice[:, int(self.has_background) :].mean(-1)
        if output.reconstructions is None:
            return loss
        foreground = targets[..., 1:].sum(-1, keepdims=True)
        errors = jnp.square(output.reconstructions - model.stretched(images))
        error = (foreground * errors).mean((1, 2, 3))
        # A crop's errors count as a whole image's would.
        return loss + hyper.reconstruction_weight * math.prod(model.image_shape) * error

    def eval_outputs(self, output: Segmented, own_masks: np.ndarray | None) -> np.ndarray:
        """Counts pixels at each mask's own size, for the very mask that `predict` would write."""
        masks = output.labels if own_masks is None else (x.unpack() for x in own_masks)
        counts = [
            mask_scores.count(mask_scores.likeliest(x, true.shape), true, len(self.class_names))
            for x, true in zip(output.probabilities, masks, strict=True)
        ]
        return np.array(counts)

    def predictions(self, outputs: np.ndarray, labels: np.ndarray) -> list[list[Any]]:
        scores = mask_scores.per_image(outputs, self.has_background)
        rows = zip(*(scores[x] for x in mask_scores.PER_IMAGE), strict=True)
        return [[*mask_scores.PER_IMAGE], *([*map(float_or_none, row)] for row in rows)]

    def weighted(
        self, outputs: np.ndarray, labels: np.ndarray, weights: np.ndarray
    ) -> dict[str, np.ndarray]:
        """If the masks have no object, and none is predicted, nothing has been found."""
        scores = mask_scores.weighted(outputs, self.has_background, weights)
        return {name: np.nan_to_num(scores[name]) for name in mask_scores.SCORES}

    def details(self, outputs: np.ndarray, labels: np.ndarray, groups: np.ndarray | None) -> Result:
        about = mask_scores.details(outputs, groups, self.class_names, self.has_background)
        return about | {"size": list(labels.shape[1:])}

    def beats_constant(self, outputs: np.ndarray, labels: np.ndarray) -> bool:
        constant = mask_scores.baseline(outputs[..., 1], self.class_names, self.has_background)
        return self.overall(outputs, labels)["dice"] > (constant["dice"] or 0) + _LEAST_GAIN

    def relabel(
        self, labels: Any, names: tuple[str, ...], multi_label: bool, values: dict[str, int] | None
    ) -> Any:
        table: Any = renumbered(names, self.class_names)
        return (
            labels.like(table[x] for x in labels) if isinstance(labels, Ragged) else table[labels]
        )

    def describe_data(self, dataset: Dataset) -> list[str]:
        names, shares = dataset.class_names, dataset.class_counts / dataset.class_counts.sum()
        each = [f"{name} {share:.1%}" for name, share in zip(names, shares, strict=True)]
        unscored = f"{names[0]} is the background" if self.has_background else "All are scored"
        return [f"Values of the masks: {some_of(each, _CLASSES_LISTED)}. {unscored}"]

    def rows_to_show(self, outputs: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """The first half of the rows are the worst by Dice, and the rest are the best."""
        dice = mask_scores.per_image(outputs, self.has_background)["dice"]
        order = np.argsort(dice, kind="stable")[: max(1, np.isfinite(dice).sum())]
        half = self.examples_shown // 2
        worst, others = np.split(order, [min(half, (len(order) + 1) // 2)])
        return np.concatenate([worst, others[::-1][:half]])

    def summary(self, result: Result) -> str:
        return (
            f"Test Dice {result['test_dice']:.3f} and IoU {result['test_iou']:.3f} on "
            f"{result['test_examples']:,} images, after "
            f"{result['steps']:,} steps at {result['images_per_second']:,.0f} images/s"
        )
