"""Compiles routing and the training step for an accelerator, without the hardware.

python -m experiments.compile --target=v5e

It shows what the real compiler refuses, the memory it needs and on a GPU the kernels it launches,
but runs and times nothing. docs/performance.md says what to install.
"""

import dataclasses
import math
import os
import re
from typing import Any, NamedTuple

import jax
from flax import nnx
from jax.experimental import topologies

from caps_jax.config.networks import network_spec
from caps_jax.kernels.backends import implementations_of
from caps_jax.racing.layer import Layer, routing_fn, with_gradients
from caps_jax.support.console import say
from caps_jax.support.errors import RunError, one_line
from caps_jax.support.settings import Checked, one_of, setting
from caps_jax.tasks.task import Hyperparameters
from caps_jax.training.parallel import Steps
from caps_jax.training.step import Learner, make_task
from experiments import command
from experiments.benchmarks.network import config_and_dataset
from experiments.benchmarks.textbook import textbook_routing
from experiments.benchmarks.workloads import NAMES, Network, select

_TEXTBOOK = "textbook"

# An H100 SXM's limits, as the fields of XLA's GpuTargetConfigProto.
_H100 = {
    "name": '"NVIDIA H100 80GB HBM3"',
    "cuda_compute_capability": "{major: 9 feature_extension: ACCELERATED_FEATURES}",
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "l2_cache_size": 50 * 2**20,
    "device_memory_size": 79 * 2**30,
    "memory_bandwidth": 3350 * 10**9,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
}
_TPUS = {"v4": "v4:2x2x1", "v5e": "v5e:2x2", "v6e": "v6e:2x2"}

# These answer what libtpu would otherwise ask a cloud metadata server.
_NO_METADATA_SERVER = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "ENABLE_RUNTIME_UPTIME_TELEMETRY": "0",
}

TARGETS = {"h100": "gpu"} | dict.fromkeys(_TPUS, "tpu")  # Maps a target to its kernel.

# These read the text of a compiled program.
_LAUNCHED = ("fusion", "custom-call", "copy")
_COMPUTATION = re.compile(r"^(ENTRY )?%([\w.-]+) .*?\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%([\w.-]+) = (.*?) ([a-z-]+)\((.*)$", re.MULTILINE)
_ARRAY = re.compile(r"\b[a-z]+(\d+)\[([\d,]*)\]")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(Checked):
    target: str = setting("v5e", "The accelerator to compile for.", one_of(*TARGETS))
    workload: str = setting("paper,odd,shared,step", "The workloads to compile.", NAMES)
    dtype: str = setting("float32", "The inputs' dtype.", one_of("float32", "bfloat16"))
    precision: str = setting("default", "The matmul precision.", one_of("default", "highest"))


def main(settings: Settings) -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_default_matmul_precision", settings.precision)
    kernel = TARGETS[settings.target]
    try:
        devices = compile_only_devices(settings.target)
    except (RuntimeError, NotImplementedError) as error:
        extra = "cuda" if kernel == "gpu" else "tpu"
        raise RunError(
            f'no compiler for {settings.target}: install the "{extra}" extra ({one_line(error)})'
        ) from error
    say(f"Compiling for {len(devices)} x {devices[0].device_kind}, in {settings.dtype}")
    failures = 0
    for name, workload in select(settings.workload).items():
        is_layer = isinstance(workload, Layer)
        lower: Any = lower_layer if is_layer else _lower_network
        variants = [*implementations_of("xla"), _TEXTBOOK] if is_layer else []
        for variant in ["default", kernel, *variants]:
            try:
                lowered = lower(workload, variant, settings.dtype, devices)
                outcome = _describe(lowered.compile(), kernel)
            except Exception as error:  # Compilers raise many types.
                outcome, failures = f"FAILED: {one_line(error)}", failures + (variant != _TEXTBOOK)
            say(f"{name:16}{variant:14}{outcome}")
    if failures:
        raise RunError(f"{failures} of the programs did not compile")


def compile_only_devices(target: str) -> list[Any]:
    """Returns devices to compile for. It needs JAX's CUDA plug-in or libtpu, but no hardware."""
    if target in _TPUS:
        os.environ.update(_NO_METADATA_SERVER)
        return topologies.get_topology_desc(_TPUS[target], "tpu").devices
    limits = " ".join(f"{name}: {value}" for name, value in _H100.items())
    config = (
        f'gpu_device_info {{{limits}}} platform_name: "CUDA" '
        f"device_description_str: {_H100['name']} dnn_version_info {{major: 9 minor: 10}}"
    )
    topology = topologies.get_topology_desc("h100", "cuda", target_config=config, topology="1x1x4")
    return topology.devices


def _describe(compiled: Any, kernel: str) -> str:
    text = f"{compiled.memory_analysis().temp_size_in_bytes / 2**20:10,.1f} MiB of scratch"
    if kernel != "gpu":
        return text
    work = count_work(compiled.as_text())
    return f"{text}{work.launches:6} launches{work.traffic / 2**20:9,.0f} MiB of operands"


def lower_layer(layer: Layer, variant: str, dtype: str, devices: list[Any]) -> Any:
    """Lowers a layer with gradients. `variant` is an implementation, "default" or "textbook"."""
    implementation = None if variant == "default" else variant
    route = textbook_routing(layer) if variant == _TEXTBOOK else routing_fn(layer, implementation)
    mesh = jax.sharding.Mesh(devices[:1], "device")
    sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())
    inputs = [jax.ShapeDtypeStruct(shape, dtype, sharding=sharding) for shape in layer.shapes]
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):  # It tells Pallas the kind of device.
        return jax.jit(with_gradients(route)).lower(*inputs)


def _lower_network(network: Network, variant: str, dtype: str, devices: list[Any]) -> Any:
    """Lowers the runner's own step, with the workload's batch on each device."""
    whole = dataclasses.replace(network, batch_size=network.batch_size * len(devices))
    precision = jax.default_matmul_precision.value or "default"
    config, dataset = config_and_dataset(whole, dtype=dtype, precision=precision)
    implementation = None if variant == "default" else variant
    spec = network_spec(config, dataset)
    model = nnx.eval_shape(lambda: spec.build(nnx.Rngs(0), implementation=implementation))
    learner = Learner.of(model, config, 1000, make_task(config, dataset.class_names))
    batch = dataset.train.take(slice(config.batch_size))
    state, steps = jax.eval_shape(learner.initial_state, model), Steps(learner, devices)
    lower = steps.lower if network.training else steps.lower_evaluation
    return lower(state, Hyperparameters.of(config), batch)


class Work(NamedTuple):
    """A GPU program's kernel launches, and the bytes of their whole operands and results."""

    launches: int
    traffic: int


def count_work(text: str) -> Work:
    """Counts the work in `compiled.as_text()`. A loop's body counts once for each trip."""
    found = _COMPUTATION.findall(text)
    bodies = {name: _INSTRUCTION.findall(body) for _, name, body in found}

    def count(computation: str) -> Work:
        sizes, launches, traffic = {}, 0, 0
        for name, shape, operation, rest in bodies[computation]:
            sizes[name] = _bytes(shape)
            if operation in _LAUNCHED:
                operands = re.findall(r"%([\w.-]+)", rest.partition(")")[0])
                launches += 1
                traffic += sum(sizes[x] for x in (name, *operands))
            elif operation in ("while", "call"):
                inner = count(re.findall(r"(?:body|to_apply)=%([\w.-]+)", rest)[0])
                trips = _trip_count(rest) if operation == "while" else 1
                launches += trips * inner.launches
                traffic += trips * inner.traffic
        return Work(launches, traffic)

    return count(next(name for entry, name, _ in found if entry))


def _trip_count(attributes: str) -> int:
    return int(re.findall(r'"known_trip_count":\{"n":"(\d+)"', attributes)[0])


def _bytes(shape: str) -> int:
    arrays = _ARRAY.findall(shape)
    return sum(
        int(bits) // 8 * math.prod(map(int, re.findall(r"\d+", sides))) for bits, sides in arrays
    )


if __name__ == "__main__":
    command.run(Settings, main)
