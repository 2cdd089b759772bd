"""`Source`, which every reader returns: it describes data, so that checks precede the reading."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from caps_jax.data.decoding.images import Decoding
from caps_jax.support.errors import RunError
from caps_jax.support.memory import host_bytes, in_words

T = TypeVar("T")

MAX_EXAMPLES = 5_000_000

_SPLIT_WORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test", "testing", "t10k"),
}


class Chunk(NamedTuple):
    """Some scaled examples, with their labels and their `origins` as in `Dataset`."""

    images: Any
    labels: Any
    origins: np.ndarray


@dataclasses.dataclass(kw_only=True)
class Part:
    """One of a source's own splits.

    Attributes:
        names: Each example's file name, or its row.
        read: Given a decoding and any target height and width, yields the examples in order, in
            chunks. It may leave the resizing of images to its caller, and does so for masks.
        raw: Yields chunks of all or some examples with their raw values, but no 8-bit pictures.
        labels: Each example's class or classes, if they are known before the reading.
        columns: Whatever else each example carries, as text, by its heading.
        groups: Each example's patient, specimen or the like, as text, if the source has them.
    """

    names: np.ndarray
    read: Callable[[Decoding, tuple[int, int] | None], Iterable[Chunk]]
    raw: Callable[[Decoding], Iterable[np.ndarray]]
    labels: Any = None
    columns: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    groups: np.ndarray | None = None


@dataclasses.dataclass(kw_only=True)
class Source:
    """A data set as its files describe it.

    Attributes:
        parts: "train", and perhaps "validation" and "test".
        shape: The shape of a typical image, or of the longest series.
        notes: What the user should know. No note changes the meaning of the scores.
        label_values: The number that stands for each class, if the labels are such numbers.
        white: The integer that stands for white in raw images, if there is no pixel range.
        root: The folder that the examples' names are relative to, if they are file names.
        doubts: For each way in which the files could mean something else, a message with the cure.
            They stop a new run. A saved run still gets its data, which its digest confirms.
        may_keep_depth: False if too few of the images are deep for all to be kept as floats.
        pixels: The number of pixels in all images, if they differ in size.
        working_bytes: The memory that reading takes, besides that of the resized images.
    """

    class_names: tuple[str, ...]
    parts: dict[str, Part]
    shape: tuple[int, ...]
    notes: list[str]
    label_values: dict[str, int] = dataclasses.field(default_factory=dict)
    white: int = 255
    root: Path | None = None
    doubts: list[str] = dataclasses.field(default_factory=list)
    working_bytes: int = 0
    may_keep_depth: bool = True
    pixels: int | None = None


def split_named(word: str) -> str | None:
    """Returns the split that a word such as "val" stands for, or None."""
    return next((split for split, words in _SPLIT_WORDS.items() if word.lower() in words), None)


def split_within(name: str) -> str | None:
    """Returns the one split that a name such as seg_train, TestSet or val2017 mentions, or None."""
    words = re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
    splits = {split_named(word.lower().removesuffix("set")) for word in words} - {None}
    return split_named(name) or (splits.pop() if len(splits) == 1 else None)


def check_count(count: int) -> None:
    if count > MAX_EXAMPLES:
        raise RunError(f"a split holds over {MAX_EXAMPLES:,} examples, which is the limit")


def check_memory(needed: int, purpose: str, cure: str) -> None:
    if needed > host_bytes() / 2:
        raise RunError(
            f"{purpose} takes {in_words(needed)}, and the limit is half of the "
            f"{in_words(host_bytes())} that this process may use: {cure}"
        )


def sample(items: Sequence[T], limit: int = 64) -> list[T]:
    """Returns up to `limit` evenly spaced items."""
    indices = np.linspace(0, len(items) - 1, limit if len(items) else 0).astype(int)
    return [items[n] for n in np.unique(indices).tolist()]


def typical_shape(shapes: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    return tuple(int(n) for n in np.median(shapes, 0))
