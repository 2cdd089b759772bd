"""Reads an .npz of images and labels, under any of the usual key names."""

import contextlib
import dataclasses
import functools
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from caps_jax.data.arrays import StoredArray, reading_errors, source_of_arrays
from caps_jax.data.groups import names_a_group
from caps_jax.data.labels import as_text
from caps_jax.data.source import Reading, Source, split_named
from caps_jax.support.errors import RunError, some_of

_ROLES = {
    **dict.fromkeys(("images", "image", "series", "signals", "x", "data"), "images"),
    **dict.fromkeys(("labels", "label", "y", "targets"), "labels"),
}


def read_npz(path: Path, reading: Reading) -> Source:
    class_names = None
    if "class_names" in _keys(path):
        class_names = [str(x) for x in as_text(_read_header(path, "class_names").read()).ravel()]
    arrays = find_arrays(path, ["groups"] if reading.groups else [])
    if reading.masks:  # An array named "masks" replaces any labels.
        masks = {s: x for (s, role), x in find_arrays(path, ["masks"]).items() if role == "masks"}
        arrays |= {(split, "labels"): x for split, x in masks.items()}
    used = {x.name for x in arrays.values()} | {f"{path}[class_names]"}
    unused = [key for key in _keys(path) if f"{path}[{key}]" not in used]
    note = f"Left out, as no key for images, labels, groups or class_names: {some_of(unused, 8)}"
    source = source_of_arrays(str(path), arrays, [note] if unused else [], reading, class_names)
    has_groups = source.parts["train"].groups is not None
    if not has_groups and (key := next((x for x in unused if _holds_groups(path, x)), None)):
        doubt = (
            f"images in {path} share their {key}, and scores are too high if such images are both "
            "trained and tested on: name that array groups, or give --nogroups"
        )
        return dataclasses.replace(source, group_doubt=doubt)
    return source


def find_arrays(path: Path, extra_roles: Sequence[str] = ()) -> dict[tuple[str, str], StoredArray]:
    """Returns the arrays by split and role. A key names a role and perhaps a split, as x_train.

    `extra_roles` names roles besides images and labels.
    """
    roles = _ROLES | {role: role for role in extra_roles}
    arrays: dict[tuple[str, str], StoredArray] = {}
    for key in _keys(path):
        words = key.lower().split("_")
        if role := roles.get("_".join(word for word in words if not split_named(word))):
            split = next(filter(None, map(split_named, words)), "train")
            if other := arrays.get((split, role)):
                raise RunError(f"{other.name} and {key} could both be the {split} {role}")
            arrays[split, role] = _read_header(path, key)
    if not any(role == "images" for _, role in arrays):
        raise RunError(
            f"{path} has the keys {some_of(_keys(path), 8)}: name the arrays images and labels, "
            "or x_train, y_train, x_test and y_test"
        )
    return arrays


def _holds_groups(path: Path, key: str) -> bool:
    """Returns whether an array has a name such as patient_id, and values that repeat."""
    if not names_a_group("_".join(x for x in key.lower().split("_") if not split_named(x))):
        return False
    with contextlib.suppress(RunError):  # Pickled objects cannot be read, and may repeat.
        values = _read_header(path, key).read()
        return 1 < len(np.unique(values, axis=0)) < len(values)
    return True


def _keys(path: Path) -> list[str]:
    with reading_errors(str(path)), zipfile.ZipFile(path) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist()]


def _read_header(path: Path, key: str) -> StoredArray:
    name = f"{path}[{key}]"
    with reading_errors(name), _opened(path, key, 0) as stream:
        is_v1 = npy.read_magic(stream) == (1, 0)
        header = npy.read_array_header_1_0 if is_v1 else npy.read_array_header_2_0
        shape, fortran_order, dtype = header(stream)
        if dtype.hasobject:
            raise ValueError("it holds pickled Python objects; save numbers, or astype(str)")
        opened = functools.partial(_opened, path, key, stream.tell())
    return StoredArray(name, shape, dtype, opened, fortran_order)


@contextlib.contextmanager
def _opened(path: Path, key: str, offset: int) -> Iterator[IO[bytes]]:
    with zipfile.ZipFile(path) as archive, archive.open(f"{key}.npy") as stream:
        stream.read(offset)
        yield stream
