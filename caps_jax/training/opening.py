"""Opens the run that a flag names, for the commands that need a classifier."""

from pathlib import Path
from typing import Any

from caps_jax import TrainedModel
from caps_jax.models import saved, trained
from caps_jax.models.kinds import CLASSIFIERS
from caps_jax.support.errors import RunError, opening


def describe(run: str, flag: str) -> saved.Description:
    with opening(flag):
        description = saved.read_description(Path(run).expanduser())
    if description.model not in CLASSIFIERS:
        raise RunError(f"--{flag}: {run} holds a {description.model}, which is no classifier")
    return description


def load(run: str, flag: str, routing_iters: int | None = None, **options: Any) -> TrainedModel:
    describe(run, flag)
    with opening(flag):
        return trained.load_with(Path(run).expanduser(), routing_iters, **options)
