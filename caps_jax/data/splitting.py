"""Decides which splits a source lacks, and holds them out of its training images."""

import dataclasses
import math
from typing import Any

import numpy as np

from caps_jax.data import groups, oddities, splits
from caps_jax.data.dataset import Dataset, Split, fingerprints
from caps_jax.data.earlier import Earlier
from caps_jax.data.source import Reading, Source
from caps_jax.support.errors import RunError

_HELD_OUT = {"test": (0.15, 10_000), "validation": (0.1, 5_000)}  # a share, and the most


def counts_to_hold_out(
    source: Source, validation_size: int | None, reading: Reading
) -> dict[str, int]:
    """The size of each split that is to be made. A fold's follows later."""
    available = len(source.parts["train"].names)
    counts = {
        split: min(math.ceil(share * available), most)
        for split, (share, most) in _HELD_OUT.items()
        if split not in source.parts
    }
    if reading.folds:
        if reading.fold is None:
            raise RunError(
                "--folds is a flag of experiments.sweep. For one of its runs, add --fold"
            )
        counts.pop("validation", None)
    if validation_size is not None:
        if "validation" not in counts:
            raise RunError("--validation_size does not apply: the data has a validation split")
        counts["validation"] = validation_size
    if sum(counts.values()) >= available:
        wanted = " and ".join(f"{count:,} for {split}" for split, count in counts.items())
        raise RunError(f"{available:,} images are too few to hold out {wanted} (--validation_size)")
    return counts


def pooled(whole: Dataset) -> Dataset:
    """The data with its validation images after its training images, as folds are cut from it."""
    if not whole.validation.size:
        return whole

    def joined(by_split: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        both = [by_split[x] for x in ("train", "validation") if x in by_split]
        others = {split: x for split, x in by_split.items() if split == "test"}
        return others | ({"train": np.concatenate(both)} if len(both) == 2 else {})

    names = joined(whole.names)
    if names["train"].dtype != object:  # Rows are counted on.
        names["train"] = np.arange(len(names["train"]))
    train = Split(*map(np.concatenate, zip(whole.train, whole.validation, strict=True)))
    parts: dict[str, Any] = {"train": train, "validation": train.take(slice(0))}
    return dataclasses.replace(whole, names=names, groups=joined(whole.groups), **parts)


def split(
    whole: Dataset, counts: dict[str, int], exact: bool, earlier: Earlier | None, reading: Reading
) -> Dataset:
    """Holds out the splits that are lacking. It overwrites the training images of `whole`."""
    own, whole = slice(whole.train.size), pooled(whole) if reading.folds else whole
    train, names, prints = whole.train, whole.names["train"], fingerprints(whole.train.images)
    copies, roles = splits.first_copies(prints), np.full(train.size, "", object)
    notes = [*whole.notes, *oddities.contradictions(train, copies, names)]
    if earlier:
        roles = earlier.roles(prints, names, whole.label_names(train))
    if (kin := whole.groups.get("train")) is None:
        order = splits.held_out_order(train.labels[own], copies[own])
        rows = splits.hold_out(order, counts, roles[own], ["validation"] if exact else [])
    else:
        rows = groups.hold_out(train.labels[own], kin[own], counts, roles[own])
    if reading.folds:
        pool = np.concatenate([rows.pop("train"), np.arange(own.stop, train.size)])
        folds = _folds(train.labels, copies, kin, pool, reading.folds)
        rows |= {"validation": pool[folds == reading.fold], "train": pool[folds != reading.fold]}
    made = tuple(x for x in rows if x != "train")
    changes: dict[str, Any] = {x: train.take(rows[x]) for x in made}
    changes["train"] = splits.keep_in_place(train, rows["train"])
    changes["names"] = whole.names | {x: names[rows[x]] for x in rows}
    changes["groups"] = whole.groups | {x: kin[rows[x]] for x in rows if kin is not None}
    result = dataclasses.replace(whole, made=made, **changes)
    notes += earlier.notes(result, {x: roles[rows[x]] for x in rows}) if earlier else []
    return dataclasses.replace(result, notes=tuple(notes))


def _folds(
    labels: np.ndarray, copies: np.ndarray, kin: np.ndarray | None, pool: np.ndarray, count: int
) -> np.ndarray:
    """The fold of each of the pool's rows."""
    if kin is not None:
        return groups.folds(labels[pool], kin[pool], count)
    if len(pool) < count:
        raise RunError(f"{len(pool)} images are too few for {count} folds")
    order = splits.held_out_order(labels[pool], splits.first_copies(copies[pool]))
    return order.argsort() * count // len(pool)
