"""`Dataset`, which every data source becomes, and the batches that are drawn from it."""

import dataclasses
import functools
import hashlib
import re
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from caps_jax.data.decoding.images import Decoding
from caps_jax.data.decoding.scale import Scale
from caps_jax.data.kind import Kind
from caps_jax.data.tiles import Crops, Ragged, pixel_counts

# The attributes of `Dataset` that have an array for each split, with an entry for each example.
COLUMNS = ("names", "groups", "origins", "own_masks")

_ROWS_PER_COPY = 1024


class Split(NamedTuple):
    """Images `[N, H, W, C]` or series `[N, L, C]`, and their labels.

    Pictures of 8 bits are uint8. Other images are float32 in 0..1. Series are float32, with each
    channel standardised, and NaN as padding. Images and masks at their own sizes are `Ragged`.
    Labels are class indices `[N]`, multi-hot rows `[N, J]`, or masks of uint8 indices `[N, H, W]`.
    """

    images: Any
    labels: Any

    @property
    def size(self) -> int:
        return len(self.labels)

    def take(self, index: Any) -> "Split":
        return Split(self.images[index], self.labels[index])


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Three splits. Only `validation` may guide a choice; `test` is scored once, at the end.

    Attributes:
        names: For each split, its examples' file names or rows in the source.
        groups: For each split, its examples' groups, if it has any.
        origins: For each split, a hash of each example's file, or of its pixels before resizing.
        own_masks: For each split, its masks at their own size as `PackedMask`, if any was resized.
        held_out: The splits that were held out from the source's training images.
        notes, doubts, label_values: As in `Source`.
        group_doubts: The doubts about groups, which matter only where splits are made.
        clipped: For a sample of each of the source's splits, whether the pixel range spoils them.
        decoding: How the examples were made from the source's values.
        root: The folder that `names` are relative to, if they are file names.
        inherited: The `keys` of all that trained the runs which this data's run starts from.
    """

    name: str
    class_names: tuple[str, ...]
    train: Split
    validation: Split
    test: Split
    names: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    groups: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    origins: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    own_masks: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    held_out: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    doubts: tuple[str, ...] = ()
    group_doubts: tuple[str, ...] = ()
    label_values: dict[str, int] = dataclasses.field(default_factory=dict)
    clipped: dict[str, list[bool]] = dataclasses.field(default_factory=dict)
    decoding: Decoding = dataclasses.field(default_factory=Decoding)
    root: Path | None = None
    inherited: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, "<u8"))

    @property
    def splits(self) -> dict[str, Split]:
        return {"train": self.train, "validation": self.validation, "test": self.test}

    @property
    def kind(self) -> Kind:
        return self.decoding.kind

    @functools.cached_property
    def scale(self) -> Scale:
        return Scale.of(self.train.images, self.kind)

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
            labels = labels if self.has_masks else labels.astype("<i4")
            for x in [*images, *labels] if isinstance(images, Ragged) else [images, labels]:
                digest.update(np.ascontiguousarray(x).data)
        return digest.hexdigest()[:16]

    @functools.cached_property
    def fingerprints(self) -> dict[str, np.ndarray]:
        return {name: fingerprints(split.images) for name, split in self.splits.items()}

    @functools.cached_property
    def mask_digest(self) -> str | None:
        """A hash of the masks at their own size, where `digest` has only the resized ones."""
        masks = [x for split in self.splits for x in self.own_masks.get(split, ())]
        return hashlib.sha256(b"".join(x.digest for x in masks)).hexdigest()[:16] if masks else None

    def keys(self, split: str, with_groups: bool = True) -> np.ndarray:
        """Returns the hashes `[K, N]` that an example is known by: its pixels, origin and group."""
        keys = [self.fingerprints[split], self.origins.get(split, self.fingerprints[split])]
        if with_groups and (groups := self.groups.get(split)) is not None:
            hashes = hashes_of(normalized_group(x).encode(errors="replace") for x in groups)
            keys.append(np.where([is_lone(x) for x in groups], keys[0], hashes))
        return np.array(keys, "<u8")

    def copied(self, split: str) -> np.ndarray:
        """Returns which of a split's images have trained this run, or a run that it starts from."""
        trained = np.concatenate([self.fingerprints["train"], self.inherited])
        return np.isin(self.keys(split, with_groups=False), trained).any(0)

    def select(
        self, picks: dict[str, tuple[str, np.ndarray]], overwrite: bool = False, **changes: Any
    ) -> Self:
        """Replaces each split in `picks` by some ascending rows of a split, with their `COLUMNS`.

        With `overwrite`, the training images of this data set are reused, which saves memory.
        `changes` are new values of other fields.
        """
        for split in sorted(picks, key=lambda split: split == "train"):
            source, rows = self.splits[picks[split][0]], picks[split][1]
            in_place = overwrite and split == "train" and not self.kind.is_tiled
            changes[split] = _keep_in_place(source, rows) if in_place else source.take(rows)
        for name in COLUMNS:
            column = getattr(self, name)
            changes[name] = column | {k: column[x][r] for k, (x, r) in picks.items() if x in column}
        selected = dataclasses.replace(self, **changes)
        if known := vars(self).get("fingerprints"):  # This spares hashing them again.
            picked = {split: known[source][rows] for split, (source, rows) in picks.items()}
            vars(selected)["fingerprints"] = known | picked
        return selected

    @property
    def image_shape(self) -> tuple[int, ...]:
        """The shape of an example or, for images at their own sizes, of a tile."""
        return self.train.images.shape[1:]


def label_name(label: np.ndarray, class_names: Sequence[str]) -> str:
    """Returns the name of a class number, or the names in a multi-hot row joined by "|"."""
    return "|".join(class_names[int(n)] for n in (np.flatnonzero(label) if label.ndim else [label]))


def classes_of(labels: np.ndarray) -> np.ndarray:
    """Turns masks into multi-hot rows of the classes that they show, and leaves other labels."""
    return (pixel_counts(labels) > 0).astype(np.uint8) if labels.ndim == 3 else labels


def fingerprints(images: np.ndarray) -> np.ndarray:
    """Returns a 64-bit hash of each image's pixels."""
    return hashes_of(image.tobytes() for image in images)


def hashes_of(contents: Iterable[bytes]) -> np.ndarray:
    digests = (hashlib.blake2b(x, digest_size=8).digest() for x in contents)
    return np.frombuffer(b"".join(digests), "<u8")


def normalized_group(name: str) -> str:
    """Ignores case, spaces and leading zeros. Merging two groups by mistake leaks nothing."""
    return re.sub(r"(?<![\d.])0+(?=\d)", "", "".join(name.casefold().split()))


def lone_group(name: str) -> str:
    """Returns the group of an image that has none, among images that do."""
    return f"/{name}"


def is_lone(group: str) -> bool:
    return group.startswith("/")


def _keep_in_place(split: Split, rows: np.ndarray) -> Split:
    for start in range(0, len(rows), _ROWS_PER_COPY):
        moved = rows[start : start + _ROWS_PER_COPY]
        split.images[start : start + len(moved)] = split.images[moved]
    return Split(split.images[: len(rows)], split.labels[rows])


class PackedMask:
    """A mask of uint8 class indices, compressed, since it may be far larger than its image."""

    def __init__(self, labels: np.ndarray) -> None:
        pixels = np.ascontiguousarray(labels)
        self.shape, self._data = labels.shape, zlib.compress(pixels.data, 1)
        self.digest = hashlib.sha256(pixels.data).digest()

    def unpack(self) -> np.ndarray:
        return np.frombuffer(zlib.decompress(self._data), np.uint8).reshape(self.shape)


class Batches:
    """Batches from shuffled epochs laid end to end, so that no example is ever dropped.

    A batch depends on the seed and the step alone, which is what makes resuming exact. Images at
    their own sizes are cropped to `crop_size`.
    """

    def __init__(
        self, split: Split, batch_size: int, seed: int, crop_size: Sequence[int] = ()
    ) -> None:
        self._split, self._batch_size, self._seed = split, batch_size, seed
        self._crops = Crops(*split, crop_size) if isinstance(split.images, Ragged) else None
        self._order = functools.lru_cache(maxsize=2)(
            lambda epoch: np.random.default_rng([seed, epoch]).permutation(split.size)
        )

    def rows_after(self, step: int, count: int) -> np.ndarray:
        """Returns the rows of the `count` batches that follow `step`, as `[count, batch_size]`."""
        size = self._split.size
        start, end = step * self._batch_size, (step + count) * self._batch_size
        epochs = range(start // size, (end - 1) // size + 1)
        parts = [self._order(n)[max(0, start - n * size) : end - n * size] for n in epochs]
        return np.concatenate(parts, dtype=np.int32).reshape(count, -1)

    def after(self, step: int, count: int) -> Split:
        """Returns the `count` batches that follow `step`, as `[count, batch_size, ...]`."""
        rows = self.rows_after(step, count)
        if not self._crops:
            return self._split.take(rows)
        rngs = (np.random.default_rng([self._seed, n, 1]) for n in range(step, step + count))
        return Split(*map(np.stack, zip(*map(self._crops.take, rows, rngs), strict=True)))
