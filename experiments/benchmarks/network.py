"""The contenders for the whole network. They start from the same weights, on the same images."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from caps_jax.data.dataset import Dataset, Split
from caps_jax.data.load import load
from caps_jax.models.pixels import to_unit_range
from caps_jax.racing import entries
from caps_jax.racing.entries import Build, Case, Setup
from caps_jax.racing.timing import Contender
from caps_jax.tasks.losses import score
from caps_jax.training.config import Config
from caps_jax.training.hyperparameters import Hyperparameters, Metrics
from caps_jax.training.parallel import Steps, each_step
from caps_jax.training.recipes import with_defaults
from caps_jax.training.step import Learner, State
from experiments.benchmarks.workloads import Network

_PHOTO, _PHOTO_CLASSES = (64, 64, 3), tuple("abcde")
_DEPTH = 10  # A whole network may round this many times as much as one routing layer.


class Idle(Learner):
    """Its step computes next to nothing, so what is left of the time is the host's."""

    def train(
        self, state: State, hyper: Hyperparameters, batch: Split, shared_over: str | None
    ) -> tuple[State, Metrics]:
        _, metrics = jax.eval_shape(lambda: Learner.train(self, state, hyper, batch, None))
        touched = hyper.learning_rate * batch.images[0, 0, 0, 0] * batch.labels[0]
        return state._replace(step=state.step + 1), {
            name: touched + n for n, name in enumerate(metrics)
        }


def problem(network: Network, **settings: Any) -> tuple[Config, Dataset]:
    """The runner's default settings for the workload, and its data. Photos are seeded noise."""
    if network.photos:
        images = np.random.default_rng(0).integers(
            256, size=(network.batch_size, *_PHOTO), dtype=np.uint8
        )
        split = Split(images, np.arange(len(images), dtype=np.int32) % len(_PHOTO_CLASSES))
        dataset = Dataset("photos", _PHOTO_CLASSES, split, split, split)
    else:
        dataset = load("mnist")
    given = {name: getattr(network, name) for name in ("model", "batch_size", "routing_iters")}
    return with_defaults(
        given | dict(network.settings) | settings | {"dataset": dataset.name}, dataset
    ), dataset


def cases(network: Network, setup: Setup) -> list[Case]:
    """Inference is checked by its lengths, and the runner's own step by its loss and gradients.

    An untrained loss hardly depends on the routing, but the gradients on both sides of it do.
    A network with settings may know no float64, so it is checked against itself on "plain".
    """
    # Without augmentation, every contender sees the same images.
    unaugmented = {"max_shift": 0, "flip": False, "brightness": 0.0, "contrast": 0.0}
    config, dataset = problem(network, dtype=setup.dtype, precision=setup.precision, **unaugmented)
    rows = np.random.default_rng(0).integers(dataset.train.size, size=config.batch_size)
    batch = dataset.train.take(rows)
    hyper, classes = Hyperparameters.of(config, dataset.image_shape), len(dataset.class_names)
    description = config.describe(dataset)
    weights = jax.device_get(jax.jit(lambda: nnx.state(description.build(nnx.Rngs(0))))())

    def model(**options: Any) -> Any:
        shapes = nnx.eval_shape(lambda: description.build(nnx.Rngs(0), **options))
        return nnx.merge(nnx.graphdef(shapes), weights, copy=True)

    def exact_results(witnesses: list[Any], net: Any, images: Any, targets: Any) -> Any:
        net = nnx.clone(net)
        for variable, value in zip(_witnesses(net), witnesses, strict=True):
            variable.set_value(value)
        output = net(images, targets)
        return jnp.mean(score(output, images, batch.labels, hyper)["loss"]), output.lengths

    def in_float64() -> list[Any]:
        with jax.enable_x64(), jax.default_device(jax.local_devices(backend="cpu")[0]):
            exact = model(dtype="float64", implementation="xla")
            witnesses = [np.float64(x[...]) for x in _witnesses(exact)]
            (loss, lengths), grads = jax.device_get(
                jax.jit(jax.value_and_grad(exact_results, has_aux=True))(
                    witnesses, exact, batch.images / 255, np.eye(classes)[batch.labels]
                )
            )
        return [loss, *grads] if network.training else [lengths]

    def stepper(kind: type[Learner], implementation: str) -> tuple[Contender, list[Any]]:
        """A step of the runner's loop: it gathers a batch, sends it, and reads the metrics."""
        net = model(implementation=implementation)
        learner = kind.of(net, config, total_steps=1000)
        steps, first = Steps(learner, jax.local_devices()[:1]), learner.initial_state(net)
        scratch = entries.scratch_bytes(steps.compile(first, hyper, batch))
        state, numbers = steps.place((first, hyper))

        def run() -> Any:
            nonlocal state
            state, metrics = steps.train(state, numbers, dataset.train.take(rows[None]))
            return metrics

        loss = each_step(run(), 1)[0]["loss"]
        if network.settings:
            moments = [np.concatenate([np.ravel(x) for x in jax.tree.leaves(state.optimizer.mu)])]
        else:
            moments = _witnesses(nnx.merge(learner.graph, state.optimizer.mu, state.variables))
        grads = [np.asarray(x[...]) / (1 - config.adam_b1) for x in moments]
        return Contender(run, jax.device_get, scratch), [loss, *grads]

    def build_inference(implementation: str) -> tuple[Contender, list[Any]]:
        (net := model(implementation=implementation)).eval()
        graph = nnx.graphdef(net)
        inputs = jax.device_put((weights, batch.images))
        compiled, scratch = entries.compile_jax(
            lambda state, x: nnx.merge(graph, state)(to_unit_range(x)).lengths, *inputs
        )
        contender = Contender(lambda: compiled(*inputs), scratch_bytes=scratch)
        return contender, [contender.run()]

    def build_torch(pytorch: Any, eager: bool) -> tuple[Contender, list[Any]]:
        make = pytorch.training_step if network.training else pytorch.inference
        contender = Contender(make(nnx.to_pure_dict(weights), config, batch, eager), pytorch.wait)
        return contender, [*map(pytorch.to_numpy, contender.run())]

    build = functools.partial(stepper, Learner) if network.training else build_inference
    builds: dict[str, Build] = {
        entries.ours(name): functools.partial(build, name) for name in setup.implementations
    }
    with jax.default_matmul_precision("highest"):
        expected = jax.device_get(build("plain")[1]) if network.settings else in_float64()
    if setup.pytorch and not network.settings:
        builds[entries.TORCH] = functools.partial(build_torch, setup.pytorch, False)
        builds[entries.TORCH_EAGER] = functools.partial(build_torch, setup.pytorch, True)
    mode, host = (
        ("with gradients", stepper(Idle, "xla")[0]) if network.training else ("forward", None)
    )
    return [Case(mode, config.batch_size, expected, builds, _DEPTH * setup.tolerance, host=host)]


def _witnesses(net: Any) -> list[Any]:
    """The weights whose gradients are checked: the vote matrices, and the children's bias."""
    return [net.classes.kernel, net.primary.conv.bias if hasattr(net, "primary") else net.bias]
