"""Where a run starts: from its seed, from another run's weights, or where another has ended."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flax import nnx

from caps_jax.models import saved
from caps_jax.storage import places
from caps_jax.support.console import say
from caps_jax.training import transfer
from caps_jax.training.folder import Checkpoint, RunFolder
from caps_jax.training.log import Log

if TYPE_CHECKING:
    from caps_jax.training.run import Run


def first(run: "Run") -> Checkpoint:
    config, program = run.config, run.program
    if path := _predecessor(run):
        other = RunFolder(places.Place(path), saved.read_description(path))
        checkpoint = other.restore(program.shapes)
        if not (best := checkpoint.best) or not config.selects:
            return checkpoint._replace(best=None)
        return checkpoint._replace(best=dataclasses.replace(best, misses=0))
    state = program.initial_state(config.seed)
    if config.init_from is None:
        return Checkpoint(state)
    fresh = nnx.merge_state(state.params, state.variables)
    taken, line = transfer.take_weights(config, fresh, run.dataset.class_names)
    say(line)
    params, variables = nnx.split_state(taken, nnx.Param, ...)
    return Checkpoint(state._replace(params=params, variables=variables))


def earlier_log(run: "Run") -> list[dict[str, Any]]:
    """The curves that it goes on from. A run that was trained elsewhere is validated otherwise."""
    records = Log(path).read() if (path := _predecessor(run)) else []
    return [x for x in records if not (run.trained_in and "validation_loss" in x)]


def _predecessor(run: "Run") -> Path | None:
    if run.trained_in:
        return run.trained_in
    return places.readable(run.config.continue_from) if run.config.continue_from else None
