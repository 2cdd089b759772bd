"""A folder of IDX files, as MNIST, Fashion-MNIST and their kin come: gzipped or plain."""

import contextlib
import dataclasses
import functools
import gzip
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, cast

import numpy as np

from caps_jax.data.arrays import Stored, naming_faults, pair_up
from caps_jax.data.files import Tree
from caps_jax.data.source import Reading, Source, split_named
from caps_jax.support.errors import RunError

TURNED_UPRIGHT = "EMNIST's images are stored transposed, and are turned upright"

_MOST_WRAPPERS = 4
_NAME = re.compile(r"(.*)(images|labels)[-._]idx\d[-._]\w+(\.gz)?", re.IGNORECASE)
_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def idx_files(tree: Tree) -> list[Path]:
    """The IDX files in the folder or its wrapper. One both plain and gzipped counts once."""
    folder, paths = tree.root, []
    for _ in range(_MOST_WRAPPERS):
        paths = [x for x in tree.entries(folder) if _NAME.fullmatch(x.name) and x.is_file()]
        if paths or len(inside := tree.folders(folder)) != 1:
            break
        folder = inside[0]
    return [path for path in paths if path.suffix != ".gz" or path.with_suffix("") not in paths]


def read_idx(tree: Tree, reading: Reading) -> Source:
    arrays: dict[tuple[str, str], Stored] = {}
    for path in idx_files(tree):
        prefix, role = _NAME.findall(path.name)[0][:2]
        words = re.split("[-._ ]", prefix.lower())
        split = next(filter(None, map(split_named, words)), "train")
        if other := arrays.get((split, role.lower())):
            raise RunError(
                f"{other.name} and {path} are both {split} {role}: leave one out with --exclude"
            )
        transposed = "emnist" in words and reading.edition > 1
        arrays[split, role.lower()] = dataclasses.replace(_stored(path), transposed=transposed)
    notes = [TURNED_UPRIGHT] if any(x.transposed for x in arrays.values()) else []
    return pair_up(str(tree.root), arrays, [*notes, *tree.notes()], reading)


def _stored(path: Path) -> Stored:
    """Two zero bytes, the type and the count of axes; then their sizes, as big-endian integers."""
    with naming_faults(str(path)), _opened(path, 0) as stream:
        start = stream.read(4)
        if len(start) < 4 or any(start[:2]) or start[2] not in _TYPES:
            raise ValueError("it has no IDX header")
        shape = np.frombuffer(stream.read(4 * start[3]), ">u4", start[3])
    opened = functools.partial(_opened, path, 4 + shape.nbytes)
    return Stored(str(path), tuple(shape.tolist()), np.dtype(_TYPES[start[2]]), opened)


@contextlib.contextmanager
def _opened(path: Path, offset: int) -> Iterator[IO[bytes]]:
    """Browsers unpack a download and keep its name, so the content decides, not the suffix."""
    with path.open("rb") as file:
        gzipped = file.read(2) == b"\x1f\x8b"
    with gzip.open(path) if gzipped else path.open("rb") as stream:
        stream.seek(offset)
        yield cast(IO[bytes], stream)
