"""Dice and IoU of masks, as means over images and as pooled over all pixels, with intervals.

A class that is in neither an image's mask nor its prediction has no score there. An image's score
is the mean over its classes without the background. An image with no such class has no score, so
that a model gains nothing by finding nothing.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from PIL import Image

from caps_jax.data.tiles import UNLABELLED
from caps_jax.tasks.bootstrap import as_result, float_or_none, intervals, nanmean

PER_IMAGE = ("dice", "iou")
SCORES = (*PER_IMAGE, "pooled_dice", "miou")


def stretched(probabilities: np.ndarray, size: Sequence[int]) -> Iterator[np.ndarray]:
    """Yields each class's plane of `[H, W, J]` at another size."""
    for plane in map(Image.fromarray, np.moveaxis(probabilities, -1, 0)):
        yield np.asarray(plane.resize((size[1], size[0]), Image.Resampling.BILINEAR))


def likeliest(probabilities: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """Stretches `[H, W, J]` to a size, one class at a time, and returns each pixel's class."""
    if probabilities.shape[:2] == tuple(size):
        return probabilities.argmax(-1).astype(np.uint8)
    mask, best = np.zeros(size, np.uint8), np.zeros(size, np.float32)
    for n, values in enumerate(stretched(probabilities, size)):
        mask[values > best] = n
        np.maximum(best, values, out=best)
    return mask


def count(predicted: np.ndarray, true: np.ndarray, classes: int) -> np.ndarray:
    """Counts each class's pixels in the intersection, the mask and the prediction: `[J, 3]`."""
    predicted = np.where(true == UNLABELLED, true, predicted)
    both = np.where(predicted == true, true, UNLABELLED)
    return np.array([Image.fromarray(x).histogram()[:classes] for x in (both, true, predicted)]).T


def per_image(counts: np.ndarray, has_background: bool) -> dict[str, np.ndarray]:
    """Returns scores `[N]` and, as "class_NAME", per-class scores `[N, J]`. NaN is no score."""
    both, true, predicted = np.moveaxis(counts.astype(np.float64), -1, 0)
    with np.errstate(invalid="ignore"):
        per_class = {"dice": 2 * both / (true + predicted), "iou": both / (true + predicted - both)}
        means = {k: nanmean(x[:, int(has_background) :]) for k, x in per_class.items()}
    return means | {f"class_{name}": x for name, x in per_class.items()}


def weighted(counts: np.ndarray, has_background: bool, weights: np.ndarray) -> dict[str, Any]:
    """Returns the scores `[R, ...]` if each image counts as often as `weights [N, R]` says.

    The mean IoU is over all classes, with any background, as in PASCAL VOC and CamVid.
    """
    each = per_image(counts, has_background)
    pooled = per_image(np.tensordot(weights.T, np.float64(counts), 1), has_background)
    with np.errstate(invalid="ignore"):
        means = {
            k: weights.T @ np.nan_to_num(x) / (weights.T @ ~np.isnan(x)) for k, x in each.items()
        }
        overall = {"pooled_dice": pooled["dice"], "miou": nanmean(pooled["class_iou"])}
    return means | overall | {"class_pooled_iou": pooled["class_iou"]}


def point_estimates(counts: np.ndarray, has_background: bool) -> dict[str, np.ndarray]:
    return {k: x[0] for k, x in weighted(counts, has_background, np.ones((len(counts), 1))).items()}


def details(
    counts: np.ndarray, groups: np.ndarray | None, names: Sequence[str], has_background: bool
) -> dict[str, Any]:
    """Returns the intervals, the baseline and each class's scores, as result.json holds them."""
    bounds = intervals(functools.partial(weighted, counts, has_background), counts.shape, groups)
    scores, true = point_estimates(counts, has_background), counts[..., 1]
    return as_result(scores, bounds, true > 0, groups, names, baseline(true, names, has_background))


def baseline(true: np.ndarray, names: Sequence[str], has_background: bool) -> dict[str, Any]:
    """Returns the scores of predicting one class for every pixel: the class with the best Dice."""

    def always(n: int) -> dict[str, Any]:
        answer = np.arange(len(names)) == n
        counts = np.stack([true * answer, true, true.sum(1, keepdims=True) * answer], -1)
        scores = point_estimates(counts, has_background)
        return {"answer": names[n]} | {x: float_or_none(scores[x]) for x in SCORES}

    return max(map(always, range(len(names))), key=lambda x: x["dice"] or 0)
