"""The contenders for each workload. Each is checked against the others before it is timed."""

import functools
import importlib
import importlib.util
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax import Array

from caps_jax import dynamic_routing
from experiments.benchmarks.textbook import textbook_routing
from experiments.benchmarks.timing import Contender
from experiments.data.mnist import load_mnist
from experiments.errors import RunError
from experiments.training.config import Config
from experiments.training.parallel import Steps
from experiments.training.step import Hyperparameters, Learner

_PAPER_WEIGHTS = (1152, 10, 8, 16)
_TORCH = "PyTorch, torch.compile"


def find_pytorch() -> ModuleType | None:
    """The PyTorch baselines, if PyTorch is installed and can use the device that JAX is on."""
    if importlib.util.find_spec("torch") is None:
        return None
    pytorch = importlib.import_module("experiments.benchmarks.pytorch")
    return pytorch if pytorch.device_for(jax.default_backend()) else None


def routing(config: Config, back_end: str, pytorch: ModuleType | None) -> list[Contender]:
    """The paper's routing layer, with the gradients of its input and its weights."""
    children, parents, in_dim, out_dim = _PAPER_WEIGHTS
    rng, iters = np.random.default_rng(0), config.routing_iters
    u = 0.2 * rng.standard_normal((config.batch_size, children, in_dim), np.float32)
    w = 0.1 * rng.standard_normal(_PAPER_WEIGHTS, np.float32)
    dv = rng.standard_normal((config.batch_size, parents, out_dim), np.float32)
    functions: dict[str, Callable[..., Array]] = {
        f'caps_jax "{name}"': functools.partial(dynamic_routing, implementation=name)
        for name in (back_end, "xla")
    }
    functions["Textbook JAX"] = textbook_routing
    contenders = [_with_gradients(name, f, iters, u, w, dv) for name, f in functions.items()]
    results = [contender.run() for contender in contenders]
    if pytorch:
        run = pytorch.routing_gradients(u, w, dv, iters, pytorch.device_for(jax.default_backend()))
        contenders.append(Contender(_TORCH, run))
        results.append([x.cpu().numpy() for x in run()])
    check_agreement(contenders, results)
    return contenders


def training_step(config: Config, back_end: str, pytorch: ModuleType | None) -> list[Contender]:
    """The runner's own step on one device: the whole network, its losses and Adam."""
    dataset = load_mnist(validation_size=0)
    batch = dataset.train.take(np.arange(config.batch_size) % dataset.train.size)
    model = config.describe(dataset).build(nnx.Rngs(0), implementation=back_end)
    weights = jax.tree.map(np.array, nnx.to_pure_dict(nnx.state(model)))
    learner = Learner(nnx.graphdef(model), config, len(dataset.class_names), total_steps=1000)
    steps = Steps(learner, Hyperparameters.of(config, dataset.image_shape), devices=1)
    state = learner.initial_state(model)

    def run() -> float:
        nonlocal state
        state, metrics = jax.block_until_ready(steps.train(state, batch))
        return float(metrics["loss"])

    contenders = [Contender(f'caps_jax "{back_end}"', run)]
    if pytorch:
        peer = pytorch.CapsNet(weights, config.primary_gain, config.routing_iters)
        device = pytorch.device_for(jax.default_backend())
        contenders.append(Contender(_TORCH, pytorch.training_step(peer, batch, device)))
    check_agreement(contenders, [[contender.run()] for contender in contenders])
    return contenders


def check_agreement(contenders: list[Contender], results: list[Any]) -> None:
    """Raises RunError unless every contender's arrays are those of the first."""
    # Accelerators multiply float32 at a lower precision by default.
    tolerance = 1e-4 if jax.default_backend() == "cpu" else 5e-2
    for contender, arrays in zip(contenders, results, strict=True):
        for got, expected in zip(arrays, results[0], strict=True):
            error = np.linalg.norm(np.subtract(got, expected)) / np.linalg.norm(expected)
            if not error < tolerance:
                raise RunError(f"{contender.name} differs from {contenders[0].name} by {error:.1e}")


def _with_gradients(
    name: str, route: Callable[..., Array], iters: int, *arrays: np.ndarray
) -> Contender:
    def value_and_gradients(u: Array, w: Array, dv: Array) -> tuple[Array, ...]:
        v, pull_back = jax.vjp(lambda u, w: route(u, w, iters), u, w)
        return v, *pull_back(dv)

    inputs = jax.device_put(arrays)
    compiled = jax.jit(value_and_gradients).lower(*inputs).compile()
    memory = compiled.memory_analysis()
    scratch_bytes = memory.temp_size_in_bytes if memory else None
    return Contender(name, lambda: jax.block_until_ready(compiled(*inputs)), scratch_bytes)
