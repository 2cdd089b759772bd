"""The one trainer. It advances a run on all devices, or a sweep's runs on a device each."""

import collections
import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import jax

from caps_jax.data.dataset import Dataset
from caps_jax.support.console import say
from caps_jax.support.errors import RunError
from caps_jax.support.signals import deferred_stops
from caps_jax.training import hosts
from caps_jax.training.config import Config
from caps_jax.training.hyperparameters import Metrics
from caps_jax.training.profiler import Profiler
from caps_jax.training.program import Program
from caps_jax.training.progress import Progress
from caps_jax.training.results import finish, on_copies, on_recalling
from caps_jax.training.run import Diverged, Run
from caps_jax.training.tracker import Tracker

# Steps that are queued beyond the one whose metrics are read. A CPU's queue only takes memory.
_STEPS_AHEAD = {"cpu": 1, "gpu": 8, "tpu": 8}
_STEPS_BETWEEN_ASKING_HOSTS = 20


def train(config: Config, dataset: Dataset) -> dict[str, Any]:
    """Trains, resumes or recalls a run, and returns the contents of its result.json."""
    run = Run(config, Program(config, dataset))
    result = _complete(run)
    summary = run.program.learner.task.summary(result)
    say(*on_copies(result), f"{summary}. Files are in {run.folder.path}")
    return result


def _complete(run: Run) -> dict[str, Any]:
    program = run.program
    say(program.hardware)
    if not hosts.agreed(run.folder.has_ended):
        program.compile()
    with contextlib.ExitStack() as claims:
        run.open(claims)
        if (result := hosts.agreed(run.folder.result)) is not None:
            say(*run.dataset.notes, *on_recalling(result, run.config))
            return result
        first = int(run.state.step)
        verb = "Resuming" if first else "Starting"
        say(f"{verb} {run.folder.path} at step {first:,} of {program.total_steps:,}")
        (failure,) = fit([run])
        if failure:
            raise failure
        say("Scoring the test images")
        return finish(run)


def fit(runs: Sequence[Run]) -> list[Diverged | None]:
    """Trains open runs of one program to their end, and returns why each one failed, if it did."""
    first, total = min(int(run.state.step) for run in runs), runs[0].program.total_steps
    with contextlib.ExitStack() as stack:
        progress = Progress(first, total, len(runs) * runs[0].config.batch_size, hosts.leads())
        stack.callback(progress.close)
        trackers = [stack.enter_context(contextlib.closing(Tracker(x, progress))) for x in runs]
        profiler = stack.enter_context(contextlib.closing(Profiler(runs[0], total - first)))
        signals = stack.enter_context(deferred_stops())
        stop = _advance(trackers, progress, profiler, signals)
        if stop := stop or hosts.highest(max(signals, default=0)):
            step = min((int(x.run.state.step) for x in trackers if not x.failure), default=first)
            message = f"stopped and saved at step {step}: the same command resumes"
            raise RunError(message, exit_code=128 + stop)
    return [tracker.failure for tracker in trackers]


def _advance(
    trackers: list[Tracker], progress: Progress, profiler: Profiler, signals: list[int]
) -> int:
    """Steps until all runs have ended, or have saved for a signal, whose number it returns."""
    steps = trackers[0].run.program.steps
    with progress.paused():
        state = steps.place([tracker.run.state for tracker in trackers])
        hyper = steps.place([tracker.run.hyper for tracker in trackers])
    unread: collections.deque[tuple[int, Metrics]] = collections.deque()
    local_step = stop = 0
    while not stop and any(tracker.is_active(local_step + 1) for tracker in trackers):
        local_step += 1
        with profiler.step(local_step):
            batch = steps.feed([next(tracker.batches) for tracker in trackers])
            state, metrics = steps.train(state, hyper, batch)
        unread.append((local_step, metrics))
        stop = _stop_signal(signals, local_step)
        due = [n for n, tracker in enumerate(trackers) if stop or tracker.needs_state(local_step)]
        while len(unread) > (0 if due else _STEPS_AHEAD.get(jax.default_backend(), 1)):
            _record(*unread.popleft(), trackers, progress)
        for n in (n for n in due if trackers[n].is_active(local_step)):
            with progress.paused():
                trackers[n].after_step(
                    local_step, functools.partial(steps.state_of, state, n), bool(stop)
                )
    return stop


def _record(
    local_step: int, on_device: Metrics, trackers: list[Tracker], progress: Progress
) -> None:
    by_name, active = jax.device_get(on_device), []
    for n, tracker in enumerate(trackers):
        if tracker.is_active(local_step):
            active.append({name: float(values[n]) for name, values in by_name.items()})
            tracker.record(local_step, active[-1])
    progress.advance(active)


def _stop_signal(signals: list[int], local_step: int) -> int:
    """A signal to any process stops them all at one step. Asking them makes the devices wait."""
    if jax.process_count() > 1 and local_step % _STEPS_BETWEEN_ASKING_HOSTS:
        return 0
    return hosts.highest(max(signals, default=0))
