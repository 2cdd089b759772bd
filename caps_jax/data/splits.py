"""Holds the splits that a source lacks out of its training images.

The splits depend on the data alone, never on a run's seed. Each has the classes in proportion, and
a group of images, such as a patient's, stays within one split.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from caps_jax.data import diagnostics
from caps_jax.data.dataset import Dataset, Split, classes_of, fingerprints
from caps_jax.data.source import Reading, Source
from caps_jax.data.split_record import SplitRecord
from caps_jax.support.errors import RunError, some_of

_HELD_OUT = {"test": (0.15, 10_000), "validation": (0.1, 5_000)}  # A fraction, and a maximum.
_ROWS_PER_COPY = 1024


def counts_to_hold_out(
    source: Source, validation_size: int | None, reading: Reading
) -> dict[str, int]:
    """Returns the size of each split to hold out. Under --folds, validation is cut later."""
    available = len(source.parts["train"].names)
    counts = {
        split: min(math.ceil(fraction * available), limit)
        for split, (fraction, limit) in _HELD_OUT.items()
        if split not in source.parts
    }
    if reading.folds:
        if reading.fold is None:
            raise RunError(
                "--folds is a flag of experiments.sweep. For one of its runs, add --fold"
            )
        counts.pop("validation", None)
    if validation_size is not None:
        if "validation" not in counts:
            raise RunError("--validation_size does not apply: the data has a validation split")
        counts["validation"] = validation_size
    if sum(counts.values()) >= available:
        wanted = " and ".join(f"{count:,} for {split}" for split, count in counts.items())
        raise RunError(f"{available:,} images are too few to hold out {wanted} (--validation_size)")
    return counts


def pooled(dataset: Dataset) -> Dataset:
    """Appends the validation images to the training images, so that folds can be cut from both."""
    if not dataset.validation.size:
        return dataset

    def joined(by_split: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        both = [by_split[x] for x in ("train", "validation") if x in by_split]
        others = {split: x for split, x in by_split.items() if split == "test"}
        return others | ({"train": np.concatenate(both)} if len(both) == 2 else {})

    names = joined(dataset.names)
    if names["train"].dtype != object:  # The names are row numbers, which must stay distinct.
        names["train"] = np.arange(len(names["train"]))
    train = Split(*map(np.concatenate, zip(dataset.train, dataset.validation, strict=True)))
    parts: dict[str, Any] = {"train": train, "validation": train.take(slice(0))}
    return dataclasses.replace(dataset, names=names, groups=joined(dataset.groups), **parts)


def make_splits(
    unsplit: Dataset,
    counts: dict[str, int],
    exact_validation: bool,
    earlier: SplitRecord | None,
    reading: Reading,
) -> Dataset:
    """Holds out splits of the sizes in `counts`. It overwrites the training images of `unsplit`."""
    own = slice(unsplit.train.size)  # The test split never takes pooled validation images.
    data = pooled(unsplit) if reading.folds else unsplit
    train, names, groups = data.train, data.names["train"], data.groups.get("train")
    hashes = fingerprints(train.images)
    copies, previous = first_copies(hashes), np.full(train.size, "", object)
    notes = [*data.notes, *diagnostics.note_conflicting_labels(train, copies, names)]
    if earlier:
        previous = earlier.splits_of(hashes, names, data.label_names(train))
    if groups is None:
        order = held_out_order(train.labels[own], copies[own])
        rows = hold_out(order, counts, previous[own], exact_validation)
    else:
        rows = hold_out_groups(train.labels[own], groups[own], counts, previous[own])
    if reading.folds:
        pool = np.concatenate([rows.pop("train"), np.arange(own.stop, train.size)])
        folds = _folds(train.labels, copies, groups, pool, reading.folds)
        rows |= {"validation": pool[folds == reading.fold], "train": pool[folds != reading.fold]}
    held_out = tuple(x for x in rows if x != "train")
    changes: dict[str, Any] = {x: train.take(rows[x]) for x in held_out}
    changes["train"] = keep_in_place(train, rows["train"])
    changes["names"] = data.names | {x: names[rows[x]] for x in rows}
    changes["groups"] = data.groups | {x: groups[rows[x]] for x in rows if groups is not None}
    result = dataclasses.replace(data, held_out=held_out, **changes)
    if earlier:
        notes += earlier.notes(result, {name: previous[x] for name, x in rows.items()})
    return dataclasses.replace(result, notes=tuple(notes))


def _folds(
    labels: np.ndarray, copies: np.ndarray, groups: np.ndarray | None, pool: np.ndarray, count: int
) -> np.ndarray:
    """Returns the fold of each row in `pool`."""
    if groups is not None:
        folds = apportion(labels[pool], groups[pool], [1 / count] * count)
        _check_enough(len({*folds}) == count, groups[pool], f"{count} folds")
        return folds
    if len(pool) < count:
        raise RunError(f"{len(pool)} images are too few for {count} folds")
    order = held_out_order(labels[pool], first_copies(copies[pool]))
    return order.argsort() * count // len(pool)


def first_copies(fingerprints: np.ndarray) -> np.ndarray:
    """Returns, for each image, the row of the first image with the same pixels."""
    _, first, inverse = np.unique(fingerprints, return_index=True, return_inverse=True)
    return first[inverse]


def held_out_order(labels: np.ndarray, copies: np.ndarray) -> np.ndarray:
    """Returns a stratified order of the rows: any slice of it has the classes in proportion.

    Copies of an image follow each other within their class, so that a split seldom parts them.
    A multi-hot example counts under the rarest of its classes.
    """
    if (labels := classes_of(labels)).ndim == 2:
        labels = np.argmax(labels * (len(labels) + 1 - labels.sum(0)), 1)
    # RandomState, unlike Generator, gives the same numbers in every version of NumPy.
    shuffled = np.random.RandomState(0).permutation(len(labels))[copies]
    by_class, counts = np.lexsort((shuffled, labels)), np.bincount(labels)
    classes = labels[by_class]
    ranks = np.arange(len(labels)) - (counts.cumsum() - counts)[classes]
    return by_class[np.argsort((ranks + 0.5) / counts[classes], kind="stable")]


def hold_out(
    order: np.ndarray, counts: dict[str, int], previous: np.ndarray, exact_validation: bool
) -> dict[str, np.ndarray]:
    """Returns the ascending rows of each held-out split, and of "train".

    Args:
        order: The rows, from `held_out_order`.
        counts: The size of each split, if all images are new.
        previous: Each row's split in an earlier run, which it keeps, or "" for a new image.
        exact_validation: Whether the user gave the validation split's size. Only then, or if it
            would be empty, does a split take images that the earlier run trained on.
    """
    fraction_new, rows = (previous == "").mean(), {}
    for split, count in counts.items():
        kept, new, trained = (order[previous[order] == x] for x in (split, "", "train"))
        num_new = max(0, min(count - len(kept), round(count * fraction_new)))
        taken = np.concatenate([kept, new[:num_new]])
        if (exact_validation and split == "validation") or not len(taken):
            taken = np.concatenate([kept, new, trained])[:count]
        rows[split], order = np.sort(taken), order[~np.isin(order, taken)]
    return rows | {"train": np.sort(order)}


def in_proportion(labels: np.ndarray, limit: int | None) -> np.ndarray | slice:
    """Returns the ascending rows of a stratified sample of at most `limit` examples."""
    if limit is None or limit >= len(labels):
        return slice(None)
    return np.sort(held_out_order(labels, np.arange(len(labels)))[:limit])


def keep_in_place(split: Split, rows: np.ndarray) -> Split:
    """Returns `split.take(rows)` for ascending rows. To save memory, it overwrites the images."""
    for start in range(0, len(rows), _ROWS_PER_COPY):
        moved = rows[start : start + _ROWS_PER_COPY]
        split.images[start : start + len(moved)] = split.images[moved]
    return Split(split.images[: len(rows)], split.labels[rows])


def each_class_in_turn(labels: np.ndarray) -> np.ndarray:
    """Returns the rows of each class's first example, then of each one's second, and so on."""
    classes = labels if labels.ndim == 1 else labels.argmax(1)
    by_class = np.argsort(classes, kind="stable")
    ranks = np.arange(len(classes)) - np.searchsorted(classes[by_class], classes[by_class])
    return by_class[np.argsort(ranks, kind="stable")]


def apportion(
    labels: np.ndarray,
    groups: np.ndarray,
    shares: Sequence[float],
    pinned: np.ndarray | None = None,
) -> np.ndarray:
    """Returns each row's part. A part has whole groups, and about its share of each class.

    Groups are assigned as seats are by the Sainte-Lague method, the largest first, except that a
    part which lacks a class has priority. scikit-learn's StratifiedGroupKFold has only equal
    shares, and its result, which a run's identity would depend on, changes between versions.

    Args:
        labels, groups: Each row's label and group.
        shares: Each part's fraction of the data. The first part wins a tie.
        pinned: The part that each row must be in, or -1. In a group, the lowest part wins.
    """
    _, firsts, group_ids = np.unique(groups, return_index=True, return_inverse=True)
    group_ids = firsts.argsort().argsort()[group_ids]  # Their names must not matter.
    labels = classes_of(labels)
    hot = np.eye(labels.max() + 1, dtype=bool)[labels] if labels.ndim == 1 else labels > 0
    hot = np.column_stack([hot, ~hot.any(1)])
    counts = np.zeros((len(firsts), hot.shape[1]), np.int64)
    np.add.at(counts, group_ids, hot)
    weights = counts / np.maximum(counts.sum(0), 1)
    parts = np.full(len(counts), len(shares))
    if pinned is not None:
        np.minimum.at(parts, group_ids[pinned >= 0], pinned[pinned >= 0])
    filled = np.array([weights[parts == part].sum(0) for part in range(len(shares))])
    # RandomState, unlike Generator, gives the same numbers in every version of NumPy.
    order = np.random.RandomState(0).permutation(len(counts))
    for group in order[np.argsort(-weights.max(1)[order], kind="stable")]:
        if parts[group] == len(shares):
            halfway = np.where(filled > 0, filled + weights[group] / 2, 0)
            fullness = (halfway * weights[group]).sum(1) / shares
            parts[group] = np.argmin(fullness.astype(np.float32))  # Rounding errors break no tie.
            filled[parts[group]] += weights[group]
    return parts[group_ids]


def hold_out_groups(
    labels: np.ndarray, groups: np.ndarray, counts: dict[str, int], previous: np.ndarray
) -> dict[str, np.ndarray]:
    """As `hold_out`, but it keeps groups whole, so the sizes only come close to `counts`."""
    left, rows = np.arange(len(labels)), {}
    for split, count in counts.items():
        share = min(count / len(left), 0.99)
        pinned = np.select([previous[left] == "", previous[left] == split], [-1, 1], 0)
        held = np.zeros(len(left), bool)
        if count:
            held = apportion(labels[left], groups[left], [1 - share, share], pinned) == 1
            _check_enough(held.any() and not held.all(), groups, f"a {split} split")
        rows[split], left = left[held], left[~held]
    return rows | {"train": left}


def shared_groups(source: Source) -> str | None:
    """Returns a message if two of the source's own splits have groups in common."""
    known = {k: {*part.groups} for k, part in source.parts.items() if part.groups is not None}
    for a, b in itertools.combinations(known, 2):
        if shared := sorted(known[a] & known[b]):
            listed = some_of(shared)
            return f"{len(shared):,} groups stand in both the {a} and {b} splits ({listed})"
    return None


def _check_enough(is_enough: bool, groups: np.ndarray, purpose: str) -> None:
    if not is_enough:
        raise RunError(
            f"{len({*groups})} groups are too few to make {purpose} with each class in training. "
            "With --nogroups they are ignored, and the scores will be too high"
        )
