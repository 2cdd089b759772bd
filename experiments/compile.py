"""Compiles routing and the training step for an accelerator, without the hardware.

python -m experiments.compile --target=v5e

It shows what the real compiler refuses, the memory it needs and on a GPU the kernels it launches,
but runs and times nothing. docs/accelerators.md says what to install.
"""

import dataclasses
from typing import Any

import jax
from flax import nnx

from caps_jax.kernels.backends import with_forms
from caps_jax.racing.layer import Layer, routing_of, with_gradients
from caps_jax.support.console import say
from caps_jax.support.errors import RunError, one_line
from caps_jax.support.settings import check, one_of, setting
from caps_jax.training.hyperparameters import Hyperparameters
from caps_jax.training.parallel import Steps
from caps_jax.training.step import Learner
from experiments import command
from experiments.benchmarks.launches import work_of
from experiments.benchmarks.network import problem
from experiments.benchmarks.targets import TARGETS, absent_devices
from experiments.benchmarks.textbook import textbook_of
from experiments.benchmarks.workloads import NAMES, Network, select

_TEXTBOOK = "textbook"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    target: str = setting("v5e", "The accelerator.", one_of(*TARGETS))
    workload: str = setting("paper,odd,shared,step", "What to compile.", NAMES)
    dtype: str = setting("float32", "Type of the inputs.", one_of("float32", "bfloat16"))
    precision: str = setting("default", "Precision of products.", one_of("default", "highest"))

    def __post_init__(self) -> None:
        check(self)


def main(settings: Settings) -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_default_matmul_precision", settings.precision)
    kernel = TARGETS[settings.target]
    try:
        devices = absent_devices(settings.target)
    except (RuntimeError, NotImplementedError) as error:
        extra = "cuda" if kernel == "gpu" else "tpu"
        cause = one_line(error)
        raise RunError(
            f'no compiler for {settings.target}: install the "{extra}" extra ({cause})'
        ) from error
    say(f"Compiling for {len(devices)} x {devices[0].device_kind}, in {settings.dtype}")
    failures = 0
    for name, workload in select(settings.workload).items():
        is_layer = isinstance(workload, Layer)
        lower: Any = lower_layer if is_layer else _lower_network
        ways = ["default", kernel, *([*with_forms("xla"), _TEXTBOOK] if is_layer else [])]
        for way in ways:
            try:
                outcome = _describe(lower(workload, way, settings.dtype, devices).compile(), kernel)
            except Exception as error:  # Compilers raise many types.
                outcome, failures = f"FAILED: {one_line(error)}", failures + (way != _TEXTBOOK)
            say(f"{name:16}{way:14}{outcome}")
    if failures:
        raise RunError(f"{failures} of the programs did not compile")


def _describe(compiled: Any, kernel: str) -> str:
    text = f"{compiled.memory_analysis().temp_size_in_bytes / 2**20:10,.1f} MiB of scratch"
    if kernel != "gpu":
        return text
    work = work_of(compiled.as_text())
    return f"{text}{work.launches:6} launches{work.traffic / 2**20:9,.0f} MiB of operands"


def _implementation(way: str) -> str | None:
    return None if way == "default" else way


def lower_layer(layer: Layer, way: str, dtype: str, devices: list[Any]) -> Any:
    """Lowers a layer with gradients. `way` is an implementation, "default" or "textbook"."""
    route = textbook_of(layer) if way == _TEXTBOOK else routing_of(layer, _implementation(way))
    mesh = jax.sharding.Mesh(devices[:1], "device")
    there = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())
    inputs = [jax.ShapeDtypeStruct(shape, dtype, sharding=there) for shape in layer.shapes]
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):  # It tells Pallas the kind of device.
        return jax.jit(with_gradients(route)).lower(*inputs)


def _lower_network(network: Network, way: str, dtype: str, devices: list[Any]) -> Any:
    """The runner's own step, with the workload's batch on each device."""
    whole = dataclasses.replace(network, batch_size=network.batch_size * len(devices))
    (config, dataset), implementation = problem(whole, dtype=dtype), _implementation(way)
    description = config.describe(dataset)
    model = nnx.eval_shape(lambda: description.build(nnx.Rngs(0), implementation=implementation))
    learner = Learner.of(model, config, total_steps=1000)
    batch = dataset.train.take(slice(config.batch_size))
    state, steps = jax.eval_shape(learner.initial_state, model), Steps(learner, devices)
    lower = steps.lower if network.training else steps.lower_evaluation
    return lower(state, Hyperparameters.of(config, dataset.image_shape), batch)


if __name__ == "__main__":
    command.run(Settings, main)
