"""The flags with which `predict`, `evaluate` and `export` open a saved run."""

import dataclasses
from typing import Any

from caps_jax.runs.saved import SavedRun
from caps_jax.serving.model import TrainedModel
from caps_jax.support.errors import opening
from caps_jax.support.settings import ITERATIONS, PATH_OR_BUCKET, Checked, setting


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunSettings(Checked):
    topic = "The run"

    workdir: str | None = setting(
        None, "The folder of a training run.", PATH_OR_BUCKET, required=True
    )
    routing_iters: int | None = setting(
        None, "The number of routing iterations. By default the run's own.", ITERATIONS
    )
    checkpoint: str | None = setting(
        None, "The checkpoint: last, best or a step. By default the one that the run was tested on."
    )
    trust_code: bool = setting(False, "Lets the run import the user's code that it names.")

    def load(self, run: SavedRun, **overrides: Any) -> TrainedModel:
        """Loads the run's model. `overrides` replace arguments of its network."""
        options = {"routing_iters": self.routing_iters, "checkpoint": self.checkpoint}
        return TrainedModel.of(run, self.trust_code, **options, **overrides)

    def open(self, **overrides: Any) -> TrainedModel:
        """Opens --workdir and loads its model, for a command. Any failure is a RunError."""
        with opening("workdir"):
            return self.load(SavedRun.open(str(self.workdir)), **overrides)
