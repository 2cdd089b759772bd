"""`Dataset`, which every data source becomes, and the batches that are drawn from it."""

import dataclasses
import functools
import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from caps_jax.data.pixels import PixelRange

UNLABELLED = 255  # The label of a mask's pixels that have no class.


class Split(NamedTuple):
    """uint8 images `[N, H, W, C]`, and their labels.

    Labels are class indices `[N]`, multi-hot rows `[N, J]`, or masks of uint8 indices `[N, H, W]`.
    """

    images: np.ndarray
    labels: np.ndarray

    @property
    def size(self) -> int:
        return len(self.labels)

    def take(self, index: slice | np.ndarray) -> "Split":
        return Split(self.images[index], self.labels[index])


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Three splits. Only `validation` may guide a choice; `test` is scored once, at the end.

    Attributes:
        names: For each split, its examples' file names or rows in the source.
        held_out: The splits that were held out from the source's training images.
        notes: What the user should know about the source.
        pixel_range: The raw values that became black and white, if the source has over 8 bits.
        jpeg_draft: Whether large JPEGs were decoded at a reduced size.
        groups: For each split, its examples' groups, if it has any.
        root: The folder that `names` are relative to, if they are file names.
    """

    name: str
    class_names: tuple[str, ...]
    train: Split
    validation: Split
    test: Split
    names: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    held_out: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    pixel_range: PixelRange | None = None
    jpeg_draft: bool = True
    groups: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    root: Path | None = None

    @property
    def splits(self) -> dict[str, Split]:
        return {"train": self.train, "validation": self.validation, "test": self.test}

    @property
    def multi_label(self) -> bool:
        return self.train.labels.ndim == 2

    @property
    def has_masks(self) -> bool:
        return self.train.labels.ndim == 3

    @property
    def class_counts(self) -> np.ndarray:
        """The number of each class's examples, or pixels, in the training split."""
        return self.counts_in(self.train)

    def counts_in(self, split: Split) -> np.ndarray:
        labels, count = split.labels, len(self.class_names)
        if labels.ndim == 1:
            return np.bincount(labels, None, count)
        return (pixel_counts(labels)[:, :count] if self.has_masks else labels).sum(0)

    def label_names(self, split: Split) -> list[str]:
        """Returns each example's classes, as text."""
        return [label_name(y, self.class_names) for y in classes_of(split.labels)]

    @functools.cached_property
    def digest(self) -> str:
        """A hash that changes with any pixel or label, or an example's move to another split."""
        digest = hashlib.sha256()
        for images, labels in self.splits.values():
            digest.update(np.ascontiguousarray(images).data)
            digest.update(np.ascontiguousarray(labels, None if self.has_masks else "<i4").data)
        return digest.hexdigest()[:16]

    @functools.cached_property
    def fingerprints(self) -> dict[str, np.ndarray]:
        return {name: fingerprints(split.images) for name, split in self.splits.items()}

    def copied(self, split: str) -> np.ndarray:
        """Returns which of a split's images are exact copies of a training image."""
        return np.isin(self.fingerprints[split], self.fingerprints["train"])

    @property
    def image_shape(self) -> tuple[int, ...]:
        return self.train.images.shape[1:]


def label_name(label: np.ndarray, class_names: Sequence[str]) -> str:
    """Returns the name of a class number, or the names in a multi-hot row joined by "|"."""
    return "|".join(class_names[int(n)] for n in (np.flatnonzero(label) if label.ndim else [label]))


def pixel_counts(masks: np.ndarray) -> np.ndarray:
    """Returns the number of pixels of each class in each mask, `[N, 255]`."""
    counts = [np.bincount(x.ravel(), None, UNLABELLED)[:UNLABELLED] for x in masks]
    return np.array(counts, np.int64).reshape(len(masks), UNLABELLED)


def classes_of(labels: np.ndarray) -> np.ndarray:
    """Turns masks into multi-hot rows of the classes that they show, and leaves other labels."""
    return (pixel_counts(labels) > 0).astype(np.uint8) if labels.ndim == 3 else labels


def fingerprints(images: np.ndarray) -> np.ndarray:
    """Returns a 64-bit hash of each image's pixels."""
    digests = (hashlib.blake2b(image.tobytes(), digest_size=8).digest() for image in images)
    return np.frombuffer(b"".join(digests), "<u8")


class Batches:
    """Batches from shuffled epochs laid end to end, so that no example is ever dropped.

    A batch depends on the seed and the step alone, which is what makes resuming exact.
    """

    def __init__(self, split: Split, batch_size: int, seed: int) -> None:
        self._split, self._batch_size = split, batch_size
        self._order = functools.lru_cache(maxsize=2)(
            lambda epoch: np.random.default_rng([seed, epoch]).permutation(split.size)
        )

    def after(self, step: int, count: int) -> Split:
        """Returns the `count` batches that follow `step`, as `[count, batch_size, ...]`."""
        size = self._split.size
        start, end = step * self._batch_size, (step + count) * self._batch_size
        epochs = range(start // size, (end - 1) // size + 1)
        parts = [self._order(n)[max(0, start - n * size) : end - n * size] for n in epochs]
        return self._split.take(np.concatenate(parts).reshape(count, -1))
