"""What a run remembers of its splits, so that one that starts from it can keep them."""

import contextlib
import csv
import dataclasses
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from caps_jax.data.dataset import Dataset, fingerprints
from caps_jax.models import saved
from caps_jax.support import spreadsheet
from caps_jax.support.writing import replacing

_LIST, _FINGERPRINTS = "split.csv", "fingerprints.npz"


def remember(dataset: Dataset, run: Path) -> None:
    """Lists the examples that were held out, and saves a fingerprint of every image."""
    with spreadsheet.open_csv(run / _LIST) as file:
        spreadsheet.write_rows(file, [("split", "example", "label")])
        for split in dataset.made:
            pairs = zip(
                dataset.names[split], dataset.label_names(dataset.splits[split]), strict=True
            )
            spreadsheet.write_rows(file, ((split, *pair) for pair in pairs))
    with replacing(run / _FINGERPRINTS) as file:
        np.savez(file, allow_pickle=False, **dataset.fingerprints)


@dataclasses.dataclass(frozen=True)
class Earlier:
    """The run that a new one starts from.

    Attributes:
        held_out: The split of each example that it listed, by its name and its label.
        fingerprints: Those of each of its splits. A run of release 0.1 has none.
    """

    description: saved.Description
    held_out: dict[tuple[str, str], str]
    fingerprints: dict[str, np.ndarray]

    @classmethod
    def of(cls, run: Path, description: saved.Description) -> "Earlier":
        held_out, fingerprints = {}, {}
        with (
            contextlib.suppress(OSError, ValueError, csv.Error),
            (run / _LIST).open(encoding=spreadsheet.ENCODING, newline="") as file,
        ):
            held_out = {(name, label): split for split, name, label in [*csv.reader(file)][1:]}
        with (
            contextlib.suppress(OSError, ValueError, EOFError, zipfile.BadZipFile),
            np.load(run / _FINGERPRINTS) as arrays,
        ):
            fingerprints = dict(arrays)
        return cls(description, held_out, fingerprints)

    def roles(
        self, fingerprints: np.ndarray, names: np.ndarray, labels: Sequence[str]
    ) -> np.ndarray:
        """Each image's split in that run, or "" if it is new: by its pixels, or else by its name.

        The list has only what was held out, so there the rest of a known class counts as trained.
        """
        roles = np.full(len(names), "", object)
        for split in ("test", "validation", "train"):
            roles[np.isin(fingerprints, self.fingerprints.get(split, []))] = split
        listed = self._listed(names, labels)
        found = np.count_nonzero(listed)
        # Rows have no names of their own, and by chance some would match in any other array.
        by_chance = names.dtype != object and found < len(self.held_out)
        if by_chance or 2 * np.count_nonzero(roles[listed != ""]) >= found:
            return roles
        known = {*self.description.class_names}
        is_known = [label in known or self.description.multi_label for label in labels]
        return np.where((listed == "") & is_known, "train", listed)

    def rows(self, whole: Dataset, split: str) -> np.ndarray | None:
        """The rows of a source's training images that it held out as a split, if all are there."""
        labels = whole.label_names(whole.train)
        (rows,) = np.nonzero(self._listed(whole.names["train"], labels) == split)
        complete = len(rows) == [*self.held_out.values()].count(split)
        same = not self.fingerprints or self.is_split(whole.train.images[rows], split)
        return rows if complete and same else None

    def is_split(self, images: np.ndarray, split: str) -> bool:
        return np.array_equal(fingerprints(images), self.fingerprints.get(split, [0]))

    def dataset(self, whole: Dataset) -> Dataset | None:
        """The run's very data, if it can be made from a source's own splits."""
        made = [x for x in ("test", "validation") if not whole.splits[x].size]
        rows = {split: x for split in made if (x := self.rows(whole, split)) is not None}
        rows["train"] = np.setdiff1d(
            np.arange(whole.train.size), np.concatenate([[], *rows.values()])
        )
        parts: dict[str, Any] = {split: whole.train.take(x) for split, x in rows.items()}
        names = whole.names | {split: whole.names["train"][x] for split, x in rows.items()}
        kin = whole.groups.get("train")
        parts["groups"] = whole.groups | {k: kin[x] for k, x in rows.items() if kin is not None}
        found = dataclasses.replace(whole, names=names, made=tuple(made), **parts)
        return found if found.digest == self.description.training["data_digest"] else None

    def notes(self, dataset: Dataset, roles: dict[str, np.ndarray]) -> list[str]:
        """How many images keep their split, and whether any that are scored had trained that run.

        `roles` has those of the splits that came from the source's training images.
        """
        notes, known = [], sum(map(np.count_nonzero, roles.values()))
        if known and dataset.made:
            notes.append(
                f"{known:,} images are known from the --init_from run, and keep their split"
            )
        elif dataset.made:
            notes.append("No image is known from the --init_from run, so the splits are made anew")
        for split in ("validation", "test"):
            trained = np.isin(dataset.fingerprints[split], self.fingerprints.get("train", []))
            if count := (trained | (roles.get(split, "") == "train")).sum():
                notes.append(
                    f"{count:,} of the {len(trained):,} {split} images had trained the --init_from "
                    "run, which flatters their score"
                )
        return notes

    def _listed(self, names: np.ndarray, labels: Sequence[str]) -> np.ndarray:
        cells = ((spreadsheet.as_cell(x) for x in pair) for pair in zip(names, labels, strict=True))
        return np.array([self.held_out.get((str(n), str(y)), "") for n, y in cells], object)
