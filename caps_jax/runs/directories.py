"""The folder of a run or a sweep. A remote folder is worked on in a temporary local copy."""

import functools
import itertools
import os
import re
import secrets
import shutil
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from caps_jax.runs import records
from caps_jax.runs.stores import Bucket, without_partial_checkpoints
from caps_jax.support import writing
from caps_jax.support.errors import FolderInUse, RunError
from caps_jax.support.settings import PATH_OR_BUCKET, is_address

BUILTIN = "builtin:"  # This prefix names a run that comes with the package.
_BUILTIN_RUNS = Path(__file__).with_name("builtin")
_OWNER = ".owner"  # This file holds the token of the only process that may push.
_LARGE_FOLDERS = {records.CHECKPOINTS, records.TENSORBOARD}
_METADATA_SUFFIXES = (
    ".json",
    ".jsonl",
    ".log",
    "split.csv",
    "fingerprints.npz",
    records.FOLD_PREDICTIONS,
)

_copies: dict[tuple[str, ...], Path] = {}  # Of remote runs, by the address and the files' names.
_copy_lock = threading.Lock()


class Claim(NamedTuple):
    """A process's right to write to a remote folder. It lasts until another takes the folder."""

    address: str
    token: bytes


class RunDir:
    """A local folder. It is its own working copy, so the methods that transfer files do nothing.

    Attributes:
        path: Where its files are read and written.
        address: What the user calls it.
        claims: Those that this process must hold to write to it: a sweep's, and then its own.
    """

    claims: tuple[Claim, ...] = ()

    def __init__(self, path: Path, address: str | None = None) -> None:
        self.path, self.address = path, address or str(path)

    def __truediv__(self, name: str) -> "RunDir":
        return RunDir(self.path / name)

    def contents(self) -> set[str]:
        """Returns the names in the folder, without locks and unfinished temporary files."""
        names = {x.name for x in self.path.iterdir()} - {records.LOCK, _OWNER}
        return {x for x in names if not x.startswith(writing.TEMPORARY_PREFIX)}

    def fetch_metadata(self) -> None:
        """Fetches the small records of the folder, and of any runs in it."""

    def pull(self) -> None:
        """Fetches all the files that a run needs to resume."""

    def check_claims(self) -> None:
        """Raises FolderInUse if another process has taken over this folder, or its sweep's."""

    def take_over(self) -> None:
        """Makes this process the owner, so that pushes from any earlier owner fail."""

    def push(self, recursive: bool = True) -> None:
        """Uploads the files that have changed. Unless `recursive`, it skips subfolders."""

    def release(self) -> None:
        """Deletes the working copy's checkpoints and TensorBoard logs, to free disk space."""


class RemoteDir(RunDir):
    """A local working copy of a folder in a bucket."""

    def __init__(
        self,
        address: str,
        open_store: Callable[[str], Bucket] = Bucket,
        path: Path | None = None,
        claims: tuple[Claim, ...] = (),
    ) -> None:
        name = re.sub(r"\W", "-", address.rpartition("/")[2], flags=re.ASCII)
        super().__init__(path or Path(_scratch().name) / secrets.token_hex(4) / name, address)
        self._open_store, self.claims = functools.cache(open_store), claims
        self._pushing = threading.Lock()
        self._listed: list[str] = []
        self._stamps: dict[str, object] = {}  # Each file's `_stamp` when it was last in sync.

    @property
    def store(self) -> Bucket:
        return self._open_store(self.address)

    def __truediv__(self, name: str) -> "RunDir":
        return RemoteDir(f"{self.address}/{name}", self._open_store, self.path / name, self.claims)

    def contents(self) -> set[str]:
        return super().contents() | {x.partition("/")[0] for x in self._listed} - {_OWNER}

    def fetch_metadata(self) -> None:
        self._listed = self.store.names()
        is_ours = {records.CONFIG, records.ORIGIN, records.SWEEP} & {*self._listed}
        small = (x for x in self._listed if not _LARGE_FOLDERS & {*x.split("/")})
        self._fetch([x for x in small if x.endswith(_METADATA_SUFFIXES)] if is_ours else [])

    def pull(self) -> None:
        self._listed = self.store.names()
        needed = [
            x for x in self._listed if x != _OWNER and not x.startswith(f"{records.TENSORBOARD}/")
        ]
        self._fetch(without_partial_checkpoints(needed))
        # Partial checkpoints are then known but missing, so the next push deletes them.
        self._stamps = dict.fromkeys(needed) | self._stamps

    def check_claims(self) -> None:
        for address, token in self.claims:
            if self._open_store(address).read([_OWNER]) != [token]:
                raise FolderInUse(f"another process has taken {address} over, so this one stops")

    def take_over(self) -> None:
        """Writes a new token. The newest process wins, since a preempted one frees no lock.

        A sweep that has lost its folder cannot take over a trial, which would stop the newer sweep.
        """
        self.check_claims()
        own = Claim(self.address, secrets.token_hex(8).encode())
        self.store.write({_OWNER: own.token})
        self.claims = (*(x for x in self.claims if x.address != self.address), own)

    def push(self, recursive: bool = True) -> None:
        with self._pushing:
            paths = self.path.rglob("*") if recursive else self.path.iterdir()
            files = (x.relative_to(self.path) for x in paths if x.is_file())
            names = [x.as_posix() for x in files if not any(map(_is_transient, x.parts))]
            stamps = {name: self._stamp(name) for name in names}
            changed = [name for name in names if self._stamps.get(name) != stamps[name]]
            removed = self._stamps.keys() - stamps.keys() if recursive else ()
            if not changed and not removed:
                return
            contents = {name: (self.path / name).read_bytes() for name in changed}
            try:
                self.check_claims()
                self.store.write(contents | dict.fromkeys(removed))
            except OSError as error:
                cure = "Once that is put right, the same command resumes"
                raise RunError(f"{error}. {cure}") from error
            self._stamps = stamps

    def release(self) -> None:
        for name in _LARGE_FOLDERS:
            shutil.rmtree(self.path / name, ignore_errors=True)
        stamps = self._stamps.items()
        self._stamps = {k: x for k, x in stamps if k.partition("/")[0] not in _LARGE_FOLDERS}

    def _fetch(self, names: list[str]) -> None:
        """Makes the copy anew from these files. It reads a checkpoint at a time to bound memory."""
        shutil.rmtree(self.path, ignore_errors=True)
        self.path.mkdir(parents=True, exist_ok=True)
        self._stamps = {}
        for _, group in itertools.groupby(names, lambda x: x.count("/") > 1 and x.split("/")[:2]):
            batch = list(group)
            for name, content in zip(batch, self.store.read(batch), strict=True):
                if content is not None:  # It may have been deleted since it was listed.
                    (self.path / name).parent.mkdir(parents=True, exist_ok=True)
                    (self.path / name).write_bytes(content)
                    self._stamps[name] = self._stamp(name)

    def _stamp(self, name: str) -> object:
        status = (self.path / name).stat()
        return status.st_ino, status.st_size, status.st_mtime_ns


def at(address: str | os.PathLike[str], claims: tuple[Claim, ...] = ()) -> RunDir:
    """Returns the folder at a path, or at a gs:// or s3:// address. Nothing is fetched yet."""
    if (text := os.fspath(address)).startswith(BUILTIN):
        raise RunError(
            f"a run of the package's cannot be written to: give --init_from={text}, and another "
            "--workdir or none"
        )
    if not is_address(text):
        return RunDir(Path(text).expanduser())
    if not PATH_OR_BUCKET.holds(text):
        raise RunError(f"a run's folder must be {PATH_OR_BUCKET.wording}, got {text!r}")
    return RemoteDir(text.rstrip("/"), claims=claims)


def readable(address: str | os.PathLike[str]) -> Path:
    """Returns a local path to read a run from. A remote run is copied, and again if it changes."""
    if (text := os.fspath(address)).startswith(BUILTIN):
        runs = {BUILTIN + x.name: x for x in _BUILTIN_RUNS.iterdir()}
        if text not in runs:
            raise FileNotFoundError(f"there is no {text}: the package has {', '.join(runs)}")
        return runs[text]
    directory = at(address)
    if not isinstance(directory, RemoteDir):
        return directory.path
    names = directory.store.names()
    if records.CONFIG not in names:
        raise FileNotFoundError(f"{address} is not a run folder: it has no {records.CONFIG}")
    key = directory.address, *names
    with _copy_lock:
        if key not in _copies:
            directory.pull()
            _copies[key] = directory.path
    return _copies[key]


def _is_transient(part: str) -> bool:
    is_temporary = part.startswith(writing.TEMPORARY_PREFIX)
    return is_temporary or part == records.LOCK or records.UNFINISHED_CHECKPOINT in part


@functools.cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    """Returns a temporary folder, which the cache keeps until this process ends."""
    return tempfile.TemporaryDirectory(prefix="caps_jax-", ignore_cleanup_errors=True)


def as_given(address: str) -> Path | str:
    """Returns a folder as the library hands it back: an absolute path, or a bucket's address."""
    return address if is_address(address) else Path(address).expanduser().absolute()
