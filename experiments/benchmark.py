"""Checks routing and the whole network against float64, and times them beside their peers.

python -m experiments.benchmark --workload=all --json=timings.json

PyTorch takes part if it is installed: pip install -e ".[benchmark]"
"""

import dataclasses
import json
import os

import jax

from caps_jax.kernels import native
from experiments import command
from experiments.benchmarks import entries, layer, measure
from experiments.benchmarks.table import table
from experiments.benchmarks.workloads import NAMES, Layer, Workload, select
from experiments.command import POSITIVE, ending_in, one_of, setting
from experiments.errors import RunError
from experiments.figures.timings import plot_timings
from experiments.training.config import Config
from experiments.training.hardware import choose_back_end


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    workload: str = setting("paper,step", "What to time.", NAMES)
    batch_size: int | None = setting(None, "Replaces each workload's batch size.", POSITIVE)
    routing_iters: int | None = setting(None, "Replaces each workload's iterations.", POSITIVE)
    dtype: str = setting("float32", "Type of the inputs.", one_of("float32", "bfloat16"))
    precision: str = setting("default", "Precision of products.", one_of("default", "highest"))
    rounds: int = setting(7, "How often each contender is timed.", POSITIVE)
    baselines: bool = setting(True, "Also time textbook JAX and PyTorch.")
    json: str = setting(
        "runs/benchmark.json", "The timings. A .png goes beside it.", ending_in(".json")
    )

    def __post_init__(self) -> None:
        command.check(self)

    def workloads(self) -> dict[str, Workload]:
        return {
            name: dataclasses.replace(
                workload,
                batch_size=self.batch_size or workload.batch_size,
                routing_iters=self.routing_iters or workload.routing_iters,
            )
            for name, workload in select(self.workload).items()
        }


def main(settings: Settings) -> None:
    path = command.writable(settings.json)
    print(choose_back_end(Config())[1], flush=True)
    implementations = entries.implementations_here(settings.dtype)
    pytorch = entries.find_pytorch() if settings.baselines else None
    if settings.baselines and not pytorch:
        print('PyTorch is left out: it is not installed for this device (the "benchmark" extra)')
    setup = entries.Setup(implementations, pytorch, settings.dtype, settings.precision)
    workloads, races = settings.workloads(), {}
    report = _about(setup)
    for name, workload in workloads.items():
        races[name] = _run(name, workload, setup, settings)
        timed = [dataclasses.asdict(race) for race in races[name]]
        report["workloads"][name] = dataclasses.asdict(workload) | {"races": timed}
        path.write_text(json.dumps(report, indent=2) + "\n", encoding="utf-8")
    plot_timings(races, f"{report['device']}, {setup.dtype}", path.with_suffix(".png"))
    print(f"\nWrote {path} and {path.with_suffix('.png')}")
    results = (result for group in races.values() for race in group for result in race.results)
    if failed := sorted({result.name for result in results if result.failure}):
        raise RunError(f"failed, and so not timed: {', '.join(failed)}")


def _about(setup: entries.Setup) -> dict:
    device = jax.local_devices()[0].device_kind
    if "cpu" in setup.implementations:
        device += f" ({os.cpu_count()} cores, vectors of {native.library().caps_lanes()})"
    return {
        "device": device,
        "jax": jax.__version__,
        "torch": setup.pytorch and setup.pytorch.torch.__version__,
        "dtype": setup.dtype,
        "precision": setup.precision,
        "workloads": {},
    }


def _run(
    name: str, workload: Workload, setup: entries.Setup, settings: Settings
) -> list[measure.Race]:
    sizes = f"batch {workload.batch_size:,}, iterations {workload.routing_iters}, {setup.dtype}"
    print(f"\n{name}: {workload}; {sizes}", flush=True)
    fit = not isinstance(workload, Layer) or layer.baselines_fit(workload)
    if settings.baselines and not fit:
        print("The baselines are left out: their votes would not fit in memory")
    races = []
    for race in measure.races(workload, setup, settings.rounds, settings.baselines and fit):
        races.append(race)
        print(table(race), flush=True)
    if rates := [f"{race.matmul_gflops:,.0f}" for race in races if race.matmul_gflops]:
        print(f"The limit is the least arithmetic at a matmul's {' and '.join(rates)} GFLOP/s")
    return races


if __name__ == "__main__":
    command.run(Settings, main)
