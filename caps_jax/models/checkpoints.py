"""Writes and reads a run's Orbax checkpoints, and checks that they are whole."""

import contextlib
import errno
import json
import os
import re
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from caps_jax.models import saved
from caps_jax.models.saved import CHECKPOINTS, CONFIG_FILE, Description

UNFINISHED = ".orbax-checkpoint-tmp"  # ends the name of a checkpoint that is not whole

_OUT_OF_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_MANIFEST, _OWN_STORE = "manifest.ocdbt", "ocdbt.process_*"


def save(
    run: Path, step: int, description: Description, notes: dict[str, Any], **trees: Any
) -> None:
    """Saves pytrees of arrays and JSON notes, whole or not at all. Raises OSError if it cannot."""
    checksums = {name: checksum(tree) for name, tree in trees.items()} | {"notes": _crc(notes)}
    about = {"description": description.as_json(), "notes": notes, "checksums": checksums}
    items = {name: ocp.args.StandardSave(tree) for name, tree in trees.items()}
    (run / CHECKPOINTS).mkdir(exist_ok=True)
    try:
        with _plainly_named(run / CHECKPOINTS) as folder, _checkpointer() as checkpointer:
            checkpointer.save(
                folder / str(step), ocp.args.Composite(about=ocp.args.JsonSave(about), **items)
            )
    except (MemoryError, OSError):
        raise
    except Exception as error:  # TensorStore reports a system's error as text.
        number = next((n for n in _OUT_OF_ROOM if os.strerror(n) in str(error)), None)
        raise OSError(
            number or errno.EIO, os.strerror(number) if number else _cause(error)
        ) from error


def restore(
    run: Path, description: Description, step: int | None = None, **like: Any
) -> tuple[dict[str, Any], dict[str, Any]]:
    """A checkpoint's notes, and those of its pytrees for which an example is given.

    Without a step it is the newest.

    Raises:
        FileNotFoundError: There is no checkpoint, or a finished run lacks its last.
        ValueError: It is damaged, or belongs to another run.
    """
    steps, folders = saved.checkpoint_steps(run), run.resolve() / CHECKPOINTS
    if not steps:
        raise FileNotFoundError(f"{run / CHECKPOINTS} holds no checkpoint")
    if (result := saved.read_result(run)) and result["steps"] != steps[-1]:
        raise FileNotFoundError(f"the final checkpoint {folders / str(result['steps'])} is missing")
    folder = folders / str(steps[-1] if step is None else step)
    with _as_damage(folder):
        about = _restore(folder, about=ocp.args.JsonRestore())["about"]
        theirs, notes, checksums = about["description"], about["notes"], about.get("checksums")
    if theirs != description.as_json():
        raise ValueError(f"checkpoint {folder} was saved with other settings than {CONFIG_FILE}'s")
    # Naming a device makes the checkpoint independent of the devices that wrote it.
    here = jax.NamedSharding(jax.sharding.Mesh(jax.local_devices()[:1], "device"), jax.P())
    like = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=here), like)
    with _as_damage(folder):
        trees = _restore(folder, **{k: ocp.args.StandardRestore(x) for k, x in like.items()})
        found = {name: checksum(tree) for name, tree in trees.items()} | {"notes": _crc(notes)}
        if checksums is not None and not found.items() <= checksums.items():
            raise ValueError("its checksum is wrong")
        if not all(np.isfinite(x).all() for x in jax.tree.leaves(trees)):
            raise ValueError("it holds values that are not finite")
    return notes, trees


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


def _restore(folder: Path, **items: Any) -> dict[str, Any]:
    with _plainly_named(folder) as plain, _merged(plain) as whole, _checkpointer() as checkpointer:
        return dict(checkpointer.restore(whole, ocp.args.Composite(**items)))


@contextlib.contextmanager
def _plainly_named(folder: Path) -> Iterator[Path]:
    """The folder, or a link to it: Orbax takes a path for a pattern, and TensorStore for text."""
    folder = folder.resolve()
    if re.fullmatch(r"[\w/.-]+", str(folder), re.ASCII) and UNFINISHED not in str(folder):
        yield folder
        return
    with tempfile.TemporaryDirectory() as temporary:
        (link := Path(temporary, folder.name)).symlink_to(folder)
        yield link


@contextlib.contextmanager
def _merged(folder: Path) -> Iterator[Path]:
    """The checkpoint, or a view of it in which each item has a manifest.

    Below a path with brackets, release 0.1 left the arrays in the writing process's own store.
    """
    stores = [x for x in folder.glob(f"*/{_OWN_STORE}") if not (x.parent / _MANIFEST).exists()]
    if not stores:
        yield folder
        return
    with tempfile.TemporaryDirectory() as temporary:
        for path in [*folder.glob("*/*"), *(x for store in stores for x in store.iterdir())]:
            link = Path(temporary, path.relative_to(folder).parts[0], path.name)
            link.parent.mkdir(exist_ok=True)
            link.symlink_to(path)
        yield Path(temporary)


def _checkpointer() -> ocp.Checkpointer:
    """A checkpointer for this process alone. Orbax's default waits for all the others."""
    here = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(here, {here}, f"caps_jax_{here}")
    registry = ocp.handlers.DefaultCheckpointHandlerRegistry()
    arrays = ocp.StandardCheckpointHandler(multiprocessing_options=alone)
    notes = ocp.JsonCheckpointHandler(multiprocessing_options=alone)
    for kind in (ocp.args.StandardSave, ocp.args.StandardRestore):
        registry.add(None, kind, arrays)
    for kind in (ocp.args.JsonSave, ocp.args.JsonRestore):
        registry.add(None, kind, notes)
    options = ocp.CompositeOptions(multiprocessing_options=alone)
    handler = ocp.CompositeCheckpointHandler(composite_options=options, handler_registry=registry)
    return ocp.Checkpointer(handler, multiprocessing_options=alone)
