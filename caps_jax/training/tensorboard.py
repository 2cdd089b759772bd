"""Repeats the log for TensorBoard.

It writes in the caller's thread. SummaryWriter's own would die on a full disk, and leave the run
waiting for it.
"""

import contextlib
import os
import time
from pathlib import Path
from typing import Any

from tensorboardX import summary
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog

_SECONDS_BETWEEN_FLUSHES = 10


class Board:
    """A run's event file. It hides what an interrupted run wrote after `step`."""

    def __init__(self, run: Path, step: int) -> None:
        folder = (run / "tensorboard").resolve()  # A relative path could be taken for a URL.
        folder.mkdir(exist_ok=True)
        self._writer = EventsWriter(str(folder / "events"), f".{os.getpid()}.{step}")
        self._flushed = time.monotonic()
        self._add(step + 1, file_version="brain.Event:2")
        self._add(step + 1, session_log=SessionLog(status=SessionLog.START))
        self._writer.flush()

    def write(self, step: int, record: dict[str, Any]) -> None:
        texts = [summary.text(k, x).value[0] for k, x in record.items() if isinstance(x, str)]
        numbers = [
            {"tag": k, "simple_value": x} for k, x in record.items() if not isinstance(x, str)
        ]
        self._add(step, summary={"value": texts + numbers})  # Each event's checksum is slow.
        if time.monotonic() > self._flushed + _SECONDS_BETWEEN_FLUSHES:
            self._flushed = time.monotonic()
            self._writer.flush()

    def close(self) -> None:
        """A failure here would hide the one that ends the run, or cost the run its result."""
        with contextlib.suppress(OSError):
            self._writer.close()

    def _add(self, step: int, **content: Any) -> None:
        self._writer.write_event(Event(wall_time=time.time(), step=step, **content))
