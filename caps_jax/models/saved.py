"""Reads what a run folder says of its model. docs/runs.md has the format."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from flax import nnx

from caps_jax.extensions import names
from caps_jax.models import kinds
from caps_jax.models.network import Network
from caps_jax.models.supervised import Supervised
from caps_jax.pretrained.backbone import Backbone
from caps_jax.support.options import Options, frozen

FORMAT_VERSION = 1
# The rules by which data is read and defaults are chosen. A run keeps those that it began with.
EDITION = 2
CONFIG_FILE = "config.json"
ORIGIN_FILE = "origin.json"
RESULT_FILE = "result.json"
FAILURE_FILE = "failure.json"
PRUNED_FILE = "pruned.json"
SWEEP_FILE = "sweep.json"
RECORDS = (CONFIG_FILE, ORIGIN_FILE, RESULT_FILE, FAILURE_FILE, PRUNED_FILE)
CHECKPOINTS = "checkpoints"
BEST = "best-"  # begins the name of the checkpoint that is best on validation data
UNFINISHED = ".orbax-checkpoint-tmp"  # is in the name of a checkpoint that is not whole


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
        training: The settings that it was trained with. `build` reads "task" and "finetune".
        pixel_range: The values of black and white in images of over 8 bits, if they have a range.
        options: The keyword options of its "routing" and its "stem", if they have any.
        sources: A digest of each MODULE:NAME that it uses.
        backbone: The architecture, sizes, preprocessing and digest of a pretrained stem.
    """

    format_version: int = FORMAT_VERSION
    model: str
    arguments: dict[str, Any]
    image_shape: list[int]
    input_shape: list[int]
    class_names: list[str]
    multi_label: bool
    training: dict[str, Any]
    pixel_range: list[float] | None = None
    options: dict[str, Options] | None = None
    sources: dict[str, str] | None = None
    backbone: dict[str, Any] | None = None

    def as_json(self) -> dict[str, Any]:
        """A field that is None is left out, so that a new one changes no saved run's hash."""
        return {name: x for name, x in dataclasses.asdict(self).items() if x is not None}

    @property
    def own_code(self) -> list[str]:
        """The MODULE:NAME of each part that `build` would import."""
        parts = self.arguments | {"model": self.model}
        return [parts[role] for role in names.ROLES if names.is_own(parts.get(role))]

    def build(self, rngs: nnx.Rngs, **replaced: Any) -> Any:
        """The network, with fresh weights. It is given those of `replaced` that it takes."""
        offered: Options = {"multi_label": self.multi_label} | replaced
        takes, shape = kinds.defaults_of(self.model), tuple(self.image_shape)
        arguments = self.arguments | {name: x for name, x in offered.items() if name in takes}
        arguments = {name: frozen(x) for name, x in arguments.items()}
        options = {k: {n: frozen(x) for n, x in v.items()} for k, v in (self.options or {}).items()}
        if names.is_own(arguments.get("routing")) or "routing" in options:
            rule = kinds.rule_of(arguments["routing"])
            arguments["routing"] = rule.with_options(**options.get("routing", {}))
        if names.is_own(stem := arguments.get("stem")):
            arguments["stem"] = names.find(str(stem))(shape, rngs=rngs, **options.get("stem", {}))
        if self.backbone:
            layers = {x: arguments.get(x) for x in ("implementation", "dtype", "precision")}
            is_trained = bool(self.training.get("finetune"))
            arguments["stem"] = Backbone(self.backbone, shape, is_trained, **layers)
        sizes: list[Any] = [shape, len(self.class_names)]
        kind: Any = kinds.class_of(self.model, self.training.get("task"))
        sizes = sizes if issubclass(kind, Supervised) else sizes[:1]
        network = kinds.maker_of(self.model)(*sizes, **arguments, rngs=rngs)
        if not isinstance(network, Network):
            network = kind(network, *sizes, multi_label=self.multi_label, rngs=rngs)
        if self.own_code and (implementation := replaced.get("implementation")):
            network.set_attributes(
                _is_ours, implementation=implementation, raise_if_not_found=False
            )
        return network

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
        known = version == FORMAT_VERSION and fields["model"] in kinds.NETWORKS
        if known or (version == FORMAT_VERSION and names.is_own(fields["model"])):
            return Description(**fields)
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged, or is not a caps_jax run's ({error!r})") from error
    if version == FORMAT_VERSION:
        raise ValueError(f"{path} names a model that this caps_jax lacks: upgrade it")
    raise ValueError(
        f"{path} has format version {version}, and this caps_jax reads {FORMAT_VERSION}: upgrade it"
    )


def read_result(run: Path) -> dict[str, Any] | None:
    """The contents of result.json, or None if the run has yet to be scored."""
    return read_record(run / RESULT_FILE, "steps")


def read_edition(run: Path) -> int:
    """The first edition did not say so."""
    return (read_record(run / ORIGIN_FILE, "edition") or {"edition": 1})["edition"]


def read_record(path: Path, key: str) -> dict[str, Any] | None:
    """A JSON object that has this key. A damaged file counts as a missing one."""
    try:
        record = json.loads(path.read_bytes()) if path.is_file() else None
    except (FileNotFoundError, ValueError):
        return None
    return record if isinstance(record, dict) and key in record else None


def checkpoint_steps(run: Path) -> list[int]:
    """The steps of the whole checkpoints, in order. Orbax renames one to its step once it is."""
    return sorted(int(x.name) for x in (run / CHECKPOINTS).glob("*") if x.name.isdecimal())


def _is_ours(_: Any, module: Any) -> bool:
    """Whether a module within a user's own is one of this package's layers."""
    return type(module).__module__.startswith("caps_jax.")
