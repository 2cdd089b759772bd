"""Runs one command in several processes, as on a TPU pod.

All processes take the same path through the code. Only process 0, the primary, touches the run's
folder, and it broadcasts what it finds there.
"""

import collections
import contextlib
import dataclasses
import os
import pickle
import socket
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from caps_jax.kernels import table
from caps_jax.support.console import complain, say
from caps_jax.support.errors import RunError, explained, one_line
from caps_jax.support.settings import (
    NOT_NEGATIVE,
    POSITIVE,
    Checked,
    Constraint,
    Settings,
    setting,
    take,
)
from caps_jax.training import caches

T = TypeVar("T")

ADDRESS = Constraint("HOST:PORT", lambda x: ":" in x[1:] and x.rpartition(":")[2].isdecimal())


@dataclasses.dataclass(frozen=True, kw_only=True)
class Cluster(Checked):
    topic = "Several hosts, and compiling"

    distributed: bool = setting(False, "Joins the other hosts of a TPU pod, Slurm or Open MPI job.")
    coordinator: str | None = setting(
        None, "The address of process 0, on a cluster that --distributed does not know.", ADDRESS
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
        "A folder for compiled programs. By default it is in ~/.cache/caps_jax, but there is none "
        "for several processes on CPUs or GPUs, or for a sweep on TPUs. An empty value turns it "
        "off.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        given = [x is not None for x in (self.coordinator, self.num_processes, self.process_id)]
        if any(given) and not all(given):
            raise RunError("give all of --coordinator, --num_processes and --process_id, or none")
        if (self.process_id or 0) >= (self.num_processes or 1):
            raise RunError("--process_id must be below --num_processes")

    @property
    def joins_others(self) -> bool:
        return self.distributed or self.coordinator is not None


def join_others(flags: Settings) -> None:
    """Joins any other processes, unless that has been done. JAX must not have started."""
    cluster, _ = take(Cluster, flags)
    if cluster.joins_others and not jax.distributed.is_initialized():
        _connect(cluster)


@contextlib.contextmanager
def connected(flags: Settings) -> Iterator[Settings]:
    """Joins any other processes as the flags of `Cluster` say, and yields the remaining flags."""
    join_others(flags)
    cluster, others = take(Cluster, flags)
    caches.keep_compiled_programs(cluster.compilation_cache)
    with contextlib.ExitStack() as stack:
        if jax.process_count() > 1:
            _check_processes()
            stack.enter_context(_exit_at_once_on_errors())
        if not is_primary():
            stack.enter_context(contextlib.redirect_stdout(None))
        yield others


def is_primary() -> bool:
    return jax.process_index() == 0


def run_on_primary_and_broadcast(action: Callable[[], T]) -> T:
    """Runs `action` in the primary process. All processes get its result, or its RunError."""
    if jax.process_count() == 1:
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
    if jax.process_count() == 1:
        return number
    return int(multihost_utils.process_allgather(np.int32(number)).max())


def check_same(value: object, what: str) -> None:
    """Raises RunError in all processes if any has another value than the primary one."""
    differs = run_on_primary_and_broadcast(lambda: value) != value
    if all_reduce_max(differs):
        raise RunError(
            f"the processes differ in {what}: give each the same flags and the same data"
        )


def choose_back_end(implementation: str | None, dtype: str) -> tuple[str, str]:
    """Returns the routing's back end, and a line that tells the user what the command runs on."""
    devices, platform = jax.devices(), table.current_platform()
    try:
        default = table.back_ends(implementation, platform, dtype)[0]
    except ValueError as error:
        raise RunError(str(error)) from error
    name = implementation or default.name
    reason = None if implementation else table.fallback_reason(platform, dtype)
    processes = f" in {jax.process_count()} processes" if jax.process_count() > 1 else ""
    line = f'Devices: {len(devices)} x {devices[0].device_kind}{processes}. Back end: "{name}"'
    if name == "gpu" and not implementation:
        line += ' for the layers where it is faster, and otherwise "xla"'
    return name, f"{line}, which is slower, because {reason}" if reason else line


def _broadcast(value: Any) -> Any:
    """Returns the primary process's value."""
    data = pickle.dumps(value)
    # The size is rounded up to a power of two, since a broadcast is compiled for each size.
    exponent = all_reduce_max(max(8, (len(data) // 4).bit_length()))
    words = np.zeros(2**exponent, np.uint32)
    words.view(np.uint8)[: len(data)] = np.frombuffer(data, np.uint8)
    return pickle.loads(multihost_utils.broadcast_one_to_all(words).tobytes())


def _check_processes() -> None:
    """Refuses processes that could not train together. It sends nothing, so it cannot hang."""
    if not jax.distributed.is_initialized():
        raise RunError(f"this is one of {jax.process_count()} hosts of a pod: add --distributed")
    counts = collections.Counter(device.process_index for device in jax.devices())
    if len({*counts.values()}) > 1:
        found = ", ".join(str(count) for _, count in sorted(counts.items()))
        raise RunError(f"a run needs equally many devices in each process, and these have {found}")


def _connect(cluster: Cluster) -> None:
    is_local = (cluster.coordinator or "").startswith(("127.", "localhost:"))
    if cluster.coordinator and cluster.process_id == 0:
        _check_port(cluster.coordinator, is_local)
    jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM.
    # XLA shares out a GPU's autotuning, and would wait for a process that compiles something else.
    os.environ["XLA_FLAGS"] = f"--xla_gpu_shard_autotuning=false {os.environ.get('XLA_FLAGS', '')}"
    others = f"all {cluster.num_processes} processes to join {cluster.coordinator}"
    say(f"Waiting up to five minutes for {others if cluster.coordinator else 'the other hosts'}")
    # Another thread joins, so that this one stays free for signals.
    with ThreadPoolExecutor(1) as thread, _exit_at_once_on_errors():
        error = thread.submit(
            jax.distributed.initialize,
            cluster.coordinator,
            cluster.num_processes,
            cluster.process_id,
            cluster_detection_method="deactivate" if cluster.coordinator else None,
            coordinator_bind_address=cluster.coordinator if is_local else None,
            heartbeat_timeout_seconds=cluster.peer_timeout,
        ).exception()
    if error:
        raise RunError(
            "cannot join the other processes. Outside a TPU pod, Slurm or Open MPI, give "
            f"--coordinator, --num_processes and --process_id ({one_line(error)})"
        ) from error


def _check_port(address: str, is_local: bool) -> None:
    """JAX crashes if it cannot listen on the coordinator's port."""
    host, _, port = address.rpartition(":")
    try:
        socket.create_server((host if is_local else "", int(port))).close()
    except (OSError, OverflowError) as error:
        raise RunError(f"cannot listen on {address}: give another port ({error})") from error


@contextlib.contextmanager
def _exit_at_once_on_errors() -> Iterator[None]:
    """At a normal exit JAX waits minutes for the others, which may be dead or waiting for us."""
    try:
        yield
    except BaseException as error:
        known = explained(error) or RunError(
            "this process failed or lost another; the same commands resume from the last "
            f"checkpoint ({one_line(error)})"
        )
        complain(known)
        os._exit(known.exit_code)
