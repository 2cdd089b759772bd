"""Images at their own, mixed sizes: random crops of them for training, and tiles for scoring."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

UNLABELLED = 255  # The label of a mask's pixels that have no class.

_OVERLAP = 1 / 4  # Neighbouring tiles share at least this fraction of their side.
_ON_OBJECTS = 1 / 3  # The fraction of the crops that are drawn to hold a rarer class.
_SPOTS_KEPT = 256  # for each class of each mask


class Ragged:
    """A stack of images or masks of any sizes, which is indexed like an array `[N, ...]`.

    Attributes:
        shape: The number of items, and then the shape of a tile.
    """

    def __init__(self, items: Sequence[np.ndarray], tile: Sequence[int], dtype: Any) -> None:
        self._items, self.shape, self.dtype = list(items), (len(items), *tile), np.dtype(dtype)
        self.ndim, self.nbytes = len(self.shape), sum(x.nbytes for x in self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[np.ndarray]:
        return iter(self._items)

    def __getitem__(self, index: Any) -> Any:
        rows = np.arange(len(self))[index]
        return self.like([self._items[n] for n in rows]) if rows.ndim else self._items[rows]

    def like(self, items: Iterable[np.ndarray]) -> "Ragged":
        return Ragged([*items], self.shape[1:], self.dtype)


def concatenate(stacks: Sequence[Any]) -> Any:
    is_ragged = isinstance(stacks[0], Ragged)
    return stacks[0].like(itertools.chain(*stacks)) if is_ragged else np.concatenate(stacks)


class Tile(NamedTuple):
    """A window of an image, and the part of the image that takes its answer from that window."""

    corner: tuple[int, int]
    owned: tuple[slice, slice]

    @property
    def within(self) -> tuple[slice, ...]:
        """The owned part, counted from the window's corner."""
        pairs = zip(self.owned, self.corner, strict=True)
        return tuple(slice(part.start - start, part.stop - start) for part, start in pairs)


def tiles_of(size: Sequence[int], tile: Sequence[int]) -> list[Tile]:
    """Covers an image with overlapping tiles. A pixel belongs to the nearest centre's tile."""

    def along(length: int, side: int) -> list[tuple[int, slice]]:
        count = 1 + math.ceil(max(0, length - side) / max(1, side * (1 - _OVERLAP)))
        starts = np.linspace(0, max(0, length - side), count).round().astype(int).tolist()
        ends = [0, *((a + b + side) // 2 for a, b in itertools.pairwise(starts)), length]
        return list(zip(starts, map(slice, ends, ends[1:]), strict=True))

    rows, columns = along(size[0], tile[0]), along(size[1], tile[1])
    return [Tile((top, left), (y, x)) for top, y in rows for left, x in columns]


def window(array: np.ndarray, corner: Sequence[int], size: Sequence[int]) -> np.ndarray:
    """Cuts a window. Beyond the edges an image `[H, W, C]` is mirrored, and a mask has no label."""
    part = array[corner[0] : corner[0] + size[0], corner[1] : corner[1] + size[1]]
    margins = [(0, size[n] - part.shape[n]) for n in range(2)]
    if array.ndim == 2:
        return np.pad(part, margins, constant_values=UNLABELLED)
    return np.pad(part, [*margins, (0, 0)], "symmetric")


class Tiles:
    """All tiles of some images, cut when they are taken. Only a tile's own pixels have labels.

    Attributes:
        rows, places: Each tile's image, and its place there.
    """

    def __init__(self, images: Ragged, masks: Ragged) -> None:
        self._images, self._masks = [*images], [*masks]
        self._size = masks.shape[1:]
        each = [tiles_of(x.shape, self._size) for x in masks]
        self.rows = np.repeat(np.arange(len(each)), [*map(len, each)])
        self.places, self.size = [*itertools.chain(*each)], len(self.rows)

    def take(self, index: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        images, labels = [], np.full((len(index), *self._size), UNLABELLED, np.uint8)
        for n, own_labels in zip(index, labels, strict=True):
            row, tile = self.rows[n], self.places[n]
            images.append(window(self._images[row], tile.corner, self._size))
            own_labels[tile.within] = self._masks[row][tile.owned]
        return np.stack(images), labels


def pixel_counts(masks: np.ndarray | Ragged) -> np.ndarray:
    """Returns the number of pixels of each class in each mask, `[N, 255]`."""
    counts = [np.bincount(x.ravel(), None, UNLABELLED)[:UNLABELLED] for x in masks]
    return np.array(counts, np.int64).reshape(len(masks), UNLABELLED)


class Crops:
    """Cuts random crops of one size. A third of them hold a pixel of a class that is not commonest.

    For those, a class is drawn first, then an image that has it, and then one of its pixels there.
    So a rare class is seen however few of the images or pixels have it.
    """

    def __init__(self, images: Ragged, masks: Ragged, size: Sequence[int]) -> None:
        self._images, self._masks, self._size = [*images], [*masks], tuple(size[:2])
        counts = pixel_counts(masks)
        counts[:, counts.sum(0).argmax()] = 0
        self._rows = {n: np.flatnonzero(counts[:, n]) for n in np.flatnonzero(counts.any(0))}
        self._spots: dict[tuple[int, int], np.ndarray] = {}

    def take(self, rows: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Returns a crop of each row, or of another row where one is drawn for its class."""
        places = [self._place(row, rng) for row in rows]
        images, masks = (
            np.stack([window(stack[row], corner, self._size) for row, corner in places])
            for stack in (self._images, self._masks)
        )
        return images, masks

    def _place(self, row: int, rng: np.random.Generator) -> tuple[int, Any]:
        if not self._rows or rng.random() >= _ON_OBJECTS:
            # A draw that reaches past the edge is moved in, so that the edges are seen as often.
            centre = rng.integers(self._masks[row].shape)
            return row, self._inside(row, centre - np.array(self._size) // 2)
        label = rng.choice([*self._rows])
        row = rng.choice(self._rows[label])
        if (row, label) not in self._spots:
            spots = np.flatnonzero(self._masks[row] == label)
            self._spots[row, label] = spots[:: math.ceil(len(spots) / _SPOTS_KEPT)].copy()
        spot = np.unravel_index(rng.choice(self._spots[row, label]), self._masks[row].shape)
        return row, self._inside(row, spot - rng.integers(self._size))

    def _inside(self, row: int, corner: np.ndarray) -> np.ndarray:
        return corner.clip(0, np.subtract(self._masks[row].shape, self._size).clip(0))
