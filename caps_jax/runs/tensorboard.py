"""Writes a copy of the log for TensorBoard.

The writes happen in the caller's thread. The thread of tensorboardX's SummaryWriter would die on a
full disk, and leave the run waiting for it.
"""

import contextlib
import os
import sys
import time
from pathlib import Path
from typing import Any

from caps_jax.runs.records import TENSORBOARD

# tensorboardX imports any PyTorch that it finds, which takes seconds, for one type hint.
_is_pytorch_hidden = sys.modules.setdefault("torch", None) is None  # type: ignore[arg-type]
try:
    from tensorboardX import summary
    from tensorboardX.event_file_writer import EventsWriter
    from tensorboardX.proto.event_pb2 import Event, SessionLog
finally:
    if _is_pytorch_hidden:
        del sys.modules["torch"]

_SECONDS_BETWEEN_FLUSHES = 10


class EventFile:
    """A new event file, which makes TensorBoard hide what earlier files hold after `step`."""

    def __init__(self, run: Path, step: int) -> None:
        folder = (run / TENSORBOARD).resolve()  # A relative path could be taken for a URL.
        folder.mkdir(exist_ok=True)
        self._writer = EventsWriter(str(folder / "events"), f".{os.getpid()}.{step}")
        self._flushed = time.monotonic()
        self._add(step + 1, file_version="brain.Event:2")
        self._add(step + 1, session_log=SessionLog(status=SessionLog.START))
        self._writer.flush()

    def write(self, step: int, record: dict[str, Any]) -> None:
        values = [
            summary.text(k, x).value[0] if isinstance(x, str) else {"tag": k, "simple_value": x}
            for k, x in record.items()
        ]
        self._add(step, summary={"value": values})  # One event for all, since its checksum is slow.
        if time.monotonic() > self._flushed + _SECONDS_BETWEEN_FLUSHES:
            self._flushed = time.monotonic()
            self._writer.flush()

    def close(self) -> None:
        """Ignores a failure, which would hide the error that ends the run or lose its result."""
        with contextlib.suppress(OSError):
            self._writer.close()

    def _add(self, step: int, **content: Any) -> None:
        self._writer.write_event(Event(wall_time=time.time(), step=step, **content))
