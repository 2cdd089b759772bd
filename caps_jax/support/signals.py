"""Handles the signals that stop a command, either at once or after the run has saved."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

from caps_jax.support.errors import Stopped

# Schedulers send the last three ahead of a time limit.
_STOP_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU")


def raising_stops() -> contextlib.AbstractContextManager[None]:
    """Makes a stop signal raise `Stopped`, so that unfinished files are cleaned up."""

    def stop(number: int) -> None:
        raise Stopped(number)

    return _handled_by(stop)


@contextlib.contextmanager
def deferred_stops(on_stop: Callable[[int], None] = lambda _: None) -> Iterator[list[int]]:
    """Yields a list that collects stop signals. If any came, the block's end raises `Stopped`."""
    received: list[int] = []

    def receive(number: int) -> None:
        received.append(number)
        on_stop(number)

    with _handled_by(receive):
        yield received
    if received:
        raise Stopped(received[0])


@contextlib.contextmanager
def _handled_by(handler: Callable[[int], None]) -> Iterator[None]:
    on_main_thread = threading.current_thread() is threading.main_thread()
    numbers = {signal.Signals[name] for name in _STOP_SIGNALS if on_main_thread}
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # under nohup
        numbers.discard(signal.SIGHUP)
    previous = {n: signal.signal(n, lambda number, _: handler(number)) for n in numbers}
    try:
        yield
    finally:
        for number, old_handler in previous.items():
            signal.signal(number, old_handler)
