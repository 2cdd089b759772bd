"""Compiles a learner's steps for a group of devices, so that one call takes many batches."""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from caps_jax.data.dataset import Split
from caps_jax.data.tiles import Ragged, Tiles
from caps_jax.models.classifier import RoutingTrace
from caps_jax.tasks.task import Hyperparameters, Metrics, Scores
from caps_jax.training.devices import AXIS, DeviceGroup
from caps_jax.training.step import Learner, State

# Maps the metrics' names to one array, which has a row of their values for each step of a call.
MetricRows = dict[tuple[str, ...], Array]


class Feeding(NamedTuple):
    """How the devices get their batches.

    Attributes:
        steps, eval_batches: The batches in one call, in training and in evaluation.
        held: The number of training examples, if each device holds them all. The host then sends
            only the rows of each batch. With 0 it sends the batches.
    """

    steps: int = 1
    eval_batches: int = 1
    held: int = 0


class Evaluation(NamedTuple):
    """A split's scores with its count of "examples", and each example's values.

    Attributes:
        outputs: The task's `eval_outputs`.
        metrics: The values whose means are among the scores, such as the loss.
    """

    scores: Scores
    outputs: np.ndarray
    metrics: dict[str, np.ndarray]


class Steps:
    """A learner's steps, compiled for devices that each take a part of every batch.

    Every process that has some of the devices must make the same calls.
    """

    def __init__(
        self, learner: Learner, devices: Sequence[Any], feeding: Feeding | None = None
    ) -> None:
        self.learner, self.group, self.feeding = learner, DeviceGroup(devices), feeding or Feeding()
        self._eval_batch_size = math.ceil(learner.config.batch_size / len(devices)) * len(devices)
        self._train: Any = None
        self._evaluate: Any = None

    def lower(self, state: State, hyper: Hyperparameters, batch: Split) -> Any:
        """Lowers the training steps of one call. The state may be shapes."""
        axis = AXIS if len(self.group) > 1 else None
        length, held_size = self.feeding.steps, self.feeding.held
        example_shapes = [x.shape[1:] for x in batch]

        def steps(state: State, hyper: Hyperparameters, held: Any, fed: Any, count: Array) -> Any:
            def step(state: State, inputs: tuple[Array, Any]) -> tuple[State, MetricRows]:
                is_wanted, fed = inputs
                examples = _gather(held, fed, example_shapes) if held_size else fed
                after, metrics = self.learner.jitted_train(state, hyper, examples, axis)
                if length > 1:
                    # A loop to a traced count would make a GPU wait for the host at each step.
                    after = jax.tree.map(functools.partial(jnp.where, is_wanted), after, state)
                names = tuple(sorted(metrics))
                return after, {names: jnp.stack([jnp.float32(metrics[x]) for x in names])}

            return _scan(step, state, (jnp.arange(length) < count, fed))

        held: Split | None = None
        fed: Any = _repeated(batch, length)
        if held_size:
            flat = [jax.ShapeDtypeStruct((held_size, x[0].size), x.dtype) for x in batch]
            held, fed = Split(*flat), np.zeros((length, batch.size), np.int32)
        arguments = state, hyper, held, self.group.by_device(fed), np.int32(1)
        in_axes = None, None, None, 0, None  # Only `fed` differs between the devices.
        return self.group.lower(steps, in_axes, arguments, donate_argnums=0)

    def lower_evaluation(self, state: State, hyper: Hyperparameters, batch: Split) -> Any:
        def steps(state: State, hyper: Hyperparameters, batches: Split) -> Any:
            def step(_: None, batch: Split) -> tuple[None, Any]:
                return None, self.learner.jitted_evaluate(state, hyper, batch)

            _, results = _scan(step, None, batches)  # [batches, this device's rows, ...]
            results = lax.all_gather(results, AXIS, axis=1, tiled=True)
            return jax.tree.map(lambda x: lax.collapse(x, 0, 2), results)

        batches = self.group.by_device(_repeated(batch, self.feeding.eval_batches))
        return self.group.lower(steps, (None, None, 0), (state, hyper, batches))

    def compile(self, state: State, hyper: Hyperparameters, batch: Split) -> Any:
        """Compiles the training steps now, so that the time is not counted as training."""
        self._train = self._train or self.lower(state, hyper, batch).compile()
        return self._train

    def hold(self, split: Split) -> Split:
        """Puts the training split on each device. Examples are flat, so that no axis is padded."""
        flat = Split(*(x.reshape(len(x), -1) for x in split.take(slice(None))))
        return self.group.share_with_each(flat)

    def train(
        self,
        state: State,
        hyper: Hyperparameters,
        fed: Split | np.ndarray,
        count: int = 1,
        held: Split | None = None,
    ) -> tuple[State, MetricRows]:
        """Starts a step on each of the first `count` batches of a call. `state` is donated.

        `fed` has all the call's batches or, if the examples are `held`, their rows.
        """
        dealt = self.group.deal(fed) if len(self.group) > 1 else self.group.by_device(fed)
        state, rows = self._train(state, hyper, held, dealt, np.int32(count))
        jax.copy_to_host_async(rows)
        return state, rows

    def local(self, state: State) -> State:
        """Returns this host's copy of the state, which the next step overwrites."""
        return jax.tree.map(lambda x: x.addressable_data(0), state)

    def trace(self, state: State, hyper: Hyperparameters, images: Any) -> RoutingTrace:
        """Traces the routing on one device, so a process may call it by itself."""
        images = jax.device_put(images, self.group.local_device)
        return self.learner.jitted_trace(state._replace(optimizer=None), hyper, images)

    def predict(self, state: State, hyper: Hyperparameters, split: Split) -> Any:
        """Returns the network's whole output for a few examples, or the masks of tiled ones."""
        if not isinstance(split.images, Ragged):
            return _concatenate([output for _, output in self._in_calls(state, hyper, split)])
        tiles, masks = Tiles(*split), [np.zeros_like(x) for x in split.labels]
        calls = self._in_calls(state, hyper, tiles)
        each = (x for _, output in calls for x in output.probabilities)
        for row, tile, probabilities in zip(tiles.rows, tiles.places, each, strict=True):
            masks[row][tile.owned] = probabilities[tile.within].argmax(-1)
        return masks

    def evaluate(
        self,
        state: State,
        hyper: Hyperparameters,
        split: Split,
        own_masks: np.ndarray | None = None,
        dealt: Iterable[Split] | None = None,
    ) -> Evaluation:
        """Scores a split.

        A tiled image has the mean of its tiles' metrics, and the sum of their outputs. `dealt` is
        what `deal` gave for the split, if the caller has kept that on the devices.
        """
        task, kept, done = self.learner.task, [], 0
        tiles = Tiles(*split) if isinstance(split.images, Ragged) else None
        for metrics, output in self._in_calls(state, hyper, tiles or split, dealt):
            count = len(metrics["loss"])
            masks = None if own_masks is None else own_masks[done : done + count]
            kept.append((metrics, task.eval_outputs(output, masks)))
            done += count
        each, outputs = _concatenate(kept)
        if tiles:
            _, firsts, counts = np.unique(tiles.rows, return_index=True, return_counts=True)
            each = {name: np.add.reduceat(x, firsts) / counts for name, x in each.items()}
            outputs = np.add.reduceat(outputs, firsts)
        means = {name: float(values.mean(dtype=np.float64)) for name, values in each.items()}
        outputs = outputs.astype(np.float32)
        overall = task.overall(outputs, split.labels) if np.isfinite(outputs).all() else {}
        return Evaluation(means | overall | {"examples": len(outputs)}, outputs, each)

    def deal(self, split: Split | Tiles) -> Iterator[Split]:
        """Sends the devices the batches of each call of an evaluation. The last call is padded."""
        shape = self.feeding.eval_batches, self._eval_batch_size
        for first in range(0, split.size, math.prod(shape)):
            arrays = split.take(np.arange(first, first + math.prod(shape)) % split.size)
            yield self.group.deal(Split(*(x.reshape(*shape, *x.shape[1:]) for x in arrays)))

    def _in_calls(
        self,
        state: State,
        hyper: Hyperparameters,
        split: Split | Tiles,
        dealt: Iterable[Split] | None = None,
    ) -> Iterator[tuple[Metrics, Any]]:
        """Yields the metrics and the output of each call's examples, without the padding."""
        fixed = state._replace(optimizer=None), hyper
        if self._evaluate is None:
            example = Split(*split.take(np.zeros(self._eval_batch_size, int)))
            self._evaluate = self.lower_evaluation(*fixed, example).compile()
        fixed = self.group.share_with_each(fixed)
        started = (self._evaluate(*fixed, batches) for batches in dealt or self.deal(split))
        following = next(started)
        for first in range(0, split.size, self.feeding.eval_batches * self._eval_batch_size):
            # The devices work on the next call while this one is read.
            results, following = following, next(started, None)
            without_padding = operator.itemgetter(slice(split.size - first))
            yield jax.tree.map(without_padding, jax.device_get(results))


def each_step(rows: MetricRows, count: int) -> list[dict[str, float]]:
    """Waits for a call to end, and returns the metrics of each of its steps."""
    ((names, values),) = rows.items()
    return [dict(zip(names, row, strict=True)) for row in np.asarray(values)[:count].tolist()]


def _scan(step: Callable[..., Any], carry: Any, inputs: Any) -> tuple[Any, Any]:
    """Like `lax.scan`, but a single step is no loop."""
    if len(jax.tree.leaves(inputs)[0]) > 1:
        return lax.scan(step, carry, inputs)
    carry, outputs = step(carry, jax.tree.map(lambda x: x[0], inputs))
    return carry, jax.tree.map(lambda x: x[None], outputs)


def _gather(held: Split, rows: Array, shapes: list[tuple[int, ...]]) -> Split:
    pairs = zip(held.take(rows), shapes, strict=True)
    return Split(*(x.reshape(len(rows), *shape) for x, shape in pairs))


def _repeated(batch: Split, count: int) -> Split:
    return Split(*(np.broadcast_to(x, (count, *x.shape)) for x in batch))


def _concatenate(trees: list[Any]) -> Any:
    return jax.tree.map(lambda *parts: np.concatenate(parts), *trees)
