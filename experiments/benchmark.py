"""Checks routing and the whole network against float64, and times them beside the baselines.

python -m experiments.benchmark --workload=all --json=timings.json
python -m experiments.benchmark --layer=128x768:8x32 --types=1 --batch_size=32
python -m experiments.benchmark --routing=dynamic,my_file:my_routing --scan=batch_size=1,16,128

PyTorch takes part if it is installed: pip install -e ".[benchmark]"
"""

import dataclasses
import importlib
import importlib.metadata
import importlib.util
import os
import platform
import re
from pathlib import Path
from types import ModuleType

import jax

from caps_jax.config.parts import find_routing, option_defaults, option_values
from caps_jax.config.recipes import MODELS
from caps_jax.config.settings import Config
from caps_jax.config.user_code import one_of_or_user_code
from caps_jax.kernels import native
from caps_jax.kernels.pallas import gpu
from caps_jax.models.classifier import Classifier
from caps_jax.racing import layer, measure
from caps_jax.racing.layer import Layer
from caps_jax.reports.pictures import save_figure
from caps_jax.routing.of_votes import VoteRouting
from caps_jax.routing.table import ROUTINGS, resolve_routing
from caps_jax.runs.folder import current_versions
from caps_jax.support import memory
from caps_jax.support.console import say
from caps_jax.support.errors import RunError
from caps_jax.support.settings import (
    ITERATIONS,
    POSITIVE,
    Checked,
    Constraint,
    Options,
    ending_in,
    one_of,
    setting,
    take,
)
from caps_jax.support.writing import writable, write_json
from caps_jax.training.hosts import choose_back_end
from experiments import command
from experiments.benchmarks import network, sweep
from experiments.benchmarks.report import plot_scan, plot_timings, summary, table
from experiments.benchmarks.textbook import TEXTBOOK_ROUTINGS, textbook_routing
from experiments.benchmarks.workloads import (
    LAYER,
    NAMES,
    SCAN,
    Network,
    Workload,
    parse_layer,
    parse_scan,
    select,
    with_size,
)

_DEFAULT = "paper,step"
_CLASSIFIERS = [name for name, x in MODELS.items() if issubclass(x.network, Classifier)]
_ROUTING = one_of_or_user_code(*ROUTINGS)
_ROUTINGS = Constraint(
    f"{_ROUTING.wording}, or several between commas",
    lambda x: all(_ROUTING.holds(name.strip()) for name in x.split(",")),
)

# A workload under each of the routings that are compared, by the routing's name.
Variants = dict[str | None, Workload]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(Checked):
    workload: str | None = setting(
        None, f"What to time. The default is {_DEFAULT}, or step with --model or --stem.", NAMES
    )
    layer: str | None = setting(None, "The sizes of a routing layer of your own to time.", LAYER)
    types: int | None = setting(
        None, "The number of child types T in --layer. By default T = I.", POSITIVE
    )
    routing: str | None = setting(
        None, "Replaces each workload's routing. Several are timed side by side.", _ROUTINGS
    )
    scan: str | None = setting(
        None, "Times one workload, by default paper, at each of these sizes.", SCAN
    )
    stem: str | None = setting(None, "Replaces each network's stem.")
    model: str | None = setting(None, "Replaces each network.", one_of_or_user_code(*_CLASSIFIERS))
    batch_size: int | None = setting(None, "Replaces each workload's batch size.", POSITIVE)
    routing_iters: int | None = setting(None, "Replaces each workload's iterations.", ITERATIONS)
    dtype: str = setting("float32", "The inputs' dtype.", one_of("float32", "bfloat16"))
    precision: str = setting("default", "The matmul precision.", one_of("default", "highest"))
    rounds: int = setting(7, "The number of times that each implementation is timed.", POSITIVE)
    baselines: bool = setting(True, "Also time textbook JAX and PyTorch.")
    forms: bool | None = setting(
        None, "Also time each form of a layer. By default only with one routing and no --scan."
    )
    forward: bool = setting(True, "Also time a layer without its gradients.")
    sweep: bool | None = setting(
        None, "Also time the host's work in a sweep. By default only if no flag picks a workload."
    )
    json: str = setting(
        "runs/benchmark.json", "The output file. A plot goes beside it.", ending_in(".json")
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.types and not self.layer:
            raise RunError("--types belongs to a layer of your own: give --layer too")

    @property
    def routings(self) -> list[str | None]:
        return [*dict.fromkeys(map(str.strip, self.routing.split(",")))] if self.routing else [None]

    @property
    def times_forms(self) -> bool:
        return len(self.routings) == 1 and not self.scan if self.forms is None else self.forms

    def workloads(self, options: Options) -> dict[str, Variants]:
        own = {"layer": parse_layer(self.layer, self.types)} if self.layer else {}
        default = "step" if self.model or self.stem else "paper" if self.scan else _DEFAULT
        found = own | (select(self.workload or default) if self.workload or not own else {})
        if (self.model or self.stem) and all(isinstance(x, Layer) for x in found.values()):
            raise RunError("--model and --stem are for networks: name a --workload such as step")
        changed = {
            name: {routing: self._with_flags(x, routing, options) for routing in self.routings}
            for name, x in found.items()
        }
        if not self.scan:
            return changed
        if len(changed) > 1:
            raise RunError(f"--scan takes one workload, got {len(changed)}")
        (size, values), ((name, variants),) = parse_scan(self.scan), changed.items()
        if getattr(self, size, None):
            raise RunError(f"--scan and --{size} both set that size: give only one")
        return {
            f"{name} {size}={value}": {k: with_size(x, size, value) for k, x in variants.items()}
            for value in values
        }

    def _with_flags(self, workload: Workload, routing: str | None, options: Options) -> Workload:
        if len(self.routings) > 1:  # Each routing takes only its own options.
            taken = {x: option_defaults("routing", str(x)).keys() for x in self.routings}
            others = set().union(*taken.values()) - taken[routing]
            options = {name: x for name, x in options.items() if name not in others}
        if isinstance(workload, Layer):
            routing = routing or str(workload.routing)
            chosen = option_values(Config.of(options | {"routing": routing}), "routing")
            rule = find_routing(routing).with_options(**chosen)
            changes: Options = {"routing": routing if routing in TEXTBOOK_ROUTINGS else rule}
        else:
            given = {"model": self.model, "stem": self.stem, "routing": routing}
            parts = {role: name for role, name in given.items() if name}
            changes = {"model": self.model, "settings": tuple((parts | options).items())}
        changes |= {"batch_size": self.batch_size, "routing_iters": self.routing_iters}
        return dataclasses.replace(workload, **{name: x for name, x in changes.items() if x})


def find_pytorch() -> ModuleType | None:
    if importlib.util.find_spec("torch") is None:
        return None
    pytorch = importlib.import_module("experiments.benchmarks.pytorch")
    return pytorch if pytorch.DEVICE else None


def main(settings: Settings, options: Options | None = None) -> None:
    """Runs the benchmark. `options` are the keyword options of the model, stem or routing."""
    memory.share_gpu()
    workloads, path = settings.workloads(options or {}), writable(settings.json)
    for workload in (x for variants in workloads.values() for x in variants.values()):
        if isinstance(workload, Layer):
            layer.check_fits(workload)
    say(f"{choose_back_end(None, 'float32')[1]}. One device is timed")
    if reason := layer.why_no_kernel(settings.dtype):
        say(f"The kernel is left out: {reason}")
    implementations = layer.available_back_ends(settings.dtype)
    pytorch = find_pytorch() if settings.baselines else None
    if settings.baselines and not pytorch:
        say('PyTorch is left out: it is not installed for this device (the "benchmark" extra)')
    setup = measure.Setup(
        implementations, pytorch, settings.dtype, settings.precision, textbook_routing
    )
    report, races = _report_header(setup), {}
    say(f"Timing on {report['device']}")
    for name, variants in workloads.items():
        races[name] = _run(name, variants, setup, settings)
        first, *others = (x.as_json() for x in variants.values())
        timed = {"races": [dataclasses.asdict(race) for race in races[name]]}
        report["workloads"][name] = first | ({"beside": others} if others else {}) | timed
        write_json(path, report)
    if settings.baselines and len(settings.routings) == 1:
        say(f"\n{summary(races)}")
    picked = settings.workload or settings.layer or settings.model or settings.stem or settings.scan
    if settings.sweep or (settings.sweep is None and not picked):
        say("\nsweep: the paper's network, with steps that compute nothing")
        report["sweep"] = sweep.measure(Network(training=True))
        say(sweep.format_cost(report["sweep"]))
        write_json(path, report)
    title = f"{report['device']}, {setup.dtype}"
    scan = parse_scan(settings.scan) if settings.scan else None
    if scan:
        start = next(iter(next(iter(workloads.values())).values()))
        figure = plot_scan([*races.values()], *scan, f"At the first point: {start}\n{title}")
    else:
        figure = plot_timings(races, title)
    save_figure(figure, path)
    say(f"\nWrote {path}, and its plot as {path.stem}.png and {path.stem}.pdf")
    results = (result for group in races.values() for race in group for result in race.results)
    if failed := sorted({result.name for result in results if result.failure}):
        raise RunError(f"failed, and so not timed: {', '.join(failed)}")


def _report_header(setup: measure.Setup) -> dict:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    info = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    named = re.search(r"^model name\s*: (.+)", info, re.MULTILINE)
    processor = named[1] if named else platform.processor() or platform.machine()
    device = jax.local_devices()[0].device_kind
    if device == "cpu":
        device = f"{processor}, {cores} usable {'core' if cores == 1 else 'cores'}"
    if "cpu" in setup.implementations:
        device += f", vectors of {native.library().caps_lanes()}"
    versions = {name: importlib.metadata.version(name) for name in ("jaxlib", "numpy")}
    torch = setup.pytorch and setup.pytorch.torch.__version__
    return {
        "device": device,
        "processor": processor,
        "usable_cores": cores,
        "devices_timed": 1,
        "devices_present": jax.device_count(),
        "jax": jax.__version__,
        "torch": torch,
        "versions": current_versions() | versions | {"python": platform.python_version()},
        "dtype": setup.dtype,
        "precision": setup.precision,
        "workloads": {},
    }


def _run(
    name: str, variants: Variants, setup: measure.Setup, settings: Settings
) -> list[measure.Timings]:
    races, by_routing = [], []
    say("")
    with jax.default_matmul_precision(setup.precision):
        for routing, workload in variants.items():
            iters = workload.passes if isinstance(workload, Layer) else workload.routing_iters
            sizes = f"batch {workload.batch_size:,}, iterations {iters}, {setup.dtype}"
            say(f"{name}: {workload}; {sizes}")
            prefix = f"{routing}, " if len(variants) > 1 else ""
            by_routing.append([_named(prefix, x) for x in _cases(workload, setup, settings)])
        for cases in zip(*by_routing, strict=True):
            races.append(measure.race(cases, setup, settings.rounds))
            say(table(races[-1]))
    if rates := [f"{race.matmul_gflops:,.0f}" for race in races if race.matmul_gflops]:
        say(f"The limit is the least arithmetic at a matmul's {' and '.join(rates)} GFLOP/s")
    return races


def _named(prefix: str, case: measure.Case) -> measure.Case:
    return dataclasses.replace(case, builds={prefix + name: x for name, x in case.builds.items()})


def _cases(workload: Workload, setup: measure.Setup, settings: Settings) -> list[measure.Case]:
    if not isinstance(workload, Layer):
        return network.cases(workload, setup)
    if isinstance(resolve_routing(workload.routing), VoteRouting):
        say("A function or module of the votes has one implementation, and no peer")
        setup = dataclasses.replace(setup, implementations=("plain",))
        return layer.cases(workload, setup, False, settings.forward)
    is_known = workload.routing in TEXTBOOK_ROUTINGS
    has_baselines = is_known and layer.baselines_fit(workload)
    if settings.baselines and not has_baselines:
        reason = "their votes would not fit in memory" if is_known else "none has this routing"
        say(f"The baselines are left out: {reason}")
    forms = layer.available_forms(setup.dtype, workload) if settings.times_forms else []
    names = [*dict.fromkeys([*setup.implementations, *forms])]
    if "gpu" in names and (error := gpu.size_error(workload.sizes)):
        say(f"The kernel is left out: {error}")
        names.remove("gpu")
    setup = dataclasses.replace(setup, implementations=tuple(names))
    return layer.cases(workload, setup, settings.baselines and has_baselines, settings.forward)


if __name__ == "__main__":
    command.run_on_flags([Settings], lambda given: main(*take(Settings, given)), options=True)
