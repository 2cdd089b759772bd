"""The task of a transforming auto-encoder: to redraw an image as it is after a known move.

Each image is placed twice at random, once as the input and once as the target. Positions are
(row, column), in pixels from the image's centre.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from caps_jax.data.augmentation.warps import inverse, like_affnist, place, product
from caps_jax.data.dataset import Dataset, Split
from caps_jax.data.decoding.pixels import to_unit_range
from caps_jax.data.settings import AugmentationSettings
from caps_jax.losses import reconstruction_loss
from caps_jax.support.errors import RunError
from caps_jax.support.settings import Settings, names_of
from caps_jax.tasks.task import Hyperparameters, Metrics, Result, Task

_EXAMPLES_IN_A_RUN = 1_100_000  # 20 epochs of MNIST
_FEWEST_TO_CALIBRATE = 10


class Redrawn(NamedTuple):
    """`shifts [B, 2, 2]` holds the true shift from input to target, and then that of the poses."""

    inputs: Array
    targets: Array
    outputs: Array
    shifts: Array


class Redrawing(Task):
    """The labels are not used, except to show an example of each class."""

    name = "redrawing"
    has_predictions = False
    default_model = "transforming_autoencoder"
    scores = ("loss",)
    examples_shown = 10
    # It has its own loss, and its own ways to move an image.
    unused_settings = frozenset(
        {"loss", "class_weights", "m_plus", "m_minus", "down_weight", "spread_start", "spread_end"}
        | {"augment", *names_of(AugmentationSettings)} - {"max_shift", "crop"}
    )

    @staticmethod
    def defaults(general: Settings, flags: Settings, dataset: Dataset) -> Settings:
        too_few = dataset.validation.size < _FEWEST_TO_CALIBRATE
        if too_few or flags.get("max_shift") == 0 or flags.get("crop"):
            raise RunError(
                f"reading shifts from poses needs {_FEWEST_TO_CALIBRATE} validation images, a "
                "--max_shift of at least 1, and no --crop"
            )
        epochs = _EXAMPLES_IN_A_RUN / dataset.train.size
        return {"epochs": epochs, "max_shift": 2, "monitor": "loss"}

    def train_loss(
        self, model: Any, hyper: Hyperparameters, batch: Split, keys: Array, progress: Array
    ) -> Metrics:
        inputs, targets, moves, _ = self._pairs(model, keys, batch.images)
        return {"loss": reconstruction_loss(model(inputs, moves).images, targets)}

    def evaluate(self, model: Any, hyper: Hyperparameters, batch: Split) -> tuple[Metrics, Any]:
        keys = jax.vmap(_key_from_pixels)(batch.images)
        inputs, targets, moves, shifts = self._pairs(model, keys, batch.images)
        before, after = model(inputs, moves), model(targets)
        change = after.poses - before.poses
        change = change[..., 2] if model.transform == "affine" else change
        weights = (before.presences * after.presences)[..., None]
        found = (weights * change).sum(1) / (weights.sum(1) + 1e-9)
        output = Redrawn(inputs, targets, before.images, jnp.stack([shifts, found], 1))
        return {"loss": reconstruction_loss(before.images, targets)}, output

    def eval_outputs(self, output: Redrawn, own_masks: np.ndarray | None) -> np.ndarray:
        return np.asarray(output.shifts)

    def calibrate(self, outputs: np.ndarray, validation: np.ndarray) -> tuple[np.ndarray, Result]:
        """Converts the poses' shifts to pixels, by a 2x2 map that is fitted on validation data."""
        to_pixels = np.linalg.lstsq(validation[:, 1], validation[:, 0], rcond=None)[0]
        scores = {
            f"{split}_explained_variance": explained_variance(x[:, 0], x[:, 1] @ to_pixels)
            for split, x in {"validation": validation, "test": outputs}.items()
        }
        return np.stack([outputs[:, 0], outputs[:, 1] @ to_pixels], 1), scores

    def summary(self, result: Result) -> str:
        return (
            f"The poses explain {result['test_explained_variance']:.1%} of the variance of the "
            f"true shift on {result['test_examples']:,} test images. The squared error of an "
            f"image is {result['test_loss']:.2f}"
        )

    def _pairs(self, model: Any, keys: Array, images: np.ndarray) -> tuple[Array, ...]:
        return jax.vmap(functools.partial(self._pair, model.transform == "affine"))(keys, images)

    def _pair(self, is_affine: bool, key: Array, image: np.ndarray) -> tuple[Array, ...]:
        """Returns the input, the target, the move between them, and the shift of the centre."""
        (first, start), (second, end) = (self._place(is_affine, x) for x in jax.random.split(key))
        linear = product(second, inverse(first))
        affine = jnp.column_stack([linear, end - product(linear, start)])
        move = affine if is_affine else end - start
        pixels = to_unit_range(image)
        return place(pixels, first, start), place(pixels, second, end), move, end - start

    def _place(self, is_affine: bool, key: Array) -> tuple[Array, Array]:
        """A matrix and a shift. A shift alone is by whole pixels, which keeps the image sharp."""
        most = self.augmentation.max_shift
        if not is_affine:
            return jnp.eye(2), jnp.float32(jax.random.randint(key, (2,), -most, most + 1))
        draws = jax.random.uniform(key, (6,), minval=-1)
        return like_affnist(draws[:4]), most * draws[4:]


def explained_variance(true: np.ndarray, predicted: np.ndarray) -> float:
    """R^2, over both axes together."""
    total = np.square(true - true.mean(0)).sum()
    return float(1 - np.square(true - predicted).sum() / total) if total else 0.0


def _key_from_pixels(image: np.ndarray) -> Array:
    """A key that follows from the pixels, so that every run is scored on the same pairs."""
    weights = np.random.default_rng(0).integers(2**32, size=image.shape, dtype=np.uint32)
    bits = image if image.dtype == np.uint8 else image.view(np.uint32)
    return jax.random.key((bits * weights).sum())
