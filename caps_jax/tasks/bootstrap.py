"""Computes 95% intervals by the percentile bootstrap, and formats them for result.json."""

import collections
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

# Maps the number of times that each example is in each of R resamples, `[N, R]`, to scores
# `[R, ...]` by name.
ScoreFn = Callable[[np.ndarray], dict[str, np.ndarray]]

_MAX_RESAMPLES, _MIN_RESAMPLES, _BATCH = 1000, 200, 100
_MAX_RESAMPLED_SCORES = 10**8


def intervals(
    score_fn: ScoreFn, shape: tuple[int, ...], groups: np.ndarray | None
) -> dict[str, Any]:
    """Returns each score's lower and upper bound, `[2, ...]`. `shape` starts with N and J.

    If there are groups, it resamples whole groups, since their examples are not independent.
    """
    units = np.arange(shape[0]) if groups is None else np.unique(groups, return_inverse=True)[1]
    count, rng = units.max() + 1, np.random.default_rng(0)
    affordable = _MAX_RESAMPLED_SCORES // (shape[0] * shape[1])
    resamples = np.clip(affordable, _MIN_RESAMPLES, _MAX_RESAMPLES)
    samples = collections.defaultdict(list)
    for _ in range(resamples // _BATCH):
        draws = [np.bincount(rng.integers(count, size=count), None, count) for _ in range(_BATCH)]
        for name, x in score_fn(np.ascontiguousarray(np.array(draws, np.float32).T[units])).items():
            samples[name].append(x)
    return {k: np.apply_along_axis(_interval, 0, np.concatenate(x)) for k, x in samples.items()}


def as_result(
    scores: dict[str, np.ndarray],
    bounds: dict[str, Any],
    members: np.ndarray,
    groups: np.ndarray | None,
    class_names: Sequence[str],
    baseline: dict[str, Any],
) -> dict[str, Any]:
    """Returns the intervals, the baseline and each class's scores, as result.json holds them.

    `scores` and their `bounds` are per class if they are named "class_NAME". `members [N, J]` says
    which examples have each class.
    """
    per_class = [name.removeprefix("class_") for name in scores if name.startswith("class_")]
    units = np.arange(len(members)) if groups is None else groups
    classes = {}
    for n, name in enumerate(class_names):
        # Resampling a single example or group says nothing about the others.
        has_interval = len({*units[members[:, n]]}) > 1
        entry: dict[str, Any] = {"examples": int(members[:, n].sum())}
        entry |= {x: float_or_none(scores[f"class_{x}"][n]) for x in per_class}
        entry["intervals"] = {
            x: [float_or_none(end[n]) if has_interval else None for end in bounds[f"class_{x}"]]
            for x in per_class
        }
        classes[name] = entry
    overall = [name for name in scores if not name.startswith("class_")]
    return {
        "intervals": {name: [*map(float_or_none, bounds[name])] for name in overall},
        **({} if groups is None else {"groups": len({*groups})}),
        "baseline": baseline,
        "classes": classes,
    }


def nanmean(x: np.ndarray) -> np.ndarray:
    """Returns the mean over the last axis, without NaNs. np.nanmean would warn if all are NaN."""
    return np.nansum(x, -1) / (~np.isnan(x)).sum(-1)


def float_or_none(value: Any) -> float | None:
    return None if np.isnan(value) else float(value)


def _interval(values: np.ndarray) -> np.ndarray:
    known = values[~np.isnan(values)]
    return np.quantile(known, [0.025, 0.975]) if len(known) else np.full(2, np.nan)
