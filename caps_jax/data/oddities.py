"""Notes on data that can be trained on, but is probably not what the user meant."""

import collections
import re
from collections.abc import Sequence
from pathlib import PurePosixPath

import numpy as np

from caps_jax.data.dataset import Dataset, Split
from caps_jax.support.errors import some_of

_MASK_WORD = re.compile(
    r"[-_. ]?(?<![a-z])(masks?|seg|segmentations?|gt|ground.?truths?|labels?|anno\w*)(?![a-z])",
    re.IGNORECASE,
)
_PLAIN_WORD = re.compile(r"[-_. ]?(?<![a-z])(images?|imgs?)(?![a-z])", re.IGNORECASE)
_DARK = 32


def bare(name: str) -> str:
    """A file's name without any word such as "mask" or "image"."""
    return _PLAIN_WORD.sub("", _MASK_WORD.sub("", name))


def masks(names: Sequence[str]) -> list[str]:
    """Files whose paths differ only in their suffix, or in a word such as "mask"."""
    alike = collections.defaultdict(list)
    for name in names:
        alike[PurePosixPath(bare(str(PurePosixPath(name).with_suffix(""))))].append(name)
    if not (pairs := [" and ".join(x[:2]) for x in alike.values() if len(x) > 1]):
        return []
    return [
        f"Both are trained on, though one may be a mask or a copy: {some_of(pairs, 3, '; ')}. "
        "--exclude=PATTERN leaves files out"
    ]


def twin_classes(names: Sequence[str]) -> list[str]:
    alike = collections.defaultdict(list)
    for name in names:
        alike[re.sub(r"[\s_]+", " ", name).strip().casefold()].append(repr(name))
    twins = [" and ".join(x) for x in alike.values() if len(x) > 1]
    text = f"Separate classes, though only case or spacing differs: {some_of(twins, 3, '; ')}"
    return [text] if twins else []


def contradictions(split: Split, copies: np.ndarray, names: np.ndarray) -> list[str]:
    differs = (split.labels != split.labels[copies]).reshape(split.size, -1).any(1)
    pairs = [f"{names[copies[row]]} and {names[row]}" for row in np.flatnonzero(differs)]
    return [f"The same image has two labels: {some_of(pairs, 3, '; ')}"] if pairs else []


def copies_of_training(dataset: Dataset) -> list[str]:
    notes = []
    for split in ("validation", "test"):
        if (copied := dataset.copied(split)).any():
            names = some_of([*map(str, dataset.names[split][copied])], 3)
            notes.append(
                f"{copied.sum():,} of the {len(copied):,} {split} images are copies of training "
                f"images, which flatters their score: {names}"
            )
    return notes


def darkness(images: np.ndarray) -> list[str]:
    if (brightest := images.max()) >= _DARK:
        return []
    return [
        f"The brightest training pixel is {brightest} of 255. Of a colour file with 16 bits only "
        "the top 8 are read: save it as grey, or with its values spread over the whole range"
    ]
