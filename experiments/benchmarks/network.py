"""Builds a whole network's benchmark case. All contenders get the same weights and images."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from caps_jax.config import defaults
from caps_jax.config.networks import network_spec
from caps_jax.config.settings import Config
from caps_jax.data.dataset import Dataset, Split
from caps_jax.data.decoding.pixels import to_unit_range
from caps_jax.data.load import load
from caps_jax.racing import measure
from caps_jax.racing.measure import Built, Case, Contender, Setup
from caps_jax.tasks.task import Hyperparameters, Metrics
from caps_jax.training.parallel import Steps, each_step
from caps_jax.training.step import Learner, State, make_task
from experiments.benchmarks.workloads import Network

_PHOTO_SHAPE, _PHOTO_CLASSES = (64, 64, 3), tuple("abcde")
_TOLERANCE_FACTOR = 10  # A network's rounding error may be this many times a layer's.


class IdleLearner(Learner):
    """A learner whose step computes almost nothing, so that timing it measures the host."""

    def train(
        self, state: State, hyper: Hyperparameters, batch: Split, axis_name: str | None
    ) -> tuple[State, Metrics]:
        _, metrics = jax.eval_shape(lambda: Learner.train(self, state, hyper, batch, None))
        touched = hyper.learning_rate * batch.images[0, 0, 0, 0] * batch.labels[0]
        metrics = {name: touched + n for n, name in enumerate(metrics)}
        return state._replace(step=state.step + 1), metrics


def config_and_dataset(network: Network, **settings: Any) -> tuple[Config, Dataset]:
    """Returns the runner's default config for a workload, and its data. Photos are seeded noise."""
    if network.photos:
        shape = (network.batch_size, *_PHOTO_SHAPE)
        images = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
        split = Split(images, np.arange(len(images), dtype=np.int32) % len(_PHOTO_CLASSES))
        dataset = Dataset("photos", _PHOTO_CLASSES, split, split, split)
    else:
        dataset = load("mnist")
    given = {name: getattr(network, name) for name in ("model", "batch_size", "routing_iters")}
    flags = given | dict(network.settings) | settings | {"dataset": dataset.name}
    return defaults.resolve(defaults.choose_model(flags, {}), dataset), dataset


def cases(network: Network, setup: Setup) -> list[Case]:
    """Returns a case that checks inference by its lengths, or a step by its loss and gradients.

    An untrained loss hardly depends on the routing, but the gradients on both sides of it do.
    A network with extra settings may not support float64, so its reference is "plain".
    """
    # Without augmentation or scaling, every contender sees the same images.
    unaugmented = {"max_shift": 0, "scale_input": False}
    config, dataset = config_and_dataset(
        network, dtype=setup.dtype, precision=setup.precision, **unaugmented
    )
    rows = np.random.default_rng(0).integers(dataset.train.size, size=config.batch_size)
    batch = dataset.train.take(rows)
    hyper, classes = Hyperparameters.of(config), len(dataset.class_names)
    spec = network_spec(config, dataset)
    task: Any = make_task(config, dataset.class_names)
    weights = jax.device_get(jax.jit(lambda: nnx.state(spec.build(nnx.Rngs(0))))())

    def model(**options: Any) -> Any:
        return nnx.merge(nnx.graphdef(spec.shapes(**options)), weights, copy=True)

    def exact_results(checked: list[Any], net: Any, images: Any, targets: Any) -> Any:
        net = nnx.clone(net)
        for variable, value in zip(_checked_params(net), checked, strict=True):
            variable.set_value(value)
        output = net(images, targets)
        return jnp.mean(task.score(output, images, batch.labels, hyper)["loss"]), output.lengths

    def float64_reference() -> list[Any]:
        with jax.enable_x64(), jax.default_device(jax.local_devices(backend="cpu")[0]):
            exact = model(dtype="float64", implementation="xla")
            checked = [np.float64(x[...]) for x in _checked_params(exact)]
            (loss, lengths), grads = jax.device_get(
                jax.jit(jax.value_and_grad(exact_results, has_aux=True))(
                    checked, exact, batch.images / 255, np.eye(classes)[batch.labels]
                )
            )
        return [loss, *grads] if network.training else [lengths]

    def build_step(learner_cls: type[Learner], implementation: str, **options: Any) -> Built:
        """Builds a step of the runner's loop: gather a batch, send it, and read the metrics."""
        net = model(implementation=implementation, **options)
        learner = learner_cls.of(net, config, 1000, task)
        steps, first = Steps(learner, jax.local_devices()[:1]), learner.initial_state(net)
        scratch = measure.scratch_bytes(steps.compile(first, hyper, batch))
        state, placed_hyper = steps.group.copy_to_each((first, hyper))

        def run() -> Any:
            nonlocal state
            state, metrics = steps.train(state, placed_hyper, dataset.train.take(rows[None]))
            return metrics

        loss = each_step(run(), 1)[0]["loss"]
        mu = optax.tree.get(state.optimizer, "mu")  # Adam's first moments
        if network.settings:
            moments = [np.concatenate([np.ravel(x) for x in jax.tree.leaves(mu)])]
        else:
            moments = _checked_params(nnx.merge(learner.graph, mu, state.variables))
        grads = [np.asarray(x[...]) / (1 - config.adam_b1) for x in moments]
        return Contender(run, jax.device_get, scratch), [loss, *grads]

    def build_inference(implementation: str, **options: Any) -> Built:
        net = model(implementation=implementation, **options)
        net.eval()
        graph = nnx.graphdef(net)
        inputs = jax.device_put((weights, batch.images))
        lengths = jax.jit(lambda state, x: nnx.merge(graph, state)(to_unit_range(x)).lengths)
        compiled = lengths.lower(*inputs).compile()
        scratch = measure.scratch_bytes(compiled)
        contender = Contender(lambda: compiled(*inputs), scratch_bytes=scratch)
        return contender, [contender.run()]

    build = functools.partial(build_step, Learner) if network.training else build_inference
    builds = {measure.label(name): functools.partial(build, name) for name in setup.implementations}
    with jax.default_matmul_precision("highest"):
        if network.settings:  # A layer's own precision overrules the default.
            highest = {"precision": "highest"} if "precision" in spec.arguments else {}
            expected = jax.device_get(build("plain", **highest)[1])
        else:
            expected = float64_reference()
    if setup.pytorch and not network.settings:
        twin = functools.partial(setup.pytorch.network, nnx.to_pure_dict(weights), config, batch)
        builds[measure.TORCH] = functools.partial(twin, network.training, eager=False)
        builds[measure.TORCH_EAGER] = functools.partial(twin, network.training, eager=True)
    mode = "with gradients" if network.training else "forward"
    host = build_step(IdleLearner, "xla")[0] if network.training else None
    tolerance = _TOLERANCE_FACTOR * setup.tolerance
    return [Case(mode, config.batch_size, expected, builds, tolerance, host=host)]


def _checked_params(net: Any) -> list[Any]:
    """Returns the weights whose gradients are checked: the vote matrices and children's bias."""
    return [net.classes.kernel, net.primary.conv.bias if hasattr(net, "primary") else net.bias]
