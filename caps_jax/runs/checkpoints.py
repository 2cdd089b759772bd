"""Writes and reads a run's checkpoints, and checks that each is complete and is this run's.

A checkpoint holds pytrees of arrays, JSON notes, their checksums, and a copy of config.json. Orbax
is called so that one process saves by itself, and so that a folder may have any name.
"""

import asyncio
import contextlib
import errno
import json
import os
import re
import tempfile
import threading
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore

from caps_jax.runs import migration, records
from caps_jax.runs.records import BEST_PREFIX, CHECKPOINTS, UNFINISHED_CHECKPOINT
from caps_jax.support.errors import RunError, some_of

_OUT_OF_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_orbax = threading.Lock()  # Orbax numbers its operations with one counter for the whole process.


class Best(NamedTuple):
    """A run's best validation so far.

    Attributes:
        step, scores: When it was, and what it gave.
        model: The weights and batch statistics at that step.
        misses: The validations since then, none of which was better.
    """

    step: int
    scores: dict[str, float]
    model: Any
    misses: int = 0


class Checkpoint(NamedTuple):
    """All that a run resumes from.

    Attributes:
        trees: The "model", and the "optimizer" with the "step".
        seconds: The time that the training steps have taken.
        best: The best validation, if the run keeps that.
    """

    trees: dict[str, Any]
    seconds: float = 0.0
    best: Best | None = None

    @property
    def step(self) -> int:
        return int(self.trees["optimizer"]["step"])


def save(run: Path, name: int | str, notes: dict[str, Any], **trees: Any) -> None:
    """Saves a checkpoint whole or not at all. Raises OSError if it cannot be written."""
    checksums = {item: checksum(tree) for item, tree in trees.items()} | {"notes": _crc(notes)}
    about = {
        "description": _stored_config(run),
        "notes": notes,
        "checksums": checksums,
        "format_version": records.FORMAT_VERSION,  # A run may be resumed in a later one.
    }
    trees = jax.tree.map(lambda x: _not_empty(np.asarray(x)), trees)
    items = {item: ocp.args.PyTreeSave(tree) for item, tree in trees.items()}
    contents = ocp.args.Composite(about=ocp.args.JsonSave(about), **items)
    (run / CHECKPOINTS).mkdir(exist_ok=True)
    try:
        with _plainly_named(run / CHECKPOINTS) as parent, _checkpointer() as checkpointer:
            checkpointer.save(parent / str(name), contents)
    except (MemoryError, OSError):
        raise
    except Exception as error:  # TensorStore reports a system's error only as text.
        number = next((n for n in _OUT_OF_SPACE if os.strerror(n) in str(error)), None)
        cause = os.strerror(number) if number else _cause(error)
        raise OSError(number or errno.EIO, cause) from error


def choose(run: Path, which: int | str | None = None) -> str:
    """Returns the folder name of the "best" checkpoint, the "last" one, or that of a step.

    By default it is the one that the run is tested on: the best if it keeps that, or else the last.
    """
    best, steps = restore(run)[0].get("best"), records.checkpoint_steps(run)
    names = {str(step): str(step) for step in steps} | {"last": str(steps[-1])}
    if best:
        names |= dict.fromkeys(("best", str(best["step"])), f"{BEST_PREFIX}{int(best['step'])}")
    if which is None:
        return names["best" if best else "last"]
    if str(which) not in names:
        cure = ". Only a run with --keep_best has one" if which == "best" else ""
        raise RunError(f"{run} has no checkpoint {which}. It has {some_of([*names], 10)}{cure}")
    return names[str(which)]


def restore(
    run: Path, name: int | str | None = None, **like: Any
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns a checkpoint's notes and, on the host, each pytree for which `like` has an example.

    By default the newest checkpoint is read.

    Raises:
        FileNotFoundError: There is no checkpoint, or a finished run lacks its last one.
        RunError: The checkpoint is damaged, or belongs to another run.
    """
    folder, about = _read_about(run, name)
    if not like:
        return about["notes"], {}
    with _reporting_damage(folder):
        stored = like if "format_version" in about else migration.with_earlier_names(like)
        leaves = jax.tree.leaves(jax.device_get(_restore_trees(folder, stored)))
        trees = jax.tree.unflatten(jax.tree.structure(like), leaves)
        found = {item: checksum(tree) for item, tree in trees.items()}
        found["notes"] = _crc(about["notes"])
        if about.get("checksums"):
            if not found.items() <= about["checksums"].items():
                raise ValueError("its checksum is wrong")
        elif not all(np.isfinite(x).all() for x in jax.tree.leaves(trees)):
            raise ValueError("it holds values that are not finite")
    return about["notes"], trees


def restore_newest(run: Path, like: dict[str, Any]) -> Checkpoint:
    """Returns the newest checkpoint with its best model. `like` has examples of its `trees`."""
    try:
        notes, trees = restore(run, **like)
        best = None
        if noted := notes.get("best"):
            _, kept = restore(run, f"{BEST_PREFIX}{int(noted['step'])}", model=like["model"])
            best = Best(**noted, model=kept["model"])
    except (FileNotFoundError, ValueError) as error:
        raise RunError(f"cannot open the run: {error}") from error
    return Checkpoint(trees, notes["training_seconds"], best)


def digest(run: Path) -> str:
    """Returns a hash of the newest checkpoint, from its checksums. No array is read."""
    folder, about = _read_about(run)
    checksums = about.get("checksums", {}) | {"notes": None}  # The notes hold times.
    text = json.dumps([about["description"], int(folder.name), checksums], sort_keys=True)
    return records.digest(text)


def checksum(tree: Any) -> int:
    """Returns the CRC-32 of a pytree's arrays."""
    crc = 0
    for leaf in jax.tree.leaves(tree):
        crc = zlib.crc32(np.asarray(leaf).tobytes(), crc)
    return crc


def _read_about(run: Path, name: int | str | None = None) -> tuple[Path, dict[str, Any]]:
    """Returns a checkpoint's folder, and all that it holds besides its arrays."""
    steps, folders = records.checkpoint_steps(run), run.resolve() / CHECKPOINTS
    if not steps:
        raise FileNotFoundError(
            f"{run / CHECKPOINTS} holds no checkpoint. To train again, remove {run}"
        )
    result = records.read_record(run / records.RESULT)
    if result and result["steps"] != steps[-1]:
        raise FileNotFoundError(f"the final checkpoint {folders / str(result['steps'])} is missing")
    folder = folders / str(steps[-1] if name is None else name)
    with _reporting_damage(folder):
        about = _restore_items(folder, about=ocp.args.JsonRestore())["about"]
        config, _ = about["description"], about["notes"]  # To lack either is damage.
    if config != _stored_config(run):
        raise RunError(f"checkpoint {folder} was saved with other settings than {records.CONFIG}'s")
    return folder, about


def _stored_config(run: Path) -> dict[str, Any]:
    return json.loads((run / records.CONFIG).read_bytes())


def _crc(notes: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(notes, sort_keys=True).encode())


@contextlib.contextmanager
def _reporting_damage(folder: Path) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # Orbax and TensorStore raise many types, some of them bare.
        raise RunError(f"checkpoint {folder} is damaged or incomplete: {_cause(error)}") from error


def _cause(error: Exception) -> str:
    return " ".join(str(error).split())[:200]


def _restore_trees(folder: Path, like: dict[str, Any]) -> dict[str, Any]:
    """Returns each pytree for which `like` has an example."""
    # Naming a device makes the checkpoint independent of the devices that wrote it.
    here = jax.NamedSharding(jax.sharding.Mesh(jax.local_devices()[:1], "device"), jax.P())

    def as_stored(x: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(_not_empty(x).shape, x.dtype, sharding=here)

    items = {name: ocp.args.StandardRestore(jax.tree.map(as_stored, x)) for name, x in like.items()}
    trees = _restore_items(folder, **items)
    return jax.tree.map(lambda x, y: y if x.size else np.zeros(x.shape, x.dtype), like, trees)


def _not_empty(array: Any) -> Any:
    """TensorStore cannot hold an empty array, so a zero stands in for one."""
    return array if array.size else np.zeros((), array.dtype)


def _restore_items(folder: Path, **items: Any) -> dict[str, Any]:
    with (
        _plainly_named(folder) as plain,
        migration.upgraded_checkpoint(plain) as whole,
        _checkpointer() as checkpointer,
    ):
        return dict(checkpointer.restore(whole, ocp.args.Composite(**items)))


@contextlib.contextmanager
def _plainly_named(folder: Path) -> Iterator[Path]:
    """Yields the folder, or a link to it if Orbax would take its path for a glob pattern."""
    folder = folder.resolve()
    path = str(folder)
    if re.fullmatch(r"[\w/.-]+", path, re.ASCII) and UNFINISHED_CHECKPOINT not in path:
        yield folder
        return
    with tempfile.TemporaryDirectory() as temporary:
        link = Path(temporary, folder.name)
        link.symlink_to(folder)
        yield link


@contextlib.contextmanager
def _checkpointer() -> Iterator[ocp.Checkpointer]:
    """Yields a checkpointer for this process alone. Orbax's default waits for all processes."""
    here = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(here, {here}, f"caps_jax_{here}")
    registry = ocp.handlers.DefaultCheckpointHandlerRegistry()
    arrays = ocp.StandardCheckpointHandler(multiprocessing_options=alone)
    notes = ocp.JsonCheckpointHandler(multiprocessing_options=alone)
    types = ocp.type_handlers.create_type_handler_registry(
        (np.ndarray, _FromAnyProcess()), (jax.Array, ocp.type_handlers.ArrayHandler())
    )
    saver = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone, type_handler_registry=types)
    registry.add(None, ocp.args.PyTreeSave, saver)
    registry.add(None, ocp.args.StandardRestore, arrays)
    for kind in (ocp.args.JsonSave, ocp.args.JsonRestore):
        registry.add(None, kind, notes)
    # A folder that is made in the background is announced under a key that all processes share.
    at_once = ocp.AsyncOptions(create_directories_asynchronously=False)
    options = ocp.CompositeOptions(multiprocessing_options=alone, async_options=at_once)
    handler = ocp.CompositeCheckpointHandler(composite_options=options, handler_registry=registry)
    with _orbax, ocp.Checkpointer(handler, multiprocessing_options=alone) as checkpointer:
        yield checkpointer


class _FromAnyProcess(ocp.type_handlers.NumpyHandler):
    """Writes NumPy arrays in any process. Orbax's handler silently does so only in process 0."""

    async def serialize(
        self, values: Sequence[np.ndarray], infos: Sequence[Any], args: Any = None
    ) -> list[Any]:
        """Waits for all writes before it reports a failure, so that none follows the clean-up."""
        outcomes = await asyncio.gather(*map(_write, values, infos), return_exceptions=True)
        done: Future[None] = Future()
        if failure := next(filter(None, outcomes), None):
            done.set_exception(failure)
        else:
            done.set_result(None)
        return [done]


async def _write(value: np.ndarray, info: Any) -> None:
    await info.await_path_creation()
    spec = ocp.type_handlers.get_json_tspec_write(
        info, True, value.shape, value.shape, value.dtype, process_index=0
    )
    array = await tensorstore.open(
        spec, dtype=value.dtype, create=True, open=True, context=info.ts_context
    )
    await array.write(value, can_reference_source_data_indefinitely=True)
