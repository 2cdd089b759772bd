"""Finds likely mistakes in data that can still be trained on, and returns notes for the user."""

import collections
import re
from collections.abc import Callable, Sequence
from pathlib import PurePosixPath

import numpy as np

from caps_jax.data.dataset import Dataset, Split, classes_of
from caps_jax.support.errors import some_of

_MASK_WORD = re.compile(
    r"[-_. ]?(?<![a-z])(masks?|seg|segmentations?|gt|ground.?truths?|labels?|anno\w*)(?![a-z])",
    re.IGNORECASE,
)
_IMAGE_WORD = re.compile(r"[-_. ]?(?<![a-z])(images?|imgs?)(?![a-z])", re.IGNORECASE)
_DARK_LEVEL = 32
_MAX_STRAY_FRACTION = 0.05
_MIN_CHROMA, _MAX_SAMPLED = 2, 2000


def without_role_words(name: str) -> str:
    """Removes words such as "mask" and "image" from a file's name."""
    return _IMAGE_WORD.sub("", _MASK_WORD.sub("", name))


def note_possible_masks(names: Sequence[str]) -> list[str]:
    """Notes files whose paths differ only in their suffix, or in a word such as "mask"."""

    def key(name: str) -> PurePosixPath:
        return PurePosixPath(without_role_words(str(PurePosixPath(name).with_suffix(""))))

    if not (pairs := [" and ".join(x[:2]) for x in _collisions(names, key)]):
        return []
    return [
        f"Both are trained on, though one may be a mask or a copy: {some_of(pairs, 3, '; ')}. "
        "--exclude=PATTERN leaves files out"
    ]


def note_similar_classes(names: Sequence[str]) -> list[str]:
    similar = _collisions(names, lambda name: re.sub(r"[\s_]+", " ", name).strip().casefold())
    listed = some_of([" and ".join(map(repr, x)) for x in similar], 3, "; ")
    return [f"Separate classes, though only case or spacing differs: {listed}"] if similar else []


def note_conflicting_labels(split: Split, copies: np.ndarray, names: np.ndarray) -> list[str]:
    """`copies` holds, for each image, the row of the first image with the same pixels."""
    differs = (split.labels != split.labels[copies]).reshape(split.size, -1).any(1)
    pairs = [f"{names[copies[row]]} and {names[row]}" for row in np.flatnonzero(differs)]
    return [f"The same image has two labels: {some_of(pairs, 3, '; ')}"] if pairs else []


def note_training_copies(dataset: Dataset) -> list[str]:
    notes = []
    for split in ("validation", "test"):
        if (copied := dataset.copied(split)).any():
            names = some_of([*map(str, dataset.names[split][copied])], 3)
            notes.append(
                f"{copied.sum():,} of the {len(copied):,} {split} images are copies of training "
                f"images, which flatters their score: {names}"
            )
    return notes


def note_dark_images(images: np.ndarray) -> list[str]:
    if (brightest := images.max()) >= _DARK_LEVEL:
        return []
    return [
        f"The brightest training pixel is {brightest} of 255. Of a colour file with 16 bits only "
        "the top 8 are read: save it as grey, or with its values spread over the whole range"
    ]


def is_colourful(images: np.ndarray) -> bool:
    """Returns whether most images have more colour than a small coloured mark would give."""
    sample = images[:: 1 + len(images) // _MAX_SAMPLED]
    return images.shape[3] == 3 and bool(np.median(_chroma(sample)) >= _MIN_CHROMA)


def _chroma(images: np.ndarray) -> np.ndarray:
    """Returns the mean gap between the highest and the lowest channel of each of `[N, H, W, 3]`."""
    chunks = np.array_split(images, 1 + images.size // 2**22)
    planes = (np.moveaxis(chunk, -1, 0) for chunk in chunks)
    gaps = (np.maximum(np.maximum(r, g), b) - np.minimum(np.minimum(r, g), b) for r, g, b in planes)
    return np.concatenate([gap.mean((1, 2)) for gap in gaps])


def has_stray_colour(train: Split, names: np.ndarray) -> tuple[bool, list[str]]:
    """Returns whether the images are grey but for stray colour, and a note on those that have it.

    Colour is stray if few images have any, and no class has it in most of its images.
    """
    coloured = _chroma(train.images) > 0
    if not coloured.any() or is_colourful(train.images):
        return False, []
    labels = classes_of(train.labels)
    members = labels.T > 0 if labels.ndim == 2 else (labels == n for n in np.unique(labels))
    marks_a_class = any(2 * coloured[rows].sum() > rows.sum() for rows in members)
    is_stray = coloured.mean() <= _MAX_STRAY_FRACTION and not marks_a_class
    outcome = "are read as grey" if is_stray else "get the defaults for grey images"
    named = some_of([*map(str, names[coloured])])
    return is_stray, [f"The images {outcome}, though some colour is in {coloured.sum():,}: {named}"]


def _collisions(names: Sequence[str], key: Callable[[str], object]) -> list[list[str]]:
    """Returns the groups of two or more names that have the same key."""
    groups = collections.defaultdict(list)
    for name in names:
        groups[key(name)].append(name)
    return [group for group in groups.values() if len(group) > 1]
