"""The folder of a sweep. Its trials' folders know where each one stands."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from caps_jax.data.files import SWEEP_FILE
from caps_jax.models.saved import FORMAT_VERSION
from caps_jax.support.errors import RunError
from caps_jax.support.writing import write_json
from caps_jax.training import locks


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
