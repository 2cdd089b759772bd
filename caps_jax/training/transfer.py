"""Starts a run from another's weights. What belongs to a class goes to the class of its name."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from caps_jax.data.earlier import Earlier
from caps_jax.extensions.names import ROLES
from caps_jax.models import saved, trained
from caps_jax.storage import places
from caps_jax.support.errors import RunError, opening, some_of
from caps_jax.training.config import Config, model_settings


class Start(NamedTuple):
    """A run to start from, and a digest of its weights."""

    run: Earlier
    digest: str


def start_of(asked: Config) -> Start:
    weights = nnx.state(_load(asked), nnx.Not(nnx.RngState))
    digest = hashlib.sha256(b"".join(np.asarray(x).tobytes() for x in jax.tree.leaves(weights)))
    return Start(Earlier.of(*trusted(asked)), digest.hexdigest()[:16])


def settings_of(asked: Config) -> dict[str, Any]:
    """The flags that make the same network."""
    return model_settings(trusted(asked)[1])


def take_weights(
    asked: Config, ours: nnx.State, class_names: Sequence[str]
) -> tuple[nnx.State, str]:
    """`ours` with the run's weights and statistics wherever they fit, and a line that says so."""
    run, model = asked.init_from, _load(asked)
    theirs, axes = dict(nnx.to_flat_state(nnx.state(model.network))), model.network.class_axes()
    taken, fresh = {}, []
    for path, variable in nnx.to_flat_state(ours):
        value = None
        if path in theirs:
            old, new = np.asarray(theirs[path][...]), np.asarray(variable[...])
            if path in axes:
                value = _by_class(old, model.class_names, new, class_names, axes[path])
            elif old.shape == new.shape:
                value = old
        taken[path] = variable if value is None else variable.replace(value)
        fresh += [".".join(map(str, path))] * (value is None)
    if len(fresh) == len(taken):
        raise RunError(f"--init_from: none of the weights of {run} fits this network")
    known = sum(name in model.class_names for name in class_names)
    line = f"Weights from {run}, which knows {known} of the {len(class_names)} classes"
    return nnx.from_flat_state(taken), line + (f". Fresh: {some_of(fresh)}" if fresh else "")


def trusted(asked: Config, flag: str = "init_from") -> tuple[Path, saved.Description]:
    """The run that a flag names. Code that the flags themselves name needs no further trust."""
    with opening(flag):
        description = saved.read_description(run := places.readable(getattr(asked, flag)))
        named = {*description.own_code} <= {getattr(asked, role) for role in ROLES}
        trained.check_trust(run, description, asked.trust_code or named)
    return run, description


def _load(asked: Config) -> trained.TrainedModel:
    run, _ = trusted(asked)
    with opening("init_from"):
        return trained.load_with(run, trust_code=True)


def _by_class(
    old: np.ndarray, old_names: Sequence[str], new: np.ndarray, new_names: Sequence[str], axis: int
) -> np.ndarray | None:
    if old.ndim != new.ndim or new.shape[axis] % len(new_names):  # a weight of another network
        return None
    known = dict(zip(old_names, np.split(old, len(old_names), axis), strict=True))
    fresh = np.split(new, len(new_names), axis)
    if known[old_names[0]].shape != fresh[0].shape:
        return None
    return np.concatenate([known.get(n, x) for n, x in zip(new_names, fresh, strict=True)], axis)
