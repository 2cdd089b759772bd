"""The signals that stop a command: at once, or when a run has finished its step and saved."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

from caps_jax.support.errors import Stopped

# Schedulers send the last three ahead of a time limit.
_STOPS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU")


def raising_stops() -> contextlib.AbstractContextManager[None]:
    """Makes each of them raise Stopped, so that unfinished files are cleared away."""

    def stop(number: int) -> None:
        raise Stopped(number)

    return _handled_by(stop)


@contextlib.contextmanager
def deferred_stops() -> Iterator[list[int]]:
    """Collects them in a list. None is dropped: unless the block raises, its end raises Stopped."""
    received: list[int] = []
    with _handled_by(received.append):
        yield received
    if received:
        raise Stopped(received[0])


@contextlib.contextmanager
def _handled_by(handler: Callable[[int], None]) -> Iterator[None]:
    on_main_thread = threading.current_thread() is threading.main_thread()
    numbers = {signal.Signals[name] for name in _STOPS if on_main_thread}
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # under nohup
        numbers.discard(signal.SIGHUP)
    before = {n: signal.signal(n, lambda number, _: handler(number)) for n in numbers}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)
