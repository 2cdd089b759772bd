"""Spreads a run's steps over the devices of all hosts. This is the one place that calls pmap."""

import contextlib
import functools
import math
import operator
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from caps_jax.data.dataset import Split
from caps_jax.data.tiles import Ragged, Tiles
from caps_jax.models.classifier import RoutingTrace
from caps_jax.tasks.task import Hyperparameters, Metrics
from caps_jax.training.step import Learner, State

# Maps the metrics' names to one array, which has a row of their values for each step of a call.
MetricRows = dict[tuple[str, ...], Array]

_AXIS = "devices"
_tracing = threading.Lock()  # A thread that waits for this then finds the step already traced.


def all_devices() -> list[Any]:
    return sorted(jax.devices(), key=lambda device: device.process_index)


def shard(batch: Split, devices: int) -> Split:
    """Gives the batch a leading device axis."""
    return Split(*(x.reshape(devices, -1, *x.shape[1:]) for x in batch))


class Steps:
    """A learner's steps, compiled for devices that each take a part of every batch.

    Every process that has some of the devices must make the same calls. `per_call` is the most
    training steps that the devices take for one call from the host.
    """

    def __init__(self, learner: Learner, devices: Sequence[Any], per_call: int = 1) -> None:
        self.learner, self.devices, self.per_call = learner, list(devices), per_call
        mesh = Mesh(self.devices, _AXIS)
        self._replicated = NamedSharding(mesh, PartitionSpec())
        self._sharded = NamedSharding(mesh, PartitionSpec(_AXIS))
        self._train: Any = None
        self._evaluate: Any = None

    @property
    def local_device(self) -> Any:
        """The first of the devices on this host."""
        return next(x for x in self.devices if x.process_index == jax.process_index())

    def lower(self, state: State, hyper: Hyperparameters, batch: Split) -> Any:
        """Lowers the training steps of one call. The arguments may be shapes."""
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
        return jax.tree.map(functools.partial(_place, self._replicated), tree)

    def train(
        self, state: State, hyper: Hyperparameters, batches: Split, count: int = 1
    ) -> tuple[State, MetricRows]:
        """Starts a step on each of the first `count` of `per_call` batches. `state` is donated."""
        stacked = self._by_device(batches)
        if len(self.devices) > 1:  # A host sends only what its own devices take.
            stacked = jax.tree.map(functools.partial(_place, self._sharded), stacked)
        state, rows = self._train(state, hyper, stacked, np.int32(count))
        jax.copy_to_host_async(rows)
        return state, rows

    def local(self, state: State) -> State:
        """Returns this host's copy of the state, which the next step overwrites."""
        return jax.tree.map(operator.methodcaller("addressable_data", 0), state)

    def trace(self, state: State, hyper: Hyperparameters, images: np.ndarray) -> RoutingTrace:
        """Traces the routing on one device, so a process may call it by itself."""
        weights = jax.device_put(state._replace(optimizer=None), self.local_device)
        return self.learner.jitted_trace(weights, hyper, images)

    def predict(self, state: State, hyper: Hyperparameters, split: Split) -> Any:
        """Returns the network's whole output for a few examples, or the masks of tiled ones."""
        if not isinstance(split.images, Ragged):
            return _concatenate([output for _, output in self._in_batches(state, hyper, split)])
        tiles, masks = Tiles(*split), [np.zeros_like(x) for x in split.labels]
        each = (
            x for _, output in self._in_batches(state, hyper, tiles) for x in output.probabilities
        )
        for row, tile, probabilities in zip(tiles.rows, tiles.places, each, strict=True):
            masks[row][tile.owned] = probabilities[tile.within].argmax(-1)
        return masks

    def evaluate(
        self,
        state: State,
        hyper: Hyperparameters,
        split: Split,
        own_masks: np.ndarray | None = None,
    ) -> tuple[dict[str, float], np.ndarray]:
        """Returns a split's scores with its count of "examples", and the task's `eval_outputs`.

        A tiled image has the mean of its tiles' metrics, and the sum of their outputs.
        """
        task, kept, done = self.learner.task, [], 0
        tiles = Tiles(*split) if isinstance(split.images, Ragged) else None
        for metrics, output in self._in_batches(state, hyper, tiles or split):
            rows = slice(done, done := done + len(metrics["loss"]))
            masks = None if own_masks is None else own_masks[rows]
            kept.append((metrics, task.eval_outputs(output, masks)))
        metrics, outputs = _concatenate(kept)
        if tiles:
            _, firsts, counts = np.unique(tiles.rows, return_index=True, return_counts=True)
            metrics = {name: np.add.reduceat(x, firsts) / counts for name, x in metrics.items()}
            outputs = np.add.reduceat(outputs, firsts)
        means = {name: float(values.mean(dtype=np.float64)) for name, values in metrics.items()}
        outputs = outputs.astype(np.float32)
        overall = task.overall(outputs, split.labels) if np.isfinite(outputs).all() else {}
        return means | overall | {"examples": len(outputs)}, outputs

    def _in_batches(
        self, state: State, hyper: Hyperparameters, split: Split | Tiles
    ) -> Iterator[tuple[Metrics, Any]]:
        """Yields each batch's metrics and output. The last is padded, and the padding dropped."""
        size = math.ceil(self.learner.config.batch_size / len(self.devices)) * len(self.devices)
        fixed = state._replace(optimizer=None), hyper
        if self._evaluate is None:
            example = Split(*split.take(np.zeros(size, int)))
            self._evaluate = self.lower_evaluation(*fixed, example).compile()
        fixed = self.place(fixed)

        def start(first: int) -> Any:
            rows = np.arange(first, first + size) % split.size
            batch = shard(Split(*split.take(rows)), len(self.devices))
            return self._evaluate(*fixed, Split(*(_place(self._sharded, x) for x in batch)))

        following = start(0)
        for first in range(0, split.size, size):
            results = following
            if first + size < split.size:  # The devices work on the next batch while this is read.
                following = start(first + size)
            without_padding = operator.itemgetter(slice(split.size - first))
            yield jax.tree.map(without_padding, jax.device_get(results))

    def _by_device(self, batches: Split) -> Split:
        """Reshapes `[steps, batch, ...]` to `[devices, steps, rows, ...]`."""
        shape = self.per_call, len(self.devices), -1
        return Split(*(x.reshape(*shape, *x.shape[2:]).swapaxes(0, 1) for x in batches))

    def _lower(
        self, step: Callable[..., Any], in_axes: tuple[int | None, ...], args: Any, **options: Any
    ) -> Any:
        """pmap is lowered for this host's shard of each array. The program takes global arrays."""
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
            lowered = jax.pmap(step, _AXIS, **options).lower(*shares)
        # pmap's cache would keep the step and its compiled program for ever, and JAX has no public
        # way to drop one entry.
        with contextlib.suppress(KeyError, AttributeError):
            sys.modules["jax._src.pmap"]._cached_shard_map.evict_function(step)
        return lowered


def each_step(rows: MetricRows, count: int) -> list[dict[str, float]]:
    """Waits for a call to end, and returns the metrics of each of its steps."""
    ((names, values),) = rows.items()
    return [dict(zip(names, row, strict=True)) for row in np.asarray(values)[:count].tolist()]


def _place(sharding: NamedSharding, x: Any) -> Any:
    return jax.make_array_from_callback(x.shape, sharding, np.asarray(x).__getitem__)


def _concatenate(trees: list[Any]) -> Any:
    return jax.tree.map(lambda *parts: np.concatenate(parts), *trees)
