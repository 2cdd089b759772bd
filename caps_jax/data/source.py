"""What every reader gives: data that is described, and can be refused, before it is read."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np

from caps_jax.data.dataset import Split
from caps_jax.models.pixels import PixelRange
from caps_jax.models.saved import EDITION
from caps_jax.support.errors import RunError

MAX_EXAMPLES = 5_000_000
FEWEST_GROUPS = 3  # one for each split

_SPLITS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test", "testing", "t10k"),
}
_SAMPLED = 64


@dataclasses.dataclass(frozen=True, kw_only=True)
class Reading:
    """How a source is read. But for `edition` and `masks`, these are the settings of `Config`."""

    edition: int = EDITION
    masks: bool = False
    exclude: tuple[str, ...] = ()
    layout: str = "auto"
    label: str | None = None
    pixel_range: PixelRange | None = None
    path_column: str | None = None
    label_column: str | None = None
    label_separator: str | None = None
    mask_column: str | None = None
    group_column: str | None = None
    split_column: str | None = None
    mask_threshold: float | None = None
    ignore_value: int | None = None
    groups: bool = True
    folds: int | None = None
    fold: int | None = None

    @property
    def keeps_groups(self) -> bool:
        return self.groups and self.edition > 1

    @classmethod
    def settings(cls) -> list[str]:
        return [x.name for x in dataclasses.fields(cls) if x.name not in ("edition", "masks")]


@dataclasses.dataclass(frozen=True)
class Part:
    """One of a source's own splits.

    Attributes:
        names: Each example's file name, or its row.
        read: Yields the examples in order, a few at a time. It is told the pixel range, and the
            height and width that are wanted. It may leave the resizing to its caller.
        groups: Each example's patient, specimen or the like, as text, if the source tells.
    """

    names: np.ndarray
    read: Callable[[PixelRange | None, tuple[int, int]], Iterable[Split]]
    groups: np.ndarray | None = None


@dataclasses.dataclass(frozen=True)
class Source:
    """A data set as its files describe it.

    Attributes:
        parts: "train", and perhaps "validation" and "test".
        shape: A typical image's.
        deep: Yields training images of over 8 bits as they are stored, a few at a time.
        white: The integer that is white in those, if there is no pixel range.
        root: The folder in which its examples' names are files.
    """

    class_names: tuple[str, ...]
    parts: dict[str, Part]
    shape: tuple[int, ...]
    notes: tuple[str, ...] = ()
    deep: Callable[[], Iterable[np.ndarray]] = tuple
    white: int = 255
    root: Path | None = None


def split_named(word: str) -> str | None:
    """The split that a folder, file or key means by this word, if any."""
    return next((split for split, words in _SPLITS.items() if word.lower() in words), None)


def split_within(name: str) -> str | None:
    """The one split that a longer name mentions, as seg_train, TestSet and val2017 do."""
    words = re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
    found = {split_named(word.lower().removesuffix("set")) for word in words} - {None}
    return split_named(name) or (found.pop() if len(found) == 1 else None)


def rows(count: int) -> np.ndarray:
    """The names of examples that have only a place."""
    check_count(count)
    return np.arange(count)


def check_count(count: int) -> None:
    if count > MAX_EXAMPLES:
        raise RunError(f"a split holds over {MAX_EXAMPLES:,} examples, which is the limit")


def sample(count: int, most: int = _SAMPLED) -> list[int]:
    """A few places from all over a split."""
    return np.unique(np.linspace(0, count - 1, most if count else 0).astype(int)).tolist()


def typical_shape(shapes: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    return tuple(int(n) for n in np.median(shapes, 0))
