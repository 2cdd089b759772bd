"""Prints messages. Control characters are escaped, and a closed terminal does not stop a run."""

import contextlib
import os
import re
import sys
from collections.abc import Sequence
from typing import Any, TextIO

from tqdm import tqdm

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Escapes undecodable bytes, and all control characters except tab and newline."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def say(*lines: object) -> None:
    _write(_as_text(lines), sys.stdout)


def complain(*lines: object) -> None:
    _write(_as_text(lines), sys.stderr)


def progress_bar(total: float, **options: Any) -> tqdm:
    """Returns a tqdm bar. It is drawn rarely in a log file, which keeps every update."""
    in_notebook = "ipykernel" in sys.modules  # A notebook shows stderr in red.
    interval = 0.2 if in_notebook or (sys.stderr and sys.stderr.isatty()) else 10
    file = sys.stdout if in_notebook else _Stderr()
    return tqdm(total=total, file=file, mininterval=interval, **options)


class _Stderr:
    """Stands in for sys.stderr in a progress bar, and ignores errors in writing."""

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.stderr, name)

    def write(self, text: str) -> None:
        _write(text, sys.stderr)

    def flush(self) -> None:
        """Does nothing, since each write flushes."""


def _as_text(lines: Sequence[object]) -> str:
    return "".join(f"{printable(str(line))}\n" for line in lines)


def _write(text: str, stream: TextIO | None) -> None:
    """Sends a broken stream to /dev/null, or flushing it at exit would change the exit status."""
    if not stream or not text:
        return
    try:
        print(text, end="", file=stream, flush=True)
    except OSError:
        with contextlib.suppress(OSError), open(os.devnull, "w") as null:  # noqa: PTH123
            os.dup2(null.fileno(), stream.fileno())


def aligned(rows: Sequence[Sequence[str]], justify: Any = str.ljust) -> list[str]:
    """Returns a line for each row of a table, with the cells padded to their column's width."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(justify, row, widths)).rstrip() for row in rows]


def format_shape(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))
