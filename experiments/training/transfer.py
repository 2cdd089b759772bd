"""Starts a run from another's weights. What belongs to a class goes to the class of its name."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from flax import nnx

import caps_jax
from caps_jax.models import saved
from experiments.errors import RunError, opening, some_of
from experiments.training.config import model_settings

# The axis that the classes divide among them, in the weights that have one.
_CLASS_AXES: dict[tuple[Any, ...], int] = {
    ("classes", "kernel"): 1,
    ("classes", "bias"): 0,
    ("decoder", "layers", 0, "kernel"): 0,
}


def settings_of(run: str) -> tuple[dict[str, Any], list[int]]:
    """The flags that make the same network, and the shape of the images that it takes."""
    with opening("init_from"):
        description = saved.read_description(Path(run).expanduser())
    return model_settings(description), description.input_shape


def take_weights(run: str, params: nnx.State, class_names: Sequence[str]) -> tuple[nnx.State, str]:
    """`params` with the run's weights wherever they fit, and a line that says where they did."""
    with opening("init_from"):
        model = caps_jax.load(Path(run).expanduser())
    theirs = dict(nnx.to_flat_state(nnx.state(model.network, nnx.Param)))
    taken, fresh = {}, []
    for path, variable in nnx.to_flat_state(params):
        value = None
        if path in theirs:
            old, new = np.asarray(theirs[path][...]), np.asarray(variable[...])
            if path in _CLASS_AXES:
                value = _by_class(old, model.class_names, new, class_names, _CLASS_AXES[path])
            elif old.shape == new.shape:
                value = old
        taken[path] = variable if value is None else variable.replace(value)
        fresh += [".".join(map(str, path))] * (value is None)
    if len(fresh) == len(taken):
        raise RunError(f"--init_from: none of the weights of {run} fits this network")
    known = sum(name in model.class_names for name in class_names)
    line = f"Weights from {run}, which knows {known} of the {len(class_names)} classes"
    return nnx.from_flat_state(taken), line + (f". Fresh: {some_of(fresh)}" if fresh else "")


def _by_class(
    old: np.ndarray, old_names: Sequence[str], new: np.ndarray, new_names: Sequence[str], axis: int
) -> np.ndarray | None:
    known = dict(zip(old_names, np.split(old, len(old_names), axis), strict=True))
    fresh = np.split(new, len(new_names), axis)
    if known[old_names[0]].shape != fresh[0].shape:
        return None
    return np.concatenate([known.get(n, x) for n, x in zip(new_names, fresh, strict=True)], axis)
