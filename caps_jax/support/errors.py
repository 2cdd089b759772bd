"""Errors that a user can fix. A command prints each as one line, without a traceback."""

import contextlib
import signal
from collections.abc import Iterator, Sequence


class RunError(ValueError):
    """An error that the user can fix. Its message names the cause, and the fix if there is one."""

    def __init__(self, message: str, exit_code: int = 1) -> None:
        super().__init__(message)
        self.exit_code = exit_code

    @property
    def is_stop(self) -> bool:
        """Whether the run was stopped by a signal."""
        return self.exit_code > 128


class FolderInUse(RunError):
    """Another process holds the folder, so this one may write nothing there."""


class Damaged(RunError):
    """A file of a run or a sweep cannot be what was written. It never counts as absent."""

    def __init__(self, path: object, cure: str, cause: object = "") -> None:
        super().__init__(f"{path} is damaged{f' ({cause})' if cause else ''}: {cure}")

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return RunError, (str(self),)  # It may be sent to another process.


class Stopped(KeyboardInterrupt):
    """Raised on a stop signal. As with Ctrl-C, `except Exception` does not catch it."""

    def __init__(self, number: int) -> None:
        self.number = number


def explained(error: BaseException) -> RunError | None:
    """Converts an error that the user can fix to a RunError. Returns None for a likely bug."""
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
    """Turns an error in opening a saved run into a RunError that names the run's flag."""
    try:
        yield
    except (FileNotFoundError, ValueError) as error:
        raise RunError(f"--{flag}: {error}") from error


def one_line(error: BaseException) -> str:
    """Returns an exception's type and message as one line of at most 500 characters."""
    return " ".join(f"{type(error).__name__}: {error}".split())[:500]


def some_of(items: Sequence[str], limit: int = 5, separator: str = ", ") -> str:
    """Joins the first `limit` items and counts the rest, as in "a, b and 3 more"."""
    rest = f" and {len(items) - limit:,} more" if len(items) > limit else ""
    return separator.join(items[:limit]) + rest


@contextlib.contextmanager
def as_run_error() -> Iterator[None]:
    """Turns an error in building a network for a data set into a RunError."""
    try:
        yield
    except RunError:
        raise
    except SystemExit as error:
        raise RunError(f"your code called sys.exit({error.code!r})") from error
    except (ValueError, OverflowError) as error:
        raise RunError(f"the network cannot be built for this data: {error}") from error
