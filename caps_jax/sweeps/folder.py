"""The folder of a sweep. Its trials' folders know where each one stands."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from caps_jax.models import saved
from caps_jax.storage.places import Place
from caps_jax.support.errors import RunError
from caps_jax.support.writing import check_no_links, write_json
from caps_jax.training import locks


def check_owner(place: Place) -> None:
    place.peek()
    is_new = not place.path.exists() or (place.path.is_dir() and not place.contents())
    if not is_new and not (place.path / saved.SWEEP_FILE).exists():
        raise RunError(f"{place.address} is not empty and holds no sweep: choose another --workdir")
    check_no_links(place.path)


@contextlib.contextmanager
def claimed(place: Place) -> Iterator[None]:
    with locks.locked(place.path):
        place.take_over()
        remember(place)
        yield


def record(path: Path) -> dict[str, Any]:
    """The contents of sweep.json. Release 0.1 kept only the format's version."""
    known = saved.read_record(path / saved.SWEEP_FILE, "format_version") or {}
    if known.get("format_version", 0) > saved.FORMAT_VERSION:
        raise RunError(f"{path} has a newer format than this caps_jax reads: upgrade it")
    return {"format_version": saved.FORMAT_VERSION, "trials": {}} | known


def remember(place: Place, trials: dict[str, Any] | None = None, **more: Any) -> None:
    """Adds to sweep.json: the flags of trials, by their names, and anything else."""
    known = record(place.path)
    known["trials"] |= trials or {}
    write_json(place.path / saved.SWEEP_FILE, known | more)
    place.push(deep=False)
