"""A run's parts, put together and checked before anything is written."""

import math
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

from caps_jax import CapsNet
from caps_jax.models import saved
from experiments.data.dataset import Dataset
from experiments.errors import RunError, some_of
from experiments.memory import device_bytes, in_words
from experiments.training import health, transfer
from experiments.training.config import Config
from experiments.training.folder import RunFolder, default_path
from experiments.training.hardware import choose_back_end
from experiments.training.parallel import Steps
from experiments.training.step import Hyperparameters, Learner, State

_BYTES_PER_PARAMETER = 16  # the weight, its gradient and Adam's two moments


class Run:
    """`prepare` and then `open` give it a state, which the loop advances."""

    state: State

    def __init__(self, config: Config, dataset: Dataset) -> None:
        self.config, self.dataset = config, dataset
        self.devices = jax.local_device_count()
        _check_fit(config, dataset, self.devices)
        self.implementation, self.hardware = choose_back_end(config)
        self.total_steps = config.total_steps(dataset)
        self.description = config.describe(dataset)
        workdir = config.workdir or default_path(self.description)
        self.folder = RunFolder(Path(workdir).expanduser(), self.description)
        try:
            self._model = nnx.eval_shape(self._build)
        except ValueError as error:
            raise RunError(f"the network does not fit the data: {error}") from error
        classes = len(dataset.class_names)
        self.learner = Learner(nnx.graphdef(self._model), config, classes, self.total_steps)
        self.steps = Steps(
            self.learner, Hyperparameters.of(config, dataset.image_shape), self.devices
        )
        self._shapes = jax.eval_shape(self.learner.initial_state, self._model)
        self.parameters = sum(x.size for x in jax.tree.leaves(self._shapes.params))
        self.probe_size = health.probe_size(self._model)
        self.seconds = 0.0

    def prepare(self) -> None:
        """Says what will be trained, compiles the step, and makes the first weights."""
        print(*self.dataset.notes, *self.summary(), sep="\n", flush=True)
        _check_memory(_BYTES_PER_PARAMETER * self.parameters)
        batch = self.dataset.train.take(np.zeros(self.config.batch_size, int))
        memory = self.steps.compile(self._shapes, batch).memory_analysis()
        needed = memory.temp_size_in_bytes + memory.argument_size_in_bytes
        print(f"Memory: the compiled step takes {in_words(needed)} on each device", flush=True)
        _check_memory(needed)
        if not self.folder.has_begun():
            self.state = self._first_state()

    def open(self) -> None:
        """Restores the newest checkpoint, or saves the first. The folder must be claimed."""
        if not self.folder.has_begun():
            self.folder.write_split(self.dataset)
            self.save()
            return
        state, notes = self.folder.restore(self._shapes)
        self.state = jax.device_get(state)  # pmap can send host arrays to any devices
        self.seconds = notes["training_seconds"]
        if not self.folder.has_ended():
            self.folder.cut_log(notes["metrics_bytes"])

    def save(self) -> None:
        for leaf in jax.tree.leaves(self.state):
            self.check_finite(np.abs(leaf).max(), "a weight", int(self.state.step))
        notes = {"training_seconds": self.seconds, "metrics_bytes": self.folder.log_size()}
        self.folder.save(self.state, notes)

    def check_finite(self, value: float, what: str, step: int) -> None:
        if not math.isfinite(value):
            steps = saved.checkpoint_steps(self.folder.path)
            kept = f"; the checkpoint of step {steps[-1]} is kept" if steps else ""
            raise RunError(
                f"{what} is not finite at step {step}{kept}: try a lower --learning_rate"
            )

    def summary(self) -> list[str]:
        """The data, the network and the training, a line each."""
        config, data, model = self.config, self.dataset, self._model
        sizes = ", ".join(f"{split.size:,} {name}" for name, split in data.splits.items())
        grid = _by(model.primary_shape[:3])
        return [
            f"Data: {sizes} images of {_by(data.image_shape)} in {len(data.class_names)} classes "
            f"({some_of(data.class_names, 10)})",
            f"Network: {_by(model.image_shape)} -> {config.stem} stem -> {grid} primary capsules "
            f"of {config.primary_dim} -> {len(data.class_names)} class capsules of "
            f"{config.class_dim}; {self.parameters:,} parameters",
            f"Training: {self.total_steps:,} steps of {config.batch_size}; {config.augmentation}",
        ]

    def _build(self) -> CapsNet:
        rngs = nnx.Rngs(self.config.seed)
        return self.description.build(rngs, implementation=self.implementation)

    def _first_state(self) -> State:
        state = jax.device_get(jax.jit(lambda: self.learner.initial_state(self._build()))())
        if self.config.init_from is None:
            return state
        params, line = transfer.take_weights(
            self.config.init_from, state.params, self.dataset.class_names
        )
        print(line, flush=True)
        return state._replace(params=params)


def _by(shape: Any) -> str:
    return "x".join(map(str, shape))


def _check_memory(needed: int) -> None:
    if needed > device_bytes():
        raise RunError(
            f"a step needs at least {in_words(needed)}, and a device has {in_words(device_bytes())}"
            ": lower --batch_size or --image_size, or use --stem=downsampling or --share_weights"
        )


def _check_fit(config: Config, dataset: Dataset, devices: int) -> None:
    if config.batch_size % devices:
        raise RunError(
            f"--batch_size={config.batch_size} does not divide over {devices} devices: "
            f"try {math.ceil(config.batch_size / devices) * devices}"
        )
    if config.batch_size > dataset.train.size:
        raise RunError(f"--batch_size must be at most the {dataset.train.size} training images")
    side = min(dataset.image_shape[:2])
    if config.max_shift >= side:
        raise RunError(f"--max_shift must be below the images' side of {side} pixels")
    if (config.crop or 0) > side:
        raise RunError(f"--crop must be at most the images' side of {side} pixels")
