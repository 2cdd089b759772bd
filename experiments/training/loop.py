"""A run from start to end: set up or resume, train, and score the test set."""

import contextlib
import math
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx

from caps_jax.models import saved
from experiments.data.dataset import Dataset, training_batches
from experiments.errors import RunError
from experiments.figures.reconstructions import EXAMPLES, draw_reconstructions
from experiments.training.config import Config
from experiments.training.folder import RunFolder, default_path
from experiments.training.hardware import choose_back_end
from experiments.training.parallel import Steps
from experiments.training.progress import Progress
from experiments.training.signals import deferred_stops
from experiments.training.step import Hyperparameters, Learner, Metrics, State

_PICTURE = "reconstructions.png"


def train(config: Config, dataset: Dataset) -> dict[str, Any]:
    """Trains, resumes or recalls a run, and returns the contents of its result.json."""
    run = _Run(config, dataset)
    print(run.hardware, flush=True)
    with run.folder.claimed():
        run.open()
        result = run.folder.result()
        if result is None:
            run.fit()
            result = run.finish()
    print(
        f"Test accuracy {result['test_accuracy']:.2%} and loss {result['test_loss']:.4f} "
        f"on {result['test_examples']:,} examples, after {result['steps']:,} steps "
        f"at {result['images_per_second']:,.0f} images/s. Files are in {run.folder.path}"
    )
    return result


class _Run:
    """Everything that can refuse a run does so in the constructor, before anything is written."""

    def __init__(self, config: Config, dataset: Dataset) -> None:
        self.config, self.dataset = config, dataset
        self.devices = jax.local_device_count()
        _check_fit(config, dataset, self.devices)
        self.implementation, self.hardware = choose_back_end(config)
        self.total_steps = config.total_steps(dataset)
        self.description = config.describe(dataset)
        path = (
            Path(config.workdir).expanduser() if config.workdir else default_path(self.description)
        )
        self.folder = RunFolder(path, self.description)
        self.seconds = 0.0

    def open(self) -> None:
        """Restores the newest checkpoint, or saves the first."""
        config, dataset = self.config, self.dataset

        def build() -> nnx.Module:
            return self.description.build(nnx.Rngs(config.seed), implementation=self.implementation)

        graph = nnx.graphdef(nnx.eval_shape(build))
        learner = Learner(graph, config, len(dataset.class_names), self.total_steps)
        self.steps = Steps(learner, Hyperparameters.of(config, dataset.image_shape), self.devices)
        initial_state = jax.jit(lambda: learner.initial_state(build()))
        if self.folder.has_begun():
            state, notes = self.folder.restore(jax.eval_shape(initial_state))
            self.state: State = jax.device_get(state)  # pmap can send host arrays to any devices
            self.seconds = notes["training_seconds"]
            if self.folder.result() is None:
                self.folder.cut_log(notes["metrics_bytes"])
        else:
            self.state = jax.device_get(initial_state())
            self._save()
        self.parameters = optax.tree.size(self.state.params)

    def fit(self) -> None:
        """Trains up to the last step, and saves on the way."""
        config, first = self.config, int(self.state.step)
        if first == self.total_steps:
            return
        print(
            f"{'Resuming' if first else 'Starting'} {self.folder.path} at step {first:,} of "
            f"{self.total_steps:,}: {self.parameters:,} parameters, "
            f"{self.dataset.train.size:,} training images",
            flush=True,
        )
        batches = training_batches(self.dataset.train, config.batch_size, config.seed, first)
        self.steps.compile(self.state, self.dataset.train.take(np.zeros(config.batch_size, int)))
        progress = Progress(first, self.total_steps, config.batch_size, self.seconds)
        with deferred_stops() as stops, contextlib.closing(progress):
            unread: list[tuple[int, Metrics]] = []
            for step in range(first + 1, self.total_steps + 1):
                self.state, metrics = self.steps.train(self.state, next(batches))
                unread.append((step, metrics))
                validating = self._ends_epoch(step)
                saving = bool(stops) or validating or step % config.checkpoint_every == 0
                # Reading metrics one step late keeps the devices busy while the host logs.
                while len(unread) > (0 if saving else 1):
                    self._record(*unread.pop(0), progress)
                if saving:
                    self.seconds = progress.seconds
                    with progress.paused():
                        if validating and self.dataset.validation.size:
                            self._validate(step, progress)
                        self._save()
                if saving and stops:
                    message = f"stopped and saved at step {step}: the same command resumes the run"
                    raise RunError(message, exit_code=128 + stops[0])

    def finish(self) -> dict[str, Any]:
        """Scores the test set, draws the picture, and writes result.json."""
        test = self.dataset.test.take(slice(self.config.eval_limit))
        print(f"Scoring {test.size:,} test images", flush=True)
        scores = self.steps.evaluate(self.state, test)
        self._check_finite(scores["loss"], "the test loss", self.total_steps)
        shown = test.take(slice(EXAMPLES))
        output = self.steps.predict(self.state, shown)
        if output.reconstructions is not None:
            picture = draw_reconstructions(shown, output, self.dataset.class_names)
            picture.save(self.folder.path / _PICTURE)
        result = {
            "test_accuracy": scores["accuracy"],
            "test_loss": scores["loss"],
            "test_examples": scores["examples"],
            "steps": self.total_steps,
            "parameters": self.parameters,
            "images_per_second": self.total_steps * self.config.batch_size / self.seconds,
            "implementation": self.implementation,
            "devices": self.devices,
        }
        self.folder.write_result(result)
        return result

    def _ends_epoch(self, step: int) -> bool:
        """The last step counts as the end of one."""
        seen = step * self.config.batch_size
        return seen % self.dataset.train.size < self.config.batch_size or step == self.total_steps

    def _record(self, step: int, on_device: Metrics, progress: Progress) -> None:
        metrics = {name: float(value) for name, value in jax.device_get(on_device).items()}
        self._check_finite(metrics["loss"], "the loss", step)
        progress.advance(metrics)
        if step % self.config.log_every == 0 or step == self.total_steps:
            self.folder.log({"step": step} | metrics)

    def _validate(self, step: int, progress: Progress) -> None:
        split = self.dataset.validation.take(slice(self.config.eval_limit))
        scores = self.steps.evaluate(self.state, split)
        self._check_finite(scores["loss"], "the validation loss", step)
        self.folder.log({"step": step} | {f"validation_{k}": v for k, v in scores.items()})
        progress.say(
            f"Step {step:,}: validation accuracy {scores['accuracy']:.2%} "
            f"and loss {scores['loss']:.4f}"
        )

    def _save(self) -> None:
        for leaf in jax.tree.leaves(self.state):
            self._check_finite(np.abs(leaf).max(), "a weight", int(self.state.step))
        notes = {"training_seconds": self.seconds, "metrics_bytes": self.folder.log_size()}
        self.folder.save(self.state, notes)

    def _check_finite(self, value: float, what: str, step: int) -> None:
        if not math.isfinite(value):
            steps = saved.checkpoint_steps(self.folder.path)
            kept = f"; the checkpoint of step {steps[-1]} is kept" if steps else ""
            raise RunError(
                f"{what} is not finite at step {step}{kept}: try a lower --learning_rate"
            )


def _check_fit(config: Config, dataset: Dataset, devices: int) -> None:
    if config.batch_size % devices:
        raise RunError(
            f"--batch_size={config.batch_size} does not divide over {devices} devices: "
            f"try {math.ceil(config.batch_size / devices) * devices}"
        )
    if config.batch_size > dataset.train.size:
        raise RunError(f"--batch_size must be at most the {dataset.train.size} training images")
    if config.max_shift >= (side := min(dataset.image_shape[:2])):
        raise RunError(f"--max_shift must be below the images' side of {side} pixels")
