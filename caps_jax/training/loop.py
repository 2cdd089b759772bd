"""The training loop, which runs a single run on all devices or a sweep's trial on one."""

import collections
import contextlib
import dataclasses
import itertools
import threading
import time
from typing import Any, NamedTuple

import jax

from caps_jax.data.dataset import Batches
from caps_jax.runs import directories, records
from caps_jax.runs.folder import read_result
from caps_jax.support.console import say
from caps_jax.support.errors import RunError
from caps_jax.support.signals import deferred_stops
from caps_jax.tasks.task import Result
from caps_jax.training import hosts, results
from caps_jax.training.parallel import MetricRows, each_step
from caps_jax.training.planning import Plan
from caps_jax.training.program import Program
from caps_jax.training.run import Run
from caps_jax.training.step import State
from caps_jax.training.tracker import Callback, Logger, Progress, Tracker

# How many steps are queued beyond those whose metrics are read. On a CPU a queue only takes memory.
_STEPS_AHEAD = {"cpu": 1, "gpu": 8, "tpu": 8}
_STEPS_BETWEEN_SYNCS = 20
_STEPS_BEFORE_PROFILING = 5
_GO_ON, _SAVE, _STOP = range(3)  # What a process asks of all. The largest request wins.
_profiling = threading.Lock()


class _Call(NamedTuple):
    """A call to the devices whose metrics have not been read yet."""

    last_step: int
    num_steps: int
    rows: MetricRows


def train(plan: Plan, logger: Logger | None = None) -> Result:
    """Trains, resumes or recalls a run, and returns the contents of its result.json."""
    dataset = dataclasses.replace(plan.dataset, notes=(*plan.dataset.notes, *plan.notes))
    directory = directories.at(str(plan.config.workdir))
    hosts.run_on_primary_and_broadcast(directory.fetch_metadata)
    run = Run(plan.config, plan.description, Program(plan.config, dataset), directory)
    run.check()
    result = _complete(run, logger)
    directory.release()
    say(*results.summary(run, result))
    return result


def _complete(run: Run, logger: Logger | None) -> Result:
    program, total = run.program, run.program.total_steps
    say(program.hardware)
    if not hosts.run_on_primary_and_broadcast(run.folder.has_ended):
        program.compile(run.devices)

    def missing_files() -> set[str]:
        return results.missing_files(run, is_trial=False)

    with run.opened(missing_files):
        result = hosts.run_on_primary_and_broadcast(lambda: read_result(run.folder.path))
        if result:
            say(*run.dataset.notes, *results.notes_on_finished(result))
            missing = hosts.run_on_primary_and_broadcast(missing_files)
            if not missing:
                return result
            say(f"Writing {', '.join(sorted(missing))}, which the folder lacks")
            return results.finish(run, is_trial=False)
        run.warm_up()
        verb = "Resuming" if run.step else "Starting"
        source = f", from {run.config.continue_from}" if run.config.continue_from else ""
        say(f"{verb} {run.folder} at step {run.step:,} of {total:,}{source}")
        bar = Progress(run.step, total, logger)
        with contextlib.closing(bar), deferred_stops() as signals:
            take_steps(run, bar, signals)
            run.wait()
            signal = hosts.all_reduce_max(max(signals, default=0))
            if signal:
                message = f"stopped and saved at step {run.step}: the same command resumes"
                raise RunError(message, exit_code=128 + signal)
        say("Scoring the test images")
        return results.finish(run, is_trial=False)


def take_steps(run: Run, callback: Callback, signals: list[int]) -> Tracker:
    """Trains an open run until it ends or `signals` is not empty, and queues its last save.

    Raises:
        Diverged: A loss or a weight is not finite.
    """
    with (
        contextlib.closing(Tracker(run, callback)) as tracker,
        contextlib.closing(_Profiler(run)) as profiler,
    ):
        if not tracker.has_ended(run.step):
            _loop(tracker, profiler, signals)
    return tracker


def _loop(tracker: Tracker, profiler: "_Profiler", signals: list[int]) -> None:
    """Keeps the devices a few calls ahead of the metrics, and lets them idle only for a pause."""
    run, config = tracker.run, tracker.run.config
    steps, step = run.steps, run.step
    per_call = steps.feeding.steps
    state, hyper = steps.group.copy_to_each((run.last_state, run.hyper))
    batches = Batches(run.inputs["train"], config.batch_size, config.seed, run.program.crop_size)
    held = steps.hold(run.inputs["train"]) if steps.feeding.held else None
    feed = batches.rows_after if steps.feeding.held else batches.after
    unread: collections.deque[_Call] = collections.deque()
    calls_ahead = max(1, _STEPS_AHEAD.get(jax.default_backend(), 1) // per_call)
    sync_every = max(1, _STEPS_BETWEEN_SYNCS // per_call) if jax.process_count() > 1 else 1
    due, clock = tracker.next_due(step), time.perf_counter()

    for call in itertools.count(1):
        count = min(per_call, due - step)
        with profiler.annotate(step, count, state):
            state, rows = steps.train(state, hyper, feed(step, per_call), count, held)
        step += count
        unread.append(_Call(step, count, rows))
        request = _agreed_request(tracker, signals) if call % sync_every == 0 else _GO_ON
        pause = request != _GO_ON or step == due
        while len(unread) > (0 if pause else calls_ahead):
            oldest = unread.popleft()
            metrics = each_step(oldest.rows, oldest.num_steps)
            now = time.perf_counter()
            tracker.seconds += now - clock
            clock = now
            tracker.record(oldest.last_step, metrics)
        if pause:
            tracker.after_step(step, steps.local(state), should_save=request != _GO_ON)
            if request == _STOP or tracker.has_ended(step):
                return
            due, clock = tracker.next_due(step), time.perf_counter()


def _agreed_request(tracker: Tracker, signals: list[int]) -> int:
    """Returns whether all processes go on, save, or save and stop. The devices wait meanwhile."""
    request = _SAVE if hosts.is_primary() and tracker.is_time_to_save else _GO_ON
    return hosts.all_reduce_max(_STOP if signals else request)


class _Profiler:
    """Records --profile_steps steps for XProf or Perfetto.

    A process can record one trace at a time, so in a sweep only the first trial to ask gets one.
    """

    def __init__(self, run: Run) -> None:
        count = run.config.profile_steps if hosts.is_primary() else 0
        skipped = min(_STEPS_BEFORE_PROFILING, run.program.total_steps - run.step - count)
        first = run.step + max(0, skipped)
        self._steps = range(first, first + count)
        self._folder = run.folder.path / records.TENSORBOARD
        self._trace, self._is_recording = contextlib.ExitStack(), False

    def annotate(
        self, done: int, count: int, state: State
    ) -> contextlib.AbstractContextManager[Any]:
        """Returns the context for a call that takes `count` steps after the first `done`.

        `state` is the result of the call before, which a trace must wait for at its start and end.
        """
        is_wanted = max(done, self._steps.start) < min(done + count, self._steps.stop)
        if self._is_recording and not is_wanted:
            jax.block_until_ready(state)
            self.close()
        elif is_wanted and not self._is_recording and _profiling.acquire(blocking=False):
            jax.block_until_ready(state)
            self._is_recording = True
            self._trace.callback(_profiling.release)
            self._trace.enter_context(jax.profiler.trace(self._folder))
        return jax.profiler.StepTraceAnnotation("train", step_num=done + 1)

    def close(self) -> None:
        self._is_recording = False
        self._trace.close()
