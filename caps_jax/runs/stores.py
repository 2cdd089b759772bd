"""Reads and writes a folder's files on a disk or in a bucket, in a crash-safe order.

Either store lists the `names` of the files at any depth, can `read` some of them, with None for a
missing one, and can `write` changes in the order that `in_stages` gives. All three raise OSError.
"""

import contextlib
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tensorstore

from caps_jax.runs import records
from caps_jax.support import writing

# New contents by file name, or None for a file to delete.
Changes = dict[str, bytes | None]

_IN_CHECKPOINT = re.compile(rf"((?:.*/)?{records.CHECKPOINTS}/[^/]+)/(.+)")
_COMMIT_FILE = "about/metadata"  # A checkpoint is complete only if it has this file.
_DRIVERS = {"gs": "gcs", "s3": "s3"}
_RETRIES = {"max_retries": 5}  # half a minute in all


class Disk:
    """A local folder, in which a checkpoint gets its final name only once it is complete."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def names(self) -> list[str]:
        files = (x.relative_to(self.path) for x in self.path.rglob("*") if x.is_file())
        return sorted(x.as_posix() for x in files if not any(map(_is_transient, x.parts)))

    def read(self, names: list[str]) -> list[bytes | None]:
        return [x.read_bytes() if x.is_file() else None for x in map(self.path.joinpath, names)]

    def write(self, changes: Changes) -> None:
        for name, content in (item for stage in in_stages(changes) for item in stage.items()):
            if match := _IN_CHECKPOINT.fullmatch(name):
                _write_checkpoint_file(self.path / match[1], match[2], content)
            else:
                _write_or_delete(self.path / name, content)


class Bucket:
    """A folder in Google Cloud Storage or S3, reached through TensorStore."""

    def __init__(self, address: str) -> None:
        scheme, _, rest = address.partition("://")
        bucket, _, folder = rest.partition("/")
        self._address, driver = address, _DRIVERS[scheme]
        spec: dict[str, Any] = {
            "driver": driver,
            "bucket": bucket,
            "path": folder and f"{folder}/",
            "context": {f"{driver}_request_retries": _RETRIES},
        }
        if driver == "s3" and (endpoint := os.environ.get("AWS_ENDPOINT_URL")):
            spec["endpoint"] = endpoint.rstrip("/")
        with self._as_os_error():
            self._store = tensorstore.KvStore.open(spec).result()

    def names(self) -> list[str]:
        """Skips the placeholders that web consoles make for folders, and unsafe paths."""
        with self._as_os_error():
            names = [key.decode() for key in self._store.list().result()]
        return sorted(name for name in names if not {"", ".", ".."} & {*name.split("/")})

    def read(self, names: list[str]) -> list[bytes | None]:
        with self._as_os_error():
            results = [x.result() for x in [self._store.read(name) for name in names]]
        return [x.value if x.state == "value" else None for x in results]

    def write(self, changes: Changes) -> None:
        with self._as_os_error():
            for stage in in_stages(changes):
                for write in [self._store.write(name, x) for name, x in stage.items()]:
                    write.result()

    @contextlib.contextmanager
    def _as_os_error(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:  # The message ends in details such as [source locations='...'].
            cause = " ".join(re.split(r" \[[\w ]+='", str(error))[0].split())[:400]
            raise OSError(f"cannot use {self._address} ({cause})") from error


Store = Disk | Bucket


def in_stages(changes: Changes) -> list[Changes]:
    """Splits the changes into stages, each of which must be complete before the next begins."""
    stages: dict[int, Changes] = {}
    for name, content in changes.items():
        stages.setdefault(_stage(name, content is None), {})[name] = content
    return [stages[n] for n in sorted(stages)]


def without_partial_checkpoints(names: list[str]) -> list[str]:
    """Drops the files of any checkpoint that was being written or deleted."""
    known = set(names)
    matches = ((name, _IN_CHECKPOINT.fullmatch(name)) for name in names)
    return [name for name, match in matches if not match or f"{match[1]}/{_COMMIT_FILE}" in known]


def _stage(name: str, is_removed: bool) -> int:
    """Returns a change's stage: data, then the files that mark it complete, then deletions."""
    match = _IN_CHECKPOINT.fullmatch(name)
    is_commit = bool(match and match[2] == _COMMIT_FILE)
    if is_removed:
        return 6 if is_commit else 7
    if is_commit:
        return 3 if f"/{records.BEST_PREFIX}" in name else 4
    outcomes = dict.fromkeys((records.RESULT, records.FAILURE, records.PRUNED), 5)
    return ({records.ORIGIN: 0, records.CONFIG: 1} | outcomes).get(name, 2)


def _is_transient(part: str) -> bool:
    is_temporary = part.startswith(writing.TEMPORARY_PREFIX)
    return is_temporary or part == records.LOCK or records.UNFINISHED_CHECKPOINT in part


def _write_or_delete(path: Path, content: bytes | None) -> None:
    if content is None:
        path.unlink(missing_ok=True)
    else:
        path.parent.mkdir(parents=True, exist_ok=True)
        writing.write_together({path: content})


def _write_checkpoint_file(folder: Path, name: str, content: bytes | None) -> None:
    unfinished = folder.with_name(folder.name + records.UNFINISHED_CHECKPOINT)
    if content is not None:
        _write_or_delete(unfinished / name, content)
        if name == _COMMIT_FILE:
            shutil.rmtree(folder, ignore_errors=True)
            unfinished.rename(folder)
    elif name == _COMMIT_FILE:
        shutil.rmtree(folder.rename(unfinished))
