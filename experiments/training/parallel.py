"""Spreads steps over the local devices. This is the one place that calls pmap."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from caps_jax import CapsNetOutput
from experiments.data.dataset import Split
from experiments.training.step import Hyperparameters, Learner, Metrics, State

_AXIS = "devices"


def over_devices(
    step: Callable[..., Any],
    *,
    share_gradients: bool,
    donate: bool = False,
    devices: list[Any] | None = None,
) -> Any:
    """Maps `step(state, hyperparameters, batch, shared_over)` over the batch's first axis.

    If the devices share gradients they hold one run, and its state has no device axis. If not,
    each holds a run of its own, and the state and the hyperparameters have that axis too.
    """
    axis = None if share_gradients else 0
    return jax.pmap(
        functools.partial(step, shared_over=_AXIS if share_gradients else None),
        _AXIS,
        in_axes=(axis, axis, 0),
        out_axes=axis,
        donate_argnums=(0,) if donate else (),
        devices=devices,
    )


def evaluation_over_devices(learner: Learner, devices: list[Any] | None = None) -> Any:
    """Maps `learner.evaluate` over the batch's first axis."""
    return jax.pmap(learner.evaluate, in_axes=(None, None, 0), devices=devices)


def shard(batch: Split, devices: int) -> Split:
    """Gives the batch a leading device axis."""
    return Split(*(x.reshape(devices, -1, *x.shape[1:]) for x in batch))


class Steps:
    """The compiled steps of one run, whose devices share gradients."""

    def __init__(self, learner: Learner, hyper: Hyperparameters, devices: int) -> None:
        self._hyper = hyper
        self._devices = devices
        self._batch_size = math.ceil(learner.config.batch_size / devices) * devices
        self._train = over_devices(learner.train, share_gradients=True, donate=True)
        self._evaluate = evaluation_over_devices(learner)
        self.look_inside = jax.jit(learner.look_inside)

    def compile(self, state: State, batch: Split) -> Any:
        """Compiles the training step now, so that the time it takes is not counted as training."""
        self._train = self._train.lower(state, self._hyper, shard(batch, self._devices)).compile()
        return self._train

    def train(self, state: State, batch: Split) -> tuple[State, Metrics]:
        """One step. The old state's memory is reused, so it must not be read again."""
        return self._train(state, self._hyper, shard(batch, self._devices))

    def predict(self, state: State, split: Split) -> CapsNetOutput:
        """The outputs for a few examples."""
        return _concatenate([output for _, output in self._in_batches(state, split)])

    def evaluate(self, state: State, split: Split) -> tuple[dict[str, float], np.ndarray]:
        """Mean metrics over every example with their count, and each one's lengths."""
        metrics, lengths = _concatenate([(m, x.lengths) for m, x in self._in_batches(state, split)])
        means = {name: float(values.mean(dtype=np.float64)) for name, values in metrics.items()}
        return means | {"examples": len(lengths)}, lengths.astype(np.float32)

    def _in_batches(self, state: State, split: Split) -> Iterator[tuple[Metrics, CapsNetOutput]]:
        """The last batch is filled up with repeats, whose results are dropped."""
        for start in range(0, split.size, self._batch_size):
            batch = split.take(np.arange(start, start + self._batch_size) % split.size)
            results = self._evaluate(state, self._hyper, shard(batch, self._devices))
            yield jax.tree.map(functools.partial(_unshard, count=split.size - start), results)


def _unshard(x: jax.Array, count: int) -> np.ndarray:
    return np.concatenate(np.asarray(x))[:count]


def _concatenate(trees: list[Any]) -> Any:
    return jax.tree.map(lambda *parts: np.concatenate(parts), *trees)
