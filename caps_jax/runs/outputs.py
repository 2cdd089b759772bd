"""Decides whether a command may write a file. It replaces only its own kind of output."""

import csv
import hashlib
import json
import os
import zipfile
from collections.abc import Callable
from pathlib import Path

from caps_jax.data.splits import record as split_record
from caps_jax.runs import records
from caps_jax.support.errors import RunError
from caps_jax.support.settings import is_address
from caps_jax.support.writing import is_special_file

# Says whether an existing file is an earlier output of the same kind. It may fail to read it.
IsOwn = Callable[[Path], object]

_HASHES = "sha256"
_FILES_OF_A_RUN = (
    *records.JSON_FILES,
    *split_record.FILES,
    *(records.LOG, records.PREDICTIONS, records.FOLD_PREDICTIONS, records.REPORT),
)


def writable(name: str | Path, is_own: IsOwn) -> Path:
    """Checks that a command may and can write this file at its end, and makes its folder."""
    if is_address(str(name)):
        raise RunError(f"{name} is no local file, and only run folders can live at an address")
    path = Path(name).expanduser()
    target = path.resolve()
    if _belongs_to_a_run(target):
        raise RunError(f"{path} is one of a run's own files: give another name")
    if target.is_file() and target.stat().st_size and not recognises(is_own, target):
        raise RunError(
            f"this would overwrite {path}, which is no earlier output of its kind: give another "
            "name, or remove it"
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    needed = [path] if is_special_file(path) else [path, target.parent]
    if path.is_dir() or not all(os.access(x, os.W_OK) for x in needed if x.exists()):
        raise RunError(f"{path} is no file that can be written")
    return path


def recognises(is_own: IsOwn, path: Path) -> bool:
    try:
        return bool(is_own(path))
    except (OSError, ValueError, TypeError, EOFError, csv.Error, zipfile.BadZipFile):
        return False


def json_keys(path: Path) -> set[str]:
    """Returns the keys of the object in a JSON file, by which an `IsOwn` may know it."""
    content = json.loads(path.read_bytes())
    return set(content) if isinstance(content, dict) else set()


def listing(contents: dict[Path, bytes]) -> dict[str, dict[str, str]]:
    """Returns the entry by which a JSON output vouches for the files that are written beside it."""
    return {_HASHES: {path.name: hashlib.sha256(x).hexdigest() for path, x in contents.items()}}


def listed_in(record: Path) -> IsOwn:
    """Recognises a file by the `listing` in a JSON output, or by that output if it has none."""

    def is_own(path: Path) -> bool:
        hashes = json.loads(record.read_bytes()).get(_HASHES)
        return hashes is None or hashlib.sha256(path.read_bytes()).hexdigest() in hashes.values()

    return is_own


def _belongs_to_a_run(path: Path) -> bool:
    """A run's or a sweep's folder reserves its names, even for files that it has yet to write."""
    entries = (
        x for x in (path, *path.parents) if x.name in (*_FILES_OF_A_RUN, records.CHECKPOINTS)
    )
    markers = (x.with_name(name) for x in entries for name in (records.CONFIG, records.SWEEP))
    return any(recognises(records.read_record, marker) for marker in markers)
