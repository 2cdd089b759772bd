"""The one trainer, of a run on all devices or of a sweep's trial on one."""

import collections
import contextlib
import itertools
import time
from typing import Any

import jax

from caps_jax.data.dataset import Batches, Dataset
from caps_jax.support.console import say
from caps_jax.support.errors import RunError
from caps_jax.support.signals import deferred_stops
from caps_jax.training import hosts
from caps_jax.training.config import Config
from caps_jax.training.parallel import Rows, each_step
from caps_jax.training.profiler import Profiler
from caps_jax.training.program import Program
from caps_jax.training.progress import Progress
from caps_jax.training.results import on_recalling, on_scores, publish, score
from caps_jax.training.run import Run
from caps_jax.training.tracker import Overseer, Tracker

# Steps that are queued beyond those whose metrics are read. A CPU's queue only takes memory.
_STEPS_AHEAD = {"cpu": 1, "gpu": 8, "tpu": 8}
_STEPS_BETWEEN_ASKING_HOSTS = 20


def train(config: Config, dataset: Dataset) -> dict[str, Any]:
    """Trains, resumes or recalls a run, and returns the contents of its result.json."""
    run = Run(config, Program(config, dataset))
    run.check()
    result = _complete(run)
    run.folder.place.release()
    summary = run.program.learner.task.summary(result)
    say(*on_scores(result), f"{summary}. Files are in {run.folder}")
    return result


def _complete(run: Run) -> dict[str, Any]:
    program, total = run.program, run.program.total_steps
    say(program.hardware)
    if not hosts.agreed(run.folder.has_ended):
        program.compile(run.devices)
    with run.opened():
        if (result := hosts.agreed(run.folder.result)) is not None:
            say(*run.dataset.notes, *on_recalling(result, run.config))
            return result
        run.warm_up()
        verb = "Resuming" if run.step else "Starting"
        say(f"{verb} {run.folder} at step {run.step:,} of {total:,}")
        with contextlib.closing(Progress(run.step, total)) as bar, deferred_stops() as signals:
            advance(run, bar, signals)
            run.wait()
            if stop := hosts.highest(max(signals, default=0)):
                message = f"stopped and saved at step {run.step}: the same command resumes"
                raise RunError(message, exit_code=128 + stop)
        say("Scoring the test images")
        return publish(run, *score(run))


def advance(run: Run, overseer: Overseer, signals: list[int]) -> Tracker:
    """Steps an open run until it ends or there is a signal, and starts its last save.

    Raises:
        Diverged: A loss or a weight is not finite.
    """
    with (
        contextlib.closing(Tracker(run, overseer)) as tracker,
        contextlib.closing(Profiler(run)) as profiler,
    ):
        if not tracker.has_ended(run.step):
            _advance(tracker, profiler, signals)
    return tracker


def _advance(tracker: Tracker, profiler: Profiler, signals: list[int]) -> None:
    run, config = tracker.run, tracker.run.config
    steps, step = run.steps, run.step
    state, hyper = steps.place((run.last.state, run.hyper))
    batches = Batches(run.inputs["train"], config.batch_size, config.seed)
    unread: collections.deque[tuple[int, int, Rows]] = collections.deque()
    calls_ahead = max(1, _STEPS_AHEAD.get(jax.default_backend(), 1) // steps.per_call)
    asked_every = max(1, _STEPS_BETWEEN_ASKING_HOSTS // steps.per_call) if hosts.count() > 1 else 1
    due, clock = tracker.next_due(step), time.perf_counter()

    for call in itertools.count(1):
        count = min(steps.per_call, due - step)
        with profiler.steps(step, count):
            state, rows = steps.train(state, hyper, batches.after(step, steps.per_call), count)
        step += count
        unread.append((step, count, rows))
        stops, saves = (False, False) if call % asked_every else _wishes(tracker, signals)
        pauses = stops or saves or step == due
        while len(unread) > (0 if pauses else calls_ahead):
            last, count, rows = unread.popleft()
            each, before, clock = each_step(rows, count), clock, time.perf_counter()
            tracker.seconds += clock - before
            tracker.record(last, each)
        if pauses:
            tracker.after_step(step, steps.local(state), stops or saves)
            if stops or tracker.has_ended(step):
                return
            due, clock = tracker.next_due(step), time.perf_counter()


def _wishes(tracker: Tracker, signals: list[int]) -> tuple[bool, bool]:
    """Whether any process wants to stop, and whether to save. Asking makes the devices wait."""
    wish = hosts.highest(2 if signals else int(hosts.leads() and tracker.is_time_to_save))
    return wish == 2, wish == 1
