"""Where a folder's files are kept, and the order of changes that survives a kill at any moment."""

import abc
import re
import shutil
from pathlib import Path

from caps_jax.models import saved
from caps_jax.support import writing

# New contents by file name, or None for a file that is to go.
Changes = dict[str, bytes | None]

_IN_CHECKPOINT = re.compile(rf"((?:.*/)?{saved.CHECKPOINTS}/[^/]+)/(.+)")
_SEAL = "about/metadata"  # A checkpoint counts only while it has this file.


class Store(abc.ABC):
    """The files at any depth of one folder. A store's failures are OSErrors."""

    @abc.abstractmethod
    def names(self) -> list[str]: ...

    @abc.abstractmethod
    def read(self, names: list[str]) -> list[bytes | None]:
        """Each file's contents, or None if there is no such file."""

    @abc.abstractmethod
    def write(self, changes: Changes) -> None:
        """Makes the changes `in_stages`."""


class Disk(Store):
    """A local folder, in which a checkpoint takes its name only once it is whole."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def names(self) -> list[str]:
        files = (x.relative_to(self.path) for x in self.path.rglob("*") if x.is_file())
        return sorted(x.as_posix() for x in files if not any(map(_is_transient, x.parts)))

    def read(self, names: list[str]) -> list[bytes | None]:
        return [x.read_bytes() if x.is_file() else None for x in map(self.path.joinpath, names)]

    def write(self, changes: Changes) -> None:
        for name, content in (item for stage in in_stages(changes) for item in stage.items()):
            if found := _IN_CHECKPOINT.fullmatch(name):
                _change_checkpoint(self.path / found[1], found[2], content)
            else:
                _change(self.path / name, content)


def in_stages(changes: Changes) -> list[Changes]:
    """The changes in groups, each of which must be complete before the next begins."""
    stages: dict[int, Changes] = {}
    for name, content in changes.items():
        stages.setdefault(_stage(name, content is None), {})[name] = content
    return [stages[n] for n in sorted(stages)]


def whole(names: list[str]) -> list[str]:
    """The names, without those of any checkpoint that was being written or removed."""
    known = set(names)
    places = ((name, _IN_CHECKPOINT.fullmatch(name)) for name in names)
    return [name for name, found in places if not found or f"{found[1]}/{_SEAL}" in known]


def _stage(name: str, is_removed: bool) -> int:
    """What a file vouches for goes before it, and what it replaces goes after it."""
    found = _IN_CHECKPOINT.fullmatch(name)
    is_seal = bool(found and found[2] == _SEAL)
    if is_removed:
        return 6 if is_seal else 7
    if is_seal:
        return 3 if f"/{saved.BEST}" in name else 4
    verdicts = dict.fromkeys((saved.RESULT_FILE, saved.FAILURE_FILE, saved.PRUNED_FILE), 5)
    return ({saved.ORIGIN_FILE: 0, saved.CONFIG_FILE: 1} | verdicts).get(name, 2)


def _is_transient(part: str) -> bool:
    return part == writing.LOCK or part.startswith(writing.UNFINISHED) or saved.UNFINISHED in part


def _change(path: Path, content: bytes | None) -> None:
    if content is None:
        path.unlink(missing_ok=True)
    else:
        path.parent.mkdir(parents=True, exist_ok=True)
        writing.write_together({path: content})


def _change_checkpoint(folder: Path, name: str, content: bytes | None) -> None:
    unfinished = folder.with_name(folder.name + saved.UNFINISHED)
    if content is not None:
        _change(unfinished / name, content)
        if name == _SEAL:
            shutil.rmtree(folder, ignore_errors=True)
            unfinished.rename(folder)
    elif name == _SEAL:
        shutil.rmtree(folder.rename(unfinished))
