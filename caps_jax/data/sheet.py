"""The cells of a CSV file as spreadsheets save it, with any delimiter, title or empty rows."""

import csv
import io
import re
from collections.abc import Sequence
from pathlib import Path

from caps_jax.data.files import composed
from caps_jax.support.errors import RunError, some_of

_DELIMITERS = ",;\t"
_MOST_BYTES, _MOST_TITLE_ROWS = 2**30, 50


class Sheet:
    """The rows below the first one that has all the `needed` headings, in any letter case.

    Attributes:
        lines: Each row's line in the file.
    """

    def __init__(self, path: Path, needed: Sequence[str], cure: str) -> None:
        self.path, text = path, _text(path)
        tables = [_rows(text, delimiter, path, _MOST_TITLE_ROWS) for delimiter in _DELIMITERS]
        headers = [
            (line, delimiter, cells)
            for delimiter, rows in zip(_DELIMITERS, tables, strict=True)
            for line, cells in rows
            if {*map(_heading, needed)} <= {*map(_heading, cells)}
        ]
        if not headers:
            widest = max((cells for rows in tables for _, cells in rows), key=len, default=[])
            wanted, found = " and ".join(needed), some_of(widest, 10) or "nothing"
            raise RunError(f"{path} has no header with {wanted}, but {found}: {cure}")
        first, delimiter, cells = min(headers)
        self._headings = [*map(_heading, cells)]
        rows = [(line, x) for line, x in _rows(text, delimiter, path) if line > first]
        rows = [(line, x) for line, x in rows if [*map(_heading, x)] != self._headings]
        self.lines, self._rows = [line for line, _ in rows], [x for _, x in rows]
        self.refuse(
            [any(x[len(cells) :]) for x in self._rows],
            "more cells than headings",
            "quote a cell that has the delimiter in it",
        )
        if not rows:
            raise RunError(f"{path} has no rows below its header")

    def column(self, name: str) -> list[str] | None:
        places = [n for n, heading in enumerate(self._headings) if heading == _heading(name)]
        if len(places) > 1:
            raise RunError(f"{self.path} has {len(places)} columns named {name}: keep one")
        return [x[places[0]] if places[0] < len(x) else "" for x in self._rows] if places else None

    def unused(self, used: Sequence[str]) -> list[str]:
        return [x for x in self._headings if x and x not in {*map(_heading, used)}]

    def refuse(self, faulty: Sequence[object], fault: str, cure: str) -> None:
        """Raises RunError if any row is faulty. Text in place of True is shown with its line."""
        pairs = ((line, x) for line, x in zip(self.lines, faulty, strict=True) if x)
        if places := [f"{line} ({x})" if isinstance(x, str) else str(line) for line, x in pairs]:
            raise RunError(f"{self.path} has {fault} in line {some_of(places)}: {cure}")


def _text(path: Path) -> str:
    if path.stat().st_size > _MOST_BYTES:
        raise RunError(f"{path} is over 1 GiB, which is the limit")
    try:
        return path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise RunError(f'{path} is not UTF-8: save it as "CSV UTF-8" ({error})') from error


def _rows(
    text: str, delimiter: str, path: Path, most: int | None = None
) -> list[tuple[int, list[str]]]:
    """Those that are not empty, each with its line. With `most`, only the first few are wanted."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    rows, line = [], 1
    try:
        for cells in reader:
            if any(tidy := [composed(cell).replace("\xa0", " ").strip() for cell in cells]):
                rows.append((line, tidy))
            if len(rows) == most:
                break
            line = reader.line_num + 1
    except csv.Error as error:
        if most is None:
            raise RunError(f"{path} cannot be read from line {line}: {error}") from error
    return rows


def _heading(text: str) -> str:
    return re.sub(r"[\s_-]+", "_", composed(text).strip()).casefold()
