"""Checks routing and the whole network against float64, and times them beside their peers.

python -m experiments.benchmark --workload=all --json=timings.json
python -m experiments.benchmark --layer=128x768:8x32 --types=1 --batch_size=32

PyTorch takes part if it is installed: pip install -e ".[benchmark]"
"""

import dataclasses
import importlib
import importlib.util
import os
from types import ModuleType

import jax

from caps_jax.extensions.names import ROLES, one_of_or_own
from caps_jax.kernels import native
from caps_jax.kernels.pallas import gpu
from caps_jax.models.classifier import Classifier
from caps_jax.models.kinds import NETWORKS, rule_of
from caps_jax.racing import entries, layer, measure
from caps_jax.racing.layer import Layer
from caps_jax.routing.function import RoutingFunction
from caps_jax.routing.table import ROUTINGS, resolve_routing
from caps_jax.support import memory
from caps_jax.support.console import say
from caps_jax.support.errors import RunError
from caps_jax.support.options import Options, frozen
from caps_jax.support.settings import ITERATIONS, POSITIVE, check, ending_in, one_of, setting, take
from caps_jax.support.writing import writable, write_json, write_png
from caps_jax.training.config import FIELDS, Config
from caps_jax.training.hardware import choose_back_end
from experiments import command
from experiments.benchmarks import network, sweep
from experiments.benchmarks.plot import plot_timings
from experiments.benchmarks.table import summary, table
from experiments.benchmarks.textbook import WRITTEN, textbook_of
from experiments.benchmarks.workloads import LAYER, NAMES, Network, Workload, parse_layer, select

_USUAL = "paper,step"
_CLASSIFIERS = [name for name, x in NETWORKS.items() if issubclass(x, Classifier)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    workload: str | None = setting(
        None, f"What to time. By default {_USUAL}, or step for --model or --stem.", NAMES
    )
    layer: str | None = setting(None, "A layer of your own: children and parents.", LAYER)
    types: int | None = setting(
        None, "The child types T of --layer. By default one for each child.", POSITIVE
    )
    routing: str | None = setting(
        None, "Replaces each workload's routing.", one_of_or_own(*ROUTINGS)
    )
    stem: str | None = setting(
        None, "Replaces each network's stem.", FIELDS["stem"].metadata["rule"]
    )
    model: str | None = setting(None, "Replaces each network.", one_of_or_own(*_CLASSIFIERS))
    batch_size: int | None = setting(None, "Replaces each workload's batch size.", POSITIVE)
    routing_iters: int | None = setting(None, "Replaces each workload's iterations.", ITERATIONS)
    dtype: str = setting("float32", "Type of the inputs.", one_of("float32", "bfloat16"))
    precision: str = setting("default", "Precision of products.", one_of("default", "highest"))
    rounds: int = setting(7, "How often each contender is timed.", POSITIVE)
    baselines: bool = setting(True, "Also time textbook JAX and PyTorch.")
    forms: bool = setting(True, "Also time each form of a layer's routing by itself.")
    forward: bool = setting(True, "Also time a layer without its gradients.")
    sweep: bool | None = setting(
        None, "Also time the host's work in a sweep. By default only if no flag picks a workload."
    )
    json: str = setting(
        "runs/benchmark.json", "The timings. A .png goes beside it.", ending_in(".json")
    )

    def __post_init__(self) -> None:
        check(self)
        if self.types and not self.layer:
            raise RunError("--types belongs to a layer of your own: give --layer too")

    def workloads(self, options: Options) -> dict[str, Workload]:
        own = {"layer": parse_layer(self.layer, self.types)} if self.layer else {}
        usual = "step" if self.model or self.stem else _USUAL
        named = select(self.workload or usual) if self.workload or not own else {}
        found = {name: self._adjusted(x, options) for name, x in (own | named).items()}
        if (self.model or self.stem) and all(isinstance(x, Layer) for x in found.values()):
            raise RunError("--model and --stem are for networks: name a --workload such as step")
        return found

    def _adjusted(self, workload: Workload, options: Options) -> Workload:
        parts = {role: name for role in ROLES if (name := getattr(self, role))}
        if isinstance(workload, Layer):
            routing = self.routing or str(workload.routing)
            chosen = Config.of(options | {"routing": routing}).options_of("routing")
            rule = rule_of(routing).with_options(**{k: frozen(x) for k, x in chosen.items()})
            workload = dataclasses.replace(
                workload, routing=routing if routing in WRITTEN else rule
            )
        else:
            settings = tuple((parts | options).items())
            workload = dataclasses.replace(
                workload, model=self.model or workload.model, settings=settings
            )
        return dataclasses.replace(
            workload,
            batch_size=self.batch_size or workload.batch_size,
            routing_iters=self.routing_iters or workload.routing_iters,
        )


def find_pytorch() -> ModuleType | None:
    if importlib.util.find_spec("torch") is None:
        return None
    pytorch = importlib.import_module("experiments.benchmarks.pytorch")
    return pytorch if pytorch.DEVICE else None


def main(settings: Settings, options: Options | None = None) -> None:
    """`options` are the keyword options of the model, stem or routing."""
    memory.share_gpu()
    workloads, path = settings.workloads(options or {}), writable(settings.json)
    for workload in workloads.values():
        if isinstance(workload, Layer):
            layer.check_fits(workload)
    say(f"{choose_back_end(Config())[1]}. One device is timed")
    if obstacle := entries.kernel_obstacle(settings.dtype):
        say(f"The kernel is left out: {obstacle}")
    implementations = entries.implementations_here(settings.dtype)
    pytorch = find_pytorch() if settings.baselines else None
    if settings.baselines and not pytorch:
        say('PyTorch is left out: it is not installed for this device (the "benchmark" extra)')
    setup = entries.Setup(implementations, pytorch, settings.dtype, settings.precision, textbook_of)
    report, races = _about(setup), {}
    for name, workload in workloads.items():
        races[name] = _run(name, workload, setup, settings)
        timed = [dataclasses.asdict(race) for race in races[name]]
        report["workloads"][name] = workload.as_json() | {"races": timed}
        write_json(path, report)
    if settings.baselines:
        say(f"\n{summary(races)}")
    picked = settings.workload or settings.layer or settings.model or settings.stem
    if settings.sweep or (settings.sweep is None and not picked):
        say("\nsweep: the paper's network, with steps that compute nothing")
        report["sweep"] = sweep.measure(Network(training=True))
        say(sweep.in_words(report["sweep"]))
        write_json(path, report)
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
        for case in _cases(workload, setup, settings):
            races.append(measure.race(case, setup, settings.rounds))
            say(table(races[-1]))
    if rates := [f"{race.matmul_gflops:,.0f}" for race in races if race.matmul_gflops]:
        say(f"The limit is the least arithmetic at a matmul's {' and '.join(rates)} GFLOP/s")
    return races


def _cases(workload: Workload, setup: entries.Setup, settings: Settings) -> list[entries.Case]:
    if not isinstance(workload, Layer):
        return network.cases(workload, setup)
    if isinstance(resolve_routing(workload.routing), RoutingFunction):
        say("A function of the votes has one implementation, and no peer")
        return layer.cases(
            workload,
            dataclasses.replace(setup, implementations=("plain",)),
            False,
            settings.forward,
        )
    fit = workload.routing in WRITTEN and layer.baselines_fit(workload)
    if settings.baselines and not fit:
        reason = (
            "their votes would not fit in memory"
            if workload.routing in WRITTEN
            else "none has this routing"
        )
        say(f"The baselines are left out: {reason}")
    forms = entries.forms_here(setup.dtype, workload) if settings.forms else []
    names = [*dict.fromkeys([*setup.implementations, *forms])]
    if "gpu" in names and (refusal := gpu.refusal(workload.sizes)):
        say(f"The kernel is left out: {refusal}")
        names.remove("gpu")
    setup = dataclasses.replace(setup, implementations=tuple(names))
    return layer.cases(workload, setup, settings.baselines and fit, settings.forward)


if __name__ == "__main__":
    command.run_on_flags([Settings], lambda given: main(*take(Settings, given)), options=True)
