"""Dice and IoU of masks, as means over images, and their intervals.

A class that is in neither an image's mask nor its prediction has no score there. An image's score
is the mean over its classes without the background, or 1 if both the mask and the prediction hold
only background.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from caps_jax.data.mask_values import has_background
from caps_jax.tasks.bootstrap import as_result, intervals, nanmean

SCORES = ("dice", "iou")


def count(predicted: Array, targets: Array) -> Array:
    """Counts each class's pixels in the intersection, the mask and the prediction: `[B, J, 3]`.

    `predicted` has class indices `[B, H, W]`. `targets` is one-hot, and zero at unlabelled pixels.
    """
    one_hot = jax.nn.one_hot(predicted, targets.shape[-1]) * targets.sum(-1, keepdims=True)
    return jnp.stack([x.sum((1, 2)) for x in (one_hot * targets, targets, one_hot)], -1)


def per_image(counts: np.ndarray, names: Sequence[str]) -> dict[str, np.ndarray]:
    """Returns each image's scores `[N]` and, as "class_NAME", its per-class scores `[N, J]`."""
    both, true, predicted = np.moveaxis(counts.astype(np.float64), -1, 0)
    with np.errstate(invalid="ignore"):
        per_class = {"dice": 2 * both / (true + predicted), "iou": both / (true + predicted - both)}
        means = {k: nanmean(x[:, int(has_background(names)) :]) for k, x in per_class.items()}
    scores = {name: np.nan_to_num(x, nan=1) for name, x in means.items()}
    return scores | {f"class_{name}": x for name, x in per_class.items()}


def details(counts: np.ndarray, groups: np.ndarray | None, names: Sequence[str]) -> dict[str, Any]:
    """Returns the intervals, the baseline and each class's scores, as result.json holds them."""
    means = functools.partial(_weighted_means, per_image(counts, names))
    scores = {name: x[0] for name, x in means(np.ones((len(counts), 1))).items()}
    bounds, true = intervals(means, counts.shape, groups), counts[..., 1]
    return as_result(scores, bounds, true > 0, groups, names, _baseline(true, names))


def _weighted_means(scores: dict[str, np.ndarray], weights: np.ndarray) -> dict[str, np.ndarray]:
    with np.errstate(invalid="ignore"):
        return {
            k: weights.T @ np.nan_to_num(x) / (weights.T @ ~np.isnan(x)) for k, x in scores.items()
        }


def _baseline(true: np.ndarray, names: Sequence[str]) -> dict[str, Any]:
    """Returns the best scores that predicting one class for every pixel can reach."""

    def always(n: int) -> dict[str, Any]:
        answer = np.arange(len(names)) == n
        counts = np.stack([true * answer, true, true.sum(1, keepdims=True) * answer], -1)
        scores = per_image(counts, names)
        return {"answer": names[n]} | {x: float(scores[x].mean()) for x in SCORES}

    return max(map(always, range(len(names))), key=lambda x: x["dice"])
