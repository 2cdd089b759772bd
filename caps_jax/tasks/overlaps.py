"""Dice and IoU of masks, as means over images, and their intervals.

A class that is in neither an image's mask nor its prediction has no score there. An image's score
is the mean of its classes' but for the background's, or 1 if there was nothing to find and nothing
was found.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from caps_jax.data.mask_values import has_background
from caps_jax.tasks.bootstrap import intervals, is_lone, mean_of_known, number

SCORES = ("dice", "iou")


def count(predicted: Array, targets: Array) -> Array:
    """Each class's pixels in both, in the mask and in the prediction: `[B, J, 3]`.

    Args:
        predicted, targets: Class numbers `[B, H, W]`, and one-hot rows. One of zeros has no label.
    """
    found = jax.nn.one_hot(predicted, targets.shape[-1]) * targets.sum(-1, keepdims=True)
    return jnp.stack([x.sum((1, 2)) for x in (found * targets, targets, found)], -1)


def of_each(counts: np.ndarray, names: Sequence[str]) -> dict[str, np.ndarray]:
    """Each image's scores `[N]`, and as "class_NAME" each class's `[N, J]`."""
    both, true, found = np.moveaxis(counts.astype(np.float64), -1, 0)
    with np.errstate(invalid="ignore"):
        each = {"dice": 2 * both / (true + found), "iou": both / (true + found - both)}
        means = {k: mean_of_known(x[:, int(has_background(names)) :]) for k, x in each.items()}
    scores = {name: np.nan_to_num(x, nan=1) for name, x in means.items()}
    return scores | {f"class_{name}": x for name, x in each.items()}


def details(counts: np.ndarray, groups: np.ndarray | None, names: Sequence[str]) -> dict[str, Any]:
    """The intervals, each class's scores and the baseline, as result.json holds them."""
    weighted = functools.partial(_weighted, of_each(counts, names))
    scores, ends = weighted(np.ones((len(counts), 1))), intervals(weighted, counts.shape, groups)
    present = counts[..., 1] > 0
    of_classes = {x: np.where(is_lone(present, groups), np.nan, ends[f"class_{x}"]) for x in SCORES}
    classes = {
        name: {"examples": int(present[:, n].sum())}
        | {x: number(scores[f"class_{x}"][0, n]) for x in SCORES}
        | {"intervals": {x: [*map(number, of_classes[x][:, n])] for x in SCORES}}
        for n, name in enumerate(names)
    }
    return {
        "intervals": {x: [*map(number, ends[x])] for x in SCORES},
        **({} if groups is None else {"groups": len({*groups})}),
        "baseline": _baseline(counts[..., 1], names),
        "classes": classes,
    }


def _weighted(each: dict[str, np.ndarray], weights: np.ndarray) -> dict[str, np.ndarray]:
    with np.errstate(invalid="ignore"):
        return {
            k: weights.T @ np.nan_to_num(x) / (weights.T @ ~np.isnan(x)) for k, x in each.items()
        }


def _baseline(true: np.ndarray, names: Sequence[str]) -> dict[str, Any]:
    """The best that giving every pixel the same class can do."""

    def always(n: int) -> dict[str, Any]:
        answer = np.arange(len(names)) == n
        counts = np.stack([true * answer, true, true.sum(1, keepdims=True) * answer], -1)
        each = of_each(counts, names)
        return {"answer": names[n]} | {x: float(each[x].mean()) for x in SCORES}

    return max(map(always, range(len(names))), key=lambda x: x["dice"])
