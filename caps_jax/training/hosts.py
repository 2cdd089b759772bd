"""Several processes as one. All take the same steps, and only the first touches any run folder."""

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

from caps_jax.support.console import complain
from caps_jax.support.errors import RunError, explained, one_line
from caps_jax.support.settings import (
    NOT_NEGATIVE,
    POSITIVE,
    Constraint,
    check,
    is_address,
    setting,
    take,
)

Result = TypeVar("Result")

_ADDRESS = Constraint("HOST:PORT", lambda x: ":" in x[1:] and x.rpartition(":")[2].isdecimal())
_ACCELERATOR_CACHE = "~/.cache/caps_jax"
_is_alone = contextvars.ContextVar("is_alone", default=False)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Cluster:
    """Several hosts, and compiling"""

    distributed: bool = setting(False, "Join the other hosts of a TPU pod, Slurm or Open MPI job.")
    coordinator: str | None = setting(
        None, "An address of process 0, where --distributed finds none.", _ADDRESS
    )
    num_processes: int | None = setting(None, "How many processes join --coordinator.", POSITIVE)
    process_id: int | None = setting(
        None, "This process's number among all that join --coordinator.", NOT_NEGATIVE
    )
    peer_timeout: int = setting(100, "Seconds until a silent process counts as dead.", POSITIVE)
    compilation_cache: str | None = setting(
        None,
        f"A folder for compiled programs. By default {_ACCELERATOR_CACHE} on TPUs and for one "
        "process's GPUs, and otherwise none. An empty value turns it off.",
    )

    def __post_init__(self) -> None:
        check(self)
        if (self.coordinator, self.num_processes, self.process_id).count(None) not in (0, 3):
            raise RunError("give all of --coordinator, --num_processes and --process_id, or none")
        if (self.process_id or 0) >= (self.num_processes or 1):
            raise RunError("--process_id must be below --num_processes")


@contextlib.contextmanager
def joined(given: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Acts on the flags of `Cluster`, and yields the others."""
    cluster, others = take(Cluster, given)
    if cluster.distributed or cluster.coordinator:
        _connect(cluster)
    _keep_compiled_programs(cluster.compilation_cache)
    with contextlib.ExitStack() as stack:
        if jax.process_count() > 1:
            stack.enter_context(_leaving_at_once_on_errors())
        if not leads():
            stack.enter_context(contextlib.redirect_stdout(None))
        yield others


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Within it, this thread acts as if there were no other process, as a sweep's trial does."""
    token = _is_alone.set(True)
    try:
        yield
    finally:
        _is_alone.reset(token)


def count() -> int:
    return 1 if _is_alone.get() else jax.process_count()


def leads() -> bool:
    return count() == 1 or jax.process_index() == 0


def agreed(action: Callable[[], Result]) -> Result:
    """Runs `action` in the first process. Every process gets its result, or raises its RunError."""
    if count() == 1:
        return action()
    try:
        outcome: Any = action() if leads() else None
    except RunError as error:
        outcome = error
    outcome = _broadcast(outcome)
    if isinstance(outcome, RunError):
        raise outcome
    return outcome


def highest(number: int) -> int:
    """The highest of all the processes' numbers."""
    if count() == 1:
        return number
    return int(multihost_utils.process_allgather(np.int32(number)).max())


def check_same(value: object, what: str) -> None:
    if highest(agreed(lambda: value) != value):
        raise RunError(
            f"the processes differ in {what}: give each the same flags and the same data"
        )


def _broadcast(value: Any) -> Any:
    """Sizes are rounded up to a power of two, since each one is compiled."""
    data = pickle.dumps(value)
    words = np.zeros(2 ** highest(max(8, (len(data) // 4).bit_length())), np.uint32)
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


def _keep_compiled_programs(folder: str | None) -> None:
    """A CPU's programs are built for its own instruction set, so it keeps none unless asked."""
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
def _leaving_at_once_on_errors() -> Iterator[None]:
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
