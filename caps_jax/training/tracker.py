"""What happens to one run between steps: logging, validating, probing and saving."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from caps_jax.data.dataset import training_batches
from caps_jax.training import health, hosts
from caps_jax.training.progress import Progress
from caps_jax.training.run import Diverged, Run
from caps_jax.training.step import State
from caps_jax.training.tensorboard import Board

_STEPS_BETWEEN_VALIDATIONS = 200  # at least, in whole epochs


class Tracker:
    """Follows one run. Once that has ended or diverged, what its slot computes is ignored."""

    def __init__(self, run: Run, progress: Progress) -> None:
        self.run, self.progress = run, progress
        self.first, self.last = int(run.state.step), run.program.total_steps
        self.failure: Diverged | None = None
        config, train = run.config, run.dataset.train
        self.batches = training_batches(train, config.batch_size, config.seed, self.first)
        self._earlier_seconds = run.seconds
        self._probed = train.images[
            np.linspace(0, train.size - 1, run.program.probe_size, dtype=int)
        ]
        learner = run.program.learner
        self._plateaus = health.Plateaus(
            config, learner.task.class_shares(run.dataset), learner.warmup_steps
        )
        with run.folder.writing():
            self._board = Board(run.folder.path, self.first) if hosts.leads() else None

    def close(self) -> None:
        if self._board:
            self._board.close()

    def is_active(self, local_step: int) -> bool:
        """Whether the run takes this step, counted from when the tracker was made."""
        return self.failure is None and self.first + local_step <= self.last

    def record(self, local_step: int, metrics: dict[str, float]) -> None:
        step = self.first + local_step
        with self._noting_divergence():
            self.run.check_finite(metrics["loss"], "the loss", step)
            if step % self.run.config.log_every == 0 or step == self.last:
                self._log(step, metrics)
            if warning := self._plateaus.observe(step, metrics):
                self._say(step, warning)
                self._log(step, {"warning": warning})

    def needs_state(self, local_step: int) -> bool:
        step = self.first + local_step
        periodic = step % self.run.probe_every == 0 or step % self.run.checkpoint_every == 0
        return self.is_active(local_step) and (periodic or self._validates_at(step))

    def after_step(self, local_step: int, get_state: Callable[[], State], stopping: bool) -> None:
        """Does what is due after a step. Every earlier step must have been recorded."""
        run, step, state = self.run, self.first + local_step, get_state()
        validating = self._validates_at(step)
        with self._noting_divergence():
            if validating and run.dataset.validation.size:
                self._validate(step, state)
            if (validating or step % run.probe_every == 0) and len(self._probed) and hosts.leads():
                inside = run.program.steps.trace(state, self._probed)
                self._log(step, health.diagnostics(inside))
            if stopping or validating or step % run.checkpoint_every == 0:
                run.state = jax.tree.map(np.array, state)  # a copy, since the next step reuses it
                run.seconds = self._earlier_seconds + self.progress.seconds
                run.save()

    @contextlib.contextmanager
    def _noting_divergence(self) -> Iterator[None]:
        try:
            yield
        except Diverged as error:
            self.failure = error

    def _validates_at(self, step: int) -> bool:
        size, batch_size = self.run.dataset.train.size, self.run.config.batch_size
        period = size * math.ceil(_STEPS_BETWEEN_VALIDATIONS * batch_size / size)
        return step * batch_size % period < batch_size or step == self.last

    def _validate(self, step: int, state: State) -> None:
        run = self.run
        scores, _ = run.program.steps.evaluate(state, run.hyper, run.scored("validation"))
        run.last_validation = scores
        run.check_finite(scores["loss"], "the validation loss", step)
        self._log(step, {f"validation_{name}": value for name, value in scores.items()})
        accuracy = f"accuracy {scores['accuracy']:.2%} and " if "accuracy" in scores else ""
        self._say(step, f"validation {accuracy}loss {scores['loss']:.4f}")

    def _say(self, step: int, text: str) -> None:
        who = f"{self.run.folder.path.name}: " if self.run.program.steps.side_by_side else ""
        self.progress.say(f"{who}Step {step:,}: {text}")

    def _log(self, step: int, record: dict[str, Any]) -> None:
        if self._board:
            with self.run.folder.writing():
                self.run.folder.log.append({"step": step} | record)
                self._board.write(step, record)
