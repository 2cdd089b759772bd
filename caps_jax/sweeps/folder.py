"""Claims a sweep's folder, and keeps its sweep.json. A trial's status is in its own folder."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from caps_jax.runs import migration, records
from caps_jax.runs.directories import RunDir
from caps_jax.runs.folder import locked
from caps_jax.support.errors import RunError
from caps_jax.support.settings import Settings
from caps_jax.support.writing import write_json


def check_contents(directory: RunDir) -> bool:
    """Refuses a folder that is neither empty nor a sweep's. Returns whether it is read-only."""
    directory.fetch_metadata()
    path = directory.path
    is_new = not path.exists() or (path.is_dir() and not directory.contents())
    if not is_new and not (path / records.SWEEP).exists():
        raise RunError(
            f"{directory.address} is not empty and holds no sweep: choose another --workdir"
        )
    records.check_no_links(path)
    return path.exists() and not os.access(path, os.W_OK)


@contextlib.contextmanager
def claimed(directory: RunDir) -> Iterator[None]:
    """Locks the folder, and marks it as a sweep's."""
    with locked(directory.path):
        directory.take_over()
        record_flags(directory, {})
        yield


class Recorded(NamedTuple):
    """The contents of sweep.json.

    Attributes:
        flags: Those that each trial was planned with, by the name of its folder.
        confirmations: The names of the trials that ran for --confirm, and were never ranked.
    """

    flags: dict[str, Settings]
    confirmations: set[str]


def read(path: Path) -> Recorded:
    stored = records.read_record(path / records.SWEEP)
    sweep = migration.upgrade_sweep(stored) if stored else {}
    if sweep and sweep["format_version"] != records.FORMAT_VERSION:
        raise RunError(f"{path} has a newer format than this caps_jax reads: upgrade it")
    return Recorded(sweep.get("trials", {}), set(sweep.get("confirmations", ())))


def record_flags(directory: RunDir, flags: dict[str, Settings], confirm: bool = False) -> None:
    """Adds the flags of some trials to sweep.json. `confirm` says that they are for --confirm."""
    before, known = read(directory.path)
    sweep = {
        "format_version": records.FORMAT_VERSION,
        "trials": before | flags,
        "confirmations": sorted(known | flags.keys() if confirm else known - flags.keys()),
    }
    write_json(directory.path / records.SWEEP, sweep)
    directory.push(recursive=False)
