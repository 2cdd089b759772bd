"""Reads a folder of IDX files, plain or gzipped: the format of MNIST and its variants."""

import contextlib
import functools
import gzip
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, cast

import numpy as np

from caps_jax.data.settings import Reading
from caps_jax.data.sources.arrays import StoredArray, reading_errors, source_of_arrays
from caps_jax.data.sources.files import Tree
from caps_jax.data.sources.source import Source, split_named
from caps_jax.support.errors import RunError

TURNED_UPRIGHT = "EMNIST's images are stored transposed, and are turned upright"

_MAX_DEPTH = 4
_NAME = re.compile(r"(.*)(images|labels)[-._]idx\d[-._]\w+(\.gz)?", re.IGNORECASE)
_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def idx_files(tree: Tree) -> list[Path]:
    """Returns the IDX files in the folder or its only subfolder, without gzipped duplicates."""
    folder, paths = tree.root, []
    for _ in range(_MAX_DEPTH):
        paths = [x for x in tree.entries(folder) if _NAME.fullmatch(x.name) and x.is_file()]
        if paths or len(inside := tree.folders(folder)) != 1:
            break
        folder = inside[0]
    return [path for path in paths if path.suffix != ".gz" or path.with_suffix("") not in paths]


def read_idx(tree: Tree, reading: Reading) -> Source:
    arrays: dict[tuple[str, str], StoredArray] = {}
    for path in idx_files(tree):
        prefix, role = _NAME.findall(path.name)[0][:2]
        words = re.split("[-._ ]", prefix.lower())
        split = next(filter(None, map(split_named, words)), "train")
        if other := arrays.get((split, role.lower())):
            raise RunError(
                f"{other.name} and {path} are both {split} {role}: leave one out with --exclude"
            )
        arrays[split, role.lower()] = _read_header(path, transposed="emnist" in words)
    source = source_of_arrays(str(tree.root), arrays, reading)
    notes = [TURNED_UPRIGHT] if any(x.transposed for x in arrays.values()) else []
    source.notes = [*notes, *tree.notes(), *source.notes]
    return source


def _read_header(path: Path, transposed: bool) -> StoredArray:
    """Parses two zero bytes, the type, the number of axes, and their sizes as big-endian uint32."""
    with reading_errors(str(path)), _opened(path, 0) as stream:
        start = stream.read(4)
        if len(start) < 4 or any(start[:2]) or start[2] not in _TYPES:
            raise ValueError("it has no IDX header")
        shape = np.frombuffer(stream.read(4 * start[3]), ">u4", start[3])
    dtype, opened = np.dtype(_TYPES[start[2]]), functools.partial(_opened, path, 4 + shape.nbytes)
    return StoredArray(str(path), tuple(shape.tolist()), dtype, opened, transposed=transposed)


@contextlib.contextmanager
def _opened(path: Path, offset: int) -> Iterator[IO[bytes]]:
    """Detects gzip by content, since a browser may unpack a download and keep its name."""
    with path.open("rb") as file:
        gzipped = file.read(2) == b"\x1f\x8b"
    with gzip.open(path) if gzipped else path.open("rb") as stream:
        stream.seek(offset)
        yield cast(IO[bytes], stream)
