"""The one form that every data source takes, and the batches drawn from it."""

import dataclasses
import functools
import hashlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from caps_jax.models.pixels import PixelRange
from caps_jax.models.saved import EDITION
from caps_jax.models.trained import name_of

UNLABELLED = 255  # in a mask


class Split(NamedTuple):
    """uint8 images `[N, H, W, C]`, and their labels.

    Those are class numbers `[N]`, multi-hot rows `[N, J]`, or masks: uint8 numbers `[N, H, W]`.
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
        made: The splits that were held out from the source's training images.
        notes: What the user should know about the source.
        edition: Of the rules by which it was read, and by which its defaults are chosen.
        pixel_range: What became black and white, if the source has over 8 bits.
        init_digest: Of the weights of the run whose splits it keeps, if there is one.
        groups: For each split, its examples' groups, if it has any.
        root: The folder in which `names` are files, if they are.
    """

    name: str
    class_names: tuple[str, ...]
    train: Split
    validation: Split
    test: Split
    names: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    made: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    edition: int = EDITION
    pixel_range: PixelRange | None = None
    init_digest: str | None = None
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
        """Each class's examples, or pixels, in the training split."""
        return self.counts_in(self.train)

    def counts_in(self, split: Split) -> np.ndarray:
        labels, count = split.labels, len(self.class_names)
        if labels.ndim == 1:
            return np.bincount(labels, None, count)
        return (pixel_counts(labels)[:, :count] if self.has_masks else labels).sum(0)

    def label_names(self, split: Split) -> list[str]:
        """Each example's classes, as text."""
        return [name_of(y, self.class_names) for y in classes_of(split.labels)]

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
        """Which of a split's images have the very pixels of a training image."""
        return np.isin(self.fingerprints[split], self.fingerprints["train"])

    @property
    def image_shape(self) -> tuple[int, ...]:
        return self.train.images.shape[1:]


def pixel_counts(masks: np.ndarray) -> np.ndarray:
    """How many pixels each class has in each mask: `[N, 255]`."""
    counts = [np.bincount(x.ravel(), None, UNLABELLED)[:UNLABELLED] for x in masks]
    return np.array(counts, np.int64).reshape(len(masks), UNLABELLED)


def classes_of(labels: np.ndarray) -> np.ndarray:
    """Class numbers or multi-hot rows. A mask has the classes that it shows."""
    return (pixel_counts(labels) > 0).astype(np.uint8) if labels.ndim == 3 else labels


def fingerprints(images: np.ndarray) -> np.ndarray:
    """A uint64 for each image, which any other pixels would change."""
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
        """The batches of so many steps, as `[count, batch_size, ...]`."""
        size, start, end = self._split.size, *(self._batch_size * x for x in (step, step + count))
        epochs = range(start // size, (end - 1) // size + 1)
        parts = [self._order(n)[max(0, start - n * size) : end - n * size] for n in epochs]
        return self._split.take(np.concatenate(parts).reshape(count, -1))
