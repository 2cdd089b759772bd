"""Writes CSV in which users' text cannot become a formula, or end a row."""

import contextlib
import csv
from collections.abc import Iterable
from pathlib import Path
from typing import IO

from caps_jax.support.console import printable
from caps_jax.support.writing import replacing

ENCODING = "utf-8-sig"  # Without a byte-order mark, Excel garbles accents.

# The apostrophe is here so that escaping can be undone.
_FORMULA_STARTS = ("=", "+", "-", "@", "'")


def open_csv(path: Path) -> contextlib.AbstractContextManager[IO[str]]:
    return replacing(path, ENCODING)


def write_rows(file: IO[str], rows: Iterable[Iterable[object]]) -> None:
    csv.writer(file, lineterminator="\n").writerows(map(as_cell, row) for row in rows)


def as_cell(value: object) -> object:
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text
