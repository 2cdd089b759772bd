"""Keeps each of this host's devices at work on a trial of its own."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax

from caps_jax.storage.places import Place
from caps_jax.support.console import say
from caps_jax.support.errors import RunError, explained, one_line
from caps_jax.support.signals import deferred_stops
from caps_jax.sweeps import peers
from caps_jax.sweeps.queue import Job, Queue
from caps_jax.sweeps.search import Search
from caps_jax.sweeps.timesheet import BUSY, COMPILING, IDLE
from caps_jax.sweeps.trials import FAILED, PRUNED, VERDICTS, Planner, Trial
from caps_jax.training import hosts
from caps_jax.training.loop import advance
from caps_jax.training.results import publish, score
from caps_jax.training.run import Diverged, Run
from caps_jax.training.selection import Scores

_SECONDS_BETWEEN_POLLS = 0.2
_THREADS_OF_A_DEVICE = 2  # One starts the next trial, while the other writes the last one's files.


def run_all(
    planner: Planner, trials: list[Trial], search: Search | None = None, pictures: bool = True
) -> Queue | None:
    """Runs the trials that are not done, and any that the search adds, on all hosts' devices.

    Returns:
        The queue, in the first process.

    Raises:
        RunError: A signal, or a fault other than divergence, has stopped all trials. They saved.
    """
    search = search or Search()
    left = hosts.agreed(lambda: [not x.is_done(search.is_pruning) for x in trials])
    said: set[str] = set()
    for trial in (x for x, is_left in zip(trials, left, strict=True) if is_left):
        # Now, because a race needs a quiet machine.
        trial.run.program.prepare(functools.partial(_say_once, said, say))
    with deferred_stops() as stops, contextlib.ExitStack() as stack:
        queue = None
        if hosts.leads():
            queue = Queue(planner.place, trials + search.proposed, search, hosts.count())
            stack.callback(queue.close)
        with peers.linked(queue, planner.place) as (nearest, place):
            _Host(nearest, planner, place, pictures, stops, said).run(
                search.save if queue else tuple
            )
        hosts.agreed(functools.partial(search.save, at_once=True))
        if reason := hosts.agreed(lambda: queue and queue.reason):
            raise reason
    return queue


def _say_once(said: set[str], say: Callable[[str], None], *lines: str) -> None:
    """Programs have most of their summaries in common."""
    for line in lines:
        if line not in said:
            said.add(line)
            say(line)


class _Host:
    """This process's share of a sweep. `queue` may stand for one in another process."""

    def __init__(
        self,
        queue: Queue,
        planner: Planner,
        place: Place,
        pictures: bool,
        stops: list[int],
        said: set[str],
    ) -> None:
        self._queue, self._planner, self._place = queue, planner, place
        self._pictures, self._stops = pictures, stops
        self._shares: dict[str, float] = {}
        self._say_once = functools.partial(_say_once, said, queue.say)
        self._bugs: list[BaseException] = []

    def run(self, now_and_then: Callable[[], object]) -> None:
        """Returns when all hosts are done. A signal is taken only by the thread that calls this."""
        turns = [(device, threading.Lock()) for device in jax.local_devices()]
        threads = [
            threading.Thread(target=self._work, args=turn) for turn in turns * _THREADS_OF_A_DEVICE
        ]
        for thread in threads:
            thread.start()
        is_over = False
        while not is_over:
            if alive := next((x for x in threads if x.is_alive()), None):
                alive.join(_SECONDS_BETWEEN_POLLS)
            if number := max(self._stops, default=0):
                self._queue.stop(
                    RunError("stopped and saved: the same command resumes", 128 + number)
                )
            with self._stopping_all_on_errors():
                now_and_then()
            shares = dict(self._shares) if alive else None
            must_stop, is_over = self._queue.poll(jax.process_index(), shares)
            if must_stop and not self._stops:
                self._stops.append(0)
            time.sleep(0 if alive or is_over else _SECONDS_BETWEEN_POLLS)
        if self._bugs:
            raise self._bugs[0]

    def _work(self, device: Any, turn: threading.Lock) -> None:
        with hosts.alone(), self._stopping_all_on_errors():
            while True:
                with contextlib.ExitStack() as holding:
                    holding.enter_context(turn)
                    holding.callback(self._queue.begin, device.id, IDLE)
                    if not (job := self._next_job(device)):
                        return
                    self._do(job, device, holding.close)
                self._shares.pop(job.name, None)
                self._queue.done(job.name)

    def _next_job(self, device: Any) -> Job | None:
        while not self._stops and (job := self._queue.take(device.id)):
            if isinstance(job, Job):
                return job
            time.sleep(_SECONDS_BETWEEN_POLLS)
        return None

    def _do(self, job: Job, device: Any, free_device: Callable[[], None]) -> None:
        program = self._planner.program(job.config, job.edition)
        run = Run(job.config, program, self._place / job.name, [device])
        if verdict := job.verdict:
            free_device()
            run.folder.place.pull()
        else:
            try:
                verdict = self._complete(run, job, free_device)
            except Diverged as error:
                free_device()
                verdict = FAILED, str(error)
        if verdict:
            run.give_up(VERDICTS[verdict[0]], {"reason": verdict[1]})
        run.folder.place.release()

    def _complete(
        self, run: Run, job: Job, free_device: Callable[[], None]
    ) -> tuple[str, str] | None:
        """Trains and scores a trial, unless it is stopped. Returns the verdict if it is pruned."""
        (device,) = run.devices
        self._queue.begin(device.id, COMPILING)
        with contextlib.ExitStack() as stack:
            if job.trained_in:
                (source := (self._place / job.trained_in).aside()).pull()
                stack.callback(source.release)
                run.trained_in = source.path
            stack.enter_context(run.opened())
            if (first := run.step) < run.program.total_steps:
                run.program.compile(run.devices, self._say_once)
            run.warm_up()
            self._queue.begin(device.id, BUSY)
            before = run.last.seconds
            tracker = advance(run, _Overseer(self._queue, job, run, self._shares), self._stops)
            self._queue.count(run.step - first, tracker.seconds - before)
            scored = None if tracker.is_pruned or self._stops else score(run)
            free_device()
            if scored:
                publish(run, scored[0], scored[1] if self._pictures else tuple)
        return (PRUNED, f"it was behind at step {run.step:,}") if tracker.is_pruned else None

    @contextlib.contextmanager
    def _stopping_all_on_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not (known := explained(error)):
                self._bugs.append(error)
            self._queue.stop(known or RunError(one_line(error)))


class _Overseer:
    """Passes on what a trial reports."""

    def __init__(self, queue: Queue, job: Job, run: Run, shares: dict[str, float]) -> None:
        self._queue, self._name, self._shares = queue, job.name, shares
        self._program, self.judged_steps = run.program, job.judged_steps

    def advance(self, step: int, metrics: list[Scores], images_per_second: float) -> None:
        self._shares[self._name] = step / self._program.total_steps

    def say(self, line: str) -> None:
        self._queue.say(f"{self._name}: {line}")

    def prunes(self, step: int, scores: Scores) -> bool:
        return self._queue.prunes(self._name, step, scores[self._program.monitor.name])
