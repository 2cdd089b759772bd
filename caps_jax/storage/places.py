"""The folder of a run or a sweep. One that lives elsewhere is worked on in a temporary copy."""

import functools
import hashlib
import itertools
import os
import re
import secrets
import shutil
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path

from caps_jax.models import saved
from caps_jax.storage.bucket import Bucket
from caps_jax.storage.stores import Disk, Store, whole
from caps_jax.support import writing
from caps_jax.support.errors import RunError
from caps_jax.support.settings import PLACE, is_address

_OWNER = ".owner"
_BULKY = {saved.CHECKPOINTS, "tensorboard"}
_RECORDS = (".json", ".jsonl", ".log")
_copying = threading.Lock()


class Place:
    """A local folder, which is its own working copy.

    Attributes:
        path: Where its files are read and written.
        address: What the user calls it.
    """

    def __init__(self, path: Path, address: str | None = None) -> None:
        self.path, self.address = path, address or str(path)

    def __truediv__(self, name: str) -> "Place":
        return Place(self.path / name)

    def aside(self) -> "Place":
        """The same folder, with a working copy that nothing else uses."""
        return self

    def contents(self) -> set[str]:
        """The names in it, without locks and what a killed process left unfinished."""
        names = (x.name for x in self.path.iterdir())
        return {x for x in names if not x.startswith(writing.UNFINISHED)} - {writing.LOCK, _OWNER}

    def peek(self) -> None:
        """Fetches the small records of the folder, and of any runs in it."""

    def pull(self) -> None:
        """Fetches all that a run needs."""

    def take_over(self) -> None:
        """From now on, the pushes of any other process fail."""

    def push(self, deep: bool = True) -> None:
        """Sends what has changed since it was fetched: all, or only outside its subfolders."""

    def release(self) -> None:
        """Frees the room that the copy's checkpoints take."""


class Copy(Place):
    """A working copy of a folder in a store."""

    def __init__(
        self, address: str, open_store: Callable[[str], Store] = Bucket, path: Path | None = None
    ) -> None:
        name = re.sub(r"\W", "-", address.rpartition("/")[2], flags=re.ASCII)
        super().__init__(path or _scratch() / secrets.token_hex(4) / name, address)
        self._open_store, self._token = open_store, b""
        self._listed: list[str] = []
        self._stamps: dict[str, object] = {}  # of each file as the store has it

    @functools.cached_property
    def _store(self) -> Store:
        return self._open_store(self.address)

    def __truediv__(self, name: str) -> "Place":
        return Copy(f"{self.address}/{name}", self._open_store, self.path / name)

    def aside(self) -> "Place":
        return Copy(self.address, self._open_store)

    def contents(self) -> set[str]:
        return super().contents() | {x.partition("/")[0] for x in self._listed} - {_OWNER}

    def peek(self) -> None:
        self._listed = self._store.names()
        if {saved.CONFIG_FILE, saved.ORIGIN_FILE, saved.SWEEP_FILE} & {*self._listed}:
            small = (x for x in self._listed if not _BULKY & {*x.split("/")})
            self._fetch([x for x in small if x.endswith(_RECORDS)])
        else:
            self._fetch([])

    def pull(self) -> None:
        self._listed = self._store.names()
        needed = [x for x in self._listed if x != _OWNER and not x.startswith("tensorboard/")]
        self._fetch(whole(needed))
        self._stamps = dict.fromkeys(needed) | self._stamps  # The next push removes the broken.

    def take_over(self) -> None:
        """A preempted machine cannot unlock, so the newest process wins."""
        self._token = secrets.token_hex(8).encode()
        self._store.write({_OWNER: self._token})

    def push(self, deep: bool = True) -> None:
        disk = Disk(self.path)
        names = disk.names() if deep else [x for x in super().contents() if self._is_file(x)]
        stamps = {name: self._stamp(name) for name in names}
        changed = [name for name in names if self._stamps.get(name) != stamps[name]]
        gone = self._stamps.keys() - stamps.keys() if deep else ()
        if not changed and not gone:
            return
        contents = dict(zip(changed, disk.read(changed), strict=True))
        try:
            if self._token and self._store.read([_OWNER]) != [self._token]:
                raise RunError(f"another process has taken {self.address} over, so this one stops")
            self._store.write(contents | dict.fromkeys(gone))
        except OSError as error:
            raise RunError(f"{error}. Once that is put right, the same command resumes") from error
        self._stamps = stamps

    def release(self) -> None:
        for name in _BULKY:
            shutil.rmtree(self.path / name, ignore_errors=True)
        self._stamps = {k: x for k, x in self._stamps.items() if k.partition("/")[0] not in _BULKY}

    def _fetch(self, names: list[str]) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        self._stamps = {name: self._stamp(name) for name in _copy(self._store, names, self.path)}

    def _is_file(self, name: str) -> bool:
        return (self.path / name).is_file()

    def _stamp(self, name: str) -> object:
        status = (self.path / name).stat()
        return status.st_ino, status.st_size, status.st_mtime_ns


def at(address: str | os.PathLike[str]) -> Place:
    """The place that a path, or a gs:// or s3:// address, names. Nothing is fetched yet."""
    if not is_address(text := os.fspath(address)):
        return Place(Path(text).expanduser())
    if not PLACE.holds(text):
        raise RunError(f"a run's folder must be {PLACE.wording}, got {text!r}")
    return Copy(text.rstrip("/"))


def readable(address: str | os.PathLike[str]) -> Path:
    """A run's folder, or a copy that is only read. That is fetched again if the run has gone on."""
    if not isinstance(place := at(address), Copy):
        if (place.path / saved.CONFIG_FILE).exists():
            writing.check_no_links(place.path)
        return place.path
    names = (bucket := Bucket(place.address)).names()
    if saved.CONFIG_FILE not in names:
        raise FileNotFoundError(f"{address} is not a run folder: it has no {saved.CONFIG_FILE}")
    names = whole([x for x in names if not x.startswith("tensorboard/")])
    digest = hashlib.sha256(repr((place.address, names)).encode()).hexdigest()[:8]
    with _copying:
        if not (path := _scratch() / digest / place.path.name).exists():
            _copy(bucket, names, unfinished := path.with_name(writing.UNFINISHED))
            unfinished.rename(path)
    return path


def _copy(store: Store, names: list[str], folder: Path) -> list[str]:
    """Returns the names that were still there. Only a checkpoint at a time is in memory."""
    folder.mkdir(parents=True, exist_ok=True)
    copied = []
    for _, group in itertools.groupby(names, lambda x: x.split("/")[:2] * (x.count("/") > 1)):
        for name, content in zip(part := list(group), store.read(part), strict=True):
            if content is not None:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(content)
                copied.append(name)
    return copied


@functools.cache
def _temporary() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="caps_jax-", ignore_cleanup_errors=True)


def _scratch() -> Path:
    """A folder that lasts as long as this process."""
    return Path(_temporary().name)
