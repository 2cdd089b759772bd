"""The part of a sweep that runs on a Ray node: one trial, and its link to the sweep's queue."""

import asyncio
import contextlib
import itertools
import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, NamedTuple

import jax
import ray

from caps_jax.data.dataset import Dataset
from caps_jax.runs import directories
from caps_jax.runs.directories import Claim
from caps_jax.runs.folder import current_versions
from caps_jax.runs.old_digests import is_unchanged
from caps_jax.support import memory
from caps_jax.support.errors import FolderInUse, RunError, one_line
from caps_jax.sweeps.jobs import Job, run_job
from caps_jax.training import caches
from caps_jax.training.program import Program
from caps_jax.training.run import Run

_SECONDS_TO_FREE_A_CHIP = 3  # Ray frees a killed worker's TPU about 2 s before the kernel does.
_LOCK_SECONDS = 180  # A shared disk frees the lock of a lost node only when its lease has run out.
_HEARTBEAT_SECONDS = 0.5


class Setup(NamedTuple):
    """What a node needs to know of the sweep.

    Attributes:
        folder, claims: The sweep's absolute path or its bucket, and the right to write there.
        marker: A file that is in the folder only while this command runs, unless that is a bucket.
        sources: The digest of this package's source.
    """

    folder: str
    claims: tuple[Claim, ...]
    marker: str
    cwd: str
    sources: str
    implementation: str | None
    compilation_cache: str | None


class NotStarted(Exception):
    """A trial could not open its device or build its program. A new process may well succeed."""


class Relay:
    """A Ray actor that carries calls from the trials to the queue, which no task can reach."""

    def __init__(self) -> None:
        self._calls: list[tuple[int, str, tuple[Any, ...]]] = []
        self._replies: dict[int, asyncio.Future[Any]] = {}
        self._numbers, self._must_stop = itertools.count(), False

    async def call(self, method: str, *args: Any) -> tuple[Any, bool]:
        """Returns what the queue's method returns, and whether the sweep is stopping."""
        number = next(self._numbers)
        self._replies[number] = reply = asyncio.get_running_loop().create_future()
        self._calls.append((number, method, args))
        return await reply, self._must_stop

    async def exchange(self, replies: dict[int, Any], must_stop: bool) -> list[Any]:
        """Takes the results of the last calls, and returns the new calls."""
        calls, self._calls, self._must_stop = self._calls, [], must_stop
        for number, result in replies.items():
            self._replies.pop(number).set_result(result)
        return calls


class _RemoteQueue:
    """The `Supervisor` of a trial on a node. Only `should_prune` makes the trial wait."""

    def __init__(self, relay: Any, name: str) -> None:
        self.stops: list[int] = []
        self._relay, self._name, self._fraction = relay, name, 0.0

    def should_prune(self, name: str, step: int, score: float) -> bool:
        should_prune, _ = ray.get(self._relay.call.remote("should_prune", name, step, score))
        return should_prune

    def log(self, name: str, step: int, metrics: dict[str, Any]) -> None:
        self._relay.call.remote("log", name, step, metrics)

    def set_fraction(self, name: str, fraction: float) -> None:
        self._fraction = fraction

    def say(self, line: str, name: str | None = None) -> None:
        self._relay.call.remote("say", line, name)

    def say_once(self, *lines: str) -> None:
        self._relay.call.remote("say_once", *lines)

    def send_heartbeat(self) -> None:
        """Sends the trial's progress, and learns whether to stop."""
        _, must_stop = ray.get(self._relay.call.remote("set_fraction", self._name, self._fraction))
        if must_stop:
            self.stops.append(0)


def check_node(setup: Setup) -> None:
    """Raises RunError if this node has other code, or cannot write to the sweep's folder."""
    node = f"the node {socket.gethostname()}"
    if current_versions()["sources"] != setup.sources:
        raise RunError(f"{node} has another version of caps_jax: install the same on all nodes")
    try:
        directories.at(setup.folder, setup.claims).check_claims()
    except OSError as error:
        raise RunError(f"{node} {error}") from error
    is_shared = Path(setup.folder, setup.marker).exists() and os.access(setup.folder, os.W_OK)
    if not setup.claims and not is_shared:
        raise RunError(
            f"{node} cannot see {setup.folder}, or may not write to it: give a --workdir in a "
            "bucket, or on a disk that all nodes share"
        )


def run_trial(job: Job, dataset: Dataset, resource: str, setup: Setup, relay: Any) -> None:
    check_node(setup)
    queue = _RemoteQueue(relay, job.name)
    queue.send_heartbeat()
    if queue.stops:
        return
    if resource == "CPU":
        jax.config.update("jax_platforms", "cpu")
        os.environ["PJRT_NPROC"] = "1"  # XLA would start a thread for each core of the node.
        memory.keep_freed_blocks()
    with contextlib.suppress(OSError):  # A relative --init_from may be on the shared disk.
        os.chdir(setup.cwd)
    try:
        caches.keep_compiled_programs(setup.compilation_cache, is_sweep=True)
        if jax.default_backend() != resource.lower():
            queue.say_once(f"JAX finds no {resource} on {socket.gethostname()}, and uses its CPU")
        program = Program(job.config, dataset, one_device=True)
    except (Exception, SystemExit) as error:
        time.sleep(_SECONDS_TO_FREE_A_CHIP)
        raise NotStarted(one_line(error)) from error
    if any(not is_unchanged(job.description, name) for name in job.description.sources):
        raise RunError(f"your code on the node {socket.gethostname()} differs from this machine's")
    queue.say_once(program.hardware)

    def run_when_free() -> None:
        """The trial's last attempt may still hold the lock on its folder."""
        deadline = time.monotonic() + _LOCK_SECONDS
        while not queue.stops:
            directory = directories.at(setup.folder, setup.claims) / job.name
            try:
                return run_job(job, Run(job.config, job.description, program, directory), queue)
            except FolderInUse:
                if setup.claims or time.monotonic() > deadline:
                    raise
            time.sleep(1)
        return None

    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(run_when_free)
        while not wait([running], _HEARTBEAT_SECONDS).done:
            queue.send_heartbeat()
    queue.send_heartbeat()  # The trial's last lines are printed before it counts as done.
    running.result()
