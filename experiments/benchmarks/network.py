"""The contenders for the whole network. They start from the same weights, on the same digits."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np
from flax import nnx

from caps_jax.models.trained import to_unit_range
from experiments.benchmarks import entries
from experiments.benchmarks.entries import Build, Heat, Setup
from experiments.benchmarks.timing import Contender
from experiments.benchmarks.workloads import Network
from experiments.data.dataset import Split
from experiments.data.load import load
from experiments.training.config import Config
from experiments.training.parallel import Steps
from experiments.training.scoring import Hyperparameters, Metrics, score
from experiments.training.step import Learner, State


class _Idle(Learner):
    """Its step computes next to nothing, so what is left of the time is the host's."""

    def train(
        self, state: State, hyper: Hyperparameters, batch: Split, shared_over: str | None
    ) -> tuple[State, Metrics]:
        _, metrics = jax.eval_shape(lambda: Learner.train(self, state, hyper, batch, None))
        touched = hyper.learning_rate * batch.images[0, 0, 0, 0] * batch.labels[0]
        return state, {name: touched + n for n, name in enumerate(metrics)}


def heats(network: Network, setup: Setup) -> list[Heat]:
    """Inference is checked by its lengths, and the runner's own step by its loss."""
    # Without shifts, every contender sees the same images.
    config = Config(batch_size=network.batch_size, routing_iters=network.routing_iters, max_shift=0)
    config = dataclasses.replace(config, dtype=setup.dtype, precision=setup.precision)
    dataset = load("mnist")
    rows = np.random.default_rng(0).integers(dataset.train.size, size=config.batch_size)
    batch = dataset.train.take(rows)
    hyper, classes = Hyperparameters.of(config, dataset.image_shape), len(dataset.class_names)
    description = config.describe(dataset)
    weights = jax.device_get(jax.jit(lambda: nnx.state(description.build(nnx.Rngs(0))))())

    def model(**options: Any) -> Any:
        shapes = nnx.eval_shape(lambda: description.build(nnx.Rngs(0), **options))
        return nnx.merge(nnx.graphdef(shapes), weights, copy=True)

    with jax.enable_x64(), jax.default_device(jax.local_devices(backend="cpu")[0]):
        images, targets = batch.images / 255, np.eye(classes)[batch.labels]
        exact = model(dtype="float64", implementation="xla")
        output = nnx.jit(type(exact).__call__)(exact, images, targets)
        loss = np.mean(jax.jit(score)(output, images, batch.labels, hyper)["loss"])
        expected = [np.asarray(loss if network.training else output.lengths)]

    def stepper(kind: type[Learner], implementation: str) -> Contender:
        """A step of the runner's loop: it gathers a batch, sends it, and reads the metrics."""
        net = model(implementation=implementation)
        learner = kind(nnx.graphdef(net), config, total_steps=1000)
        steps, first = Steps(learner, jax.local_devices()[:1]), learner.initial_state(net)
        scratch = entries.scratch_bytes(steps.compile(first, hyper, batch))
        state, numbers = steps.seat([first]), steps.seat([hyper])

        def run() -> Any:
            nonlocal state
            state, metrics = steps.train(state, numbers, steps.feed([dataset.train.take(rows)]))
            return metrics

        return Contender(run, jax.device_get, scratch)

    def build_step(implementation: str) -> tuple[Contender, list[Any]]:
        contender = stepper(Learner, implementation)
        return contender, [contender.run()["loss"][0]]

    def build_inference(implementation: str) -> tuple[Contender, list[Any]]:
        graph = nnx.graphdef(model(implementation=implementation))
        inputs = jax.device_put((weights, batch.images))
        compiled, scratch = entries.compile_jax(
            lambda state, x: nnx.merge(graph, state)(to_unit_range(x)).lengths, *inputs
        )
        contender = Contender(lambda: compiled(*inputs), scratch_bytes=scratch)
        return contender, [contender.run()]

    def build_torch(pytorch: Any) -> tuple[Contender, list[Any]]:
        peer = pytorch.CapsNet(nnx.to_pure_dict(weights), config)
        make = pytorch.training_step if network.training else pytorch.inference
        contender = Contender(make(peer, batch, setup.dtype), pytorch.wait)
        return contender, [pytorch.to_numpy(contender.run())]

    builds: dict[str, Build] = {
        entries.ours(name): functools.partial(
            build_step if network.training else build_inference, name
        )
        for name in setup.implementations
    }
    if setup.pytorch:
        builds[entries.TORCH] = functools.partial(build_torch, setup.pytorch)
    if not network.training:
        return [Heat("forward", expected, builds)]
    return [Heat("with gradients", expected, builds, host=stepper(_Idle, "xla"))]
