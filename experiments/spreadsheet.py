"""Writes CSV in which users' text cannot become a formula."""

import csv
from collections.abc import Iterable
from pathlib import Path
from typing import TextIO

_FORMULA_STARTS = (
    "=",
    "+",
    "-",
    "@",
    "'",
)  # The apostrophe is here so that escaping can be undone.


def open_csv(path: Path) -> TextIO:
    """Without a byte-order mark, Excel garbles accents."""
    return path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="")


def write_rows(file: TextIO, rows: Iterable[Iterable[object]]) -> None:
    csv.writer(file, lineterminator="\n").writerows(map(_as_text, row) for row in rows)


def _as_text(cell: object) -> object:
    risky = isinstance(cell, str) and cell.lstrip().startswith(_FORMULA_STARTS)
    return f"'{cell}" if risky else cell
