"""The folder of a sweep. Its trials' folders know where each one stands."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from caps_jax.models.saved import FORMAT_VERSION
from experiments.data.files import SWEEP_FILE
from experiments.errors import RunError
from experiments.training import locks
from experiments.writing import write_json


def check_owner(path: Path) -> None:
    if not path.exists() or (path / SWEEP_FILE).exists():
        return
    if not path.is_dir() or locks.contents(path):
        raise RunError(f"{path} is not empty and holds no sweep: choose another --workdir")


@contextlib.contextmanager
def claimed(path: Path) -> Iterator[None]:
    with locks.locked(path):
        write_json(path / SWEEP_FILE, {"format_version": FORMAT_VERSION}, None)
        yield
