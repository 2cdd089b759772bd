"""95% intervals by the percentile bootstrap, and the numbers of result.json."""

import collections
from collections.abc import Callable
from typing import Any

import numpy as np

# From how often each example counts in R samples, `[N, R]`, to named scores `[R, ...]`.
Weighted = Callable[[np.ndarray], dict[str, np.ndarray]]

_RESAMPLES, _FEWEST_RESAMPLES, _AT_ONCE = 1000, 200, 100
_MOST_RESAMPLED_SCORES = 10**8


def intervals(
    weighted: Weighted, shape: tuple[int, ...], groups: np.ndarray | None
) -> dict[str, Any]:
    """Each score's two ends, for N examples and J classes.

    It draws whole groups, whose examples are not independent.
    """
    units = np.arange(shape[0]) if groups is None else np.unique(groups, return_inverse=True)[1]
    count, rng = units.max() + 1, np.random.RandomState(0)
    resamples = np.clip(
        _MOST_RESAMPLED_SCORES // (shape[0] * shape[1]), _FEWEST_RESAMPLES, _RESAMPLES
    )
    samples = collections.defaultdict(list)
    for _ in range(resamples // _AT_ONCE):
        draws = [np.bincount(rng.randint(count, size=count), None, count) for _ in range(_AT_ONCE)]
        for name, x in weighted(np.array(draws, np.float32).T[units]).items():
            samples[name].append(x)
    return {name: np.apply_along_axis(_ends, 0, np.concatenate(x)) for name, x in samples.items()}


def is_lone(members: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    """Whether each class of `[N, J]` is in under two groups. One shows nothing of the others."""
    units = np.arange(len(members)) if groups is None else groups
    return np.array([len({*units[rows]}) < 2 for rows in members.T])


def mean_of_known(x: np.ndarray) -> np.ndarray:
    """Over the last axis. np.nanmean would warn if none is known."""
    return np.nansum(x, -1) / (~np.isnan(x)).sum(-1)


def number(value: Any) -> float | None:
    return None if np.isnan(value) else float(value)


def _ends(values: np.ndarray) -> np.ndarray:
    known = values[~np.isnan(values)]
    return np.quantile(known, [0.025, 0.975]) if len(known) else np.full(2, np.nan)
