"""The checks of `experiments.accelerator`, and the table that they end in."""

import dataclasses
import functools
import tempfile
import time
from collections.abc import Callable
from typing import NamedTuple

import jax

from caps_jax.config.settings import Config
from caps_jax.kernels.layout import round_up
from caps_jax.racing import measure
from caps_jax.racing.layer import Layer
from caps_jax.runs.outputs import writable
from caps_jax.support import memory
from caps_jax.support.console import aligned, say
from caps_jax.support.errors import RunError, one_line
from caps_jax.support.writing import write_text
from caps_jax.training.hosts import choose_back_end
from caps_jax.training.loop import train
from caps_jax.training.planning import plan_run
from experiments.benchmarks import run
from experiments.benchmarks.report import table
from experiments.benchmarks.settings import Settings
from experiments.benchmarks.workloads import WORKLOADS

_ROUNDS = 5
_LEAST_ACCURACY = 0.985  # One epoch gives 99% on a CPU.


class Finding(NamedTuple):
    """Whether a check's results were right, and the words for the table's two columns."""

    has_failed: bool
    right: str
    speed: str = ""


def checks(steps: int | None) -> dict[str, Callable[[], Finding]]:
    """Returns the checks by name, with the most needed first."""
    return {
        "paper": functools.partial(_race, "paper", with_pytorch=True),
        "MNIST": functools.partial(_train, steps),
        "step": functools.partial(_race, "step", with_pytorch=True),
        "shared": functools.partial(_race, "shared"),
        "batch1": functools.partial(_race, "batch1"),
        "sequence256": functools.partial(_race, "sequence256"),
        "odd, highest": functools.partial(_race, "odd", precision="highest"),
        "odd, bfloat16": functools.partial(_race, "odd", dtype="bfloat16"),
    }


def report_on_device(workdir: str, steps: int | None, seconds: float) -> None:
    """Runs the checks that start within `seconds`, and prints and writes their table."""
    memory.share_gpu()
    legend = "An error is relative to float64. A ratio is a time over the default's time."
    path = writable(f"{workdir}/report.md", lambda x: legend in x.read_text("utf-8"))
    start, findings = time.perf_counter(), {}
    for name, check in checks(steps).items():
        if time.perf_counter() > start + seconds:
            findings[name] = Finding(False, "not checked: give more --minutes")
            continue
        say(f"\n== {name}")
        try:
            findings[name] = check()
        except Exception as error:  # Compilers raise many types.
            if isinstance(error, RunError) and error.is_stop:
                raise
            findings[name] = Finding(True, f"FAILED: {one_line(error)}")
    rows = [(name, x.right, x.speed) for name, x in findings.items()]
    lines = [*_machine(), "", *aligned([("Check", "Right?", "Speed"), *rows])]
    lines += ["", legend, f"The checks took {time.perf_counter() - start:.0f} s."]
    text = "\n".join(["```", *lines, "```"])
    write_text(path, f"{text}\n")
    say("", f"Paste this into a report. It is also in {path}", "", text)
    failed = [name for name, x in findings.items() if x.has_failed]
    if failed:
        raise RunError(f"failed: {'; '.join(failed)}")


def _race(
    name: str, with_pytorch: bool = False, dtype: str = "float32", precision: str = "default"
) -> Finding:
    """Checks and times a workload with gradients, on each back end and beside the peers."""
    workload, setup = WORKLOADS[name], run.setup_here(dtype, precision, with_pytorch)
    settings = Settings(forms=False, forward=False, baselines=dtype == "float32")
    with jax.default_matmul_precision(precision):
        (case,) = run.cases_of(workload, setup, settings)
        race = measure.race([dataclasses.replace(case, least_flops=None)], setup, _ROUNDS)
    say(table(race))
    default, *others = race.results
    ours = [x for x in race.results if x.name not in measure.BASELINES]
    failures = [f"{_short(x)} FAILED: {x.failure}" for x in ours if x.failure]
    right = "; ".join(failures) or f"yes, error {max(x.error or 0 for x in ours):.0e}"
    if default.failure:
        return Finding(True, right)
    ratios = [f"{_short(x)} {x.ratio:.2f}x" if x.ratio else f"{_short(x)} failed" for x in others]
    unit = "ms" if isinstance(workload, Layer) else "ms a step"
    speed = ", ".join([f"{_short(default)} {default.median_ms:.3g} {unit}", *ratios])
    return Finding(bool(failures), right, speed)


def _short(result: measure.Result) -> str:
    return result.name.removeprefix("caps_jax ")


def _train(steps: int | None) -> Finding:
    """Runs the main command in a new folder, so that no earlier result is recalled."""
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        flags = {"dataset": "mnist", "workdir": folder, "steps": steps}
        batch_size = round_up(Config.batch_size, jax.device_count())
        result = train(plan_run(flags | {"batch_size": batch_size}))
    accuracy = f"{result['test_accuracy']:.2%} after {result['steps']:,} steps"
    speed = (
        f'"{result["implementation"]}" {result["images_per_second"]:,.0f} images/s, '
        f"{time.perf_counter() - start:.0f} s in all"
    )
    if steps:
        return Finding(False, accuracy, speed)
    if result["test_accuracy"] < _LEAST_ACCURACY:
        return Finding(True, f"FAILED: only {accuracy}", speed)
    return Finding(False, f"yes, {accuracy}", speed)


def _machine() -> list[str]:
    about = run.report_header(run.setup_here("float32", "default", with_pytorch=True))
    versions = about["versions"] | {"torch": about["torch"] or "not used"}
    runtime = " ".join(jax.local_devices()[0].client.platform_version.split())
    return [
        choose_back_end(None, "float32")[1],
        f"Timed on: {about['device']} ({runtime})",
        ", ".join(f"{name} {version}" for name, version in versions.items()),
    ]
