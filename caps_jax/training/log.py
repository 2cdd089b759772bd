"""A run's metrics.jsonl, which only grows until the run is resumed."""

import contextlib
import json
import os
from pathlib import Path
from typing import Any


class Log:
    def __init__(self, run: Path) -> None:
        self.path = run / "metrics.jsonl"

    def append(self, record: dict[str, Any]) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")

    def read(self) -> list[dict[str, Any]]:
        """The records, without any line that a crash or a full disk has cut."""
        records = []
        for line in self._bytes().splitlines():
            with contextlib.suppress(ValueError):
                records.append(json.loads(line))
        return [x for x in records if isinstance(x, dict) and "step" in x]

    def size(self) -> int:
        return self.path.stat().st_size if self.path.exists() else 0

    def cut(self, size: int) -> None:
        """Keeps the whole lines within so many bytes. The later steps will be run again."""
        whole = self._bytes()[:size].rfind(b"\n") + 1
        if whole < self.size():
            os.truncate(self.path, whole)

    def _bytes(self) -> bytes:
        return self.path.read_bytes() if self.path.exists() else b""
