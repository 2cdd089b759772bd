"""Runs a queue of trials to its end, by default with a trial on each device of this machine."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import jax

from caps_jax.support.errors import RunError
from caps_jax.support.signals import deferred_stops
from caps_jax.sweeps.jobs import run_job
from caps_jax.sweeps.queue import Queue, TrialLogger
from caps_jax.sweeps.trials import Trial, TrialPlanner
from caps_jax.training import caches, hosts
from caps_jax.training.run import Run

if TYPE_CHECKING:
    from caps_jax.sweeps.study import Study

SECONDS_BETWEEN_POLLS = 0.1

_THREADS_PER_DEVICE = 2  # One starts the next trial, while the other writes the last one's files.


class Pool(Protocol):
    """The devices that take a sweep's trials."""

    def prepare(self, queue: Queue) -> list[Callable[[], None]]:
        """Does what must precede all trials, which a signal may interrupt.

        Returns functions that empty the queue, each of which gets a thread.
        """


def start_alone(cluster: hosts.Cluster) -> None:
    """Sets JAX up for a sweep, and refuses to be one of several processes."""
    if cluster.joins_others or jax.process_count() > 1:
        raise RunError(
            "a sweep is a single process. To use several machines, start Ray on them, and run the "
            "command once with --ray=auto: see docs/clusters.md"
        )
    caches.keep_compiled_programs(cluster.compilation_cache, is_sweep=True)


def run_all(
    trials: list[Trial],
    pool: Pool,
    studies: Sequence["Study"] = (),
    on_poll: Callable[[], object] = lambda: None,
    logger: TrialLogger | None = None,
) -> list[str]:
    """Runs the trials that are not done, and any that the studies propose.

    Returns:
        A line for each trial that failed with an error.

    Raises:
        RunError: A signal, or a fault outside any one trial, stopped all trials. They saved.
    """
    with contextlib.closing(Queue(trials, studies, logger)) as queue:

        def stopping_all_on_errors(work: Callable[[], object]) -> None:
            try:
                work()
            except (Exception, SystemExit) as error:
                queue.stop(error)

        if not queue.has_more:
            return []
        workers = pool.prepare(queue)
        threads = [threading.Thread(target=stopping_all_on_errors, args=[x]) for x in workers]
        with deferred_stops(lambda number: queue.stop(_stopped(number))):
            for thread in threads:
                thread.start()
            for thread in threads:
                while thread.is_alive():
                    thread.join(SECONDS_BETWEEN_POLLS)
                    queue.show_progress()
                    if not queue.stops:
                        stopping_all_on_errors(on_poll)
            if queue.stop_reason:
                raise queue.stop_reason
    return queue.errors


def _stopped(number: int) -> RunError:
    return RunError("stopped and saved: the same command resumes", 128 + number)


class Devices:
    """This machine's devices. Their trials run in threads, and share data and traced steps."""

    def __init__(self, planner: TrialPlanner) -> None:
        self._planner = planner

    def prepare(self, queue: Queue) -> list[Callable[[], None]]:
        """Races the routing's implementations, which needs a quiet machine."""
        for trial in queue.waiting.values():
            trial.run.program.prepare(queue.say_once)
        slots = [(device, threading.Lock()) for device in jax.local_devices()] * _THREADS_PER_DEVICE
        return [functools.partial(self._work, queue, *slot) for slot in slots]

    def _work(self, queue: Queue, device: Any, device_lock: threading.Lock) -> None:
        while queue.has_more:
            with contextlib.ExitStack() as device_held:
                device_held.enter_context(device_lock)
                job = queue.take(device)
                if not job:
                    time.sleep(SECONDS_BETWEEN_POLLS)
                    continue
                program = queue.trials[job.name].run.program
                directory = self._planner.directory / job.name
                run = Run(job.config, job.description, program, directory, [device])
                run_job(job, run, queue, device_held.close)
            queue.done(job.name)
