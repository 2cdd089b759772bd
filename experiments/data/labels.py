"""Turns the labels of stored arrays into class numbers `[N]`, or multi-hot rows `[N, J]`."""

import numpy as np

from experiments.errors import RunError, some_of

MAX_CLASSES = 1000


def check_class_count(count: int) -> None:
    if not 2 <= count <= MAX_CLASSES:
        raise RunError(f"there must be 2 to {MAX_CLASSES:,} classes, and there are {count:,}")


def to_classes(
    stored: dict[str, tuple[str, np.ndarray]], class_names: list[str] | None
) -> tuple[tuple[str, ...], dict[str, np.ndarray]]:
    """The class names, and each split's labels. The training split alone decides what they are.

    Args:
        stored: For each split, the array's name and the array.
        class_names: Those that came with the data, if any.
    """
    arrays = {split: x[:, 0] if x.shape[1:] == (1,) else x for split, (_, x) in stored.items()}
    train = arrays["train"]
    for split, x in arrays.items():
        if x.ndim > 2 or x.shape[1:] != train.shape[1:] or x.dtype.kind not in "biufUS":
            raise RunError(
                f"{stored[split][0]} is {x.dtype} of shape {x.shape}: labels must be numbers or "
                "text [N], or multi-hot [N, classes], and alike in all splits"
            )
    if train.ndim == 2:
        names = class_names or [str(n) for n in range(train.shape[1])]
        rows = {split: _multi_hot(stored[split][0], x, len(names)) for split, x in arrays.items()}
        one_hot = (rows["train"].sum(1) == 1).all()
        for split, x in rows.items() if one_hot else ():
            if (x.sum(1) != 1).any():
                raise RunError(f"{stored[split][0]} is not one-hot, and the training labels are")
            rows[split] = x.argmax(1).astype(np.int32)
        return tuple(names), rows
    values = _values(train, class_names)
    numbers = {split: _numbers(stored[split][0], x, values) for split, x in arrays.items()}
    return tuple(class_names or map(str, values)), numbers


def as_text(array: np.ndarray) -> np.ndarray:
    """Bytes are UTF-8. Numbers are left as they are."""
    return np.strings.decode(array, "utf-8", "replace") if array.dtype.kind == "S" else array


def _values(train: np.ndarray, class_names: list[str] | None) -> list[str] | list[int]:
    """What stands for each class. Without names, numbers may count from 0 or from 1."""
    if train.dtype.kind in "US":
        return class_names or np.unique(as_text(train)).tolist()
    if class_names:
        return list(range(len(class_names)))
    finite = train[np.isfinite(train)]
    first, last = int(finite.min(initial=1) >= 1), int(finite.max(initial=0))
    check_class_count(last + 1 - first)
    return list(range(first, last + 1))


def _numbers(name: str, labels: np.ndarray, values: list[str] | list[int]) -> np.ndarray:
    number = {value: n for n, value in enumerate(values)}
    found, places = np.unique(as_text(labels), return_inverse=True)
    if unknown := [repr(x) for x in found.tolist() if x not in number]:
        raise RunError(
            f"{name} holds the label {some_of(unknown)}, but the {len(values)} classes are "
            f"{values[0]!r} to {values[-1]!r}"
        )
    return np.array([number[x] for x in found.tolist()], np.int32)[places]


def _multi_hot(name: str, labels: np.ndarray, classes: int) -> np.ndarray:
    if labels.shape[1] != classes or not np.isin(labels, (0, 1)).all():
        raise RunError(f"{name} has two axes, so it must hold a 0 or a 1 for each of the classes")
    return labels.astype(np.uint8)
