"""Reads an .npz of images and labels, under any of the usual key names."""

import contextlib
import functools
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from caps_jax.data.settings import Reading
from caps_jax.data.sources.arrays import StoredArray, reading_errors, source_of_arrays
from caps_jax.data.sources.labels import as_text
from caps_jax.data.sources.source import Source, split_named
from caps_jax.support.errors import RunError, some_of

_ROLES = {
    **dict.fromkeys(("images", "image", "series", "signals", "x", "data"), "images"),
    **dict.fromkeys(("labels", "label", "y", "targets"), "labels"),
}


def read_npz(path: Path, reading: Reading) -> Source:
    keys, class_names = _keys(path), None
    if "class_names" in keys:
        class_names = [str(x) for x in as_text(_read_header(path, "class_names").read()).ravel()]
    arrays = find_arrays(path)
    if reading.groups:
        groups = arrays_named(path, (reading.group_column or "groups").lower())
        if reading.group_column and not groups:
            raise RunError(f"{path} has no array {reading.group_column}: it has {some_of(keys)}")
        arrays |= {(split, "groups"): x for split, x in groups.items()}
    if reading.masks:  # An array named "masks" replaces any labels.
        arrays |= {(split, "labels"): x for split, x in arrays_named(path, "masks").items()}
    source = source_of_arrays(str(path), arrays, reading, class_names)
    used = {x.name for x in arrays.values()} | {f"{path}[class_names]"}
    if unused := [key for key in keys if f"{path}[{key}]" not in used]:
        note = "Left out, as no key for images, labels, groups or class_names"
        source.notes.insert(0, f"{note}: {some_of(unused, 8)}")
    for key in unused:
        split, name = _split_and_name(key)
        if part := source.parts.get(split):
            part.columns |= _as_column(path, key, name, len(part.names))
    return source


def find_arrays(path: Path) -> dict[tuple[str, str], StoredArray]:
    """Returns the images and the labels, by split and role."""
    arrays: dict[tuple[str, str], StoredArray] = {}
    for key in _keys(path):
        split, name = _split_and_name(key)
        if role := _ROLES.get(name):
            if other := arrays.get((split, role)):
                raise RunError(f"{other.name} and {key} could both be the {split} {role}")
            arrays[split, role] = _read_header(path, key)
    if not any(role == "images" for _, role in arrays):
        raise RunError(
            f"{path} has the keys {some_of(_keys(path), 8)}: name the arrays images and labels, "
            "or x_train, y_train, x_test and y_test"
        )
    return arrays


def _split_and_name(key: str) -> tuple[str, str]:
    """A key may name a split, as x_train does."""
    words = key.lower().split("_")
    split = next(filter(None, map(split_named, words)), "train")
    return split, "_".join(word for word in words if not split_named(word))


def arrays_named(path: Path, wanted: str) -> dict[str, StoredArray]:
    keys = {_split_and_name(key): key for key in _keys(path)}
    return {split: _read_header(path, key) for (split, name), key in keys.items() if name == wanted}


def _as_column(path: Path, key: str, name: str, count: int) -> dict[str, np.ndarray]:
    """Returns an array's values as text by its name, if it has one for each of `count` examples."""
    try:
        stored = _read_header(path, key)
    except RunError:  # Pickled objects cannot be read, and may repeat.
        return {name: (np.arange(count) // 2).astype(str)}
    is_column = stored.shape in ((count,), (count, 1)) and not stored.dtype.names
    return {name: as_text(stored.read()).ravel().astype(str)} if is_column else {}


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
