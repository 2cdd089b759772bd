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
from jax.experimental import topologies

from caps_jax.config.networks import network_spec
from caps_jax.kernels.gpu import layouts as gpu
from caps_jax.kernels.table import implementations_of
from caps_jax.racing.layer import Layer, routing_fn, with_gradients
from caps_jax.support.console import say
from caps_jax.support.errors import RunError, one_line
from caps_jax.support.settings import Checked, one_of, setting
from caps_jax.tasks.task import Hyperparameters
from caps_jax.training.parallel import Feeding, Steps
from caps_jax.training.step import Learner, make_task
from experiments import command
from experiments.benchmarks.network import config_and_dataset
from experiments.benchmarks.textbook import textbook_routing
from experiments.benchmarks.workloads import NAMES, Network, select

_TEXTBOOK = "textbook"
_PER_CALL = 50  # The batches in a network's call. Its work is given for one of them.


class _Gpu(NamedTuple):
    name: str
    capability: str
    multiprocessors: int
    threads: int  # on a multiprocessor
    shared_kib: int  # on a multiprocessor
    clock_ghz: float
    cache_mib: int
    memory_gib: int
    gigabytes_per_second: int


_GPUS = {
    "a100": _Gpu("NVIDIA A100-SXM4-80GB", "8.0", 108, 2048, 164, 1.41, 40, 79, 2039),
    "l4": _Gpu("NVIDIA L4", "8.9", 58, 1536, 100, 2.04, 48, 22, 300),
    "h100": _Gpu("NVIDIA H100 80GB HBM3", "9.0", 132, 2048, 228, 1.98, 50, 79, 3350),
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

# These read the text of a compiled program.
_LAUNCHED = ("fusion", "custom-call", "copy")
_COMPUTATION = re.compile(r"^(ENTRY )?%([\w.-]+) .*?\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%([\w.-]+) = (.*?) ([a-z-]+)\((.*)$", re.MULTILINE)
_TRIPS = re.compile(r'"known_trip_count":\{"n":"(\d+)"')
_ARRAY = re.compile(r"\b[a-z]+(\d+)\[([\d,]*)\]")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(Checked):
    target: str = setting("v5e", "The accelerator to compile for.", one_of(*_GPUS, *_TPUS))
    workload: str = setting("paper,odd,shared,step", "The workloads to compile.", NAMES)
    dtype: str = setting("float32", "The inputs' dtype.", one_of("float32", "bfloat16"))
    precision: str = setting("default", "The matmul precision.", one_of("default", "highest"))


def main(settings: Settings) -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_default_matmul_precision", settings.precision)
    kernel = "gpu" if settings.target in _GPUS else "tpu"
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
        lower: Any = lower_layer if is_layer else lower_network
        variants = [*implementations_of("xla"), _TEXTBOOK] if is_layer else []
        refusal = gpu.CACHED.refusal(workload.problem) if isinstance(workload, Layer) else None
        for variant in ["default", kernel, *variants]:
            if variant == "gpu" and refusal:
                say(f"{name:16}{variant:14}left out: {refusal}")
                continue
            try:
                lowered = lower(workload, variant, settings.dtype, devices)
                outcome = _describe(lowered.compile(), kernel, 1 if is_layer else _PER_CALL)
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
    config = _target_config(_GPUS[target])
    topology = topologies.get_topology_desc(target, "cuda", target_config=config, topology="1x1x4")
    return topology.devices


def _target_config(card: _Gpu) -> str:
    """Returns a GPU's limits as the text of XLA's GpuTargetConfigProto."""
    major, minor = card.capability.split(".")
    features = "ACCELERATED_FEATURES" if major == "9" else "NONE"
    capability = f"major: {major} minor: {minor} feature_extension: {features}"
    limits = {
        "name": f'"{card.name}"',
        "cuda_compute_capability": f"{{{capability}}}",
        "core_count": card.multiprocessors,
        "fpus_per_core": 64 if card.capability == "8.0" else 128,
        "clock_rate_ghz": card.clock_ghz,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": card.threads,
        "registers_per_block_limit": 2**16,
        "registers_per_core_limit": 2**16,
        "shared_memory_per_block": 48 * 2**10,
        "shared_memory_per_block_optin": (card.shared_kib - 1) * 2**10,
        "shared_memory_per_core": card.shared_kib * 2**10,
        "l2_cache_size": card.cache_mib * 2**20,
        "device_memory_size": card.memory_gib * 2**30,
        "memory_bandwidth": card.gigabytes_per_second * 10**9,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
    }
    fields = " ".join(f"{name}: {value}" for name, value in limits.items())
    return (
        f'gpu_device_info {{{fields}}} platform_name: "CUDA" '
        f'device_description_str: "{card.name}" dnn_version_info {{major: 9 minor: 10}}'
    )


def _describe(compiled: Any, kernel: str, batches: int) -> str:
    text = f"{compiled.memory_analysis().temp_size_in_bytes / 2**20:10,.1f} MiB of scratch"
    if kernel != "gpu":
        return text
    work = count_work(compiled.as_text())
    launches, mib = work.launches / batches, work.traffic / batches / 2**20
    return f"{text}{launches:6.0f} launches{mib:9,.0f} MiB of operands"


def lower_layer(layer: Layer, variant: str, dtype: str, devices: list[Any]) -> Any:
    """Lowers a layer with gradients. `variant` is an implementation, "default" or "textbook"."""
    implementation = None if variant == "default" else variant
    route = textbook_routing(layer) if variant == _TEXTBOOK else routing_fn(layer, implementation)
    mesh = jax.sharding.Mesh(devices[:1], "device")
    sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())
    inputs = [jax.ShapeDtypeStruct(shape, dtype, sharding=sharding) for shape in layer.shapes]
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):  # It tells Pallas the kind of device.
        return jax.jit(with_gradients(route)).lower(*inputs)


def lower_network(network: Network, variant: str, dtype: str, devices: list[Any]) -> Any:
    """Lowers a call of the runner's own steps, with the workload's batch on each device."""
    whole = dataclasses.replace(network, batch_size=network.batch_size * len(devices))
    precision = jax.default_matmul_precision.value or "default"
    config, dataset = config_and_dataset(whole, dtype=dtype, precision=precision)
    implementation = None if variant == "default" else variant
    spec = network_spec(config, dataset)
    model = spec.shapes(implementation=implementation)
    learner = Learner.of(model, config, 1000, make_task(config, dataset.class_names))
    batch = dataset.train.take(slice(config.batch_size))
    state = jax.eval_shape(learner.initial_state, model)
    steps = Steps(learner, devices, Feeding(_PER_CALL, _PER_CALL, held=dataset.train.size))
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
                trips = int(_TRIPS.findall(rest)[0]) if operation == "while" else 1
                launches += trips * inner.launches
                traffic += trips * inner.traffic
        return Work(launches, traffic)

    return count(next(name for entry, name, _ in found if entry))


def _bytes(shape: str) -> int:
    arrays = _ARRAY.findall(shape)
    return sum(
        int(bits) // 8 * math.prod(map(int, re.findall(r"\d+", sides))) for bits, sides in arrays
    )


if __name__ == "__main__":
    command.run(Settings, main)
