"""One run: its settings, its folder, and its state as last saved."""

import contextlib
import math
from pathlib import Path

import jax
import numpy as np
from flax import nnx

from caps_jax.models import saved
from experiments.errors import RunError
from experiments.training import hosts, transfer
from experiments.training.config import Config
from experiments.training.folder import RunFolder, default_path
from experiments.training.program import Program
from experiments.training.scoring import Hyperparameters
from experiments.training.step import State


class Diverged(RunError):
    """A loss or a weight is not finite."""


class Run:
    """The constructor writes nothing. `open` gives it a state, which is kept on the host."""

    state: State

    def __init__(self, config: Config, program: Program) -> None:
        self.config, self.program, self.dataset = config, program, program.dataset
        self.hyper = Hyperparameters.of(config, self.dataset.image_shape)
        self.description = config.describe(self.dataset)
        workdir = config.workdir or default_path(self.description)
        self.folder = RunFolder(Path(workdir).expanduser(), self.description)
        self.seconds = 0.0
        hosts.check_same((self.description, self._periods()), "their settings or data")
        hosts.agreed(self.folder.check_owner)

    @property
    def probe_every(self) -> int:
        return self.config.probe_every or max(50, self.program.total_steps // 100)

    @property
    def checkpoint_every(self) -> int:
        return self.config.checkpoint_every or max(250, self.program.total_steps // 100)

    def open(self, claims: contextlib.ExitStack) -> None:
        """Claims the folder, and restores the newest checkpoint or saves the first."""
        leaves, self.seconds = hosts.agreed(lambda: self._open(claims))
        self.state = jax.tree.unflatten(jax.tree.structure(self.program.shapes), leaves)

    def save(self) -> None:
        hosts.agreed(self._save)

    def check_finite(self, value: float, what: str, step: int) -> None:
        if not math.isfinite(value):
            steps = saved.checkpoint_steps(self.folder.path) if hosts.leads() else []
            kept = f"; the checkpoint of step {steps[-1]} is kept" if steps else ""
            raise Diverged(
                f"{what} is not finite at step {step}{kept}: try a lower --learning_rate"
            )

    def _periods(self) -> tuple[int, int]:
        return self.probe_every, self.checkpoint_every

    def _open(self, claims: contextlib.ExitStack) -> tuple[list[np.ndarray], float]:
        if not self.folder.has_begun():
            self.state = self._first_state()  # It can be refused, so it comes before any writing.
        claims.enter_context(self.folder.claimed())
        if self.folder.has_begun():
            state, notes = self.folder.restore(self.program.shapes)
            self.state, self.seconds = jax.device_get(state), notes["training_seconds"]
            if not self.folder.has_ended():
                self.folder.cut_log(notes["metrics_bytes"])
        else:
            self.folder.write_split(self.dataset)
            self._save()
        return jax.tree.leaves(self.state), self.seconds

    def _save(self) -> None:
        for leaf in jax.tree.leaves(self.state):
            self.check_finite(np.abs(leaf).max(), "a weight", int(self.state.step))
        notes = {"training_seconds": self.seconds, "metrics_bytes": self.folder.log_size()}
        self.folder.save(self.state, notes, self.config.keep_checkpoints)

    def _first_state(self) -> State:
        state = self.program.initial_state(self.config.seed)
        if self.config.init_from is None:
            return state
        fresh = nnx.merge_state(state.params, state.variables)
        taken, line = transfer.take_weights(self.config.init_from, fresh, self.dataset.class_names)
        print(line, flush=True)
        params, variables = nnx.split_state(taken, nnx.Param, ...)
        return state._replace(params=params, variables=variables)
