"""Lets the other hosts use the first one's queue and disk, without waiting for each other.

Calls go through the key-value store of JAX's coordination service, to which all are connected.
"""

import contextlib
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

from caps_jax.storage.places import Copy, Place
from caps_jax.storage.stores import Changes, Disk, Store
from caps_jax.support.errors import RunError, explained, one_line
from caps_jax.training import hosts

_PART_BYTES = 2**21  # gRPC takes at most 4 MiB in a message by default.
_WAIT_MS = 2**31 - 1  # The service itself ends a process whose peer has died.
_links = itertools.count()


@contextlib.contextmanager
def linked(queue: Any, place: Place) -> Iterator[tuple[Any, Place]]:
    """The first process's queue and the sweep's folder, as this process reaches them."""
    if hosts.count() == 1:
        yield queue, place
        return
    prefix = f"caps_jax/{next(_links)}"
    if hosts.leads():
        serve = functools.partial(_serve, queue, place)
        channels = (f"{prefix}/{host}" for host in range(1, hosts.count()))
        threads = [threading.Thread(target=serve, args=[x], daemon=True) for x in channels]
        for thread in threads:
            thread.start()
        yield queue, place
        for thread in threads:
            thread.join()
    else:
        caller = _Caller(f"{prefix}/{jax.process_index()}")
        remote = Copy(place.address, functools.partial(_RemoteDisk, caller))
        yield caller, place if isinstance(place, Copy) else remote
        caller.hang_up()


class _Caller:
    """Has the methods of the first process's queue. Several threads may call at once."""

    def __init__(self, channel: str) -> None:
        self._channel, self._numbers = channel, itertools.count()

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return functools.partial(self.call, None, method)

    def call(self, trial: str | None, method: str, *arguments: Any) -> Any:
        """Calls a method of the queue, or of the store of a trial's folder."""
        key = f"{self._channel}/{next(self._numbers)}"
        _send(f"{key}/call", (trial, method, arguments))
        result, error = _receive(f"{key}/reply")
        if error:
            raise error
        return result

    def hang_up(self) -> None:
        _send(f"{self._channel}/{next(self._numbers)}/call", None)


class _RemoteDisk(Store):
    def __init__(self, caller: _Caller, address: str) -> None:
        self._call = functools.partial(caller.call, PurePosixPath(address).name)

    def names(self) -> list[str]:
        return self._call("names")

    def read(self, names: list[str]) -> list[bytes | None]:
        return self._call("read", names)

    def write(self, changes: Changes) -> None:
        self._call("write", changes)


def _serve(queue: Any, place: Place, channel: str) -> None:
    def reply(key: str, trial: str | None, method: str, arguments: tuple[Any, ...]) -> None:
        outcome: tuple[Any, RunError | None]
        try:
            with hosts.alone():
                target = Disk(place.path / trial) if trial else queue
                outcome = getattr(target, method)(*arguments), None
        except Exception as error:
            outcome = None, explained(error) or RunError(f"in process 0: {one_line(error)}")
        _send(f"{key}/reply", outcome)

    with ThreadPoolExecutor(4 * jax.local_device_count() + 1) as pool:  # one for each caller
        for key in (f"{channel}/{n}" for n in itertools.count()):
            if (call := _receive(f"{key}/call")) is None:
                return
            pool.submit(reply, key, *call)


def _client() -> Any:
    return distributed.global_state.client


def _send(key: str, value: object) -> None:
    client, data = _client(), pickle.dumps(value)
    starts = range(0, len(data), _PART_BYTES)
    for n, start in enumerate(starts):
        client.key_value_set_bytes(f"{key}/{n}", data[start : start + _PART_BYTES])
    client.key_value_set(f"{key}/parts", str(len(starts)))


def _receive(key: str) -> Any:
    client = _client()
    count = int(client.blocking_key_value_get(f"{key}/parts", _WAIT_MS))
    parts = [client.blocking_key_value_get_bytes(f"{key}/{n}", _WAIT_MS) for n in range(count)]
    client.key_value_delete(key)
    return pickle.loads(b"".join(parts))
