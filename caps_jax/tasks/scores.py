"""A classifier's scores over a whole split, as scikit-learn defines them, and their intervals.

Each is computed for many weightings of the examples at once, which makes the bootstrap quick.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from caps_jax.models.trained import name_of, predicted
from caps_jax.tasks.bootstrap import intervals, is_lone, mean_of_known, number

OVERALL = ("balanced_accuracy", "macro_f1", "auroc")
OF_A_CLASS = ("precision", "recall", "f1", "auroc")

_Z = 1.959964  # of 95%


def point(lengths: np.ndarray, labels: np.ndarray) -> dict[str, np.ndarray]:
    """The scores of `weighted`, with each example counted once."""
    return {k: x[0] for k, x in weighted(lengths, labels, np.ones((len(labels), 1))).items()}


def weighted(lengths: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> dict[str, np.ndarray]:
    """The scores `[R]`, and as "class_NAME" each class's `[R, J]`. One that is undefined is NaN.

    Args:
        lengths, labels: `[N, J]`, and class numbers `[N]` or multi-hot rows.
        weights: How often each example counts, in each of R samples: `[N, R]`.
    """
    truth, answers = _hot(labels, lengths), _hot(predicted(lengths, labels.ndim == 2), lengths)
    found, present, answered = (weights.T @ x for x in (truth & answers, truth, answers))
    ranked = lengths if labels.ndim == 2 else shares(lengths)
    total = weights.sum(0)[:, None]
    with np.errstate(invalid="ignore"):
        recall, f1 = found / present, 2 * found / (present + answered)
        specificity = 1 - (answered - found) / (total - present)
        balanced = (
            recall if labels.ndim == 1 else mean_of_known(np.stack([recall, specificity], -1))
        )
        auroc = np.stack([_auroc(*x, weights) for x in zip(ranked.T, truth.T, strict=True)], 1)
        means = {"balanced_accuracy": balanced, "macro_f1": f1, "auroc": auroc}
        each = {"precision": found / answered, "recall": recall, "f1": f1, "auroc": auroc}
        return (
            {"accuracy": weights.T @ (truth == answers).all(1) / total[:, 0]}
            | {name: mean_of_known(x) for name, x in means.items()}
            | {f"class_{name}": x for name, x in each.items()}
        )


def details(
    lengths: np.ndarray, labels: np.ndarray, groups: np.ndarray | None, names: Sequence[str]
) -> dict[str, Any]:
    """The intervals, each class's scores and the baseline, as result.json holds them."""
    scores = point(lengths, labels)
    ends = intervals(functools.partial(weighted, lengths, labels), lengths.shape, groups)
    present = _hot(labels, lengths).sum(0)
    answered = _hot(predicted(lengths, labels.ndim == 2), lengths).sum(0)
    for name, count in {
        "accuracy": len(labels),
        "class_recall": present,
        "class_precision": answered,
    }.items():
        low, high = _wilson(scores[name], count)  # A bootstrap of no errors has no width.
        ends[name] = np.fmin(ends[name][0], low), np.fmax(ends[name][1], high)
    for name in (f"class_{x}" for x in OF_A_CLASS):
        ends[name] = np.where(is_lone(_hot(labels, lengths), groups), np.nan, ends[name])
    classes = {
        name: {"examples": int(present[n])}
        | {x: number(scores[f"class_{x}"][n]) for x in OF_A_CLASS}
        | {"intervals": {x: [number(end[n]) for end in ends[f"class_{x}"]] for x in OF_A_CLASS}}
        for n, name in enumerate(names)
    }
    return {
        "intervals": {x: [*map(number, ends[x])] for x in ("accuracy", *OVERALL)},
        **({} if groups is None else {"groups": len({*groups})}),
        "baseline": _baseline(labels, names),
        "classes": classes,
    }


def shares(lengths: np.ndarray) -> np.ndarray:
    """Each class's share of an example's lengths, which AUROC ranks if there is one label."""
    wide = lengths.astype(np.float64) + np.finfo(np.float64).tiny
    return wide / wide.sum(1, keepdims=True)


def _hot(labels: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    return labels > 0 if labels.ndim == 2 else labels[:, None] == np.arange(lengths.shape[1])


def _auroc(lengths: np.ndarray, truth: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The chance that an example of the class scores above one of the others. A tie is half."""
    (others,) = np.nonzero(~truth)
    others = others[np.argsort(lengths[others])]
    below = np.concatenate([np.zeros_like(weights[:1]), weights[others]]).cumsum(0)
    first, last = (lengths[others].searchsorted(lengths[truth], x) for x in ("left", "right"))
    wins = (weights[truth] * (below[first] + below[last])).sum(0, dtype=np.float64) / 2
    return wins / (weights[truth].sum(0, dtype=np.float64) * below[-1])


def _wilson(share: np.ndarray, count: Any) -> tuple[np.ndarray, np.ndarray]:
    centre, width = share * count + _Z**2 / 2, _Z * np.sqrt(count * share * (1 - share) + _Z**2 / 4)
    return ((centre - width) / (count + _Z**2)).clip(0), ((centre + width) / (count + _Z**2)).clip(
        0, 1
    )


def _baseline(labels: np.ndarray, names: Sequence[str]) -> dict[str, Any]:
    """The scores of always giving the answer that is commonest among these examples."""
    kinds, counts = np.unique(labels, axis=0, return_counts=True)
    answer = kinds[counts.argmax()]
    lengths = answer if answer.ndim else np.arange(len(names)) == answer
    scores = point(np.tile(np.float32(lengths), (len(labels), 1)), labels)
    return {"answer": name_of(answer, names)} | {
        x: number(scores[x]) for x in ("accuracy", *OVERALL)
    }
