"""What happens to one run between steps: logging, validating, probing and saving."""

import dataclasses
import math
import time
from typing import Any, Protocol

import jax
import numpy as np

from caps_jax.support.errors import RunError
from caps_jax.training import health, hosts
from caps_jax.training.folder import Checkpoint, model_of
from caps_jax.training.optimizers import warmup_steps
from caps_jax.training.run import Run
from caps_jax.training.selection import Best, Scores
from caps_jax.training.step import State
from caps_jax.training.tensorboard import Board

_STEPS_BETWEEN_VALIDATIONS = 200  # at least, in whole epochs


class Overseer(Protocol):
    """Whoever a run reports to: a progress bar, or a sweep.

    Attributes:
        judged_steps: The steps after which the run is validated, so that it may be pruned.
    """

    judged_steps: tuple[int, ...]

    def advance(self, step: int, metrics: list[Scores], images_per_second: float) -> None: ...

    def say(self, line: str) -> None: ...

    def prunes(self, step: int, scores: Scores) -> bool: ...


class Tracker:
    """Follows an open run.

    Attributes:
        seconds: Spent on training steps, by this process and any before it.
        is_pruned: Whether the overseer has stopped it.
    """

    def __init__(self, run: Run, overseer: Overseer) -> None:
        self.run, self.overseer = run, overseer
        self.last, self.is_pruned = run.program.total_steps, False
        _, self.seconds, self._best = run.last
        config, train = run.config, run.dataset.train
        self._first, self._earlier_seconds = run.step, self.seconds
        self._probe_every = config.probe_every or max(50, self.last // 100)
        self._save_every = [x for x in (config.checkpoint_every, config.keep_every) if x]
        self._saved_at = time.monotonic()
        self._probed = np.linspace(0, train.size - 1, run.program.probe_size, dtype=int)
        shares = run.program.learner.task.class_shares(run.dataset)
        self._plateaus = health.Plateaus(config, shares, warmup_steps(config, self.last))
        self._board: Board | None = None

    def close(self) -> None:
        self.run.writer.finally_do(lambda: self._board.close() if self._board else None)

    def has_ended(self, step: int) -> bool:
        misses, patience = self._best.misses if self._best else 0, self.run.config.patience
        return step >= self.last or self.is_pruned or misses >= (patience or math.inf)

    def next_due(self, step: int) -> int:
        """The next step after which the state is needed, unless it is time to save before."""
        periodic = [step - step % x + x for x in (self._probe_every, *self._save_every)]
        judged = [x for x in self.overseer.judged_steps if x > step]
        return min(self._next_validation(step), *periodic, *judged)

    @property
    def is_time_to_save(self) -> bool:
        late = time.monotonic() > self._saved_at + self.run.config.checkpoint_seconds
        return late and not self.run.is_saving

    def record(self, last: int, each: list[Scores]) -> None:
        """Takes the metrics of some steps, up to `last`."""
        for step, metrics in enumerate(each, last - len(each) + 1):
            self.run.check_finite(metrics["loss"], "the loss", step)
            if step % self.run.config.log_every == 0 or step == self.last:
                self._log(step, metrics)
            if warning := self._plateaus.observe(step, metrics):
                self.overseer.say(f"Step {step:,}: {warning}")
                self._log(step, {"warning": warning})
        images = (last - self._first) * self.run.config.batch_size
        self.overseer.advance(last, each, images / (self.seconds - self._earlier_seconds))

    def after_step(self, step: int, state: State, saves: bool) -> None:
        """Does what is due after a step. Every earlier step must have been recorded."""
        run, is_usual = self.run, self._next_validation(step - 1) == step
        if (is_usual or step in self.overseer.judged_steps) and run.dataset.validation.size:
            scores = self._validate(step, state)
            if is_usual and run.config.selects:
                self._select(step, state, scores)
            if step in self.overseer.judged_steps:
                self.is_pruned = self.overseer.prunes(step, scores)
        if (is_usual or step % self._probe_every == 0) and len(self._probed) and hosts.leads():
            inside = run.steps.trace(state, run.hyper, run.inputs["train"].images[self._probed])
            self._log(step, health.diagnostics(inside))
        if saves or self.has_ended(step) or any(step % x == 0 for x in self._save_every):
            run.save(Checkpoint(_on_host(state), self.seconds, self._best))
            self._saved_at = time.monotonic()

    def _next_validation(self, step: int) -> int:
        size, batch_size = self.run.dataset.train.size, self.run.config.batch_size
        epochs = math.ceil(_STEPS_BETWEEN_VALIDATIONS * batch_size / size)
        examples = (self.run.config.eval_every or 0) * batch_size or epochs * size
        return min(-(-(step * batch_size // examples + 1) * examples // batch_size), self.last)

    def _validate(self, step: int, state: State) -> Scores:
        run = self.run
        scores, _ = run.steps.evaluate(state, run.hyper, run.scored("validation"))
        run.last_validation = scores
        run.check_finite(scores["loss"], "the validation loss", step)
        self._log(step, {f"validation_{name}": value for name, value in scores.items()})
        if (monitor := run.program.monitor).name not in scores:
            raise RunError(f"--monitor: these validation images give no {monitor.name}")
        first = f"{monitor.name} {monitor.in_words(scores[monitor.name])} and " * (monitor.sign > 0)
        self.overseer.say(f"Step {step:,}: validation {first}loss {scores['loss']:.4f}")
        return scores

    def _select(self, step: int, state: State, scores: Scores) -> None:
        best, merit = self._best, self.run.program.monitor.merit
        if best and merit(scores) <= merit(best.scores):
            self._best = dataclasses.replace(best, misses=best.misses + 1)
        else:
            self._best = Best(step, scores, _on_host(model_of(state)))

    def _log(self, step: int, record: dict[str, Any]) -> None:
        if hosts.leads():
            self.run.writer.submit(self._write, step, record)

    def _write(self, step: int, record: dict[str, Any]) -> None:
        with self.run.folder.writing():
            self._board = self._board or Board(self.run.folder.path, self._first)
            self.run.folder.log.append({"step": step} | record)
            self._board.write(step, record)


def _on_host(tree: Any) -> Any:
    """A copy, since the next step reuses the device's buffers."""
    return jax.tree.map(np.array, jax.copy_to_host_async(tree))
