"""A classifier's scores over a whole split, as scikit-learn defines them, and their intervals.

Each score is computed for many weightings of the examples at once, which makes the bootstrap quick.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy  # It imports each subpackage on first use, which keeps --help quick.

from caps_jax.data.dataset import label_name
from caps_jax.tasks.bootstrap import as_result, float_or_none, intervals, nanmean

OVERALL = ("balanced_accuracy", "macro_f1", "auroc")
OF_A_CLASS = ("precision", "recall", "f1", "auroc")

_Z = 1.959964  # The standard normal quantile for a 95% interval.


def predicted_labels(lengths: Any, multi_label: bool) -> Any:
    """Returns the index of the longest of `[..., J]` or, if `multi_label`, which are over 0.5."""
    return lengths > 0.5 if multi_label else lengths.argmax(-1)


def point_estimates(lengths: np.ndarray, labels: np.ndarray) -> dict[str, np.ndarray]:
    """Returns the scores of `weighted`, with each example counted once."""
    return {k: x[0] for k, x in weighted(lengths, labels, np.ones((len(labels), 1))).items()}


def weighted(lengths: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> dict[str, np.ndarray]:
    """Returns overall scores `[R]` and, as "class_NAME", per-class scores `[R, J]`.

    A score that is undefined is NaN.

    Args:
        lengths: The network's score for each class, `[N, J]`.
        labels: Class indices `[N]`, or multi-hot rows `[N, J]`.
        weights: How often each example counts in each of R resamples, `[N, R]`.
    """
    truth, predictions = _multi_hot_pair(lengths, labels)
    marks = np.hstack([truth & predictions, truth, predictions]).astype(weights.dtype)
    hits, present, predicted = np.hsplit(weights.T @ marks, 3)
    ranked = _ranked(lengths, labels)
    total = weights.sum(0)[:, None]
    with np.errstate(invalid="ignore"):
        recall, f1 = hits / present, 2 * hits / (present + predicted)
        specificity = 1 - (predicted - hits) / (total - present)
        balanced = recall if labels.ndim == 1 else nanmean(np.stack([recall, specificity], -1))
        auroc = np.stack([_auroc(*x, weights) for x in zip(ranked.T, truth.T, strict=True)], 1)
        means = {"balanced_accuracy": balanced, "macro_f1": f1, "auroc": auroc}
        per_class = {"precision": hits / predicted, "recall": recall, "f1": f1, "auroc": auroc}
        return (
            {"accuracy": weights.T @ (truth == predictions).all(1) / total[:, 0]}
            | {name: nanmean(x) for name, x in means.items()}
            | {f"class_{name}": x for name, x in per_class.items()}
        )


def details(
    lengths: np.ndarray, labels: np.ndarray, groups: np.ndarray | None, names: Sequence[str]
) -> dict[str, Any]:
    """Returns the intervals, the baseline and each class's scores, as result.json holds them."""
    scores = point_estimates(lengths, labels)
    bounds = intervals(functools.partial(weighted, lengths, labels), lengths.shape, groups)
    truth, predictions = _multi_hot_pair(lengths, labels)
    # Without errors a bootstrap interval has no width, so proportions also cover Wilson's.
    counts = {"class_recall": truth.sum(0), "class_precision": predictions.sum(0)}
    if labels.ndim == 1:  # A mean of recalls varies as a proportion of this many examples does.
        sizes = truth.sum(0)[truth.any(0)]
        counts["balanced_accuracy"] = len(sizes) ** 2 / (1 / sizes).sum()
    for name, count in [("accuracy", len(labels)), *counts.items()]:
        low, high = _wilson_interval(scores[name], count)
        bounds[name] = np.fmin(bounds[name][0], low), np.fmax(bounds[name][1], high)
    return as_result(scores, bounds, truth, groups, names, _baseline(labels, names))


def agreement_beyond_chance(lengths: np.ndarray, labels: np.ndarray) -> float:
    """Returns by how many standard deviations the right answers exceed those of shuffled labels.

    The classes are taken to be independent, which with two makes it too high by the root of 2.
    """
    truth, answers = _multi_hot_pair(lengths, labels)
    p, q = truth.mean(0), answers.mean(0)
    variance = len(labels) * (p * (1 - p) * q * (1 - q)).sum()
    excess = (truth & answers).sum() - len(labels) * p @ q
    return float(excess / np.sqrt(variance)) if variance else 0.0


class Curve(NamedTuple):
    """One class against the rest, with a point for each threshold from the highest down."""

    false_alarms: np.ndarray
    recall: np.ndarray
    precision: np.ndarray

    @property
    def auroc(self) -> float:
        return float(np.diff(self.false_alarms) @ (self.recall[1:] + self.recall[:-1]) / 2)

    @property
    def average_precision(self) -> float:
        return float(np.diff(self.recall) @ self.precision[1:])


def threshold_curves(lengths: np.ndarray, labels: np.ndarray) -> dict[int, Curve]:
    """Returns the curve of each class that some examples have, and others do not."""
    truth, _ = _multi_hot_pair(lengths, labels)
    ranked, curves = _ranked(lengths, labels), {}
    for n in np.flatnonzero(truth.any(0) & ~truth.all(0)):
        order = np.argsort(-ranked[:, n], kind="stable")
        (ends,) = np.nonzero(np.diff(ranked[order, n], append=-np.inf))  # The last of each tie.
        hits = np.concatenate([[0], truth[order, n].cumsum()[ends]])
        alarms = np.concatenate([[0], ends + 1]) - hits
        precision = np.concatenate([[1], hits[1:] / (ends + 1)])
        curves[int(n)] = Curve(alarms / alarms[-1], hits / hits[-1], precision)
    return curves


def _ranked(lengths: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Returns what AUROC ranks: with one label, each length's share of the example's sum."""
    if labels.ndim == 2:
        return lengths
    wide = lengths.astype(np.float64) + np.finfo(np.float64).tiny
    return wide / wide.sum(1, keepdims=True)


def _multi_hot_pair(lengths: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the labels and the predictions, each as booleans `[N, J]`."""
    if labels.ndim == 2:
        return labels > 0, predicted_labels(lengths, True)
    classes = np.arange(lengths.shape[1])
    return labels[:, None] == classes, predicted_labels(lengths, False)[:, None] == classes


def _auroc(lengths: np.ndarray, truth: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Returns the chance that a positive example scores above a negative one. Ties count half."""
    # The negatives are summed in bins: below the lowest positive, equal to it, above it, and so on.
    levels, ranks = np.unique(lengths[truth], return_inverse=True)
    (negatives,) = np.nonzero(~truth)
    bins = sum(levels.searchsorted(lengths[negatives], side) for side in ("left", "right"))
    ones, shape = np.ones(len(negatives), weights.dtype), (2 * len(levels) + 1, len(truth))
    binned = scipy.sparse.csr_array((ones, (bins, negatives)), shape) @ weights
    up_to = binned.cumsum(0)
    beaten = (up_to[:-1:2] + up_to[1::2])[ranks] / 2
    wins = (weights[truth] * beaten).sum(0, dtype=np.float64)
    return wins / (weights[truth].sum(0, dtype=np.float64) * up_to[-1])


def _wilson_interval(proportion: np.ndarray, count: Any) -> tuple[np.ndarray, np.ndarray]:
    centre, scale = proportion * count + _Z**2 / 2, count + _Z**2
    width = _Z * np.sqrt(count * proportion * (1 - proportion) + _Z**2 / 4)
    return ((centre - width) / scale).clip(0), ((centre + width) / scale).clip(0, 1)


def _baseline(labels: np.ndarray, names: Sequence[str]) -> dict[str, Any]:
    """Returns the scores of always predicting the most common of these labels."""
    distinct, counts = np.unique(labels, axis=0, return_counts=True)
    answer = distinct[counts.argmax()]
    lengths = answer if answer.ndim else np.arange(len(names)) == answer
    scores = point_estimates(np.tile(np.float32(lengths), (len(labels), 1)), labels)
    overall = {x: float_or_none(scores[x]) for x in ("accuracy", *OVERALL)}
    return {"answer": label_name(answer, names)} | overall
