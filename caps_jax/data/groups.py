"""Splits in which no group, such as a patient or a specimen, stands twice."""

import itertools
from collections.abc import Sequence

import numpy as np

from caps_jax.data.dataset import classes_of
from caps_jax.data.source import Source
from caps_jax.support.errors import RunError, some_of


def apportion(
    labels: np.ndarray,
    groups: np.ndarray,
    shares: Sequence[float],
    pinned: np.ndarray | None = None,
) -> np.ndarray:
    """Each row's part. A part has whole groups, and about its share of each class.

    Groups are dealt out as seats are by Sainte-Lague's rule, the weightiest first, except that a
    part which lacks a class comes before the others. scikit-learn's StratifiedGroupKFold has only
    equal shares, and its answer, which a run's identity would depend on, changes between versions.

    Args:
        labels, groups: Of each row.
        shares: Of each part. The first wins a tie.
        pinned: Each row's part if it must keep one, or else -1. The lowest in a group counts.
    """
    _, firsts, numbers = np.unique(groups, return_index=True, return_inverse=True)
    numbers = firsts.argsort().argsort()[numbers]  # so that their names do not matter
    labels = classes_of(labels)
    hot = np.eye(labels.max() + 1, dtype=bool)[labels] if labels.ndim == 1 else labels > 0
    hot = np.column_stack([hot, ~hot.any(1)])
    counts = np.zeros((len(firsts), hot.shape[1]), np.int64)
    np.add.at(counts, numbers, hot)
    weights = counts / np.maximum(counts.sum(0), 1)
    parts = np.full(len(counts), len(shares))
    if pinned is not None:
        np.minimum.at(parts, numbers[pinned >= 0], pinned[pinned >= 0])
    filled = np.array([weights[parts == part].sum(0) for part in range(len(shares))])
    # RandomState, unlike Generator, gives the same numbers in every version of NumPy.
    order = np.random.RandomState(0).permutation(len(counts))
    for group in order[np.argsort(-weights.max(1)[order], kind="stable")]:
        if parts[group] == len(shares):
            halfway = np.where(filled > 0, filled + weights[group] / 2, 0)
            fullness = (halfway * weights[group]).sum(1) / shares
            parts[group] = np.argmin(fullness.astype(np.float32))  # Rounding breaks no tie.
            filled[parts[group]] += weights[group]
    return parts[numbers]


def hold_out(
    labels: np.ndarray, groups: np.ndarray, counts: dict[str, int], roles: np.ndarray
) -> dict[str, np.ndarray]:
    """As `splits.hold_out`, but with whole groups, so the sizes are near those asked for."""
    left, rows = np.arange(len(labels)), {}
    for split, count in counts.items():
        share = min(count / len(left), 0.99)
        pinned = np.select([roles[left] == "", roles[left] == split], [-1, 1], 0)
        held = np.zeros(len(left), bool)
        if count:
            held = apportion(labels[left], groups[left], [1 - share, share], pinned) == 1
            _check_enough(held.any() and not held.all(), groups, f"a {split} split")
        rows[split], left = left[held], left[~held]
    return rows | {"train": left}


def folds(labels: np.ndarray, groups: np.ndarray, count: int) -> np.ndarray:
    parts = apportion(labels, groups, [1 / count] * count)
    _check_enough(len({*parts}) == count, groups, f"{count} folds")
    return parts


def in_two_splits(source: Source) -> str | None:
    """Words on the groups that the source's own splits share, if there are any."""
    known = {k: {*part.groups} for k, part in source.parts.items() if part.groups is not None}
    for a, b in itertools.combinations(known, 2):
        if shared := sorted(known[a] & known[b]):
            return (
                f"{len(shared):,} groups stand in both the {a} and {b} splits ({some_of(shared)})"
            )
    return None


def _check_enough(is_enough: bool, groups: np.ndarray, purpose: str) -> None:
    if not is_enough:
        raise RunError(
            f"{len({*groups})} groups are too few to make {purpose} with each class in training. "
            "With --nogroups they are ignored, and the scores will be too high"
        )
