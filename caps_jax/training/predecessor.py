"""Starts a run from an earlier one, which --init_from or --continue_from names.

--init_from takes only the earlier run's network and weights. --continue_from takes all of it.
"""

import dataclasses
import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from flax import nnx

from caps_jax.config.settings import Config
from caps_jax.data.splits.record import SplitRecord
from caps_jax.runs import checkpoints, records
from caps_jax.runs.checkpoints import Checkpoint
from caps_jax.runs.description import Description, differences
from caps_jax.runs.directories import BUILTIN
from caps_jax.runs.matching import changed_names
from caps_jax.runs.saved import SavedRun
from caps_jax.support.console import say
from caps_jax.support.errors import RunError, opening, some_of
from caps_jax.support.settings import Settings, values_of
from caps_jax.training.program import Program
from caps_jax.training.step import State, to_trees

# The settings that change only how long a run is, or where it starts.
_LENGTH = ("steps", "epochs", "patience", "keep_best", "init_from", "continue_from")


class Predecessor(NamedTuple):
    """What planning needs to know of the earlier run.

    Attributes:
        settings: Those of its settings that the new run inherits.
        digest: A hash of the weights or the checkpoint that the new run takes.
        step: The step that the new run starts at.
    """

    run: SavedRun
    splits: SplitRecord
    settings: Settings
    digest: str
    step: int


def open_predecessor(flags: Settings) -> Predecessor:
    """Opens the earlier run that the flags name."""
    address = flags.get("continue_from")
    if address:
        if address.startswith(BUILTIN):
            raise RunError(f"{address} comes without its optimiser's state: use --init_from")
        with opening("continue_from"):
            run = SavedRun.open(address)
            settings, digest = run.settings(flags), checkpoints.digest(run.path)
        for name in ("fold", "folds", "image_size", "keep_copies", "validation_size"):
            if name in flags and flags[name] != settings[name]:
                raise RunError(f"--continue_from keeps that run's images and splits: drop --{name}")
        step = records.checkpoint_steps(run.path)[-1]
        return Predecessor(run, run.split_record(), settings | {"init_from": None}, digest, step)
    with opening("init_from"):
        run = SavedRun.open(flags["init_from"])
        weights = jax.tree.leaves(nnx.state(run.load_network(flags), nnx.Not(nnx.RngState)))
    digest = hashlib.sha256(b"".join(np.asarray(x).tobytes() for x in weights)).hexdigest()
    settings = run.description.network.settings()
    settings |= {name: run.description.training[name] for name in ("crop", "scale_input")}
    settings["input"] = run.description.data["input"]
    return Predecessor(run, run.split_record(), settings, digest[:16], step=0)


def check_continuation(earlier: Predecessor, description: Description, total_steps: int) -> None:
    """Refuses a run that is no longer than its --continue_from run, or cannot use its state."""
    saved = earlier.run.description
    old, new = saved.training, description.training
    # The training may differ, but for the settings that shape the optimiser's state.
    free = ["training", "training_options", "init_digest", "mask_digest"]
    alike = dataclasses.replace(saved, **values_of(description, free))
    changes = list(differences(alike, description, with_code=False).values())
    fixed = [*saved.network.sources, old["optimizer"]]
    edited = [name for name in changed_names(saved, description) if name in fixed]
    changes += [f"the source of {name} has changed" for name in edited]
    if old["optimizer"] != new["optimizer"]:
        changes.append("--optimizer differs")
    if bool(old["average"]) != bool(new["average"]):
        changes.append("only one of them has --average")
    if saved.network.backbone and old["finetune"] != new["finetune"]:
        changes.append("only one of them has --finetune")
    if changes:
        raise RunError(
            f"--continue_from needs the same network and optimiser ({'; '.join(changes)}): to "
            "take only the weights, use --init_from"
        )
    if total_steps <= earlier.step:
        raise RunError(
            f"{earlier.run} has taken {earlier.step:,} steps: give more than that in all, with "
            "--steps or --epochs"
        )


def first_checkpoint(config: Config, program: Program) -> Checkpoint:
    """Returns the checkpoint that a new run starts from."""
    if config.continue_from:
        with opening("continue_from"):
            run = SavedRun.open(config.continue_from)
        checkpoint = checkpoints.restore_newest(run.path, to_trees(program.shapes))
        best = checkpoint.best if config.keeps_best else None
        changed = {k for k, x in run.description.training.items() if x != getattr(config, k)}
        if best and changed - {*_LENGTH}:  # Other settings have not yet had their chance.
            best = best._replace(misses=0)
        if best and config.patience and best.misses >= config.patience:
            say(f"{run} has run out of patience, so no step is taken: give a larger --patience")
        return checkpoint._replace(best=best)
    state = program.initial_state(config)
    if config.init_from:
        state = _with_earlier_weights(state, config, program.dataset.class_names)
    return Checkpoint(to_trees(state))


def _with_earlier_weights(state: State, config: Config, class_names: Sequence[str]) -> State:
    """Takes each array of the --init_from run that fits, and tells the user which did not."""
    with opening("init_from"):
        run = SavedRun.open(str(config.init_from))
        network = run.load_network(vars(config))
    earlier_names, class_axes = run.description.network.class_names, network.class_axes()
    earlier = dict(nnx.to_flat_state(nnx.state(network)))
    variables, fresh = {}, []
    for path, variable in nnx.to_flat_state(nnx.merge_state(state.params, state.variables)):
        value = None
        if path in earlier:
            old, new = np.asarray(earlier[path][...]), np.asarray(variable[...])
            if path in class_axes:
                value = _match_classes(old, earlier_names, new, class_names, class_axes[path])
            elif old.shape == new.shape:
                value = old
        if value is None:
            fresh.append(".".join(map(str, path)))
        variables[path] = variable if value is None else variable.replace(value)
    if len(fresh) == len(variables):
        raise RunError(f"--init_from: none of the weights of {run} fits this network")
    known = sum(name in earlier_names for name in class_names)
    line = f"Weights from {run}, which knows {known} of the {len(class_names)} classes"
    say(line + (f". Fresh: {some_of(fresh)}" if fresh else ""))
    params, others = nnx.split_state(nnx.from_flat_state(variables), nnx.Param, ...)
    return state._replace(params=params, variables=others)


def _match_classes(
    old: np.ndarray, old_names: Sequence[str], new: np.ndarray, new_names: Sequence[str], axis: int
) -> np.ndarray | None:
    """Gives each class of `new` the slice of its namesake in `old`. Returns None if none fits."""
    if old.ndim != new.ndim or new.shape[axis] % len(new_names):
        return None
    known = dict(zip(old_names, np.split(old, len(old_names), axis), strict=True))
    fresh = np.split(new, len(new_names), axis)
    if known[old_names[0]].shape != fresh[0].shape:
        return None
    return np.concatenate([known.get(n, x) for n, x in zip(new_names, fresh, strict=True)], axis)
