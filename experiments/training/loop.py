"""A run from start to end: set up or resume, train, and score the test set."""

import contextlib
import math
from typing import Any

import jax
import numpy as np

from experiments.data.dataset import Dataset, training_batches
from experiments.errors import RunError
from experiments.training import health
from experiments.training.config import Config
from experiments.training.finish import finish
from experiments.training.progress import Progress
from experiments.training.run import Run
from experiments.training.signals import deferred_stops
from experiments.training.step import Metrics
from experiments.training.tensorboard import Board

_STEPS_BETWEEN_VALIDATIONS = 200  # at least, in whole epochs


def train(config: Config, dataset: Dataset) -> dict[str, Any]:
    """Trains, resumes or recalls a run, and returns the contents of its result.json."""
    run = Run(config, dataset)
    print(run.hardware, flush=True)
    if not run.folder.has_ended():
        run.prepare()
    with run.folder.claimed():
        run.open()
        result = run.folder.result()
        if result is None:
            if (first := int(run.state.step)) < run.total_steps:
                verb = "Resuming" if first else "Starting"
                print(f"{verb} {run.folder.path} at step {first:,} of {run.total_steps:,}")
                with contextlib.closing(_Loop(run, first)) as loop:
                    loop.fit()
            result = finish(run)
    print(
        f"Test accuracy {result['test_accuracy']:.2%} and loss {result['test_loss']:.4f} "
        f"on {result['test_examples']:,} examples, after {result['steps']:,} steps "
        f"at {result['images_per_second']:,.0f} images/s. Files are in {run.folder.path}"
    )
    return result


class _Loop:
    def __init__(self, run: Run, first: int) -> None:
        self.run, self.config, self.first = run, run.config, first
        train = run.dataset.train
        self.probed = train.take(np.linspace(0, train.size - 1, run.probe_size).astype(int))
        self.plateaus = health.Plateaus(run.config, run.dataset)
        self.board = Board(run.folder.path, first)
        self.progress = Progress(first, run.total_steps, run.config.batch_size, run.seconds)

    def close(self) -> None:
        self.progress.close()
        self.board.close()

    def fit(self) -> None:
        """Trains up to the last step, and saves on the way."""
        run, config = self.run, self.config
        batches = training_batches(run.dataset.train, config.batch_size, config.seed, self.first)
        unread: list[tuple[int, Metrics]] = []
        with deferred_stops() as stops:
            for step in range(self.first + 1, run.total_steps + 1):
                run.state, metrics = run.steps.train(run.state, next(batches))
                unread.append((step, metrics))
                validating = self._is_time_to_validate(step)
                probing = validating or step % config.probe_every == 0
                saving = bool(stops) or validating or step % config.checkpoint_every == 0
                # Reading metrics one step late keeps the devices busy while the host logs.
                while len(unread) > (0 if saving or probing else 1):
                    self._record(*unread.pop(0))
                with self.progress.paused():
                    if validating and run.dataset.validation.size:
                        self._validate(step)
                    if probing:
                        inside = run.steps.look_inside(run.state, self.probed.images)
                        self._log(step, health.vital_signs(inside))
                if saving:
                    run.seconds = self.progress.seconds
                    with self.progress.paused():
                        run.save()
                if saving and stops:
                    message = f"stopped and saved at step {step}: the same command resumes the run"
                    raise RunError(message, exit_code=128 + stops[0])

    def _is_time_to_validate(self, step: int) -> bool:
        size, batch_size = self.run.dataset.train.size, self.config.batch_size
        period = size * math.ceil(_STEPS_BETWEEN_VALIDATIONS * batch_size / size)
        return step * batch_size % period < batch_size or step == self.run.total_steps

    def _record(self, step: int, on_device: Metrics) -> None:
        metrics = {name: float(value) for name, value in jax.device_get(on_device).items()}
        self.run.check_finite(metrics["loss"], "the loss", step)
        self.progress.advance(metrics)
        if step % self.config.log_every == 0 or step == self.run.total_steps:
            self._log(step, metrics)
        if warning := self.plateaus.observe(metrics["margin_loss"], metrics["mean_length"]):
            self.progress.say(f"Step {step:,}: {warning}")
            self._log(step, {"warning": warning})

    def _validate(self, step: int) -> None:
        split = self.run.dataset.validation.take(slice(self.config.eval_limit))
        scores, _ = self.run.steps.evaluate(self.run.state, split)
        self.run.check_finite(scores["loss"], "the validation loss", step)
        self._log(step, {f"validation_{name}": value for name, value in scores.items()})
        self.progress.say(
            f"Step {step:,}: validation accuracy {scores['accuracy']:.2%} "
            f"and loss {scores['loss']:.4f}"
        )

    def _log(self, step: int, record: dict[str, Any]) -> None:
        self.run.folder.log({"step": step} | record)
        self.board.write(step, record)
