"""Checks routing and the whole network against float64, and times them beside their peers.

python -m experiments.benchmark --workload=all --json=timings.json
python -m experiments.benchmark --layer=128x768:8x32 --types=1 --batch_size=32

PyTorch takes part if it is installed: pip install -e ".[benchmark]"
"""

import dataclasses
import os

import jax

from caps_jax.kernels import native
from caps_jax.kernels.pallas import gpu
from caps_jax.racing import entries, layer, measure
from caps_jax.racing.layer import Layer
from caps_jax.routing.rules import RULES
from caps_jax.support import memory
from caps_jax.support.console import say
from caps_jax.support.errors import RunError
from caps_jax.support.settings import ITERATIONS, POSITIVE, check, ending_in, one_of, setting
from caps_jax.support.writing import writable, write_json, write_png
from caps_jax.training.config import Config
from caps_jax.training.hardware import choose_back_end
from experiments import command
from experiments.benchmarks import network
from experiments.benchmarks.plot import plot_timings
from experiments.benchmarks.table import summary, table
from experiments.benchmarks.workloads import LAYER, NAMES, Workload, parse_layer, select

_USUAL = "paper,step"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    workload: str | None = setting(None, f"What to time. By default {_USUAL}.", NAMES)
    layer: str | None = setting(None, "A layer of your own: children and parents.", LAYER)
    types: int | None = setting(None, "Its child types T. By default one for each child.", POSITIVE)
    routing: str = setting("dynamic", "The routing of every layer.", one_of(*RULES))
    batch_size: int | None = setting(None, "Replaces each workload's batch size.", POSITIVE)
    routing_iters: int | None = setting(None, "Replaces each workload's iterations.", ITERATIONS)
    dtype: str = setting("float32", "Type of the inputs.", one_of("float32", "bfloat16"))
    precision: str = setting("default", "Precision of products.", one_of("default", "highest"))
    rounds: int = setting(7, "How often each contender is timed.", POSITIVE)
    baselines: bool = setting(True, "Also time textbook JAX and PyTorch.")
    forms: bool = setting(True, "Also time each form of a layer's routing by itself.")
    forward: bool = setting(True, "Also time a layer without its gradients.")
    json: str = setting(
        "runs/benchmark.json", "The timings. A .png goes beside it.", ending_in(".json")
    )

    def __post_init__(self) -> None:
        check(self)
        if self.types and not self.layer:
            raise RunError("--types belongs to a layer of your own: give --layer too")

    def workloads(self) -> dict[str, Workload]:
        own = {"layer": parse_layer(self.layer, self.types)} if self.layer else {}
        named = select(self.workload or _USUAL) if self.workload or not own else {}
        return {name: self._adjusted(name, x) for name, x in (own | named).items()}

    def _adjusted(self, name: str, workload: Workload) -> Workload:
        if isinstance(workload, Layer):
            workload = dataclasses.replace(workload, routing=self.routing)
        elif self.routing != Settings.routing:
            raise RunError(f"--routing is for layers, and {name} is a network: name a --workload")
        return dataclasses.replace(
            workload,
            batch_size=self.batch_size or workload.batch_size,
            routing_iters=self.routing_iters or workload.routing_iters,
        )


def main(settings: Settings) -> None:
    memory.share_gpu()
    workloads, path = settings.workloads(), writable(settings.json)
    for workload in workloads.values():
        if isinstance(workload, Layer):
            layer.check_fits(workload)
    say(f"{choose_back_end(Config())[1]}. One device is timed")
    if obstacle := entries.kernel_obstacle(settings.dtype):
        say(f"The kernel is left out: {obstacle}")
    implementations = entries.implementations_here(settings.dtype)
    pytorch = entries.find_pytorch() if settings.baselines else None
    if settings.baselines and not pytorch:
        say('PyTorch is left out: it is not installed for this device (the "benchmark" extra)')
    setup, races = entries.Setup(implementations, pytorch, settings.dtype, settings.precision), {}
    report = _about(setup)
    for name, workload in workloads.items():
        races[name] = _run(name, workload, setup, settings)
        timed = [dataclasses.asdict(race) for race in races[name]]
        report["workloads"][name] = dataclasses.asdict(workload) | {"races": timed}
        write_json(path, report)
    if settings.baselines:
        say(f"\n{summary(races)}")
    write_png(path.with_suffix(".png"), plot_timings(races, f"{report['device']}, {setup.dtype}"))
    say(f"\nWrote {path} and {path.with_suffix('.png')}")
    results = (result for group in races.values() for race in group for result in race.results)
    if failed := sorted({result.name for result in results if result.failure}):
        raise RunError(f"failed, and so not timed: {', '.join(failed)}")


def _about(setup: entries.Setup) -> dict:
    device = jax.local_devices()[0].device_kind
    if "cpu" in setup.implementations:
        device += f" ({os.cpu_count()} cores, vectors of {native.library().caps_lanes()})"
    return {
        "device": device,
        "devices_timed": 1,
        "devices_present": jax.device_count(),
        "jax": jax.__version__,
        "torch": setup.pytorch and setup.pytorch.torch.__version__,
        "dtype": setup.dtype,
        "precision": setup.precision,
        "workloads": {},
    }


def _run(
    name: str, workload: Workload, setup: entries.Setup, settings: Settings
) -> list[measure.Timings]:
    iters = workload.passes if isinstance(workload, Layer) else workload.routing_iters
    sizes = f"batch {workload.batch_size:,}, iterations {iters}, {setup.dtype}"
    say(f"\n{name}: {workload}; {sizes}")
    races = []
    with jax.default_matmul_precision(setup.precision):
        for case in _heats(workload, setup, settings):
            races.append(measure.race(case, setup, settings.rounds))
            say(table(races[-1]))
    if rates := [f"{race.matmul_gflops:,.0f}" for race in races if race.matmul_gflops]:
        say(f"The limit is the least arithmetic at a matmul's {' and '.join(rates)} GFLOP/s")
    return races


def _heats(workload: Workload, setup: entries.Setup, settings: Settings) -> list[entries.Case]:
    if not isinstance(workload, Layer):
        return network.cases(workload, setup)
    fit = layer.baselines_fit(workload)
    if settings.baselines and not fit:
        say("The baselines are left out: their votes would not fit in memory")
    forms = entries.forms_here(setup.dtype, workload) if settings.forms else []
    names = [*dict.fromkeys([*setup.implementations, *forms])]
    if "gpu" in names and (reason := gpu.refusal(workload.sizes)):
        say(f"The kernel is left out: {reason}")
        names.remove("gpu")
    setup = dataclasses.replace(setup, implementations=tuple(names))
    return layer.cases(workload, setup, settings.baselines and fit, settings.forward)


if __name__ == "__main__":
    command.run(Settings, main)
