"""Failures that a user can put right. A command prints them as one line."""

import contextlib
import signal
from collections.abc import Iterator, Sequence


class RunError(ValueError):
    """A failure that the user can put right. Its message names the cause, and any cure."""

    def __init__(self, message: str, exit_code: int = 1) -> None:
        super().__init__(message)
        self.exit_code = exit_code

    @property
    def is_stop(self) -> bool:
        """Whether a signal asked for it."""
        return self.exit_code > 128


class Stopped(KeyboardInterrupt):
    """A signal has come. As with Ctrl-C, `except Exception` lets it pass."""

    def __init__(self, number: int) -> None:
        self.number = number


def explained(error: BaseException) -> RunError | None:
    """Any failure that is no bug, as a RunError."""
    if isinstance(error, RunError):
        return error
    if isinstance(error, KeyboardInterrupt):
        return RunError("interrupted", 128 + getattr(error, "number", signal.SIGINT))
    if isinstance(error, OSError):
        return RunError(str(error))
    if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error):
        return RunError(f"out of memory: lower --batch_size or --image_size ({one_line(error)})")
    return None


@contextlib.contextmanager
def opening(flag: str) -> Iterator[None]:
    """Turns the library's reasons for not opening a run into a command's."""
    try:
        yield
    except (FileNotFoundError, ValueError) as error:
        raise RunError(f"--{flag}: {error}") from error


def one_line(error: BaseException) -> str:
    """The start of another library's message."""
    return " ".join(f"{type(error).__name__}: {error}".split())[:500]


def some_of(items: Sequence[str], most: int = 5, separator: str = ", ") -> str:
    """The first few, and how many more there are."""
    rest = f" and {len(items) - most:,} more" if len(items) > most else ""
    return separator.join(items[:most]) + rest


@contextlib.contextmanager
def as_run_error() -> Iterator[None]:
    """Around the building of a network for some data."""
    try:
        yield
    except RunError:
        raise
    except (ValueError, OverflowError) as error:
        raise RunError(f"the network does not fit the data: {error}") from error
