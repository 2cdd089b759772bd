"""Talks to the user. Users' text stays text, and a terminal that has gone stops no run."""

import contextlib
import os
import re
import sys
from collections.abc import Iterator
from typing import Any, TextIO

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """The text with escapes for stray bytes, and for control characters but tab and newline."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def say(*lines: object) -> None:
    _print(lines, sys.stdout)


def complain(*lines: object) -> None:
    _print(lines, sys.stderr)


class Stderr:
    """sys.stderr for a progress bar."""

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.stderr, name)

    def write(self, text: str) -> None:
        if sys.stderr:
            with _unless_gone(sys.stderr):
                print(text, end="", file=sys.stderr, flush=True)

    def isatty(self) -> bool:
        return bool(sys.stderr and sys.stderr.isatty())

    def flush(self) -> None:
        """Does nothing, since each write flushes."""


def _print(lines: tuple[object, ...], stream: TextIO | None) -> None:
    if stream and lines:
        with _unless_gone(stream):
            print(printable("\n".join(map(str, lines))), file=stream, flush=True)


@contextlib.contextmanager
def _unless_gone(stream: TextIO) -> Iterator[None]:
    """What is left in the stream's buffer would fail again at the exit, and change its status."""
    try:
        yield
    except OSError:
        with contextlib.suppress(OSError), open(os.devnull, "w") as nowhere:  # noqa: PTH123
            os.dup2(nowhere.fileno(), stream.fileno())
