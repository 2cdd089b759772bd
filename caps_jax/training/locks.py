"""Keeps a second process out of a folder."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import filelock

from caps_jax.support.errors import RunError
from caps_jax.support.writing import LOCK, UNFINISHED


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Makes the folder if need be. Where there is no flock, a killed process leaves its lock."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if (folder / LOCK).exists() and (folder / LOCK).stat().st_nlink > 1:
            (folder / LOCK).unlink()  # Locking would empty the file under its other name too.
        lock = filelock.FileLock(folder / LOCK).acquire(blocking=False)
    except filelock.Timeout:
        raise RunError(
            f"{folder} is in use by another process. If none is running, remove {folder / LOCK}"
        ) from None
    except OSError as error:
        raise RunError(
            f"cannot claim {folder} ({error.strerror or error}): choose another --workdir, or "
            "copy the folder to one that can be written and locked"
        ) from error
    with lock:
        for unfinished in folder.glob(f"{UNFINISHED}*"):
            unfinished.unlink()
        yield
