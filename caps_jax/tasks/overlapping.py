"""Teaches a classifier to find both of two overlapping digits, and to draw each by itself."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from caps_jax import CapsNetOutput, reconstruction_loss
from caps_jax.data.augment import Augmentation
from caps_jax.data.dataset import Dataset, Split
from caps_jax.models.pixels import to_unit_range
from caps_jax.tasks.classification import Classification
from caps_jax.tasks.losses import score
from caps_jax.tasks.task import Classes, Task
from caps_jax.training.config import Config
from caps_jax.training.hyperparameters import Hyperparameters, Metrics

MAX_SHIFT = 4


class Overlapping(Classification):
    """MultiMNIST's task. It trains on single digits, which it pairs, and is scored on pairs."""

    def __init__(self, config: Config, classes: Classes) -> None:
        super().__init__(config, classes)
        self.scores = "accuracy", "loss"  # Its answer is the best two, which no other score knows.

    overall, details, on_data = Task.overall, Task.details, Task.on_data

    def train_loss(
        self, model: Any, hyper: Hyperparameters, batch: Split, keys: Array, progress: Array
    ) -> Metrics:
        sums, digits, classes = overlap(keys, *jax.tree.map(jnp.asarray, batch))
        output = model(sums, keys=jax.vmap(jax.random.fold_in, (0, None))(keys, 3))
        metrics = self._score(output, sums, classes.max(1), hyper)
        if output.reconstructions is None:
            return metrics
        errors = reconstruction_loss(draw_each(model, output, classes), digits).sum(1)
        loss = metrics["loss"] + hyper.reconstruction_weight * errors
        return metrics | {"loss": loss, "reconstruction_loss": errors}

    def class_shares(self, dataset: Dataset) -> np.ndarray:
        """A class is the first digit's, or is drawn from those that the first is not."""
        p = super().class_shares(dataset)
        odds = p / (1 - p)
        return p + p * (odds.sum() - odds)

    def evaluate(self, model: Any, hyper: Hyperparameters, batch: Split) -> tuple[Metrics, Any]:
        """A stored pair does not keep its digits apart, so the loss is that of the classes."""
        sums = to_unit_range(batch.images)
        output = model(sums)
        return self._score(output, sums, batch.labels, hyper), output

    def _score(
        self, output: CapsNetOutput, sums: Array, targets: Any, hyper: Hyperparameters
    ) -> Metrics:
        undrawn = dataclasses.replace(output, reconstructions=None)
        metrics = score(undrawn, sums, targets, hyper, self.config.loss)
        del metrics["reconstruction_loss"]
        right = (two_best(output).sum(1) * targets).sum(1)
        return metrics | {"accuracy": jnp.float32(right == 2), "digit_accuracy": right / 2}


def overlap(keys: Array, images: Array, classes: Array) -> tuple[Array, Array, Array]:
    """Lays another digit of the batch, of another class, over each. Both are shifted at random.

    Args:
        keys, images, classes: A key, a centred uint8 digit and a one-hot row for each example.

    Returns:
        The sums in 0..1 `[B, H, W, 1]`, their two digits `[B, 2, H, W, 1]`, and those digits'
        classes `[B, 2, J]`.
    """
    images, classes = jnp.asarray(images), jnp.float32(classes)
    shift = jax.vmap(Augmentation(max_shift=MAX_SHIFT))

    def pair(key: Array, n: Array) -> tuple[Array, Array]:
        drawn = jax.random.split(key, 3)
        other = jax.random.categorical(drawn[0], jnp.where(classes @ classes[n], -jnp.inf, 0))
        both = jnp.stack([n, other])
        return shift(drawn[1:], images[both]), classes[both]

    digits, of_each = jax.vmap(pair)(keys, jnp.arange(len(images)))
    return jnp.minimum(digits.sum(1), 1), digits, of_each


def two_best(output: CapsNetOutput) -> Array:
    """One-hot, `[B, 2, J]`. Logits have the order of the lengths, and do not saturate."""
    return jax.nn.one_hot(lax.top_k(output.logits, 2)[1], output.logits.shape[-1])


def draw_each(model: Any, output: CapsNetOutput, classes: Array) -> Array:
    """A reconstruction for each row of `classes [B, 2, J]`."""
    return model.decoder(jnp.repeat(output.capsules[:, None], 2, 1), classes)
