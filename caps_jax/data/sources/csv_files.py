"""Reads a CSV file with a row for each image: its path, its label, and any group and split.

`Sheet` parses the file as spreadsheets save it. `Rows` finds each row's image file, split and
group, and `read_listing` adds the labels.
"""

import collections
import csv
import functools
import io
import itertools
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from caps_jax.data.dataset import normalized_group
from caps_jax.data.settings import Reading
from caps_jax.data.sources.files import Listed, Tree, nfc
from caps_jax.data.sources.image_files import source_of
from caps_jax.data.sources.labels import MISSING, NO_REGRESSION, check_class_count, suspect_labels
from caps_jax.data.sources.source import Source, split_named
from caps_jax.support.errors import RunError, some_of

Labels = frozenset[str]
_BOOLEANS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}
_DELIMITERS = ",;\t"
# Such a mark may join labels if any part is a label by itself, and any other if all parts are.
_USUAL_SEPARATORS = {*"#;"}
_FRACTION, _MAX_FRACTIONAL_CLASSES = r"[-+]?\d*[.,]\d+([eE][-+]?\d+)?", 20
_MAX_BYTES, _MAX_HEADER_ROW = 2**30, 50


class Sheet:
    """The rows below the header: the first row that has all `needed` headings, in any letter case.

    If there is no such row and `needed` are numbers, the file has no header, and its columns are
    counted from 1. `hint` ends the error otherwise. `lines` holds each row's line in the file.
    """

    def __init__(self, path: Path, needed: Sequence[str], hint: str) -> None:
        self.path, text = path, _read_text(path)
        tables = [_parse_rows(text, delimiter, path, _MAX_HEADER_ROW) for delimiter in _DELIMITERS]
        headers = [
            (line, delimiter, cells)
            for delimiter, rows in zip(_DELIMITERS, tables, strict=True)
            for line, cells in rows
            if {*map(_heading, needed)} <= {*map(_heading, cells)}
        ]
        if all(x.isdecimal() for x in needed) and not headers:
            headers = _numbered_header(text, [*map(int, needed)], path)
        if not headers:
            widest = max((cells for rows in tables for _, cells in rows), key=len, default=[])
            expected, actual = " and ".join(needed), some_of(widest, 10) or "nothing"
            raise RunError(f"{path} has no header with {expected}, but {actual}: {hint}")
        first, delimiter, cells = min(headers)
        self._headings = [*map(_heading, cells)]
        rows = [(line, x) for line, x in _parse_rows(text, delimiter, path) if line > first]
        rows = [(line, x) for line, x in rows if [*map(_heading, x)] != self._headings]
        self.lines, self._rows = [line for line, _ in rows], [x for _, x in rows]
        too_long = [any(x[len(cells) :]) for x in self._rows]
        self.refuse(
            too_long, "more cells than headings", "quote a cell that has the delimiter in it"
        )
        if not rows:
            raise RunError(f"{path} has no rows below its header")

    def column(self, name: str) -> list[str]:
        """Returns a column's cells, or none if there is no such column."""
        indices = [n for n, heading in enumerate(self._headings) if heading == _heading(name)]
        if len(indices) > 1:
            raise RunError(f"{self.path} has {len(indices)} columns named {name}: keep one")
        return self._cells(indices[0]) if indices else []

    def unused(self, used: Sequence[str]) -> dict[str, list[str]]:
        """Returns the other columns, by their headings."""
        others = [
            (n, x) for n, x in enumerate(self._headings) if x not in map(_heading, [*used, ""])
        ]
        return {name: self._cells(n) for n, name in others}

    def keep(self, is_kept: Sequence[bool]) -> None:
        self.lines = [*itertools.compress(self.lines, is_kept)]
        self._rows = [*itertools.compress(self._rows, is_kept)]

    def _cells(self, index: int) -> list[str]:
        return [row[index] if index < len(row) else "" for row in self._rows]

    def complaints(self, bad: Sequence[object], problem: str, hint: str) -> list[str]:
        """Returns a message if `bad` is true for any row. A string in `bad` is shown there."""
        pairs = ((line, x) for line, x in zip(self.lines, bad, strict=True) if x)
        lines = [f"{line} ({x})" if isinstance(x, str) else str(line) for line, x in pairs]
        return [f"{self.path} has {problem} in line {some_of(lines)}: {hint}"] if lines else []

    def refuse(self, bad: Sequence[object], problem: str, hint: str) -> None:
        for message in self.complaints(bad, problem, hint):
            raise RunError(message)


def _numbered_header(text: str, needed: list[int], path: Path) -> list[tuple[int, str, list[str]]]:
    """Returns the line, the delimiter and the headings for columns that are given by number.

    The delimiter may be spaces here. If the first row names no file, it is a header after all.
    """
    if not min(needed):
        raise RunError(f"the columns of {path} are counted from 1, and there is no column 0")
    for delimiter in _DELIMITERS + " ":
        rows = _parse_rows(text, delimiter, path, 2)
        if rows and len(rows[0][1]) >= max(needed):
            has_number = [bool(re.search(r"[\d./\\]", x[: needed[0]][-1])) for _, x in rows]
            line = rows[0][0] if has_number == [False, True] else 0
            return [(line, delimiter, [str(n + 1) for n in range(len(rows[0][1]))])]
    return []


def _read_text(path: Path) -> str:
    if path.stat().st_size > _MAX_BYTES:
        raise RunError(f"{path} is over 1 GiB, which is the limit")
    try:
        return path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise RunError(f'{path} is not UTF-8: save it as "CSV UTF-8" ({error})') from error


def _parse_rows(
    text: str, delimiter: str, path: Path, limit: int | None = None
) -> list[tuple[int, list[str]]]:
    """Returns up to `limit` non-empty rows, each with its line number."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    rows, line = [], 1
    try:
        for cells in reader:
            if any(stripped := [nfc(cell).replace("\xa0", " ").strip() for cell in cells]):
                rows.append((line, stripped))
            if len(rows) == limit:
                break
            line = reader.line_num + 1
    except csv.Error as error:
        if limit is None:
            raise RunError(f"{path} cannot be read from line {line}: {error}") from error
    return rows


def _heading(text: str) -> str:
    return re.sub(r"[\s_-]+", "_", nfc(text).strip()).casefold()


class Rows:
    """The image file, split and group of each row of a CSV file.

    The file must also have the `targets` columns. `flag` is the flag that names those, for errors.
    """

    def __init__(self, path: Path, reading: Reading, targets: Sequence[str], flag: str) -> None:
        paths = reading.path_column or "path"
        named = filter(None, [reading.group_column, reading.split_column])
        self._needed, self._reading = [paths, *targets, *named], reading
        hint = (
            f"name the columns with --path_column, {flag} and the like. Without a header, give "
            f"their numbers, as in --path_column=1 {flag}=2"
        )
        self.sheet, self.tree = Sheet(path, self._needed, hint), Tree(path.parent, reading.exclude)
        self.notes: list[str] = []
        self.doubts: list[str] = []
        self.files = self.files_in(paths)
        self.splits = ["train"] * len(self.files)
        if cells := self._optional(reading.split_column, "split"):
            unknown = [not split_named(x) and (x or True) for x in cells]
            hint = "write train, val or test, or ignore the column with --split_column="
            self.sheet.refuse(unknown, "an unknown split", hint)
            self.splits = [str(split_named(x)) for x in cells]
        elif reading.split_column is None:
            self.doubts += self._doubts_about_splits()

    def _optional(self, named: str | None, default: str) -> list[str]:
        """Returns a column that may be absent, or that an empty flag turns off."""
        return [] if named == "" else self.sheet.column(named or default)

    def drop_unused_rows(self, targets: Sequence[Any]) -> list[Any]:
        """Drops the rows that --exclude matches, and the test rows if none has a target.

        It returns the targets of the rows that are left.
        """
        is_kept = [not self.tree.is_excluded(x) for x in self.files]
        tested = [x for x, split in zip(targets, self.splits, strict=True) if split == "test"]
        if tested and not any(tested):
            self.notes.append(f"Left out, as they have no labels: the {len(tested):,} test rows")
            is_kept = [x and split != "test" for x, split in zip(is_kept, self.splits, strict=True)]
        self.sheet.keep(is_kept)
        self.files = [*itertools.compress(self.files, is_kept)]
        self.splits = [*itertools.compress(self.splits, is_kept)]
        return [*itertools.compress(targets, is_kept)]

    def _groups(self) -> list[str]:
        """Returns each row's group, or "" if there is no such column."""
        cells = self._optional(self._reading.group_column, "group")
        if not cells:
            return [""] * len(self.files)
        if self._reading.group_pattern:
            raise RunError(f"{self.sheet.path} has a column of groups: drop --group_pattern")
        if self._reading.groups:
            missing = [x.casefold() in MISSING for x in cells]
            self.sheet.refuse(missing, "no group", "fill it in, or give --nogroups")
        return [normalized_group(_without_decimals(x)) for x in cells]

    def _doubts_about_splits(self) -> list[str]:
        """Finds a column of splits that has another heading than split."""
        columns = {k: {*map(split_named, x)} for k, x in self.sheet.unused(self._needed).items()}
        return [
            f"the column {name} of {self.sheet.path} names splits: give --split_column={name}, or "
            "--split_column= to make new ones"
            for name, splits in columns.items()
            if None not in splits and splits > {"train"}
        ]

    def add_columns(self, source: Source) -> None:
        """Gives the source's parts their files' cells in the columns that are not used."""
        unused = self.sheet.unused([*self._needed, "split", "group"])
        row_of = {self.tree.name(file): n for n, file in enumerate(self.files)} if unused else {}
        for heading, column in unused.items():
            cells = ["" if x.casefold() in MISSING else x for x in column]
            for part in source.parts.values():
                part.columns[heading] = np.array([cells[row_of[name]] for name in part.names])

    def listed(self, targets: Iterable[Any], target: str, hint: str) -> dict[Path, Listed]:
        """Gives each file its row's target as its label. Two rows of one file must agree."""
        known: dict[Path, Listed] = {}
        rows = zip(self.files, map(Listed, self.splits, targets, self._groups()), strict=True)
        clashes = [known.setdefault(file, row) != row and file.name for file, row in rows]
        self.sheet.refuse(clashes, f"an image again, with another {target}, group or split,", hint)
        return known

    def files_in(self, column: str) -> list[Path]:
        """Returns the file that each row names in a column.

        A name may lack its folders or its suffix, or differ in letter case, if only one file fits.
        """
        sheet, tree, cells = self.sheet, self.tree, self.sheet.column(column)
        sheet.refuse([x == "" for x in cells], f"no {column}", "fill it in, or remove the row")
        matches = [self._matches(x) for x in cells]
        absent = [not paths and cell for cell, paths in zip(cells, matches, strict=True)]
        sheet.refuse(absent, "an image that is not found", f"a path leads from {tree.root}/")
        several = [len(x) > 1 and " or ".join(map(tree.name, x[:2])) for x in matches]
        hint = "give more of it, or --exclude some"
        sheet.refuse(several, "a name that fits several files", hint)
        return [x for (x,) in matches]

    def _matches(self, cell: str) -> list[Path]:
        name = PurePosixPath(cell.replace("\\", "/"))
        if os.path.isfile(exact := self.tree.root / name):  # noqa: PTH113 (A name may be too long.)
            return [exact]
        return sorted(self._endings.get(_without_decimals(str(name)).casefold(), ()))

    @functools.cached_property
    def _endings(self) -> dict[str, set[Path]]:
        """The images, by each way that their paths can end, with and without the suffix."""
        endings = collections.defaultdict(set)
        for path in self.tree.images(self.tree.root):
            name = PurePosixPath(nfc(self.tree.name(path)).replace("\xa0", " ").casefold())
            for parts in (name.parts, name.with_suffix("").parts):
                for n in range(len(parts)):
                    endings["/".join(parts[n:])].add(path)
        return endings


def _without_decimals(cell: str) -> str:
    """Turns "3.0" into "3", since pandas and spreadsheets may add decimals to integers."""
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", cell)


def read_listing(path: Path, reading: Reading) -> Source:
    """Reads a CSV file of labelled images. The order of its rows does not matter."""
    columns = (reading.label_column or "label").split(",")
    rows = Rows(path, reading, columns, "--label_column")
    sheet = rows.sheet
    if len(columns) > 1:
        labels = _labels_from_columns(sheet, columns)
    else:
        labels = _labels_from_text(sheet, columns[0], reading)
    labels = rows.drop_unused_rows(labels)
    several = [line for line, x in zip(sheet.lines, labels, strict=True) if len(x) > 1]
    none = [line for line, x in zip(sheet.lines, labels, strict=True) if not x]
    evidence = several or (none if len(columns) > 1 else [])
    doubts = rows.doubts + (_doubts_about_labels(sheet, labels) if len(columns) == 1 else [])
    multi_label = bool(evidence) or reading.multi_label
    is_rare = len(several) < len(none) / 2 and len(evidence) < len(labels) / 10
    if evidence and is_rare and not reading.multi_label:
        doubts.append(
            f"{path} has no label in line {some_of([*map(str, none)])}: mend or remove those, or "
            "give --multi_label if an image may have any number of classes"
        )
    if evidence:
        rows.notes.append(f"An image may have any number of classes, as line {evidence[0]} shows")
    elif not multi_label:
        sheet.refuse([not x for x in labels], "no label", "fill it in, or remove the row")
    listed = rows.listed(labels, "label", "keep one row for each image, with | between its labels")
    names, listed = _numbered(path, listed, multi_label)
    source = source_of(rows.tree, names, listed, reading, rows.notes, doubts)
    rows.add_columns(source)
    return source


def _doubts_about_labels(sheet: Sheet, labels: list[Labels]) -> list[str]:
    counts = collections.Counter(itertools.chain(*labels))
    doubts, hint = [], "mend those rows, or give the class another name"
    for label, reason in suspect_labels([x for x, _ in counts.most_common()]).items():
        doubts += sheet.complaints([label in row for row in labels], f"{reason},", hint)
    return doubts


def _labels_from_columns(sheet: Sheet, columns: list[str]) -> list[Labels]:
    """Reads labels from one column of 0 and 1 for each class."""
    table = {name.strip(): sheet.column(name) for name in columns}
    labels: list[Labels] = [frozenset()] * len(sheet.lines)
    for name, column in table.items():
        cells = [_without_decimals(x).casefold() for x in column]
        invalid = [x not in _BOOLEANS and (x or True) for x in cells]
        sheet.refuse(invalid, f"no 0 or 1 for {name}", "mend it")
        labels = [y | {name} if _BOOLEANS[x] else y for x, y in zip(cells, labels, strict=True)]
    return labels


def _labels_from_text(sheet: Sheet, column: str, reading: Reading) -> list[Labels]:
    """Reads labels from one column. Refuses any that seem to be amounts, or wrongly joined."""
    separator = reading.label_separator or "|"
    labels = [
        frozenset(_without_decimals(x.strip()) for x in cell.split(separator)) - {""}
        for cell in sheet.column(column)
    ]
    counts = collections.Counter(itertools.chain(*labels))
    if len(counts) > min(_MAX_FRACTIONAL_CLASSES, len(labels) / 4):
        fractions = [next((x for x in row if re.fullmatch(_FRACTION, x)), "") for row in labels]
        sheet.refuse(fractions, "a label that is an amount", NO_REGRESSION)
    if reading.label_separator is None:
        words = [x for x in counts if not re.fullmatch(_FRACTION, x)]
        lists = [
            min((x for x in row if re.fullmatch(r"\[.*,.*]", x)), default="") for row in labels
        ]
        hint = "write them with | between, or give --label_separator='|' if it is one class"
        sheet.refuse(lists, "a list of labels", hint)
        for mark in [*sorted({y for x in words for y in re.findall(r"\W|_", x)}), " and "]:
            parts = {x: {*map(str.strip, x.split(mark))} for x in words if mark in x}
            enough = any if mark in _USUAL_SEPARATORS else all
            known = {x: [y in counts for y in parts[x]] for x in parts if "" not in parts[x]}
            # Tags are few, and are joined in many ways and numbers.
            num_parts = {len(x) for x in parts.values()}
            are_tags = len(num_parts) > 1 and len(set().union(*parts.values())) < len(parts) / 2
            joined = {x for x in known if are_tags or enough(known[x])}
            sheet.refuse(
                [min(row & joined, default="") for row in labels],
                "what may be several labels",
                f"give --label_separator='{mark}' if they are, and --label_separator='|' if not",
            )
    return labels


def _numbered(
    path: Path, listed: dict[Path, Listed], multi_label: bool
) -> tuple[list[str], dict[Path, Listed]]:
    """Returns the classes, and the files with numbers for labels, in the order of class folders."""
    names = sorted({name for x in listed.values() if x.split == "train" for name in x.label})
    if not names:
        raise RunError(f"{path} has no labelled row whose split is train")
    check_class_count(max(2, len(names)))  # One class can be scored, though not trained on.
    if unknown := sorted({name for x in listed.values() for name in x.label} - {*names}):
        raise RunError(f"{path} has classes that training lacks: {some_of(unknown)}")
    numbered = {}
    for file in sorted(listed, key=lambda x: (listed[x].split, sorted(listed[x].label), x.parts)):
        row = listed[file]
        hot = [name in row.label for name in names]
        numbered[file] = row._replace(label=tuple(hot) if multi_label else hot.index(True))
    return names, numbered
