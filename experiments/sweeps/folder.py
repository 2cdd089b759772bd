"""The folder of a sweep. Its trials' folders know where each one stands."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path

from caps_jax.models.saved import FORMAT_VERSION
from experiments.errors import RunError
from experiments.training.folder import LOCK, locked

_MARK = "sweep.json"


def check_owner(path: Path) -> None:
    if not path.exists() or (path / _MARK).exists():
        return
    if not path.is_dir() or {entry.name for entry in path.iterdir()} - {LOCK}:
        raise RunError(f"{path} is not empty and holds no sweep: choose another --workdir")


@contextlib.contextmanager
def claimed(path: Path) -> Iterator[None]:
    with locked(path):
        (path / _MARK).write_text(json.dumps({"format_version": FORMAT_VERSION}) + "\n")
        yield
