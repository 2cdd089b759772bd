"""Writes and reads a run's Orbax checkpoints, and checks that they are whole."""

import contextlib
import errno
import hashlib
import json
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from caps_jax.models import orbax_files, saved
from caps_jax.models.saved import BEST, CHECKPOINTS, CONFIG_FILE, Description
from caps_jax.support.errors import some_of

_OUT_OF_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def save(
    run: Path, name: int | str, description: Description, notes: dict[str, Any], **trees: Any
) -> None:
    """Saves pytrees of arrays and JSON notes, whole or not at all. Raises OSError if it cannot."""
    checksums = {item: checksum(tree) for item, tree in trees.items()} | {"notes": _crc(notes)}
    about = {"description": description.as_json(), "notes": notes, "checksums": checksums}
    (run / CHECKPOINTS).mkdir(exist_ok=True)
    try:
        orbax_files.save(run / CHECKPOINTS / str(name), about, trees)
    except (MemoryError, OSError):
        raise
    except Exception as error:  # TensorStore reports a system's error as text.
        number = next((n for n in _OUT_OF_ROOM if os.strerror(n) in str(error)), None)
        raise OSError(
            number or errno.EIO, os.strerror(number) if number else _cause(error)
        ) from error


def choose(run: Path, description: Description, which: int | str | None = None) -> str:
    """The name of the "best" checkpoint, the "last", or that of a step.

    By default it is the one that the run is tested on: the best if it keeps that, else the last.
    """
    notes = restore(run, description)[0]
    last, best = saved.checkpoint_steps(run)[-1], notes.get("best")
    names = {str(step): str(step) for step in saved.checkpoint_steps(run)} | {"last": str(last)}
    names |= dict.fromkeys(("best", str(best["step"])), f"{BEST}{best['step']}") if best else {}
    if (which := which if which is None else str(which)) not in (None, *names):
        cure = ". Only a run with --keep_best has one" * (which == "best")
        raise ValueError(f"{run} has no checkpoint {which}, but {some_of([*names], 10)}{cure}")
    return names[which or ("best" if best else "last")]


def restore(
    run: Path, description: Description, name: int | str | None = None, **like: Any
) -> tuple[dict[str, Any], dict[str, Any]]:
    """A checkpoint's notes, and those of its pytrees for which an example is given.

    Without a name it is the newest.

    Raises:
        FileNotFoundError: There is no checkpoint, or a finished run lacks its last.
        ValueError: It is damaged, or belongs to another run.
    """
    steps, folders = saved.checkpoint_steps(run), run.resolve() / CHECKPOINTS
    if not steps:
        raise FileNotFoundError(f"{run / CHECKPOINTS} holds no checkpoint")
    if (result := saved.read_result(run)) and result["steps"] != steps[-1]:
        raise FileNotFoundError(f"the final checkpoint {folders / str(result['steps'])} is missing")
    folder = folders / str(steps[-1] if name is None else name)
    with _as_damage(folder):
        about = orbax_files.read_about(folder)
        theirs, notes, checksums = about["description"], about["notes"], about.get("checksums")
    if theirs != description.as_json():
        raise ValueError(f"checkpoint {folder} was saved with other settings than {CONFIG_FILE}'s")
    if not like:
        return notes, {}
    with _as_damage(folder):
        trees = orbax_files.read_trees(folder, like)
        found = {item: checksum(tree) for item, tree in trees.items()} | {"notes": _crc(notes)}
        if checksums is not None and not found.items() <= checksums.items():
            raise ValueError("its checksum is wrong")
        if not all(np.isfinite(x).all() for x in jax.tree.leaves(trees)):
            raise ValueError("it holds values that are not finite")
    return notes, trees


def digest(run: Path, description: Description) -> str:
    """A hash that changes with the newest checkpoint's contents, without reading its arrays."""
    restore(run, description)
    step = saved.checkpoint_steps(run)[-1]
    about = orbax_files.read_about(run / CHECKPOINTS / str(step))
    known = about.get("checksums", {}) | {"notes": None}  # The notes hold times.
    text = json.dumps([description.as_json(), step, known], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def checksum(tree: Any) -> int:
    """The CRC-32 of a pytree's arrays."""
    crc = 0
    for leaf in jax.tree.leaves(tree):
        crc = zlib.crc32(np.asarray(leaf).tobytes(), crc)
    return crc


def _crc(notes: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(notes, sort_keys=True).encode())


@contextlib.contextmanager
def _as_damage(folder: Path) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # Orbax and TensorStore raise many types, some of them bare.
        raise ValueError(
            f"checkpoint {folder} is damaged or incomplete: {_cause(error)}"
        ) from error


def _cause(error: Exception) -> str:
    return " ".join(str(error).split())[:200]
