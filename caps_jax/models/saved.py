"""Reads and writes the parts of a run folder that hold a model. docs/runs.md has the format."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp
from flax import nnx

from caps_jax.models.kinds import NETWORKS, defaults_of

FORMAT_VERSION = 1
CONFIG_FILE = "config.json"
RESULT_FILE = "result.json"
CHECKPOINTS = "checkpoints"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Description:
    """The contents of config.json.

    Attributes:
        model: The kind of network.
        arguments: Its keyword arguments, as JSON holds them.
        image_shape: Height, width and channels of its input.
        input_shape: What images are resized to. The network sees the middle of that.
        class_names: In the order of its outputs.
        multi_label: Whether an image may have any number of classes.
        training: The settings that it was trained with. The library does not read them.
    """

    format_version: int = FORMAT_VERSION
    model: str
    arguments: dict[str, Any]
    image_shape: list[int]
    input_shape: list[int]
    class_names: list[str]
    multi_label: bool
    training: dict[str, Any]

    def build(self, rngs: nnx.Rngs, **options: Any) -> Any:
        """The network, with fresh weights. It is given those of the options that it takes."""
        offered = {"num_classes": len(self.class_names), "multi_label": self.multi_label} | options
        taken = {name: offered[name] for name in offered.keys() & defaults_of(self.model).keys()}
        return NETWORKS[self.model](self.image_shape, **self.arguments | taken, rngs=rngs)

    @property
    def iterates(self) -> bool:
        """Whether the network's routing has a number of iterations to choose."""
        return "routing_iters" in self.arguments


def read_description(run: Path) -> Description:
    """Raises FileNotFoundError without a config.json, and ValueError if it is not a run's."""
    path = run / CONFIG_FILE
    if not path.is_file():
        raise FileNotFoundError(f"{run} is not a run folder: it has no {CONFIG_FILE}")
    try:
        fields = json.loads(path.read_bytes())
        version = fields["format_version"]
        if version == FORMAT_VERSION and fields["model"] in NETWORKS:
            return Description(**fields)
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged, or is not a caps_jax run's ({error!r})") from error
    if version == FORMAT_VERSION:
        raise ValueError(f"{path} names a model that this caps_jax lacks: upgrade it")
    raise ValueError(
        f"{path} has format version {version}, and this caps_jax reads {FORMAT_VERSION}: upgrade it"
    )


def read_result(run: Path) -> dict[str, Any] | None:
    """The contents of result.json, or None if the run has not finished."""
    path = run / RESULT_FILE
    try:
        return json.loads(path.read_bytes()) if path.exists() else None
    except ValueError as error:
        raise ValueError(f"{path} is damaged: remove it to score the run again") from error


def checkpoint_steps(run: Path) -> list[int]:
    """The steps of the whole checkpoints, in order. Orbax renames one to its step once it is."""
    names = (path.name for path in (run / CHECKPOINTS).glob("*"))
    return sorted(int(name) for name in names if name.isdecimal())


def save_checkpoint(
    run: Path, step: int, description: Description, notes: dict[str, Any], **trees: Any
) -> None:
    """Saves pytrees of arrays and JSON notes, whole or not at all."""
    items = {name: ocp.args.StandardSave(tree) for name, tree in trees.items()}
    about = ocp.args.JsonSave({"description": dataclasses.asdict(description), "notes": notes})
    with _checkpointer() as checkpointer:
        checkpointer.save(_folder(run, step), ocp.args.Composite(about=about, **items))


def restore_checkpoint(
    run: Path, description: Description, step: int | None = None, **like: Any
) -> tuple[dict[str, Any], dict[str, Any]]:
    """A checkpoint's notes, and those of its pytrees for which an example is given.

    Without a step it is the newest.

    Raises:
        FileNotFoundError: There is no checkpoint, or a finished run lacks its last.
        ValueError: It is damaged, or belongs to another run.
    """
    steps = checkpoint_steps(run)
    if not steps:
        raise FileNotFoundError(f"{run / CHECKPOINTS} holds no checkpoint")
    if (result := read_result(run)) and result["steps"] != steps[-1]:
        raise FileNotFoundError(f"the final checkpoint {_folder(run, result['steps'])} is missing")
    folder = _folder(run, steps[-1] if step is None else step)
    about = _restore(folder, about=ocp.args.JsonRestore())["about"]
    if about["description"] != dataclasses.asdict(description):
        raise ValueError(f"checkpoint {folder} was saved with other settings than {CONFIG_FILE}'s")
    # Naming a device makes the checkpoint independent of the devices that wrote it.
    here = jax.NamedSharding(jax.sharding.Mesh(jax.local_devices()[:1], "device"), jax.P())
    like = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=here), like)
    items = {name: ocp.args.StandardRestore(tree) for name, tree in like.items()}
    return about["notes"], _restore(folder, **items)


def _restore(folder: Path, **items: Any) -> dict[str, Any]:
    try:
        with _checkpointer() as checkpointer:
            return dict(checkpointer.restore(folder, ocp.args.Composite(**items)))
    except Exception as error:  # Orbax and TensorStore raise many types, some of them bare.
        cause = " ".join(str(error).split())[:200]
        raise ValueError(f"checkpoint {folder} is damaged or incomplete: {cause}") from error


def _checkpointer() -> ocp.Checkpointer:
    """For this process by itself. By default, Orbax waits for all others to do the same."""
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


def _folder(run: Path, step: int) -> Path:
    return run.resolve() / CHECKPOINTS / str(step)
