"""The host's cost in a sweep: the runner's loop, logs and saves, around steps that do nothing."""

import contextlib
import dataclasses
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax

from caps_jax.storage.places import Place
from caps_jax.training.loop import advance
from caps_jax.training.program import STEPS_PER_CALL, Program
from caps_jax.training.run import Run
from caps_jax.training.selection import Scores
from experiments.benchmarks.network import Idle, problem
from experiments.benchmarks.workloads import Network

TRIALS = 8
STEPS = 30_000  # Between two saves, an accelerator takes so many steps of 2 ms.


class _Nobody:
    """An overseer that does nothing."""

    judged_steps: tuple[int, ...] = ()

    def advance(self, step: int, metrics: list[Scores], images_per_second: float) -> None: ...

    def say(self, line: str) -> None: ...

    def prunes(self, step: int, scores: Scores) -> bool:
        return False


def measure(network: Network) -> dict[str, Any]:
    """Times all trials for `STEPS` steps and one save each. A step here is one of every trial.

    Validations and probes are left out, since their time is mostly the devices'.
    """
    never = {"eval_every": STEPS, "probe_every": STEPS, "checkpoint_seconds": 1e9}
    settings = {"steps": STEPS, "steps_per_call": STEPS_PER_CALL, "autotune": False}
    config, data = problem(network, **settings, **never)
    data = dataclasses.replace(data, validation=data.validation.take(slice(0)), made=())
    program, devices = Program(config, data, one_device=True), jax.local_devices()
    program.learner, program.probe_size = Idle(**vars(program.learner)), 0
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        runs = [
            Run(config, program, Place(Path(folder, str(n))), [devices[n % len(devices)]])
            for n in range(TRIALS)
        ]
        for run in runs:
            program.compile(run.devices, lambda *_: None)
            stack.enter_context(run.opened())
            run.wait()
        start = time.perf_counter()
        with ThreadPoolExecutor(TRIALS) as threads:
            [*threads.map(lambda run: advance(run, _Nobody(), []), runs)]
        stepped = time.perf_counter()
        for run in runs:
            run.wait()
        end = time.perf_counter()
    return {
        "trials": TRIALS,
        "steps": STEPS,
        "steps_per_call": STEPS_PER_CALL,
        "host_ms": 1e3 * (end - start) / STEPS,
        "saves_ms": 1e3 * (end - stepped) / STEPS,
    }


def in_words(cost: dict[str, Any]) -> str:
    return (
        f"The host takes {cost['host_ms']:.3g} ms for a step of all {cost['trials']} trials, at "
        f"{cost['steps_per_call']} steps a call. Of that, {cost['saves_ms']:.2g} ms are for saving "
        f"each one every {cost['steps']:,} steps"
    )
