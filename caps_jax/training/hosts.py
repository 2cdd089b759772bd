"""Runs one command in several processes, as on a TPU pod.

All processes take the same path through the code. Only process 0, the primary, touches the run's
folder, and it broadcasts what it finds there.
"""

import contextlib
import contextvars
import dataclasses
import os
import pickle
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from caps_jax.kernels import backends
from caps_jax.support.console import complain
from caps_jax.support.errors import RunError, explained, one_line
from caps_jax.support.settings import (
    NOT_NEGATIVE,
    POSITIVE,
    Checked,
    Constraint,
    Settings,
    is_address,
    setting,
    take,
)

T = TypeVar("T")

_ADDRESS = Constraint("HOST:PORT", lambda x: ":" in x[1:] and x.rpartition(":")[2].isdecimal())
_ACCELERATOR_CACHE = "~/.cache/caps_jax"
_is_single_process = contextvars.ContextVar("is_single_process", default=False)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Cluster(Checked):
    topic = "Several hosts, and compiling"

    distributed: bool = setting(False, "Joins the other hosts of a TPU pod, Slurm or Open MPI job.")
    coordinator: str | None = setting(
        None, "The address of process 0, on a cluster that --distributed does not know.", _ADDRESS
    )
    num_processes: int | None = setting(
        None, "The number of processes that join --coordinator.", POSITIVE
    )
    process_id: int | None = setting(
        None, "This process's number among those that join --coordinator.", NOT_NEGATIVE
    )
    peer_timeout: int = setting(
        100, "The seconds after which a silent process counts as dead.", POSITIVE
    )
    compilation_cache: str | None = setting(
        None,
        f"A folder for compiled programs. By default it is {_ACCELERATOR_CACHE} on TPUs and on the "
        "GPUs of a single process, and there is none elsewhere. An empty value turns it off.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.coordinator, self.num_processes, self.process_id).count(None) not in (0, 3):
            raise RunError("give all of --coordinator, --num_processes and --process_id, or none")
        if (self.process_id or 0) >= (self.num_processes or 1):
            raise RunError("--process_id must be below --num_processes")


@contextlib.contextmanager
def connected(flags: Settings) -> Iterator[Settings]:
    """Joins any other processes as the flags of `Cluster` say, and yields the remaining flags."""
    cluster, others = take(Cluster, flags)
    if cluster.distributed or cluster.coordinator:
        _connect(cluster)
    _set_compilation_cache(cluster.compilation_cache)
    with contextlib.ExitStack() as stack:
        if jax.process_count() > 1:
            stack.enter_context(_exit_at_once_on_errors())
        if not is_primary():
            stack.enter_context(contextlib.redirect_stdout(None))
        yield others


@contextlib.contextmanager
def single_process() -> Iterator[None]:
    """Makes this thread act as if there were no other process, as a sweep's trial must."""
    token = _is_single_process.set(True)
    try:
        yield
    finally:
        _is_single_process.reset(token)


def process_count() -> int:
    return 1 if _is_single_process.get() else jax.process_count()


def is_primary() -> bool:
    return process_count() == 1 or jax.process_index() == 0


def run_on_primary_and_broadcast(action: Callable[[], T]) -> T:
    """Runs `action` in the primary process. All processes get its result, or its RunError."""
    if process_count() == 1:
        return action()
    try:
        outcome: Any = action() if is_primary() else None
    except RunError as error:
        outcome = error
    outcome = _broadcast(outcome)
    if isinstance(outcome, RunError):
        raise outcome
    return outcome


def all_reduce_max(number: int) -> int:
    """Returns the largest of the numbers that the processes pass."""
    if process_count() == 1:
        return number
    return int(multihost_utils.process_allgather(np.int32(number)).max())


def check_same(value: object, what: str) -> None:
    """Raises RunError in all processes if any has another value than the primary one."""
    if all_reduce_max(run_on_primary_and_broadcast(lambda: value) != value):
        raise RunError(
            f"the processes differ in {what}: give each the same flags and the same data"
        )


def choose_back_end(implementation: str | None, dtype: str) -> tuple[str, str]:
    """Returns the routing's back end, and a line that tells the user what the command runs on."""
    devices = jax.devices()
    try:
        name, reason = backends.choose(implementation, devices[0].platform, dtype)
    except ValueError as error:
        raise RunError(str(error)) from error
    processes = f" in {jax.process_count()} processes" if jax.process_count() > 1 else ""
    line = f'Devices: {len(devices)} x {devices[0].device_kind}{processes}. Back end: "{name}"'
    return name, f"{line}, which is slower, because {reason}" if reason else line


def _broadcast(value: Any) -> Any:
    """The size is rounded up to a power of two, since a broadcast is compiled for each size."""
    data = pickle.dumps(value)
    words = np.zeros(2 ** all_reduce_max(max(8, (len(data) // 4).bit_length())), np.uint32)
    words.view(np.uint8)[: len(data)] = np.frombuffer(data, np.uint8)
    return pickle.loads(multihost_utils.broadcast_one_to_all(words).tobytes())


def _connect(cluster: Cluster) -> None:
    local = (cluster.coordinator or "").startswith(("127.", "localhost:"))
    jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM.
    # XLA shares out a GPU's autotuning, and would wait for a process that compiles something else.
    os.environ["XLA_FLAGS"] = f"--xla_gpu_shard_autotuning=false {os.environ.get('XLA_FLAGS', '')}"
    try:
        jax.distributed.initialize(
            cluster.coordinator,
            cluster.num_processes,
            cluster.process_id,
            cluster_detection_method="deactivate" if cluster.coordinator else None,
            coordinator_bind_address=cluster.coordinator if local else None,
            heartbeat_timeout_seconds=cluster.peer_timeout,
        )
    except (ValueError, RuntimeError) as error:
        raise RunError(
            "cannot join the other processes. Outside a TPU pod, Slurm or Open MPI, give "
            f"--coordinator, --num_processes and --process_id ({one_line(error)})"
        ) from error


def _set_compilation_cache(folder: str | None) -> None:
    """A CPU has no cache unless asked, since its programs suit only its own instruction set."""
    if jax.default_backend() == "cpu" and jax.process_count() > 1:
        # On jax 0.12.1, a CPU program from the cache waits for ever for a newly compiled peer.
        jax.config.update("jax_enable_compilation_cache", False)
    if folder is None:
        # Only process 0 writes to a cache, and GPUs that then compile without it may wait for it.
        has_none = {"cpu": True, "gpu": jax.process_count() > 1}.get(jax.default_backend())
        if has_none or jax.config.values["jax_compilation_cache_dir"]:
            return
        folder = _ACCELERATOR_CACHE
    path = folder if is_address(folder) else str(Path(folder).expanduser())
    jax.config.update("jax_compilation_cache_dir", path if folder else None)


@contextlib.contextmanager
def _exit_at_once_on_errors() -> Iterator[None]:
    """At a normal exit JAX waits minutes for the others, which may be dead or waiting for us."""
    try:
        yield
    except BaseException as error:
        known = RunError(
            f"process {jax.process_index()} failed or lost another; the same commands resume from "
            f"the last checkpoint ({one_line(error)})"
        )
        known = explained(error) or known
        complain(known)
        os._exit(known.exit_code)
