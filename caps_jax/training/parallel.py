"""Spreads steps over the devices of all hosts. This is the one place that calls pmap."""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from caps_jax.data.dataset import Split
from caps_jax.models.classifier import RoutingTrace
from caps_jax.training.hyperparameters import Hyperparameters, Metrics
from caps_jax.training.step import Learner, State

_AXIS = "devices"


def all_devices() -> list[Any]:
    return sorted(jax.devices(), key=lambda device: device.process_index)


def shard(batch: Split, devices: int) -> Split:
    """Gives the batch a leading device axis."""
    return Split(*(x.reshape(devices, -1, *x.shape[1:]) for x in batch))


class Steps:
    """The compiled steps of a learner.

    The devices either hold one run and share its gradients, or hold a run each, `side_by_side`. In
    that case states and hyperparameters have a device axis. Every process calls every method alike.
    """

    def __init__(
        self, learner: Learner, devices: Sequence[Any], side_by_side: bool = False
    ) -> None:
        self.learner, self.devices, self.side_by_side = learner, list(devices), side_by_side
        self.slots = len(devices) if side_by_side else 1
        mesh = Mesh(self.devices, _AXIS)
        self._whole, self._split = (NamedSharding(mesh, PartitionSpec(*x)) for x in ((), (_AXIS,)))
        self._take = jax.jit(_take, out_shardings=self._whole)
        self._trace = jax.jit(learner.trace)
        self._evaluate: Any = None

    def lower(self, state: State, hyper: Hyperparameters, batch: Split) -> Any:
        """The training step, for one run's arguments or their shapes."""

        def step(state: State, hyper: Hyperparameters, batch: Split) -> Any:
            state, metrics = self.learner.train(
                state, hyper, batch, None if self.side_by_side else _AXIS
            )
            if self.side_by_side:
                return state, lax.all_gather(metrics, _AXIS)
            return state, jax.tree.map(lambda x: x[None], metrics)

        axis = 0 if self.side_by_side else None
        if self.side_by_side:
            state, hyper, batch = jax.tree.map(self._with_device_axis, (state, hyper, batch))
        else:
            batch = shard(batch, len(self.devices))
        options = {"out_axes": (axis, None), "donate_argnums": 0}
        return self._lower(step, (axis, axis, 0), (state, hyper, batch), **options)

    def lower_evaluation(self, state: State, hyper: Hyperparameters, batch: Split) -> Any:
        def step(*args: Any) -> Any:
            return lax.all_gather(self.learner.evaluate(*args), _AXIS, tiled=True)

        arguments = state, hyper, shard(batch, len(self.devices))
        return self._lower(step, (None, None, 0), arguments, out_axes=None)

    def compile(self, state: State, hyper: Hyperparameters, batch: Split) -> Any:
        """Compiles the training step now, so that the time it takes is not counted as training."""
        self._train = self.lower(state, hyper, batch).compile()
        return self._train

    def place(self, trees: Sequence[Any]) -> Any:
        """Puts a pytree of each run on the devices. Empty slots repeat the last."""
        if not self.side_by_side:
            return jax.tree.map(functools.partial(_place, self._whole), *trees)

        def stacked(*leaves: np.ndarray) -> jax.Array:
            def piece(index: Any) -> np.ndarray:
                return np.asarray(leaves[min(index[0].start or 0, len(leaves) - 1)])[None]

            return jax.make_array_from_callback((self.slots, *leaves[0].shape), self._split, piece)

        return jax.tree.map(stacked, *trees)

    def feed(self, batches: Sequence[Split]) -> Split:
        """Starts each run's batch on its way. A host sends only what its own devices take."""
        return self.place(batches) if self.side_by_side else self._scatter(*batches)

    def train(self, state: State, hyper: Hyperparameters, batch: Split) -> tuple[State, Metrics]:
        """One step, with a metric for each slot. The old state must not be read again."""
        return self._train(state, hyper, batch)

    def state_of(self, state: State, slot: int) -> State:
        """One run's state, on a device of this host. It is good until the next step."""
        whole = self._take(state, slot) if self.side_by_side else state
        return jax.tree.map(operator.methodcaller("addressable_data", 0), whole)

    def trace(self, state: State, images: np.ndarray) -> RoutingTrace:
        """Traces the routing on one device, so a process may call it by itself."""
        return self._trace(state, images)

    def predict(self, state: State, hyper: Hyperparameters, split: Split) -> Any:
        """The outputs for a few examples."""
        return _concatenate([output for _, output in self._in_batches(state, hyper, split)])

    def evaluate(
        self, state: State, hyper: Hyperparameters, split: Split
    ) -> tuple[dict[str, float], np.ndarray]:
        """Mean metrics over every example with their count, and what is kept of its output."""
        batches = self._in_batches(state, hyper, split)
        metrics, kept = _concatenate(
            [(m, self.learner.task.eval_outputs(output)) for m, output in batches]
        )
        means = {name: float(values.mean(dtype=np.float64)) for name, values in metrics.items()}
        return means | {"examples": len(kept)}, kept.astype(np.float32)

    def _in_batches(
        self, state: State, hyper: Hyperparameters, split: Split
    ) -> Iterator[tuple[Metrics, Any]]:
        """Evaluates one run on all devices. Repeats fill the last batch, and are dropped."""
        size = math.ceil(self.learner.config.batch_size / len(self.devices)) * len(self.devices)
        fixed = state._replace(optimizer=None), hyper
        if self._evaluate is None:
            self._evaluate = self.lower_evaluation(
                *fixed, split.take(np.zeros(size, int))
            ).compile()
        fixed = jax.tree.map(functools.partial(_place, self._whole), fixed)
        for start in range(0, split.size, size):
            batch = self._scatter(split.take(np.arange(start, start + size) % split.size))
            results = jax.device_get(self._evaluate(*fixed, batch))
            yield jax.tree.map(operator.itemgetter(slice(split.size - start)), results)

    def _scatter(self, batch: Split) -> Split:
        return Split(*(_place(self._split, x) for x in shard(batch, len(self.devices))))

    def _with_device_axis(self, x: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((len(self.devices), *x.shape), x.dtype)

    def _lower(
        self, step: Callable[..., Any], in_axes: tuple[int | None, ...], args: Any, **options: Any
    ) -> Any:
        """pmap is told of this host's share, and the program that it makes takes whole arrays."""

        def share(axis: int | None, x: Any) -> np.ndarray:
            shape = x.shape if axis is None else (x.shape[0] // jax.process_count(), *x.shape[1:])
            return np.broadcast_to(np.zeros((), x.dtype), shape)

        shares = [
            jax.tree.map(functools.partial(share, axis), tree)
            for axis, tree in zip(in_axes, args, strict=True)
        ]
        return jax.pmap(step, _AXIS, in_axes=in_axes, devices=self.devices, **options).lower(
            *shares
        )


def _place(sharding: NamedSharding, x: Any) -> Any:
    return jax.make_array_from_callback(x.shape, sharding, np.asarray(x).__getitem__)


def _take(state: State, slot: int) -> State:
    return jax.tree.map(lambda x: x[slot], state)


def _concatenate(trees: list[Any]) -> Any:
    return jax.tree.map(lambda *parts: np.concatenate(parts), *trees)
