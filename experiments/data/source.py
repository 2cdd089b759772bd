"""What every reader gives: data that is described, and can be refused, before it is read."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from experiments.data.dataset import Split
from experiments.errors import RunError

MAX_EXAMPLES = 5_000_000

_SPLITS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test", "testing", "t10k"),
}
_SAMPLED = 64


@dataclasses.dataclass(frozen=True)
class Part:
    """One of a source's own splits.

    Attributes:
        names: Each example's file name, or its row.
        read: Yields the examples in order, a few at a time. It is told the height and width that
            are wanted, and may leave the resizing to its caller.
    """

    names: np.ndarray
    read: Callable[[tuple[int, int]], Iterable[Split]]


@dataclasses.dataclass(frozen=True)
class Source:
    """`parts` has "train", and perhaps "validation" and "test". `shape` is a typical image's."""

    class_names: tuple[str, ...]
    parts: dict[str, Part]
    shape: tuple[int, ...]
    notes: tuple[str, ...] = ()


def split_named(word: str) -> str | None:
    """The split that a folder, file or key means by this word, if any."""
    return next((split for split, words in _SPLITS.items() if word.lower() in words), None)


def rows(count: int) -> np.ndarray:
    """The names of examples that have only a place."""
    check_count(count)
    return np.arange(count)


def check_count(count: int) -> None:
    if count > MAX_EXAMPLES:
        raise RunError(f"a split holds over {MAX_EXAMPLES:,} examples, which is the limit")


def sample(count: int) -> list[int]:
    """A few places from all over a split."""
    return np.unique(np.linspace(0, count - 1, _SAMPLED).astype(int)).tolist()


def typical_shape(shapes: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    return tuple(int(n) for n in np.median(shapes, 0))
