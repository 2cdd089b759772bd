"""config.json, which holds every resolved setting of a run, and the run's identity.

The identity is the part of a description that a result depends on. It names the run's folder.
"""

import dataclasses
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

from caps_jax.config import parts
from caps_jax.config.networks import NetworkSpec, network_spec
from caps_jax.config.recipes import MODELS
from caps_jax.config.settings import DATA, FIELDS, LOGGING, SELECTION, TRAINING, Config
from caps_jax.config.user_code import NETWORK_ROLES, TRAINING_ROLES, is_user_code
from caps_jax.data.dataset import Dataset
from caps_jax.data.decoding.images import Decoding
from caps_jax.data.decoding.scale import Scale
from caps_jax.data.kind import Kind
from caps_jax.models.backbones.hub import is_pretrained
from caps_jax.models.classifier import STEMS
from caps_jax.runs import migration, records
from caps_jax.support.errors import Damaged, RunError
from caps_jax.support.settings import Options, Settings, frozen, names_of, values_of
from caps_jax.tasks.registry import TASKS

Condition = Callable[[Settings], object]

# For each setting that others can leave without effect, the condition under which it has one.
_USED_IF: dict[str, Condition] = {
    "epochs": lambda x: not x["steps"],
    **dict.fromkeys(("m_plus", "m_minus", "down_weight"), lambda x: x["loss"] == "margin"),
    **dict.fromkeys(("spread_start", "spread_end"), lambda x: x["loss"] == "spread"),
    "adam_b1": lambda x: not is_user_code(x["optimizer"]),
    "adam_b2": lambda x: x["optimizer"] != "sgd" and not is_user_code(x["optimizer"]),
    "augment": lambda x: is_user_code(x["augment"]),
    "keep_best": lambda x: not x["patience"],
    "finetune": lambda x: is_pretrained(x.get("stem")),
    "finetune_rate": lambda x: is_pretrained(x.get("stem")) and x["finetune"],
    "fill": lambda x: x["max_shift"] or x["max_turn"] or x["max_stretch"] or x["elastic"],
}
# The same for the built-in models alone, since a user's model may do anything with a setting.
_USED_BY_BUILT_IN_IF: dict[str, Condition] = {
    "eval_routing_iters": lambda x: "routing_iters" in x,
    "conv_gain": lambda x: x.get("stem") == "paper",
    "conv_features": lambda x: x.get("stem") in (None, *STEMS),
    "decoder_hidden": lambda x: x.get("decoder") == "dense",
    "reconstruction_weight": lambda x: x.get("decoder"),
    "stop_gradient": lambda x: x.get("routing") != "uniform" and x.get("routing_iters") != 1,
    "pooling": lambda x: x.get("share_weights"),
}
_DIGESTS_IN_WORDS = {
    "data_digest": "the images, labels or splits differ",
    "mask_digest": "the masks differ",
    "backbone": "the pretrained stems differ",
    "program": "your code no longer computes what it did, or draws numbers without a seed",
    "init_digest": "the weights that it starts from differ",
}


@dataclasses.dataclass(frozen=True)
class OwnCode:
    """What tells a run with a user's code from another, beside the `sources` of each name.

    Attributes:
        files: A digest of each of the user's files, by its path.
        program: A digest of the traced steps, which hold all that the code does.
        tracer: A digest of the versions and the device. Programs compare only if these are equal.
        network: A digest of the traced network alone, which needs no data, if it is the user's.
    """

    files: dict[str, str]
    program: str
    tracer: str
    network: str | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Description:
    """The contents of config.json, with the fields of `network` and `decoding` at the top.

    Attributes:
        network: What builds the network.
        input_shape: What images are resized to, of which the network sees the middle. Or the shape
            of a tile, or of a padded series.
        decoding: How files and arrays become examples.
        label_values: The number that stood for each class in the labels. None if that is unknown.
        data: The settings of the data. Its "dataset" is the data's name, and not its path.
        data_digest: A hash of the images, the labels and the splits.
        mask_digest: A hash of the masks at their own size, if the run resizes any.
        init_digest: A hash of what --init_from or --continue_from gave, if either was used.
        training, logging: The settings of those topics.
        training_options, training_sources: As `options` and `sources` of the network, for a user's
            own loss, optimiser and augmentation.
        own_code: None if the run has no code of the user's, or is of a format before 3.
    """

    network: NetworkSpec
    input_shape: tuple[int, ...]
    decoding: Decoding
    label_values: dict[str, int] | None
    data: Settings
    data_digest: str
    mask_digest: str | None
    init_digest: str | None
    training: Settings
    logging: Settings
    training_options: dict[str, Options]
    training_sources: dict[str, str] = dataclasses.field(default_factory=dict)
    own_code: OwnCode | None = None

    @classmethod
    def of(cls, config: Config, dataset: Dataset, init_digest: str | None = None) -> Self:
        """Describes the run with these resolved settings, but for the digests of a user's code."""
        is_resized = dataset.kind in (Kind.PICTURE, Kind.DEEP_IMAGE)
        side = max(dataset.image_shape[:2]) if is_resized else None
        resolved = {"dataset": dataset.name, "image_size": side}
        own = parts.training_parts(config)
        return cls(
            network=network_spec(config, dataset),
            input_shape=dataset.image_shape,
            decoding=dataset.decoding,
            label_values=dataset.label_values,
            data=values_of(config, DATA) | resolved,
            data_digest=dataset.digest,
            mask_digest=dataset.mask_digest,
            init_digest=init_digest,
            training=values_of(config, TRAINING),
            logging=values_of(config, LOGGING),
            training_options={role: parts.option_values(config, role) for role in own},
        )

    @property
    def options(self) -> dict[str, Options]:
        """The options of each part, by its role."""
        return self.network.options | self.training_options

    @property
    def scale(self) -> Scale:
        """What later examples are checked against."""
        return self.network.input_scale or Scale.assumed(self.decoding.kind)

    @property
    def sources(self) -> dict[str, str]:
        """A digest of each MODULE:NAME that the run uses."""
        return self.network.sources | self.training_sources

    def with_code(self, sources: dict[str, str], own_code: OwnCode | None) -> Self:
        """Returns the description with the digests of its own names among `sources`."""
        in_training = [self.training[role] for role in self.training_options]
        network_sources = {name: sources[name] for name in self.network.user_code.values()}
        return dataclasses.replace(
            self,
            network=dataclasses.replace(self.network, sources=network_sources),
            training_sources={name: sources[name] for name in in_training},
            own_code=own_code,
        )

    def to_json(self) -> dict[str, Any]:
        fields = dataclasses.asdict(self)
        top = fields.pop("network") | fields.pop("decoding")._asdict()
        top["input_scale"] = top["input_scale"] and top["input_scale"]._asdict()
        return {"format_version": records.FORMAT_VERSION} | top | fields

    def settings(self) -> Settings:
        """Returns the run's settings, but for where its data is."""
        data = {name: x for name, x in self.data.items() if name != "dataset"}
        network = self.network
        options = parts.settings_of_options([network.arguments, *self.options.values()])
        chosen = {"model": network.model, "task": network.task}
        return data | options | chosen | self.training | self.logging


def read_description(run: Path) -> Description:
    """Reads and checks a run's config.json. It imports none of the code that the file names.

    Raises:
        FileNotFoundError: The folder has no config.json.
        RunError: The file is damaged, or is from a newer release.
    """
    path = run / records.CONFIG
    if not path.is_file():
        raise FileNotFoundError(f"{run} is not a run folder: it has no {records.CONFIG}")
    try:
        fields = migration.upgrade_config(json.loads(path.read_bytes()), run)
        if (version := fields.pop("format_version")) != records.FORMAT_VERSION:
            problem = f"has format version {version}, and this caps_jax reads up to "
            problem += str(records.FORMAT_VERSION)
        elif fields["model"] not in MODELS and not is_user_code(fields["model"]):
            problem = "names a model that this caps_jax lacks"
        else:
            return _parse(fields)
    except Damaged:
        raise
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        cure = "restore it from a copy, or remove its folder"
        raise Damaged(path, cure, f"{error!r}; or it is not a caps_jax run's") from error
    raise RunError(f"{path} {problem}: upgrade it")


def check_keys(stored: Settings, allowed: set[str]) -> None:
    """Refuses a key that its section is not meant to hold, since a key may become a setting."""
    if unknown := stored.keys() - allowed:
        raise ValueError(f"the key {min(unknown)} is out of place")


def _parse(fields: dict[str, Any]) -> Description:
    fields = _with_tuples(fields)
    fields["input_scale"] = fields["input_scale"] and Scale(**fields["input_scale"])
    fields["kind"] = Kind(fields["kind"])
    network = NetworkSpec(**{name: fields.pop(name) for name in names_of(NetworkSpec)})
    decoding = Decoding._make(map(fields.pop, Decoding._fields))
    fields["own_code"] = fields["own_code"] and OwnCode(**fields["own_code"])
    description = Description(network=network, decoding=decoding, **fields)
    for section, names in (("data", DATA), ("training", TRAINING), ("logging", LOGGING)):
        check_keys(fields[section], {*names})
        if missing := {*names} - fields[section].keys():
            raise ValueError(f"the setting {min(missing)} is missing")
    check_keys(network.options, {*NETWORK_ROLES[1:]})
    check_keys(description.training_options, {*TRAINING_ROLES})
    for role, options in (description.options | {"model": network.arguments}).items():
        check_keys(options, {*parts.SHARED_SETTINGS[role]} | (options.keys() - FIELDS.keys()))
    Config.of(description.settings())  # Each value must satisfy its setting's rule.
    return description


def _with_tuples(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _with_tuples(x) for name, x in value.items()}
    return frozen(value)


def unused_settings(description: Description) -> set[str]:
    """Returns the settings that have no effect, given the others. It imports no user's code."""
    network = description.network
    settings = network.arguments | description.training
    conditions = _USED_IF | (_USED_BY_BUILT_IN_IF if network.model in MODELS else {})
    unused = {name for name, is_used in conditions.items() if not is_used(settings)}
    return unused | TASKS[network.task].unused_settings


def identity(description: Description, with_code: bool = True) -> Settings:
    """Returns all that a run's result depends on, as JSON holds it.

    A digest stands for the data's settings and for every path, so files may be moved or renamed.
    A setting that is None is left out, so that adding one changes no run's identity.
    """
    network, training = description.network, description.training
    ignored = unused_settings(description)
    if not training["keep_best"] and not training["patience"]:
        ignored |= {*SELECTION}
    if description.init_digest:
        ignored |= {"init_from", "continue_from"}
    if network.backbone:
        ignored |= {"stem"}
    found = {k: x for k, x in (network.arguments | training).items() if k not in ignored}
    for role, options in description.options.items():
        found |= {f"the {role}'s {name}": x for name, x in options.items()}
    if with_code:
        found |= {f"the source of {name}": x for name, x in description.sources.items()}
        found["program"] = description.own_code and description.own_code.program
    found |= {
        "model": network.model,
        "backbone": network.backbone,
        "class_names": network.class_names,
        "multi_label": network.multi_label,
        "image_shape": network.image_shape,
        "input_shape": description.input_shape,
        "pixel_range": description.decoding.pixel_range,
        "training at full size": description.decoding.kind.is_tiled or None,
        "scale_input": training["scale_input"] or None,
        "scoring every class": description.data["background"] == "none",
        "data_digest": description.data_digest,
        "mask_digest": description.mask_digest,
        "init_digest": description.init_digest,
    }
    return json.loads(json.dumps({name: x for name, x in found.items() if x is not None}))


def identity_key(description: Description, with_code: bool = True) -> str:
    """Returns the identity as text, in which 1 and 1.0 are the same."""
    with_floats = json.loads(json.dumps(identity(description, with_code)), parse_int=float)
    return json.dumps(with_floats, sort_keys=True)


def folder_name(description: Description) -> str:
    """Returns NAME-HASH, from the data's name and the run's identity."""
    name = re.sub(r"\W+", "-", description.data["dataset"])[:50]
    return f"{name}-{records.digest(identity_key(description))[:12]}"


def differences(saved: Description, wanted: Description, with_code: bool = True) -> dict[str, str]:
    """Returns each part of the identity in which two runs differ, with the difference in words.

    Another model or routing brings many other defaults, so it is named alone.
    """
    old, new = identity(saved, with_code), identity(wanted, with_code)

    def in_words(name: str) -> str:
        if name in _DIGESTS_IN_WORDS:
            return _DIGESTS_IN_WORDS[name]
        if name.startswith("the source of") and name in old and name in new:
            return f"{name} has changed"
        values = ("unset" if x.get(name) is None else x[name] for x in (old, new))
        return "{} is {}, not {}".format(name, *values)

    names = [name for name in new | old if [old.get(name)] != [new.get(name)]]  # for NaN
    if len(names) > 1 and "program" in names:  # It follows from any other difference.
        names.remove("program")
    cause = next((name for name in ("model", "routing") if name in names), None)
    return {name: in_words(name) for name in names if cause in (None, name)}
