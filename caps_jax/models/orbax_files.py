"""Orbax, for one process by itself and for a folder of any name."""

import asyncio
import contextlib
import re
import tempfile
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore

from caps_jax.models.saved import UNFINISHED

_MANIFEST, _OWN_STORE = "manifest.ocdbt", "ocdbt.process_*"
_orbax = threading.Lock()  # It numbers its operations with one counter for the whole process.


def save(folder: Path, about: dict[str, Any], trees: dict[str, Any]) -> None:
    """Writes JSON and pytrees of arrays as a new folder, whose parent must exist."""
    items = {name: ocp.args.PyTreeSave(jax.tree.map(np.asarray, x)) for name, x in trees.items()}
    with _plainly_named(folder.parent) as parent, _checkpointer() as checkpointer:
        checkpointer.save(
            parent / folder.name, ocp.args.Composite(about=ocp.args.JsonSave(about), **items)
        )


def read_about(folder: Path) -> dict[str, Any]:
    return _restore(folder, about=ocp.args.JsonRestore())["about"]


def read_trees(folder: Path, like: dict[str, Any]) -> dict[str, Any]:
    """The pytrees for which an example is given."""
    # Naming a device makes the checkpoint independent of the devices that wrote it.
    here = jax.NamedSharding(jax.sharding.Mesh(jax.local_devices()[:1], "device"), jax.P())
    like = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=here), like)
    return _restore(folder, **{name: ocp.args.StandardRestore(x) for name, x in like.items()})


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


@contextlib.contextmanager
def _checkpointer() -> Iterator[ocp.Checkpointer]:
    """A checkpointer for this process alone. Orbax's default waits for all the others."""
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
    """Orbax's own handler silently writes nothing, in any process but the first."""

    async def serialize(
        self, values: Sequence[np.ndarray], infos: Sequence[Any], args: Any = None
    ) -> list[Any]:
        """All writes end before a failure is raised, so that none comes after the clearing up."""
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
