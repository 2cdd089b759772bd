"""Makes the splits that a source lacks. They depend on the data alone, never on a run's seed."""

import hashlib

import numpy as np

from experiments.data.dataset import Split

_ROWS_MOVED = 1024


def first_copies(images: np.ndarray) -> np.ndarray:
    """For each image, the row of the first one with the same pixels."""
    digests = (hashlib.blake2b(image, digest_size=16).digest() for image in images)
    keys = np.fromiter(digests, "S16", len(images))
    _, first, places = np.unique(keys, return_index=True, return_inverse=True)
    return first[places]


def held_out_order(labels: np.ndarray, copies: np.ndarray) -> np.ndarray:
    """An order of the rows in which every stretch has each class in its proportion.

    Copies of an image follow each other within their class, so that a cut seldom parts them. A
    multi-hot example counts under the rarest of its classes.
    """
    if labels.ndim == 2:
        labels = np.argmax(labels * (len(labels) + 1 - labels.sum(0)), 1)
    # RandomState, unlike Generator, gives the same numbers in every version of NumPy.
    shuffled = np.random.RandomState(0).permutation(len(labels))[copies]
    by_class, counts = np.lexsort((shuffled, labels)), np.bincount(labels)
    classes = labels[by_class]
    ranks = np.arange(len(labels)) - (counts.cumsum() - counts)[classes]
    return by_class[np.argsort((ranks + 0.5) / counts[classes], kind="stable")]


def keep_in_place(split: Split, rows: np.ndarray) -> Split:
    """`split.take(rows)` for ascending rows, without a second copy. It overwrites the images."""
    for start in range(0, len(rows), _ROWS_MOVED):
        moved = rows[start : start + _ROWS_MOVED]
        split.images[start : start + len(moved)] = split.images[moved]
    return Split(split.images[: len(rows)], split.labels[rows])
