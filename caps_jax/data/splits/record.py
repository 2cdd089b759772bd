"""A run's record of its splits: split.csv, and a fingerprint of each image.

It lets a run restore its own splits, and lets a run with --init_from keep the earlier run's.
"""

import collections
import csv
import dataclasses
import io
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from caps_jax.data.dataset import Dataset, fingerprints, hashes_of
from caps_jax.data.decoding.images import Decoding
from caps_jax.data.splits.holding_out import pooled, without_copies
from caps_jax.support.errors import Damaged
from caps_jax.support.writing import CSV_ENCODING, escape_cell, write_rows

FILES = _LIST, _FINGERPRINTS = "split.csv", "fingerprints.npz"

_LIST_DIGEST = "list_digest"  # With it, the second file shows any damage to the first.
_CURE = "remove split.csv and fingerprints.npz, and the run's own command writes them again"


def split_files(dataset: Dataset) -> dict[str, bytes]:
    """Returns the files that list the held-out examples, and hash all that a run has seen."""
    rows = [("split", "example", "label")]
    for split in dataset.held_out:
        labels = dataset.label_names(dataset.splits[split])
        rows += [(split, *pair) for pair in zip(dataset.names[split], labels, strict=True)]
    text, file = io.StringIO(), io.BytesIO()
    write_rows(text, rows)
    listing = text.getvalue().encode(CSV_ENCODING, "backslashreplace")
    arrays = dataset.fingerprints | {
        "trained": np.union1d(dataset.keys("train"), dataset.inherited),
        _LIST_DIGEST: _digest(listing),
    }
    np.savez(file, allow_pickle=False, **arrays)
    return {_LIST: listing, _FINGERPRINTS: file.getvalue()}


def check(run: Path) -> None:
    """Raises RunError if either of a run's two files is damaged."""
    _read_list(run / _LIST, _read_fingerprints(run / _FINGERPRINTS))


def _digest(listing: bytes) -> np.ndarray:
    return hashes_of([listing.replace(b"\r\n", b"\n")])


def _read_fingerprints(path: Path) -> dict[str, np.ndarray]:
    if not path.exists():
        return {}
    try:
        with np.load(path) as arrays:
            return {"train": arrays["train"]} | dict(arrays)
    except (OSError, ValueError, EOFError, KeyError, TypeError, zipfile.BadZipFile) as error:
        raise Damaged(path, _CURE) from error


def _read_list(path: Path, fingerprints: dict[str, np.ndarray]) -> dict[tuple[str, str], str]:
    """Returns the split of each held-out example. The fingerprints say how many there must be."""
    if not path.exists():
        return {}
    listing = path.read_bytes()
    try:
        _, *rows = csv.reader(io.StringIO(listing.decode(CSV_ENCODING), newline=""))
        held_out = {(name, label): split for split, name, label in rows}
    except (ValueError, csv.Error) as error:
        raise Damaged(path, _CURE) from error
    counts = collections.Counter(split for split, _, _ in rows)
    is_short = any(len(fingerprints.get(split, ())) > count for split, count in counts.items())
    is_changed = fingerprints.get(_LIST_DIGEST) not in (None, _digest(listing))
    if is_short or is_changed or not listing.endswith(b"\n"):
        raise Damaged(path, _CURE)
    return held_out


@dataclasses.dataclass(frozen=True, kw_only=True)
class SplitRecord:
    """What a saved run knows of its data.

    Attributes:
        image_shape, decoding, class_names, multi_label, digest: As in its `Dataset`.
        held_out: The split of each held-out example, by the example's name and label.
        fingerprints: The images' fingerprints by split, and the keys of all that has "trained" it.
            It is empty if the run has no such file.
    """

    image_shape: tuple[int, ...]
    decoding: Decoding
    class_names: tuple[str, ...]
    multi_label: bool
    digest: str
    held_out: dict[tuple[str, str], str]
    fingerprints: dict[str, np.ndarray]

    @classmethod
    def read(cls, run: Path, **described: Any) -> Self:
        """Reads the two files. `described` holds the other attributes, from config.json."""
        fingerprints = _read_fingerprints(run / _FINGERPRINTS)
        held_out = _read_list(run / _LIST, fingerprints)
        return cls(held_out=held_out, fingerprints=fingerprints, **described)

    @property
    def trained(self) -> np.ndarray:
        """The `Dataset.keys` of all that trained the run, and the runs that it started from."""
        return self.fingerprints.get("trained", self.fingerprints.get("train", np.zeros(0, "<u8")))

    def splits_of(self, data: Dataset) -> np.ndarray:
        """Returns the split that each training image of `data` had in the run, or "" if it is new.

        Images are matched by their pixels or, if that finds under half of the listed ones, by name.
        Whatever has trained the run, or shares a group with that, counts as "train".
        """
        names, labels = data.names["train"], data.label_names(data.train)
        splits = np.full(len(names), "", object)
        for split in ("test", "validation", "train"):
            splits[np.isin(data.fingerprints["train"], self.fingerprints.get(split, []))] = split
        listed = self._listed_splits(names, labels)
        num_listed = np.count_nonzero(listed)
        # Row numbers are weak names: some would match by chance in any other array.
        by_chance = names.dtype != object and num_listed < len(self.held_out)
        if not by_chance and 2 * np.count_nonzero(splits[listed != ""]) < num_listed:
            # split.csv lists only held-out images, so any other of a known class was trained on.
            known = {*self.class_names}
            is_known = [label in known or self.multi_label for label in labels]
            splits = np.where((listed == "") & is_known, "train", listed)
        return np.where(np.isin(data.keys("train"), self.trained).any(0), "train", splits)

    def rows(self, unsplit: Dataset, split: str) -> np.ndarray | None:
        """Returns the training rows that the run held out as `split`, or None if any differ."""
        labels = unsplit.label_names(unsplit.train)
        (rows,) = np.nonzero(self._listed_splits(unsplit.names["train"], labels) == split)
        complete = len(rows) == [*self.held_out.values()].count(split)
        same = not self.fingerprints or self.is_split(unsplit.train.images[rows], split)
        return rows if complete and same else None

    def is_split(self, images: np.ndarray, split: str) -> bool:
        """Returns whether these are exactly the images of one of the run's splits."""
        return np.array_equal(fingerprints(images), self.fingerprints.get(split, [0]))

    def restore(self, whole: Dataset, keep_copies: bool, has_folds: bool) -> Dataset | None:
        """Splits a source as the run did. Returns None unless that gives exactly the run's data.

        If a source has a validation split and no test split, a run may have tested on either.
        """
        ways = [pooled(whole) if has_folds else whole]
        if whole.validation.size and not whole.test.size:
            everything, nothing = np.arange(whole.validation.size), np.arange(0)
            picks = {"test": ("validation", everything), "validation": ("validation", nothing)}
            ways.append(whole.select(picks))
        return next(filter(None, (self._restore(x, keep_copies) for x in ways)), None)

    def _restore(self, unsplit: Dataset, keep_copies: bool) -> Dataset | None:
        lacking = [x for x in ("test", "validation") if not unsplit.splits[x].size]
        rows = {split: x for split in lacking if (x := self.rows(unsplit, split)) is not None}
        taken = np.concatenate([[], *rows.values()])
        rows["train"] = np.setdiff1d(np.arange(unsplit.train.size), taken)
        result = unsplit.select({split: ("train", x) for split, x in rows.items()})
        result = result if keep_copies else without_copies(result)
        result = dataclasses.replace(result, held_out=tuple(lacking), inherited=self.trained)
        return result if result.digest == self.digest else None

    def _listed_splits(self, names: np.ndarray, labels: Sequence[str]) -> np.ndarray:
        cells = ((escape_cell(x) for x in pair) for pair in zip(names, labels, strict=True))
        return np.array([self.held_out.get((str(n), str(y)), "") for n, y in cells], object)
