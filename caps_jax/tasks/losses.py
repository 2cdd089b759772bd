"""A classifier's losses and metrics, for each example."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike

from caps_jax import CapsNetOutput, margin_loss, reconstruction_loss, spread_loss
from caps_jax.models.trained import predicted
from caps_jax.training.hyperparameters import Hyperparameters, Metrics


def multi_hot(labels: np.ndarray, num_classes: int) -> Array:
    return jax.nn.one_hot(labels, num_classes) if labels.ndim == 1 else jnp.float32(labels)


def balancing_weights(labels: np.ndarray, counts: Sequence[int]) -> Array:
    """Each example's weight: N / (J N_j), as scikit-learn's "balanced", or its classes' mean."""
    targets = multi_hot(labels, len(counts))
    of_classes = (np.mean(counts) / np.maximum(counts, 1)).astype(np.float32)
    present = targets.sum(-1)
    return jnp.where(present > 0, (targets * of_classes[None]).sum(-1) / jnp.maximum(present, 1), 1)


def score(
    output: CapsNetOutput,
    images: Array,
    labels: np.ndarray,
    hyper: Hyperparameters,
    loss: str = "margin",
    progress: ArrayLike = 1.0,
) -> Metrics:
    """The loss of each example, its two terms, and whether all of its labels are right.

    `progress` is the share of the run that has passed.
    """
    right = predicted(output.lengths, multi_label=labels.ndim == 2) == labels
    of_classes = _class_loss(output, labels, hyper, loss, progress)
    if output.reconstructions is None:
        reconstruction = jnp.zeros_like(of_classes)
    else:
        reconstruction = reconstruction_loss(output.reconstructions, images)
    return {
        "loss": of_classes + hyper.reconstruction_weight * reconstruction,
        f"{loss}_loss": of_classes,
        "reconstruction_loss": reconstruction,
        "accuracy": right.reshape(len(labels), -1).all(1).astype(jnp.float32),
        "mean_length": output.lengths.mean(-1, dtype=jnp.float32),
    }


def _class_loss(
    output: CapsNetOutput,
    labels: np.ndarray,
    hyper: Hyperparameters,
    loss: str,
    progress: ArrayLike,
) -> Array:
    targets = multi_hot(labels, output.lengths.shape[-1])
    if loss == "margin":
        margins = {"m_plus": hyper.m_plus, "m_minus": hyper.m_minus}
        return margin_loss(output.lengths, targets, down_weight=hyper.down_weight, **margins)
    if loss == "spread":
        margin = hyper.spread_start + (hyper.spread_end - hyper.spread_start) * progress
        return spread_loss(output.lengths, targets, margin=margin)
    logits = output.logits.astype(jnp.promote_types(output.logits.dtype, jnp.float32))
    if labels.ndim == 2:
        return optax.sigmoid_binary_cross_entropy(logits, targets).sum(-1)
    return optax.softmax_cross_entropy(logits, targets)
