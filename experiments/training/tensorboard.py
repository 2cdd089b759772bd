"""Repeats the log for TensorBoard."""

from pathlib import Path
from typing import Any

from tensorboardX import SummaryWriter


class Board:
    """What an interrupted run wrote after `step` is hidden, since those steps are run again."""

    def __init__(self, run: Path, step: int) -> None:
        folder = str((run / "tensorboard").resolve())  # A relative path could be taken for a URL.
        self._writer = SummaryWriter(folder, purge_step=step + 1, flush_secs=10)

    def write(self, step: int, record: dict[str, Any]) -> None:
        for name, value in record.items():
            add = self._writer.add_text if isinstance(value, str) else self._writer.add_scalar
            add(name, value, step)

    def close(self) -> None:
        self._writer.close()
