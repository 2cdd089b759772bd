"""Times the chosen workloads, and writes the tables, the JSON and the plot."""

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

from caps_jax.kernels import native
from caps_jax.kernels.table import choose_halves, current_platform
from caps_jax.racing import layer, measure
from caps_jax.racing.layer import Layer
from caps_jax.reports.pictures import save_figure
from caps_jax.routing.table import resolve_routing, routing_name
from caps_jax.runs.folder import current_versions
from caps_jax.runs.outputs import json_keys, listed_in, listing, writable
from caps_jax.support.console import say
from caps_jax.support.errors import RunError
from caps_jax.support.settings import Options
from caps_jax.support.writing import write_json
from caps_jax.training.hosts import choose_back_end
from experiments.benchmarks import network, sweep
from experiments.benchmarks.report import plot_scan, plot_timings, summary, table
from experiments.benchmarks.settings import Settings, Variants
from experiments.benchmarks.textbook import TEXTBOOK_ROUTINGS, textbook_routing
from experiments.benchmarks.workloads import Network, Workload, parse_scan


def find_pytorch() -> ModuleType | None:
    if importlib.util.find_spec("torch") is None:
        return None
    pytorch = importlib.import_module("experiments.benchmarks.pytorch")
    return pytorch if pytorch.DEVICE else None


def setup_here(dtype: str, precision: str, with_pytorch: bool) -> measure.Setup:
    """Returns a race of the back ends and the peers that can run on this device."""
    pytorch = find_pytorch() if with_pytorch else None
    back_ends = layer.available_back_ends(dtype)
    return measure.Setup(back_ends, pytorch, dtype, precision, textbook_routing)


def run_benchmark(settings: Settings, options: Options) -> None:
    """Runs the benchmark. `options` are a network's flags, and the options of its parts."""
    workloads = settings.workloads(options)
    path = writable(settings.json, lambda x: json_keys(x) >= {"device", "workloads"})
    plots = [writable(path.with_suffix(x), listed_in(path)) for x in (".png", ".pdf")]
    every_variant = [x for variants in workloads.values() for x in variants.values()]
    for workload in every_variant:
        if isinstance(workload, Layer):
            layer.check_fits(workload)
    say(f"{choose_back_end(None, 'float32')[1]}. One device is timed")
    setup = setup_here(settings.dtype, settings.precision, with_pytorch=settings.baselines)
    if settings.baselines and not setup.pytorch:
        say('PyTorch is left out: it is not installed for this device (the "benchmark" extra)')
    report, races = report_header(setup), {}
    say(f"Timing on {report['device']}")
    for name, variants in workloads.items():
        races[name] = _run(name, variants, setup, settings)
        first, *others = (x.as_json() for x in variants.values())
        timed = {"races": [dataclasses.asdict(race) for race in races[name]]}
        report["workloads"][name] = first | ({"beside": others} if others else {}) | timed
        write_json(path, report)
    if settings.baselines and len(settings.routings) == 1:
        say(f"\n{summary(races)}")
    picked = settings.workload or settings.layer or settings.scan or settings.network_flags(options)
    if settings.sweep or (settings.sweep is None and not picked):
        say("\nsweep: the paper's network, with steps that compute nothing")
        report["sweep"] = sweep.measure(Network(training=True))
        say(sweep.format_cost(report["sweep"]))
        write_json(path, report)
    title = f"{report['device']}, {setup.dtype}"
    if settings.scan:
        title = f"At the first point: {every_variant[0]}\n{title}"
        figure = plot_scan([*races.values()], *parse_scan(settings.scan), title)
    else:
        figure = plot_timings(races, title)
    save_figure(figure, path)
    write_json(path, report | listing({plot: plot.read_bytes() for plot in plots}))
    say(f"\nWrote {path}, and its plot as {path.stem}.png and {path.stem}.pdf")
    results = (result for group in races.values() for race in group for result in race.results)
    if failed := sorted({result.name for result in results if result.failure}):
        raise RunError(f"failed, and so not timed: {', '.join(failed)}")


def report_header(setup: measure.Setup) -> dict:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    info = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    named = re.search(r"^model name\s*: (.+)", info, re.MULTILINE)
    processor = named[1] if named else platform.processor() or platform.machine()
    device = jax.local_devices()[0].device_kind
    if device == "cpu":
        device = f"{processor}, {cores} usable {'core' if cores == 1 else 'cores'}"
    if "cpu" in setup.implementations:
        device += f", {native.library().caps_lanes()} SIMD lanes"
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
            by_routing.append([_named(prefix, x) for x in cases_of(workload, setup, settings)])
        for cases in zip(*by_routing, strict=True):
            races.append(measure.race(cases, setup, settings.rounds))
            say(table(races[-1]))
    if rates := [f"{race.matmul_gflops:,.0f}" for race in races if race.matmul_gflops]:
        rate = " and ".join(dict.fromkeys(rates))
        say(f"The limit is the least arithmetic at the {rate} GFLOP/s of a large matmul here")
    return races


def _named(prefix: str, case: measure.Case) -> measure.Case:
    return dataclasses.replace(case, builds={prefix + name: x for name, x in case.builds.items()})


def cases_of(workload: Workload, setup: measure.Setup, settings: Settings) -> list[measure.Case]:
    """Returns a workload's cases. The first contender of each is the default."""
    if not isinstance(workload, Layer):
        return network.cases(workload, setup)
    if not resolve_routing(workload.routing).has_logits:
        name = routing_name(workload.routing)
        say(f'No peer has {name}. The "plain" row runs it in ordinary JAX, on stored votes')
        for_ops = choose_halves(None, workload.problem, setup.dtype).get(current_platform())
        if not for_ops:
            say("No kernel is timed: at this shape, the library leaves `ops` to XLA")
        names = [for_ops.back_end.name, "plain"] if for_ops else ["plain"]
        setup = dataclasses.replace(setup, implementations=tuple(names))
        return layer.cases(workload, setup, False, settings.forward)
    is_known = workload.routing in TEXTBOOK_ROUTINGS
    has_baselines = is_known and layer.baselines_fit(workload)
    if settings.baselines and not has_baselines:
        reason = "their votes would not fit in memory" if is_known else "none has this routing"
        say(f"The baselines are left out: {reason}")
    default = layer.chosen_layout(workload, None, setup.dtype).back_end.name
    names = [default]
    for name in setup.implementations:
        try:
            layer.chosen_layout(workload, name, setup.dtype)
            names.append(name)
        except ValueError as error:
            say(f"The kernel is left out: {error}")
    if settings.times_forms:
        names += layer.available_forms(setup.dtype, workload)
    setup = dataclasses.replace(setup, implementations=tuple(dict.fromkeys(names)))
    return layer.cases(workload, setup, settings.baselines and has_baselines, settings.forward)
