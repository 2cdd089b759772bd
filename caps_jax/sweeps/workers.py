"""Runs trials on this host's devices, one trial on each device at a time."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax

from caps_jax.runs.directories import RunDir
from caps_jax.support.console import say
from caps_jax.support.errors import RunError, explained, one_line
from caps_jax.support.signals import deferred_stops
from caps_jax.sweeps import peers
from caps_jax.sweeps.queue import Job, Queue, Search
from caps_jax.sweeps.trials import FAILED, PRUNED, REASON_FILES, Trial, TrialPlanner
from caps_jax.tasks.task import Scores
from caps_jax.training import hosts
from caps_jax.training.loop import take_steps
from caps_jax.training.program import Program
from caps_jax.training.results import publish, score
from caps_jax.training.run import Diverged, Run
from caps_jax.training.tracker import Callback

_SECONDS_BETWEEN_POLLS = 0.2
_THREADS_PER_DEVICE = 2  # One starts the next trial, while the other writes the last one's files.


def run_all(
    planner: TrialPlanner, trials: list[Trial], search: Search | None = None, pictures: bool = True
) -> Queue | None:
    """Runs the trials that are not done, and any that the search adds, on all hosts' devices.

    Returns:
        The queue in the primary process, and None in the others.

    Raises:
        RunError: A signal, or an error other than divergence, stopped all trials. They saved.
    """
    search = search or Search()
    left = hosts.run_on_primary_and_broadcast(
        lambda: [not x.is_done(search.is_pruning) for x in trials]
    )
    printed: set[str] = set()
    for trial in (x for x, is_left in zip(trials, left, strict=True) if is_left):
        # Timing the routing's implementations needs a quiet machine, so it precedes all trials.
        trial.run.program.prepare(functools.partial(_say_once, printed, say))
    with deferred_stops() as stops, contextlib.ExitStack() as stack:
        queue = None
        if hosts.is_primary():
            queue = Queue(trials + search.proposed, search, hosts.process_count())
            stack.callback(queue.close)
        with peers.linked(queue, planner.directory) as (linked_queue, directory):
            host = _Host(linked_queue, planner, directory, pictures, stops, printed)
            host.run(search.save if queue else lambda: None)
        hosts.run_on_primary_and_broadcast(functools.partial(search.save, at_once=True))
        if reason := hosts.run_on_primary_and_broadcast(lambda: queue and queue.stop_reason):
            raise reason
    return queue


def _say_once(printed: set[str], say: Callable[[str], None], *lines: str) -> None:
    """Prints the lines that are new. The programs' summaries have most lines in common."""
    for line in lines:
        if line not in printed:
            printed.add(line)
            say(line)


class _Host:
    """Runs this process's share of a sweep. `queue` may be a proxy for another process's."""

    def __init__(
        self,
        queue: Queue,
        planner: TrialPlanner,
        directory: RunDir,
        pictures: bool,
        stops: list[int],
        printed: set[str],
    ) -> None:
        self._queue, self._planner, self._directory = queue, planner, directory
        self._pictures, self._stops = pictures, stops
        self._fractions: dict[str, float] = {}
        self._say_once = functools.partial(_say_once, printed, queue.say)
        self._bugs: list[BaseException] = []

    def run(self, on_poll: Callable[[], object]) -> None:
        """Runs trials until all hosts are done. Only the calling thread receives signals."""
        slots = [(device, threading.Lock()) for device in jax.local_devices()] * _THREADS_PER_DEVICE
        threads = [threading.Thread(target=self._work, args=slot) for slot in slots]
        for thread in threads:
            thread.start()
        is_over = False
        while not is_over:
            if alive := next((x for x in threads if x.is_alive()), None):
                alive.join(_SECONDS_BETWEEN_POLLS)
            if number := max(self._stops, default=0):
                reason = RunError("stopped and saved: the same command resumes", 128 + number)
                self._queue.stop(reason)
            with self._stopping_all_on_errors():
                on_poll()
            fractions = dict(self._fractions) if alive else None
            must_stop, is_over = self._queue.poll(jax.process_index(), fractions)
            if must_stop and not self._stops:
                self._stops.append(0)  # This stops the trials, though no signal has come here.
            time.sleep(0 if alive or is_over else _SECONDS_BETWEEN_POLLS)
        if self._bugs:
            raise self._bugs[0]

    def _work(self, device: Any, device_lock: threading.Lock) -> None:
        with hosts.single_process(), self._stopping_all_on_errors():
            while True:
                with contextlib.ExitStack() as device_held:
                    device_held.enter_context(device_lock)
                    if self._stops or not (job := self._queue.take(device.id)):
                        return
                    self._run_job(job, device, device_held.close)
                self._fractions.pop(job.name, None)
                self._queue.done(job.name)

    def _run_job(self, job: Job, device: Any, free_device: Callable[[], None]) -> None:
        program = self._planner.program(job.config, job.description.data_digest, job.varied)
        run = Run(job.config, job.description, program, self._directory / job.name, [device])
        if verdict := job.verdict:
            free_device()
            run.folder.directory.pull()
        else:
            try:
                verdict = self._complete(run, job, free_device)
            except Diverged as error:
                free_device()
                verdict = FAILED, str(error)
        if verdict:
            run.give_up(REASON_FILES[verdict[0]], verdict[1])
        run.folder.directory.release()

    def _complete(
        self, run: Run, job: Job, free_device: Callable[[], None]
    ) -> tuple[str, str] | None:
        """Trains and scores a trial, unless it is stopped. Returns the verdict if it is pruned."""
        with run.opened():
            if run.step < run.program.total_steps:
                run.program.compile(run.devices, self._say_once)
            run.warm_up()
            callback = _TrialCallback(self._queue, job, run.program, self._fractions)
            if take_steps(run, callback, self._stops).is_pruned:
                free_device()
                return PRUNED, f"it was behind at step {run.step:,}"
            if not self._stops:
                result, write_report = score(run)
                free_device()
                publish(run, result, write_report if self._pictures else None)
        return None

    @contextlib.contextmanager
    def _stopping_all_on_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not (known := explained(error)):
                self._bugs.append(error)
            self._queue.stop(known or RunError(one_line(error)))


class _TrialCallback(Callback):
    """Passes a trial's progress on to the queue. `fractions` holds how far each trial has come."""

    def __init__(
        self, queue: Queue, job: Job, program: Program, fractions: dict[str, float]
    ) -> None:
        self._queue, self._name, self._fractions = queue, job.name, fractions
        self._program, self.pruning_steps = program, job.pruning_steps

    def on_steps(self, step: int, metrics: list[Scores], images_per_second: float) -> None:
        self._fractions[self._name] = step / self._program.total_steps

    def say(self, line: str) -> None:
        self._queue.say(f"{self._name}: {line}")

    def should_prune(self, step: int, scores: Scores) -> bool:
        return self._queue.should_prune(self._name, step, scores[self._program.monitor.name])
