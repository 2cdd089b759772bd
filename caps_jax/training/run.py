"""One run: its settings, its folder, and its state as last saved."""

import contextlib
import math
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

from caps_jax.data import earlier
from caps_jax.data.dataset import Split
from caps_jax.data.load import address
from caps_jax.data.splits import in_proportion
from caps_jax.models import saved
from caps_jax.support.console import say
from caps_jax.support.errors import RunError
from caps_jax.training import hosts, transfer
from caps_jax.training.config import Config
from caps_jax.training.folder import RunFolder
from caps_jax.training.hyperparameters import Hyperparameters
from caps_jax.training.identity import folder_name
from caps_jax.training.planning import RUNS
from caps_jax.training.program import Program
from caps_jax.training.step import State


class Diverged(RunError):
    """A loss or a weight is not finite."""


class Run:
    """A run and its folder. It writes nothing until `open` gives it a state, on the host."""

    state: State

    def __init__(self, config: Config, program: Program) -> None:
        self.config, self.program, self.dataset = config, program, program.dataset
        self.hyper = Hyperparameters.of(config, self.dataset.image_shape)
        self.description = config.describe(self.dataset)
        workdir = config.workdir or RUNS / folder_name(self.description)
        self.folder = RunFolder(Path(workdir).expanduser(), self.description)
        self.seconds = 0.0
        self.last_validation: dict[str, float] | None = None
        hosts.check_same((self.description, self._periods()), "their settings or data")
        hosts.agreed(self.folder.check_owner)

    @property
    def probe_every(self) -> int:
        return self.config.probe_every or max(50, self.program.total_steps // 100)

    @property
    def checkpoint_every(self) -> int:
        return self.config.checkpoint_every or max(250, self.program.total_steps // 100)

    def open(self, claims: contextlib.ExitStack) -> None:
        """Restores the newest checkpoint or saves the first. A finished run is only read."""
        leaves, self.seconds = hosts.agreed(lambda: self._open(claims))
        self.state = jax.tree.unflatten(jax.tree.structure(self.program.shapes), leaves)

    def save(self) -> None:
        hosts.agreed(self._save)

    def scored_rows(self, split: str) -> np.ndarray | slice:
        return in_proportion(self.dataset.splits[split].labels, self.config.eval_limit)

    def scored(self, split: str) -> Split:
        """The validation or test examples, within --eval_limit."""
        return self.dataset.splits[split].take(self.scored_rows(split))

    def check_finite(self, value: float, what: str, step: int) -> None:
        if not math.isfinite(value):
            steps = saved.checkpoint_steps(self.folder.path) if hosts.leads() else []
            kept = f"; the checkpoint of step {steps[-1]} is kept" if steps else ""
            raise Diverged(
                f"{what} is not finite at step {step}{kept}: try a lower --learning_rate"
            )

    def _origin(self) -> dict[str, Any]:
        """The edition, and the flags with which `evaluate` can read the data again."""
        data = {name: getattr(self.config, name) for name in ("exclude", "layout", "label")}
        return {
            "edition": self.dataset.edition,
            "data": {"dataset": address(self.config.dataset)} | data,
        }

    def _periods(self) -> tuple[int, int]:
        return self.probe_every, self.checkpoint_every

    def _open(self, claims: contextlib.ExitStack) -> tuple[list[np.ndarray], float]:
        if not self.folder.has_begun():
            self.state = self._first_state()  # It can be refused, so it comes before any writing.
        with self.folder.writing():
            if not self.folder.has_ended():
                claims.enter_context(self.folder.claimed(self._origin()))
            if self.folder.has_begun():
                state, notes = self.folder.restore(self.program.shapes)
                self.state, self.seconds = jax.device_get(state), notes["training_seconds"]
                if not self.folder.has_ended():
                    self.folder.log.cut(notes["metrics_bytes"])
            else:
                earlier.remember(self.dataset, self.folder.path)
                self._save()
        return jax.tree.leaves(self.state), self.seconds

    def _save(self) -> None:
        for leaf in jax.tree.leaves(self.state):
            self.check_finite(np.abs(leaf).max(), "a weight", int(self.state.step))
        notes = {"training_seconds": self.seconds, "metrics_bytes": self.folder.log.size()}
        with self.folder.writing():
            self.folder.save(
                self.state, notes, self.config.keep_checkpoints, self.config.keep_every
            )

    def _first_state(self) -> State:
        state = self.program.initial_state(self.config.seed)
        if self.config.init_from is None:
            return state
        fresh = nnx.merge_state(state.params, state.variables)
        taken, line = transfer.take_weights(self.config, fresh, self.dataset.class_names)
        say(line)
        params, variables = nnx.split_state(taken, nnx.Param, ...)
        return state._replace(params=params, variables=variables)
