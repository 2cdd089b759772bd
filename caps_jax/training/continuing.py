"""A saved run's settings and data, to score it again or to train it further."""

import dataclasses
import re
from pathlib import Path

from caps_jax.data.dataset import Dataset
from caps_jax.data.earlier import Earlier
from caps_jax.data.load import is_named, load_as_run
from caps_jax.data.source import Reading
from caps_jax.models import checkpoints, kinds, saved
from caps_jax.support.errors import RunError, opening
from caps_jax.training import hosts, transfer
from caps_jax.training.config import FIELDS, Config, as_settings, model_settings
from caps_jax.training.identity import Settings, differences
from caps_jax.training.options import ARGUMENTS

_LENGTH = ("steps", "epochs")
_SPLITTING = ("image_size", "validation_size")


def settings_of(description: saved.Description) -> Settings:
    """The flags that make the same network and train it in the same way, from its seed."""
    usual = {k: x.default for k, x in FIELDS.items() if x.metadata.get("part") == "training"}
    declared = {k: x for k, x in kinds.defaults_of(description.model).items() if k in ARGUMENTS}
    training = {k: x for k, x in description.training.items() if k in FIELDS and k != "dataset"}
    settings = usual | as_settings(declared) | model_settings(description) | training
    return settings | {"init_from": None, "continue_from": None}


def data_of(path: Path, description: saved.Description) -> Settings:
    """The flags that read its data. A run of release 0.1 has only the data's name."""
    name = description.training["dataset"]
    named = {"dataset": name if is_named(name) else None}
    data = (saved.read_record(path / saved.ORIGIN_FILE, "data") or {"data": named})["data"]
    _check_keys(path / saved.ORIGIN_FILE, data, {"dataset", *Reading.settings()})
    if re.match(r"tfds:(?!\w+(/[\w.-]+)?(:[\d.*]+)?$)", data["dataset"] or ""):
        data["dataset"] = None  # TFDS downloads and runs the code of a data set with a namespace.
    return data | {"exclude": tuple(data.get("exclude", ()))}


def _check_keys(path: Path, stored: Settings, allowed: set[str]) -> None:
    if strange := stored.keys() - allowed:
        raise RunError(f"{path} is damaged: it holds the unknown key {min(strange)!r}")


def expanded(given: Settings) -> Settings:
    """The flags, with the settings of any --continue_from run in place of those not given."""
    if not given.get("continue_from"):
        return given
    if fixed := [name for name in _SPLITTING if name in given]:
        raise RunError(f"--continue_from keeps that run's images and splits: drop --{fixed[0]}")
    path, description = transfer.trusted(Config.of(given), "continue_from")
    inherited = settings_of(description) | data_of(path, description)
    if given.keys() & {*_LENGTH}:
        inherited |= {name: getattr(Config, name) for name in _LENGTH}
    if not (inherited | given)["dataset"]:
        raise RunError(f"{given['continue_from']} does not know where its data is: give --dataset")
    return inherited | given


def load(asked: Config) -> Dataset:
    """The data of the --continue_from run, with a digest of the state that it has reached."""
    path, description = transfer.trusted(asked, "continue_from")
    earlier, reading = Earlier.of(path, description), asked.reading(saved.read_edition(path))
    if not (dataset := earlier.dataset(load_as_run(asked.dataset, earlier, reading))):
        raise RunError(
            f"{asked.dataset} is not the data that {asked.continue_from} was trained on: to take "
            "only its weights, use --init_from"
        )
    with opening("continue_from"):
        digest = hosts.agreed(lambda: checkpoints.digest(path, description))
    return dataclasses.replace(dataset, init_digest=digest)


def check(config: Config, dataset: Dataset) -> None:
    """Refuses a run that is no longer than its --continue_from run, or does not fit its state."""
    path, theirs = transfer.trusted(config, "continue_from")
    ours = config.describe(dataset)
    changes = differences(dataclasses.replace(theirs, training=ours.training), ours)
    if theirs.training.get("optimizer", Config.optimizer) != config.optimizer:
        changes.append("--optimizer differs")
    if bool(theirs.training.get("average")) != bool(config.average):
        changes.append("only one of them has --average")
    if theirs.backbone and bool(theirs.training.get("finetune")) != config.finetune:
        changes.append("only one of them has --finetune")
    if changes:
        raise RunError(
            f"--continue_from needs the same network and optimiser ({'; '.join(changes)}): to "
            "take only the weights, use --init_from"
        )
    if config.total_steps(dataset) <= (step := saved.checkpoint_steps(path)[-1]):
        raise RunError(
            f"{config.continue_from} has taken {step:,} steps: give more than that in all, with "
            "--steps or --epochs"
        )
