"""An .npz of images and labels, under the key names that people use."""

import contextlib
import functools
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

from numpy.lib import format as npy

from caps_jax.data.arrays import Stored, naming_faults, pair_up
from caps_jax.data.labels import as_text
from caps_jax.data.source import Reading, Source, split_named
from caps_jax.support.errors import RunError, some_of

_ROLES = {
    **dict.fromkeys(("images", "image", "x", "data"), "images"),
    **dict.fromkeys(("labels", "label", "y", "targets"), "labels"),
}


def read_npz(path: Path, reading: Reading) -> Source:
    class_names = None
    if "class_names" in _keys(path):
        class_names = [str(x) for x in as_text(_stored(path, "class_names").whole()).ravel()]
    arrays = find_arrays(path, ["groups"] * reading.keeps_groups)
    if reading.masks:  # Under that name, they take the place of any labels.
        masks = {s: x for (s, role), x in find_arrays(path, ["masks"]).items() if role == "masks"}
        arrays |= {(split, "labels"): x for split, x in masks.items()}
    used = {x.name for x in arrays.values()} | {f"{path}[class_names]"}
    unused = [key for key in _keys(path) if f"{path}[{key}]" not in used]
    note = f"Left out, as no key for images, labels, groups or class_names: {some_of(unused, 8)}"
    return pair_up(str(path), arrays, [note] if unused else [], reading, class_names)


def find_arrays(path: Path, more: Sequence[str] = ()) -> dict[tuple[str, str], Stored]:
    """The arrays by split and role. A key is a role and perhaps a split: images, x_train.

    `more` names roles besides images and labels.
    """
    roles = _ROLES | {role: role for role in more}
    arrays: dict[tuple[str, str], Stored] = {}
    for key in _keys(path):
        words = key.lower().split("_")
        if role := roles.get("_".join(word for word in words if not split_named(word))):
            place = next(filter(None, map(split_named, words)), "train"), role
            if place in arrays:
                raise RunError(
                    f"{arrays[place].name} and {key} could both be the {' '.join(place)}"
                )
            arrays[place] = _stored(path, key)
    if not any(role == "images" for _, role in arrays):
        raise RunError(
            f"{path} has the keys {some_of(_keys(path), 8)}: name the arrays images and labels, "
            "or x_train, y_train, x_test and y_test"
        )
    return arrays


def _keys(path: Path) -> list[str]:
    with naming_faults(str(path)), zipfile.ZipFile(path) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist()]


def _stored(path: Path, key: str) -> Stored:
    name = f"{path}[{key}]"
    with naming_faults(name), _opened(path, key, 0) as stream:
        first = npy.read_magic(stream) == (1, 0)
        header = npy.read_array_header_1_0 if first else npy.read_array_header_2_0
        shape, fortran_order, dtype = header(stream)
        if dtype.hasobject:
            raise ValueError("it holds pickled Python objects; save numbers, or astype(str)")
        opened = functools.partial(_opened, path, key, stream.tell())
    return Stored(name, shape, dtype, opened, fortran_order)


@contextlib.contextmanager
def _opened(path: Path, key: str, offset: int) -> Iterator[IO[bytes]]:
    with zipfile.ZipFile(path) as archive, archive.open(f"{key}.npy") as stream:
        stream.read(offset)
        yield stream
