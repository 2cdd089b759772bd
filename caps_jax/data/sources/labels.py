"""Checks the names of classes, and turns stored labels into indices `[N]` or rows `[N, J]`."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from caps_jax.support.errors import RunError, some_of

MAX_CLASSES = 1000
NO_REGRESSION = "regression is not taken: sort the values into classes"

MISSING = {"", "nan", "na", "n/a", "#n/a", "<na>", "null", "?", "-"}

_QMNIST_COLUMNS = 8
_MOST_FLOAT_CLASSES = 20  # More floats than this are amounts, unless they count from 0 or 1.


def check_class_count(count: int) -> None:
    if not 2 <= count <= MAX_CLASSES:
        hint = f". If the labels are amounts, {NO_REGRESSION}" if count > 1 else ""
        raise RunError(f"there must be 2 to {MAX_CLASSES:,} classes, and there are {count:,}{hint}")


class Classes(NamedTuple):
    names: tuple[str, ...]
    labels: dict[str, np.ndarray]  # By split.
    notes: list[str]
    doubts: Sequence[str] = ()
    values: dict[str, int] | None = None  # As `label_values` in `Source`.


def spelling_key(name: str) -> str:
    """Returns what two spellings of a label share. A single letter keeps its case."""
    text = "".join(
        x for x in unicodedata.normalize("NFKC", name) if unicodedata.category(x) != "Cf"
    )
    text = re.sub(r"(?<=[^\W\d_])[\s_-]+(?=[^\W\d_])|\s+", " ", text)
    text = text.strip(" '\"\u201c\u201d\u2018\u2019").rstrip(" .,;:!\u3002") or text
    text = re.sub(r"^0+(?=\d+$)", "", text)
    return text.casefold() if len(text) > 1 else text


def suspect_labels(names: Sequence[str]) -> dict[str, str]:
    """Returns each label that may be no class of its own, with the reason.

    Of two spellings, the later one is suspect.
    """
    numbers = {x for x in names if re.fullmatch(r"-?\d+(\.\d+)?", x)}
    negative = {x for x in numbers if x[0] == "-"}
    is_mirrored = any(x[1:] in names and (x != "-1" or len(names) == 2) for x in negative)
    is_signed = len(negative) > 1 or is_mirrored or any("." in x for x in numbers)
    suspects, firsts = {}, dict[str, str]()
    for name in names:
        is_mark = (name in negative and not is_signed) or (name == "-" and "+" not in names)
        if is_mark or name in ("NA", "na") or name.casefold() in MISSING - {"na", "-"}:
            suspects[name] = f"the label {name!r}, which seems to mean that it is missing"
        elif (first := firsts.setdefault(spelling_key(name), name)) != name:
            suspects[name] = f"two spellings of a class, {first!r} and {name!r}"
    return suspects


def doubts_about(names: Sequence[str], where: str, cure: str) -> list[str]:
    return [f"{where} has {reason}: {cure}" for reason in suspect_labels(names).values()]


def to_classes(
    stored: dict[str, np.ndarray],
    where: dict[str, str],
    class_names: list[str] | None,
    multi_label: bool,
) -> Classes:
    """Converts each split's labels. The training split alone decides what the classes are.

    Args:
        stored, where: For each split, the array and its name.
        class_names: The names that came with the data, if any.
        multi_label: Whether the user has said that an image may have any number of classes.
    """
    name, train = where["train"], stored["train"]
    is_table = train.shape[1:] == (_QMNIST_COLUMNS,) and train.dtype.kind in "iu"
    is_qmnist = is_table and train.max() > 1
    notes = [f"The class is the first column of {name}, as in QMNIST"] if is_qmnist else []
    one_column = {(1,), train.shape[1:]} if is_qmnist else {(1,)}
    arrays = {split: x[:, 0] if x.shape[1:] in one_column else x for split, x in stored.items()}
    train = arrays["train"]
    for split, x in arrays.items():
        if x.ndim > 2 or x.shape[1:] != train.shape[1:] or x.dtype.kind not in "biufUS":
            raise RunError(
                f"{where[split]} is {x.dtype} of shape {x.shape}: labels must be numbers or "
                "text [N], or multi-hot [N, classes], and alike in all splits"
            )
    if train.ndim == 2:
        return _from_rows(arrays, where, class_names, multi_label)
    values = _class_values(name, train, class_names)
    check_class_count(max(2, len(values)))  # One class can be scored, though not trained on.
    if class_names and values not in (class_names, [*range(len(values))]):
        pairs = [f"{value} is {x}" for value, x in zip(values, class_names, strict=True)]
        notes.append(f"The labels do not count from 0, so {some_of(pairs, 3)}")
    indices = {split: _to_indices(where[split], x, values) for split, x in arrays.items()}
    names = tuple(class_names or map(str, values))
    doubts = doubts_about(names, name, "remove those rows, or give the class another name")
    is_many_floats = train.dtype.kind == "f" and len(values) > _MOST_FLOAT_CLASSES
    if is_many_floats and not class_names and values[-1] > len(values):
        doubts.append(
            f"{name} seems to hold amounts, from {values[0]} to {values[-1]}, and {NO_REGRESSION}. "
            "If they are classes already, save them with astype(int)"
        )
    numbers = dict(zip(names, values, strict=True)) if train.dtype.kind not in "US" else None
    return Classes(names, indices, notes, doubts, numbers)


def without_unused(names: tuple[str, ...], labels: dict[str, np.ndarray]) -> Classes:
    """Leaves out the classes that a source declares, and no image in any split has."""
    if labels["train"].ndim == 3:  # Masks have no declared classes, only those that occur.
        return Classes(names, labels, [])
    all_labels = np.concatenate([*labels.values()])
    used = all_labels.any(0) if all_labels.ndim == 2 else np.isin(range(len(names)), all_labels)
    unused = [names[n] for n in np.flatnonzero(~used)]
    if not unused:
        return Classes(names, labels, [])
    new_indices = (used.cumsum() - 1).astype(np.int32)
    return Classes(
        tuple(name for name in names if name not in unused),
        {split: x[:, used] if x.ndim == 2 else new_indices[x] for split, x in labels.items()},
        [f"Left out, as no image has them: the classes {some_of(unused)}"],
    )


def as_text(array: np.ndarray) -> np.ndarray:
    """Decodes an array of bytes as UTF-8, and returns any other array as it is."""
    return np.strings.decode(array, "utf-8", "replace") if array.dtype.kind == "S" else array


def _from_rows(
    stored: dict[str, np.ndarray],
    where: dict[str, str],
    class_names: list[str] | None,
    multi_label: bool,
) -> Classes:
    """Converts labels with a column for each class: to indices if one-hot, or else multi-hot."""
    names = tuple(class_names or map(str, range(stored["train"].shape[1])))
    rows = {split: _multi_hot(where[split], x, len(names)) for split, x in stored.items()}
    counts = rows["train"].sum(1)
    if len(odd := np.flatnonzero(counts != 1)) or multi_label:
        doubt = (
            f"{where['train']} is one-hot but for row {some_of([*map(str, odd)])}: mend or "
            "remove those, or give --multi_label if an image may have any number of classes"
        )
        is_suspect = not multi_label and len(odd) < len(counts) / 10
        return Classes(names, rows, [], (doubt,) if is_suspect else ())
    for split, x in rows.items():
        if (x.sum(1) != 1).any():
            raise RunError(f"{where[split]} is not one-hot, and the training labels are")
    return Classes(names, {split: x.argmax(1).astype(np.int32) for split, x in rows.items()}, [])


def _class_values(name: str, train: np.ndarray, class_names: list[str] | None) -> list[Any]:
    """Returns the label value that stands for each class, in the order of the classes."""
    if train.dtype.kind in "US":
        return class_names or np.unique(as_text(train)).tolist()
    if len(fractions := train[np.isfinite(train) & (train % 1 != 0)]):
        raise RunError(
            f"{name} holds the label {fractions[0]:g}, and {NO_REGRESSION}. If they are classes "
            "already, save them with astype(str)"
        )
    present = sorted({int(x) for x in np.unique(train[np.isfinite(train)])})
    if not class_names or len(present) == len(class_names):
        return present
    fitting = [
        [*range(first, first + len(class_names))]
        for first in (0, 1)
        if all(first <= x < first + len(class_names) for x in present)
    ]
    if len(fitting) > 1:
        raise RunError(
            f"{name} could count from 0 or from 1, as it has {len(present)} labels for "
            f"{len(class_names)} class_names: keep only the names of the classes that occur"
        )
    return fitting[0] if fitting else [*range(len(class_names))]


def _to_indices(name: str, labels: np.ndarray, values: list[Any]) -> np.ndarray:
    index = {value: n for n, value in enumerate(values)}
    distinct, inverse = np.unique(as_text(labels), return_inverse=True)
    if unknown := [repr(x) for x in distinct.tolist() if x not in index]:
        raise RunError(
            f"{name} holds the label {some_of(unknown)}, but the {len(values)} classes are "
            f"{some_of([*map(repr, values)], 10)}"
        )
    return np.array([index[x] for x in distinct.tolist()], np.int32)[inverse]


def _multi_hot(name: str, labels: np.ndarray, classes: int) -> np.ndarray:
    if labels.shape[1] != classes or not np.isin(labels, (0, 1)).all():
        raise RunError(
            f"{name} has two axes, so it must hold a 0 or a 1 for each class. "
            f"If it has other targets, {NO_REGRESSION}"
        )
    return labels.astype(np.uint8)
