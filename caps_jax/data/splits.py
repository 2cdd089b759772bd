"""Makes the splits that a source lacks. They depend on the data alone, never on a run's seed."""

from collections.abc import Collection

import numpy as np

from caps_jax.data.dataset import Split, classes_of

_ROWS_MOVED = 1024


def first_copies(fingerprints: np.ndarray) -> np.ndarray:
    """For each image, the row of the first one with the same pixels."""
    _, first, places = np.unique(fingerprints, return_index=True, return_inverse=True)
    return first[places]


def held_out_order(labels: np.ndarray, copies: np.ndarray) -> np.ndarray:
    """An order of the rows in which every stretch has each class in its proportion.

    Copies of an image follow each other within their class, so that a cut seldom parts them. A
    multi-hot example counts under the rarest of its classes.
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
    order: np.ndarray, counts: dict[str, int], roles: np.ndarray, exact: Collection[str] = ()
) -> dict[str, np.ndarray]:
    """The ascending rows of each split that is made, and of "train".

    Args:
        order: Of `held_out_order`.
        counts: The size of each split, if all images are new.
        roles: Each row's split in an earlier run, which it keeps, or "" for a new image.
        exact: The splits whose size was asked for. Only those, and any that would be empty, take
            images that had trained.
    """
    share_new, rows = (roles == "").mean(), {}
    for split, count in counts.items():
        own, new, trained = (order[roles[order] == role] for role in (split, "", "train"))
        taken = np.concatenate(
            [own, new[: max(0, min(count - len(own), round(count * share_new)))]]
        )
        if split in exact or not len(taken):
            taken = np.concatenate([own, new, trained])[:count]
        rows[split], order = np.sort(taken), order[~np.isin(order, taken)]
    return rows | {"train": np.sort(order)}


def in_proportion(labels: np.ndarray, limit: int | None) -> np.ndarray | slice:
    """The ascending rows of at most so many examples, with each class in its proportion."""
    if limit is None or limit >= len(labels):
        return slice(None)
    return np.sort(held_out_order(labels, np.arange(len(labels)))[:limit])


def keep_in_place(split: Split, rows: np.ndarray) -> Split:
    """`split.take(rows)` for ascending rows, without a second copy. It overwrites the images."""
    for start in range(0, len(rows), _ROWS_MOVED):
        moved = rows[start : start + _ROWS_MOVED]
        split.images[start : start + len(moved)] = split.images[moved]
    return Split(split.images[: len(rows)], split.labels[rows])


def each_class_in_turn(labels: np.ndarray) -> np.ndarray:
    """The rows of each class's first example, then of each one's second, and so on."""
    classes = labels if labels.ndim == 1 else labels.argmax(1)
    by_class = np.argsort(classes, kind="stable")
    ranks = np.arange(len(classes)) - np.searchsorted(classes[by_class], classes[by_class])
    return by_class[np.argsort(ranks, kind="stable")]
