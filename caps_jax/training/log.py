"""A run's metrics.jsonl, which only grows until the run is resumed."""

import contextlib
import json
from pathlib import Path
from typing import Any

from caps_jax.support.writing import write_text


class Log:
    def __init__(self, run: Path) -> None:
        self.path = run / "metrics.jsonl"

    def append(self, record: dict[str, Any]) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")

    def read(self) -> list[dict[str, Any]]:
        """The records, without any line that a crash or a full disk has cut."""
        return [*filter(None, map(_record, self._bytes().splitlines()))]

    def cut(self, step: int) -> None:
        """Keeps the lines up to a step, in a new file: the old one may have a hard link."""
        if self.path.exists():
            self.begin_with([x for x in self.read() if x["step"] <= step])

    def begin_with(self, records: list[dict[str, Any]]) -> None:
        write_text(self.path, "".join(json.dumps(record) + "\n" for record in records))

    def _bytes(self) -> bytes:
        return self.path.read_bytes() if self.path.exists() else b""


def _record(line: bytes) -> dict[str, Any] | None:
    with contextlib.suppress(ValueError):
        if isinstance(record := json.loads(line), dict) and "step" in record:
            return record
    return None
