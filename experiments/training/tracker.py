"""What happens to one run between steps: logging, validating, probing and saving."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from experiments.data.dataset import training_batches
from experiments.training import health, hosts
from experiments.training.progress import Progress
from experiments.training.run import Diverged, Run
from experiments.training.step import State
from experiments.training.tensorboard import Board

_STEPS_BETWEEN_VALIDATIONS = 200  # at least, in whole epochs


class Tracker:
    """A run that has ended or diverged keeps its seat, and what is computed there is ignored."""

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
            config, learner.class_shares(run.dataset), learner.warmup_steps
        )
        with run.folder.writing():
            self._board = Board(run.folder.path, self.first) if hosts.leads() else None

    def close(self) -> None:
        if self._board:
            self._board.close()

    def is_active(self, tick: int) -> bool:
        """A tick counts the steps since this tracker was made."""
        return self.failure is None and self.first + tick <= self.last

    def record(self, tick: int, metrics: dict[str, float]) -> None:
        step = self.first + tick
        with self._noting_divergence():
            self.run.check_finite(metrics["loss"], "the loss", step)
            if step % self.run.config.log_every == 0 or step == self.last:
                self._log(step, metrics)
            if warning := self._plateaus.observe(step, metrics):
                self._say(step, warning)
                self._log(step, {"warning": warning})

    def needs_state(self, tick: int) -> bool:
        step = self.first + tick
        periodic = step % self.run.probe_every == 0 or step % self.run.checkpoint_every == 0
        return self.is_active(tick) and (periodic or self._validates_at(step))

    def attend(self, tick: int, get_state: Callable[[], State], stopping: bool) -> None:
        """Does what is due after a step. Every earlier step must have been recorded."""
        run, step, state = self.run, self.first + tick, get_state()
        validating = self._validates_at(step)
        with self._noting_divergence():
            if validating and run.dataset.validation.size:
                self._validate(step, state)
            if (validating or step % run.probe_every == 0) and len(self._probed) and hosts.leads():
                inside = run.program.steps.look_inside(state, self._probed)
                self._log(step, health.vital_signs(inside))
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
