"""Times the host in a sweep: the runner's loop, logs and saves, around steps that do nothing."""

import contextlib
import dataclasses
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax

from caps_jax.runs.description import Description
from caps_jax.runs.directories import RunDir
from caps_jax.support.settings import names_of, values_of
from caps_jax.tasks.task import Scores
from caps_jax.training.loop import take_steps
from caps_jax.training.program import MAX_STEPS_PER_CALL, Program
from caps_jax.training.run import Run
from caps_jax.training.tracker import Callback
from experiments.benchmarks.network import IdleLearner, config_and_dataset
from experiments.benchmarks.workloads import Network

TRIALS = 8
STEPS = 30_000  # The number of steps between two saves, at an accelerator's 2 ms a step.


class _Clock(Callback):
    """Notes when the latest steps of any trial were recorded."""

    last = 0.0

    def on_steps(self, step: int, metrics: list[Scores], images_per_second: float) -> None:
        self.last = time.perf_counter()


def measure(network: Network) -> dict[str, Any]:
    """Times all trials as on an accelerator, and then with one step a call, fed by the host."""
    cost = _measure(network, STEPS, MAX_STEPS_PER_CALL)
    return cost | {"one_step_a_call_ms": _measure(network, STEPS // 10, 1)["host_ms"]}


def _measure(network: Network, steps: int, steps_per_call: int) -> dict[str, Any]:
    """Times the trials' steps and one save each. A step counts all trials together.

    Validations and probes are left out, since their time is mostly the devices'.
    """
    intervals = {"eval_every": steps, "probe_every": steps, "checkpoint_seconds": 1e9}
    settings = {"steps": steps, "steps_per_call": steps_per_call, "autotune": False}
    config, data = config_and_dataset(network, **settings, **intervals)
    data = dataclasses.replace(data, validation=data.validation.take(slice(0)), held_out=())
    program, devices = Program(config, data, one_device=True), jax.local_devices()
    program.prepare(lambda *_: None)
    description, clock = Description.of(config, data), _Clock()
    program.learner = IdleLearner(**values_of(program.learner, names_of(IdleLearner)))
    program.probe_size = 0
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        slots = [(RunDir(Path(folder, str(n))), [devices[n % len(devices)]]) for n in range(TRIALS)]
        runs = [Run(config, description, program, *slot) for slot in slots]
        for run in runs:
            program.compile(run.devices, lambda *_: None)
            stack.enter_context(run.opened())
            run.wait()
        start = time.perf_counter()
        with ThreadPoolExecutor(TRIALS) as threads:
            [*threads.map(lambda run: take_steps(run, clock, []), runs)]
        for run in runs:
            run.wait()
        end = time.perf_counter()
    return {
        "trials": TRIALS,
        "steps": steps,
        "steps_per_call": program.feeding.steps,
        "host_ms": 1e3 * (clock.last - start) / steps,
        "saves_ms": 1e3 * (end - clock.last) / steps,
    }


def format_cost(cost: dict[str, Any]) -> str:
    return (
        f"The host takes {cost['host_ms']:.3g} ms for a step of all {cost['trials']} trials at "
        f"{cost['steps_per_call']} steps a call, and {cost['one_step_a_call_ms']:.3g} ms at one "
        f"step a call. Saving each trial every {cost['steps']:,} steps adds "
        f"{cost['saves_ms']:.2g} ms"
    )
