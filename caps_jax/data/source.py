"""`Source`, which every reader returns: it describes data, so that checks precede the reading."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np

from caps_jax.data.dataset import Split
from caps_jax.data.pixels import PixelRange
from caps_jax.data.settings import FileSettings, SplitSettings
from caps_jax.support.errors import RunError

MAX_EXAMPLES = 5_000_000
MIN_GROUPS = 3  # One for each split.

_SPLIT_WORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test", "testing", "t10k"),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Reading(FileSettings, SplitSettings):
    """How a source is read.

    Attributes:
        masks: Whether the labels are masks, with a class for each pixel.
        jpeg_draft: Whether a large JPEG is decoded at a reduced size, which is faster.
    """

    masks: bool = False
    jpeg_draft: bool = True


@dataclasses.dataclass(frozen=True)
class Part:
    """One of a source's own splits.

    Attributes:
        names: Each example's file name, or its row.
        read: Given a pixel range and a target height and width, yields the examples in order, in
            chunks. It may leave the resizing to its caller.
        groups: Each example's patient, specimen or the like, as text, if the source has them.
    """

    names: np.ndarray
    read: Callable[[PixelRange | None, tuple[int, int]], Iterable[Split]]
    groups: np.ndarray | None = None


@dataclasses.dataclass(frozen=True)
class Source:
    """A data set as its files describe it.

    Attributes:
        parts: "train", and perhaps "validation" and "test".
        shape: The shape of a typical image.
        raw_images: Yields chunks of the training images that have over 8 bits, with raw values.
        white: The integer that stands for white in those images, if there is no pixel range.
        root: The folder that the examples' names are relative to, if they are file names.
    """

    class_names: tuple[str, ...]
    parts: dict[str, Part]
    shape: tuple[int, ...]
    notes: tuple[str, ...]
    raw_images: Callable[[], Iterable[np.ndarray]]
    white: int = 255
    root: Path | None = None


def split_named(word: str) -> str | None:
    """Returns the split that a word such as "val" stands for, or None."""
    return next((split for split, words in _SPLIT_WORDS.items() if word.lower() in words), None)


def split_within(name: str) -> str | None:
    """Returns the one split that a name such as seg_train, TestSet or val2017 mentions, or None."""
    words = re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
    splits = {split_named(word.lower().removesuffix("set")) for word in words} - {None}
    return split_named(name) or (splits.pop() if len(splits) == 1 else None)


def row_names(count: int) -> np.ndarray:
    """Returns the names of examples that have no files: their row numbers."""
    check_count(count)
    return np.arange(count)


def check_count(count: int) -> None:
    if count > MAX_EXAMPLES:
        raise RunError(f"a split holds over {MAX_EXAMPLES:,} examples, which is the limit")


def sample(count: int, limit: int = 64) -> list[int]:
    """Returns up to `limit` evenly spaced indices below `count`."""
    return np.unique(np.linspace(0, count - 1, limit if count else 0).astype(int)).tolist()


def typical_shape(shapes: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    return tuple(int(n) for n in np.median(shapes, 0))
