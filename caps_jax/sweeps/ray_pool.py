"""Runs a sweep's trials on a Ray cluster, each as a task in a process of its own.

The queue stays in the command's process. Ray brings the data and the user's code to the nodes, and
runs a task again if its node is lost. A trial reads and writes the sweep's folder by itself.
"""

import collections
import contextlib
import dataclasses
import logging
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from caps_jax.config import user_code
from caps_jax.data.dataset import Dataset
from caps_jax.data.load import address
from caps_jax.runs.directories import RunDir
from caps_jax.runs.folder import current_versions
from caps_jax.support import signals
from caps_jax.support.errors import RunError, one_line
from caps_jax.support.writing import TEMPORARY_PREFIX
from caps_jax.sweeps.jobs import Job, Verdict
from caps_jax.sweeps.queue import Queue
from caps_jax.sweeps.ray_node import NotStarted, Relay, Setup, check_node, run_trial
from caps_jax.sweeps.trials import Trial
from caps_jax.sweeps.workers import SECONDS_BETWEEN_POLLS
from caps_jax.training.run import Run

_ACCELERATORS = ("TPU", "GPU")  # Ray's names for these resources.
_ONE_OF: dict[str, dict[str, Any]] = {
    "CPU": {"num_cpus": 1},
    "GPU": {"num_gpus": 1},
    "TPU": {"resources": {"TPU": 1}},
}
_RETRIES = 5  # A trial that kills its own process, as by lack of memory, must not do so for ever.
_CONNECT_SECONDS = 10

# A process keeps the chip that it has opened, so it must end with its trial.
_TASK: dict[str, Any] = {"max_calls": 1, "max_retries": _RETRIES, "retry_exceptions": [NotStarted]}
_trial_task = ray.remote(**_TASK)(run_trial)


@contextlib.contextmanager
def connected(
    cluster: str,
    directory: RunDir,
    trials: list[Trial],
    implementation: str | None,
    compilation_cache: str | None,
) -> Iterator["RayPool"]:
    """Joins the Ray cluster at an address, and uploads the user's code that the trials name.

    The sweep's folder must have been claimed.
    """
    names = {name for trial in trials for name in trial.run.description.sources}
    for name in sorted(names):
        if not user_code.is_in_file(name):
            raise RunError(f"Ray's nodes cannot import {name}: define it in a module")
    code = sorted({root for name in names for root in user_code.import_roots(name)})
    options: dict[str, Any] = {"runtime_env": {"py_modules": code}} if code else {}
    try:
        if cluster != "auto":  # Ray would try a wrong address for many minutes.
            host, _, port = cluster.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
        ray.init(cluster, logging_level=logging.ERROR, log_to_driver=False, **options)
    except (OSError, RuntimeError, OverflowError, ray.exceptions.RayError) as error:
        raise RunError(
            f"cannot join Ray at --ray={cluster}: run the command on a node on which Ray has been "
            f"started, as docs/clusters.md shows ({one_line(error)})"
        ) from error
    with contextlib.ExitStack() as stack:
        stack.callback(ray.shutdown)
        stack.enter_context(signals.raising_stops())  # Ray has put in a handler of its own.
        marker = tempfile.NamedTemporaryFile(dir=directory.path, prefix=TEMPORARY_PREFIX)  # noqa: SIM115
        setup = Setup(
            folder=directory.address if directory.claims else str(directory.path.absolute()),
            claims=directory.claims,
            marker=Path(stack.enter_context(marker).name).name,
            cwd=str(Path.cwd()),
            sources=current_versions()["sources"],
            implementation=implementation,
            compilation_cache=compilation_cache,
        )
        yield RayPool(setup, directory)


class _Task(NamedTuple):
    job: Job
    resource: str


class RayPool:
    """The accelerators of a Ray cluster or, if it has never had any, its CPUs."""

    def __init__(self, setup: Setup, directory: RunDir) -> None:
        self._setup, self._directory = setup, directory
        here = _on_node(ray.get_runtime_context().get_node_id())
        self._relay: Any = ray.remote(Relay).options(num_cpus=0, **here).remote()
        self._datasets: dict[str, Any] = {}  # Their references in Ray's object store, by digest.
        self._resources: tuple[str, ...] = ("CPU",)
        self._capacity: dict[str, int] | None = None

    def prepare(self, queue: Queue) -> list[Callable[[], None]]:
        """Refuses the cluster if a node that would take trials cannot run them."""
        capacity = self._update_capacity(queue)
        nodes = [x for x in ray.nodes() if x["Alive"] and capacity.keys() & x["Resources"].keys()]
        check = ray.remote(num_cpus=0, max_calls=1, max_retries=0)(check_node)
        checks = [check.options(**_on_node(x["NodeID"])).remote(self._setup) for x in nodes]
        for reference in checks:
            try:
                ray.get(reference)
            except ray.exceptions.RayTaskError as error:
                raise _refusal(error.cause) from error
            except ray.exceptions.RayError:
                continue  # The node has been lost in the meantime.
        return [lambda: self._work(queue)]

    def _work(self, queue: Queue) -> None:
        is_over = threading.Event()
        with ThreadPoolExecutor(1) as thread:
            answering = thread.submit(self._answer_trials, queue, is_over)
            tasks: dict[Any, _Task] = {}
            try:
                while (tasks or queue.has_more) and not answering.done():
                    self._collect(queue, tasks)
                    self._submit(queue, tasks)
                    time.sleep(SECONDS_BETWEEN_POLLS)
            finally:
                is_over.set()
        answering.result()

    def _answer_trials(self, queue: Queue, is_over: threading.Event) -> None:
        """Makes the calls that trials have left with the relay, and hands back the results."""
        replies: dict[int, Any] = {}
        while not is_over.wait(SECONDS_BETWEEN_POLLS):
            calls = ray.get(self._relay.exchange.remote(replies, bool(queue.stops)))
            replies = {number: getattr(queue, method)(*args) for number, method, args in calls}

    def _update_capacity(self, queue: Queue) -> dict[str, int]:
        """Returns how many trials each resource takes at once, and says when that changes."""
        total = ray.cluster_resources()
        if any(map(total.get, _ACCELERATORS)):
            self._resources = _ACCELERATORS
        capacity = {x: int(total[x]) for x in self._resources if total.get(x, 0) >= 1}
        if capacity != self._capacity:
            counts = " and ".join(f"{count} x {name}" for name, count in capacity.items())
            queue.say(
                f"Ray: trials run on {counts}" if counts else "Ray: waiting for a node to join"
            )
        self._capacity = capacity
        return capacity

    def _submit(self, queue: Queue, tasks: dict[Any, _Task]) -> None:
        capacity = self._update_capacity(queue)
        # A task that Ray holds back for lack of devices would never hear of a stop, and never move
        # to another kind of device.
        for reference, task in list(tasks.items()):
            if task.resource not in capacity and (capacity or queue.stops):
                ray.cancel(reference, force=True)
                queue.put_back(tasks.pop(reference).job.name)
        taken = collections.Counter(task.resource for task in tasks.values())
        for resource, count in capacity.items():
            for _ in range(taken[resource], count):
                job = queue.take(device=object())  # Ray will choose the device.
                if not job:
                    return
                dataset = queue.trials[job.name].run.dataset
                tasks[self._start(job, dataset, resource)] = _Task(job, resource)

    def _start(self, job: Job, dataset: Dataset, resource: str) -> Any:
        if dataset.digest not in self._datasets:
            self._datasets[dataset.digest] = ray.put(dataset)
        options = {"num_cpus": 0, "name": job.name} | _ONE_OF[resource]
        config = dataclasses.replace(
            job.config,
            dataset=address(job.config.dataset) or job.config.dataset,
            implementation=self._setup.implementation,
        )
        arguments = job._replace(config=config), self._datasets[dataset.digest], resource
        return _trial_task.options(**options).remote(*arguments, self._setup, self._relay)

    def _collect(self, queue: Queue, tasks: dict[Any, _Task]) -> None:
        if not tasks:
            return
        ended, _ = ray.wait(list(tasks), num_returns=len(tasks), timeout=0)
        for reference in ended:
            job = tasks.pop(reference).job
            try:
                self._check_ending(reference, job, queue)
                queue.done(job.name)
            except Exception as error:  # The other trials are still to be waited for.
                queue.stop(error)

    def _check_ending(self, reference: Any, job: Job, queue: Queue) -> None:
        """Raises a task's error, or records that Ray has given the task up."""
        try:
            ray.get(reference)
        except ray.exceptions.RayError as error:
            cause = error.cause if isinstance(error, ray.exceptions.RayTaskError) else None
            if cause and not isinstance(cause, NotStarted):
                raise _refusal(cause) from error
            directory = self._directory / job.name
            directory.pull()
            program = queue.trials[job.name].run.program
            Verdict.of(cause or error).record(Run(job.config, job.description, program, directory))
            directory.release()


def _on_node(node: str) -> dict[str, Any]:
    return {"scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=False)}


def _refusal(cause: BaseException) -> RunError:
    return cause if isinstance(cause, RunError) else RunError(f"on a node: {one_line(cause)}")
