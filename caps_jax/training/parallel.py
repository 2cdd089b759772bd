"""Spreads steps over the devices of all hosts. This is the one place that calls pmap."""

import functools
import math
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from caps_jax.data.dataset import Split
from caps_jax.models.classifier import RoutingTrace
from caps_jax.training.hyperparameters import Hyperparameters, Metrics
from caps_jax.training.step import Learner, State

# The metrics' names, with an array that has a row of them for each step of a call.
Rows = dict[tuple[str, ...], Array]

_AXIS = "devices"
_tracing = threading.Lock()  # A thread that waits for it then finds the other's trace.


def all_devices() -> list[Any]:
    return sorted(jax.devices(), key=lambda device: device.process_index)


def shard(batch: Split, devices: int) -> Split:
    """Gives the batch a leading device axis."""
    return Split(*(x.reshape(devices, -1, *x.shape[1:]) for x in batch))


class Steps:
    """A learner's compiled steps, on devices that hold one run and share its gradients.

    Each process that has some of the devices calls every method alike. `per_call` is the most
    steps that the devices take for one call.
    """

    def __init__(self, learner: Learner, devices: Sequence[Any], per_call: int = 1) -> None:
        self.learner, self.devices, self.per_call = learner, list(devices), per_call
        mesh = Mesh(self.devices, _AXIS)
        self._whole, self._split = (NamedSharding(mesh, PartitionSpec(*x)) for x in ((), (_AXIS,)))
        self._train: Any = None
        self._evaluate: Any = None

    @property
    def here(self) -> Any:
        """The first of the devices on this host."""
        return next(x for x in self.devices if x.process_index == jax.process_index())

    def lower(self, state: State, hyper: Hyperparameters, batch: Split) -> Any:
        """The training steps of one call, for their arguments or those's shapes."""
        axis = _AXIS if len(self.devices) > 1 else None

        def steps(state: State, hyper: Hyperparameters, batches: Split, count: Array) -> Any:
            def step(n: Any, state: State) -> tuple[State, Metrics]:
                return self.learner.jitted_train(state, hyper, batches.take(n), axis)

            names = tuple(sorted(jax.eval_shape(step, 0, state)[1]))

            def recorded(n: Any, carry: tuple[State, Array]) -> tuple[State, Array]:
                state, metrics = step(n, carry[0])
                return state, carry[1].at[n].set(jnp.stack([metrics[name] for name in names]))

            first = state, jnp.zeros((self.per_call, len(names)), jnp.float32)
            loops = self.per_call > 1
            state, rows = lax.fori_loop(0, count, recorded, first) if loops else recorded(0, first)
            return state, {names: rows}

        batches = Split(*(np.broadcast_to(x, (self.per_call, *x.shape)) for x in batch))
        arguments = state, hyper, self._by_device(batches), np.int32(1)
        return self._lower(steps, (None, None, 0, None), arguments, donate_argnums=0)

    def lower_evaluation(self, state: State, hyper: Hyperparameters, batch: Split) -> Any:
        def step(*args: Any) -> Any:
            return lax.all_gather(self.learner.jitted_evaluate(*args), _AXIS, tiled=True)

        arguments = state, hyper, shard(batch, len(self.devices))
        return self._lower(step, (None, None, 0), arguments)

    def compile(self, state: State, hyper: Hyperparameters, batch: Split) -> Any:
        """Compiles the training steps now, so that the time is not counted as training."""
        self._train = self._train or self.lower(state, hyper, batch).compile()
        return self._train

    def place(self, tree: Any) -> Any:
        """Puts a copy of a pytree on each device."""
        return jax.tree.map(functools.partial(_place, self._whole), tree)

    def train(
        self, state: State, hyper: Hyperparameters, batches: Split, count: int = 1
    ) -> tuple[State, Rows]:
        """Starts a step for each of the first of `per_call` batches, and uses up the old state."""
        stacked = self._by_device(batches)
        if len(self.devices) > 1:  # A host sends only what its own devices take.
            stacked = jax.tree.map(functools.partial(_place, self._split), stacked)
        state, rows = self._train(state, hyper, stacked, np.int32(count))
        jax.copy_to_host_async(rows)
        return state, rows

    def local(self, state: State) -> State:
        """The state on a device of this host. It is good until the next step."""
        return jax.tree.map(operator.methodcaller("addressable_data", 0), state)

    def trace(self, state: State, hyper: Hyperparameters, images: np.ndarray) -> RoutingTrace:
        """Traces the routing on one device, so a process may call it by itself."""
        weights = jax.device_put(state._replace(optimizer=None), self.here)
        return self.learner.jitted_trace(weights, hyper, images)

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
        kept = kept.astype(np.float32)
        overall = self.learner.task.overall(kept, split.labels) if np.isfinite(kept).all() else {}
        return means | overall | {"examples": len(kept)}, kept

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
        fixed = self.place(fixed)

        def start(first: int) -> Any:
            batch = shard(
                split.take(np.arange(first, first + size) % split.size), len(self.devices)
            )
            return self._evaluate(*fixed, Split(*(_place(self._split, x) for x in batch)))

        following = start(0)
        for first in range(0, split.size, size):
            results, following = following, first + size < split.size and start(first + size)
            yield jax.tree.map(
                operator.itemgetter(slice(split.size - first)), jax.device_get(results)
            )

    def _by_device(self, batches: Split) -> Split:
        """From `[steps, batch, ...]` to `[devices, steps, rows, ...]`."""
        shape = self.per_call, len(self.devices), -1
        return Split(*(x.reshape(*shape, *x.shape[2:]).swapaxes(0, 1) for x in batches))

    def _lower(
        self, step: Callable[..., Any], in_axes: tuple[int | None, ...], args: Any, **options: Any
    ) -> Any:
        """pmap is told of this host's share, and the program that it makes takes whole arrays."""
        hosts = len({device.process_index for device in self.devices})

        def share(axis: int | None, x: Any) -> np.ndarray:
            shape = x.shape if axis is None else (x.shape[0] // hosts, *x.shape[1:])
            return np.broadcast_to(np.zeros((), x.dtype), shape)

        shares = [
            jax.tree.map(functools.partial(share, axis), tree)
            for axis, tree in zip(in_axes, args, strict=True)
        ]
        options |= {"in_axes": in_axes, "out_axes": None, "devices": self.devices}
        with _tracing:
            return jax.pmap(step, _AXIS, **options).lower(*shares)


def each_step(rows: Rows, count: int) -> list[dict[str, float]]:
    """The metrics of a call's steps. It waits for them."""
    ((names, values),) = rows.items()
    return [dict(zip(names, row, strict=True)) for row in np.asarray(values)[:count].tolist()]


def _place(sharding: NamedSharding, x: Any) -> Any:
    return jax.make_array_from_callback(x.shape, sharding, np.asarray(x).__getitem__)


def _concatenate(trees: list[Any]) -> Any:
    return jax.tree.map(lambda *parts: np.concatenate(parts), *trees)
