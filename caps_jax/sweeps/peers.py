"""Lets the other hosts call the primary process's queue and use its disk, asynchronously.

Calls go through the key-value store of JAX's coordination service, to which all are connected.
"""

import contextlib
import dataclasses
import functools
import itertools
import pickle
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import PurePosixPath
from typing import Any

import jax
from jax._src import distributed  # JAX has no public name for the store. Orbax uses this one too.

from caps_jax.runs.directories import RemoteDir, RunDir
from caps_jax.runs.stores import Disk
from caps_jax.support.errors import RunError, explained, one_line
from caps_jax.training import hosts

_CHUNK_BYTES = 2**21  # gRPC takes at most 4 MiB in a message by default.
_WAIT_MS = 2**31 - 1  # The service itself ends a process whose peer has died.
_link_ids = itertools.count()


@contextlib.contextmanager
def linked(queue: Any, directory: RunDir) -> Iterator[tuple[Any, RunDir]]:
    """Yields the primary process's queue and the sweep's folder, or proxies for them."""
    if hosts.process_count() == 1:
        yield queue, directory
        return
    prefix = f"caps_jax/{next(_link_ids)}"
    if hosts.is_primary():
        serve = functools.partial(_serve, queue, directory)
        channels = (f"{prefix}/{host}" for host in range(1, hosts.process_count()))
        threads = [threading.Thread(target=serve, args=[x], daemon=True) for x in channels]
        for thread in threads:
            thread.start()
        yield queue, directory
        for thread in threads:
            thread.join()
    else:
        proxy = _Proxy(f"{prefix}/{jax.process_index()}")
        remote = RemoteDir(directory.address, proxy.disk)
        yield proxy, directory if isinstance(directory, RemoteDir) else remote
        proxy.disconnect()


@dataclasses.dataclass(frozen=True)
class _Proxy:
    """Forwards method calls to the primary process. Several threads may call at once.

    They reach its queue or, if there is a `trial`, the `Disk` of that trial's folder.
    """

    channel: str
    numbers: Iterator[int] = dataclasses.field(default_factory=itertools.count)
    trial: str | None = None

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return functools.partial(self._call, method)

    def disk(self, address: str) -> Any:
        return dataclasses.replace(self, trial=PurePosixPath(address).name)

    def disconnect(self) -> None:
        _send(f"{self.channel}/{next(self.numbers)}/call", None)

    def _call(self, method: str, *arguments: Any) -> Any:
        key = f"{self.channel}/{next(self.numbers)}"
        _send(f"{key}/call", (self.trial, method, arguments))
        result, error = _receive(f"{key}/reply")
        if error:
            raise error
        return result


def _serve(queue: Any, directory: RunDir, channel: str) -> None:
    """Answers one host's calls, until it disconnects."""

    def reply(key: str, trial: str | None, method: str, arguments: tuple[Any, ...]) -> None:
        outcome: tuple[Any, RunError | None]
        try:
            with hosts.single_process():
                target = Disk(directory.path / trial) if trial else queue
                outcome = getattr(target, method)(*arguments), None
        except Exception as error:
            outcome = None, explained(error) or RunError(f"in process 0: {one_line(error)}")
        _send(f"{key}/reply", outcome)

    with ThreadPoolExecutor(4 * jax.local_device_count() + 1) as pool:  # One for each caller.
        for key in (f"{channel}/{n}" for n in itertools.count()):
            if (call := _receive(f"{key}/call")) is None:
                return
            pool.submit(reply, key, *call)


def _send(key: str, value: object) -> None:
    client: Any = distributed.global_state.client
    data = pickle.dumps(value)
    starts = range(0, len(data), _CHUNK_BYTES)
    for n, start in enumerate(starts):
        client.key_value_set_bytes(f"{key}/{n}", data[start : start + _CHUNK_BYTES])
    client.key_value_set(f"{key}/parts", str(len(starts)))


def _receive(key: str) -> Any:
    client: Any = distributed.global_state.client
    count = int(client.blocking_key_value_get(f"{key}/parts", _WAIT_MS))
    parts = [client.blocking_key_value_get_bytes(f"{key}/{n}", _WAIT_MS) for n in range(count)]
    client.key_value_delete(key)
    return pickle.loads(b"".join(parts))
