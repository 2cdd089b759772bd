"""Holds the splits that a source lacks out of its training images, and checks that none leaks.

The splits depend on the data alone, never on a run's seed. Each has the classes in proportion, and
a group of images, such as a patient's, stays within one split.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from caps_jax.data.dataset import COLUMNS, Dataset, Split, classes_of, is_lone
from caps_jax.data.settings import Reading
from caps_jax.data.sources.source import Source
from caps_jax.data.tiles import concatenate
from caps_jax.support.errors import RunError, some_of

_HELD_OUT = {"test": (0.15, 10_000), "validation": (0.1, 5_000)}  # A fraction, and a maximum.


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

    columns: dict[str, Any] = {name: joined(getattr(dataset, name)) for name in COLUMNS}
    train = Split(*map(concatenate, zip(dataset.train, dataset.validation, strict=True)))
    if columns["names"]["train"].dtype != object:  # These row numbers must stay distinct.
        columns["names"]["train"] = np.arange(train.size)
    return dataclasses.replace(dataset, train=train, validation=train.take(slice(0)), **columns)


def make_splits(
    data: Dataset,
    num_own: int,
    counts: dict[str, int],
    exact_validation: bool,
    previous: np.ndarray,
    reading: Reading,
) -> Dataset:
    """Holds out splits of the sizes in `counts`, and any fold. It overwrites the training images.

    Args:
        data: The source's own splits, which are `pooled` under --folds.
        num_own: How many rows are the source's training images. Only those may become the test.
        counts, exact_validation, previous: As in `hold_out`.
        reading: It has the folds.
    """
    train, groups, own = data.train, data.groups.get("train"), slice(num_own)
    copies = first_copies(data.fingerprints["train"])
    notes = _note_conflicting_labels(train, copies, data.names["train"])
    if groups is None:
        order = held_out_order(train.labels[own], copies[own])
        rows = hold_out(order, counts, previous[own], exact_validation)
        rows = _testing_each_class(rows, _multi_hot(train.labels), previous)
        rows = _training_each_class(rows, _multi_hot(train.labels))
    else:
        rows = hold_out_groups(train.labels[own], groups[own], counts, previous[own])
    if reading.folds:
        pool = np.concatenate([rows.pop("train"), np.arange(num_own, train.size)])
        units = copies if groups is None else groups
        folds = _folds(train.labels[pool], units[pool], reading.folds, groups is not None)
        rows |= {"validation": pool[folds == reading.fold], "train": pool[folds != reading.fold]}
    picks = {split: ("train", x) for split, x in rows.items()}
    held_out = tuple(x for x in rows if x != "train")
    return data.select(picks, overwrite=True, held_out=held_out, notes=(*data.notes, *notes))


def without_copies(data: Dataset) -> Dataset:
    """Keeps an image in only one split: the test split if it is there, and else the validation.

    It overwrites the training images of `data`, to save memory.
    """
    for split, others in {"validation": ["test"], "train": ["validation", "test"]}.items():
        scored = np.concatenate([data.fingerprints[x] for x in others])
        if (is_copy := np.isin(data.fingerprints[split], scored)).any():
            note = (
                f"Left out of the {split} split, as copies of {' or '.join(others)} images: "
                f"{some_of([*map(str, data.names[split][is_copy])], 3)}"
            )
            kept = {split: (split, np.flatnonzero(~is_copy))}
            data = data.select(kept, overwrite=True, notes=(*data.notes, note))
    return data


def check_splits(data: Dataset, reading: Reading) -> None:
    """Refuses splits whose scores would mislead, however they were made."""
    for a, b in itertools.combinations(data.groups, 2):
        if shared := sorted(x for x in {*data.groups[a]} & {*data.groups[b]} if not is_lone(x)):
            raise RunError(
                f"{len(shared):,} groups stand in both the {a} and {b} splits ({some_of(shared)}): "
                "mend or drop the splits. If the groups do not matter, give --nogroups"
            )
    for split in () if reading.keep_copies else ("test", "validation"):
        if count := np.isin(data.keys(split), data.inherited).any(0).sum():
            raise RunError(
                f"{count:,} of the {data.splits[split].size:,} {split} images, or their groups, "
                "have trained the --init_from run or one before it. Score on new images, without "
                "--folds, or with a smaller --validation_size. --keep_copies scores these too"
            )
    cures = {
        "train": "add some that are no copies of scored ones, or give --keep_copies",
        "validation": f"it has too few for {reading.folds} folds, so give fewer --folds",
        "test": "it has too few to be both trained and tested, so add more, or --exclude it",
    }
    if data.has_masks and not data.kind.is_tiled:
        cures["train"] = "if resizing has erased it, give a larger --image_size"
    is_test_blank = data.has_masks and np.count_nonzero(data.counts_in(data.test)) < 2
    needed = {
        "train": True,
        "validation": reading.folds,
        "test": "test" in data.held_out and (data.train.labels.ndim == 1 or is_test_blank),
    }
    for split in filter(needed.get, cures):
        if absent := np.array(data.class_names)[data.counts_in(data.splits[split]) == 0].tolist():
            groups = ". A group stays whole, unless --nogroups is given" if data.groups else ""
            name = "training" if split == "train" else split
            raise RunError(
                f"there is no {name} image of the class {some_of(absent)}: {cures[split]}{groups}"
            )


def _note_conflicting_labels(split: Split, copies: np.ndarray, names: np.ndarray) -> list[str]:
    """`copies` holds, for each image, the row of the first image with the same pixels."""
    repeats, labels = np.flatnonzero(copies != np.arange(split.size)), split.labels
    differing = (row for row in repeats if not np.array_equal(labels[row], labels[copies[row]]))
    pairs = [f"{names[copies[row]]} and {names[row]}" for row in differing]
    return [f"The same image has two labels: {some_of(pairs, 3, '; ')}"] if pairs else []


def _training_each_class(rows: dict[str, np.ndarray], hot: np.ndarray) -> dict[str, np.ndarray]:
    """Gives training back its only example of a class, if the validation split has taken it."""
    for column in hot.T if "validation" in rows else ():
        if not column[rows["train"]].any():
            moved = rows["validation"][column[rows["validation"]]][:1]
            rows = rows | {"validation": np.setdiff1d(rows["validation"], moved)}
            rows["train"] = np.union1d(rows["train"], moved)
    return rows


def _testing_each_class(
    rows: dict[str, np.ndarray], hot: np.ndarray, previous: np.ndarray
) -> dict[str, np.ndarray]:
    """Moves an example to the test split for each class that is too rare to have got one."""
    for column in hot.T[~hot[rows["test"]].any(0)] if "test" in rows else ():
        others = np.concatenate([rows[x] for x in ("train", "validation") if x in rows])
        spare = others[column[others]][1:]
        if not column[rows["test"]].any():
            moved = spare[previous[spare] != "train"][:1]
            rows = {split: np.setdiff1d(x, moved) for split, x in rows.items()}
            rows["test"] = np.union1d(rows["test"], moved)
    return rows


def _folds(labels: np.ndarray, units: np.ndarray, count: int, are_groups: bool) -> np.ndarray:
    """Returns each row's fold. `units` holds its group, or else the row of its first copy."""
    if not are_groups:
        folds = held_out_order(labels, first_copies(units)).argsort() * count // len(labels)
        hot = _multi_hot(labels)
        if all((hot[folds == n].any(0) == hot.any(0)).all() for n in range(count)):
            return folds
    return apportion(labels, units, [1 / count] * count)


def _multi_hot(labels: np.ndarray) -> np.ndarray:
    labels = classes_of(labels)
    return np.eye(labels.max() + 1, dtype=bool)[labels] if labels.ndim == 1 else labels > 0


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
    hot = _multi_hot(labels)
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
        if count and not held.any():  # If earlier runs trained on all, `check_splits` says so.
            held = apportion(labels[left], groups[left], [1 - share, share]) == 1
        if count and (held.all() or not held.any()):
            raise RunError(
                f"there are too few groups ({some_of(sorted({*groups}))}) to make a {split} split "
                "with each class in training. If the groups do not matter, give --nogroups"
            )
        rows[split], left = left[held], left[~held]
    return rows | {"train": left}
