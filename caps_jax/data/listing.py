"""A CSV file with a row for each image: its path, its label, and perhaps its group and split."""

import collections
import itertools
from pathlib import Path

import numpy as np

from caps_jax.data.image_files import Listed, source_of
from caps_jax.data.labels import check_class_count
from caps_jax.data.rows import MISSING, Rows, plain
from caps_jax.data.sheet import Sheet
from caps_jax.data.source import Reading, Source
from caps_jax.support.errors import RunError, some_of

Labels = frozenset[str]

_FLAGS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}


def read_listing(path: Path, reading: Reading) -> Source:
    """The order of the rows does not matter."""
    classes = (reading.label_column or "label").split(",")
    rows = Rows(path, reading, classes, "--label_column")
    sheet = rows.sheet
    labels = _flagged(sheet, classes) if len(classes) > 1 else _named(sheet, classes[0], reading)
    rows.leave_out_unlabelled_test(labels)
    counts = {len(x) for x, role in zip(labels, rows.roles, strict=True) if role}
    if not (is_multi := max(counts, default=0) > 1 or (len(classes) > 1 and 0 in counts)):
        unlabelled = [bool(role) and not x for x, role in zip(labels, rows.roles, strict=True)]
        sheet.refuse(unlabelled, "no label", "fill it in, or remove the row")
    else:
        line = next(n for n, x in zip(sheet.lines, labels, strict=True) if len(x) != 1)
        rows.notes.append(
            f"An image may have any number of classes, since line {line} has not just one"
        )
    groups, cure = rows.groups(), "keep one row for each image, with | between its labels"
    unique = rows.unique([*zip(rows.roles, labels, groups, strict=True)], "label", cure)
    class_names, listed = _by_split(path, unique, is_multi, any(groups))
    return source_of(rows.tree, class_names, listed, reading.edition, rows.notes)


def _flagged(sheet: Sheet, columns: list[str]) -> list[Labels]:
    """The labels of a column for each class."""
    table = {x.strip(): [plain(c).casefold() for c in sheet.column(x) or []] for x in columns}
    for name, cells in table.items():
        sheet.refuse(
            [x not in _FLAGS and (x or True) for x in cells], f"no 0 or 1 for {name}", "mend it"
        )
    rows = zip(*table.values(), strict=True)
    return [
        frozenset(x for x, cell in zip(table, row, strict=True) if _FLAGS[cell]) for row in rows
    ]


def _named(sheet: Sheet, column: str, reading: Reading) -> list[Labels]:
    """The labels of one column. It refuses those that may mean another class than they spell."""
    cells, separator = sheet.column(column) or [], reading.label_separator or "|"
    labels = [frozenset(plain(x.strip()) for x in cell.split(separator)) - {""} for cell in cells]
    counts = collections.Counter(itertools.chain(*labels))
    unsure = [next((x for x in each if x.casefold() in MISSING - {"-"}), "") for each in labels]
    sheet.refuse(unsure, "a label that seems to be missing", "fill it in, or rename the class")
    usual = {" ".join(x.casefold().split()): x for x, _ in counts.most_common()[::-1]}
    twins = {x: y for x in counts if (y := usual[" ".join(x.casefold().split())]) != x}
    spelt = [next((f"{x!r} and {twins[x]!r}" for x in each if x in twins), "") for each in labels]
    sheet.refuse(spelt, "two spellings of a label", "use one")
    for mark in ";, " if reading.label_separator is None else "":
        joined = {x for x in counts if mark in x and _is_list(x.split(mark), counts)}
        sheet.refuse(
            [min(each & joined, default="") for each in labels],
            "what may be several labels",
            f"give --label_separator='{mark}' if they are, and --label_separator='|' if not",
        )
    return labels


def _is_list(parts: list[str], known: collections.Counter[str]) -> bool:
    return all(part.strip() in known for part in parts)


def _by_split(
    path: Path, rows: dict[Path, tuple[str, Labels, str]], is_multi: bool, has_groups: bool
) -> tuple[list[str], dict[str, Listed]]:
    """The images are in the order that class folders would give."""
    names = sorted({x for role, labels, _ in rows.values() if role == "train" for x in labels})
    if not names:
        raise RunError(f"{path} has no labelled row whose split is train")
    check_class_count(max(2, len(names)))  # One class can be scored, though not trained on.
    if unknown := sorted({x for _, labels, _ in rows.values() for x in labels} - {*names}):
        raise RunError(f"{path} has classes that training lacks: {some_of(unknown)}")
    ordered, listed = sorted(rows, key=lambda x: (sorted(rows[x][1]), x.parts)), {}
    for split in sorted({role for role, _, _ in rows.values()}):
        files = [x for x in ordered if rows[x][0] == split]
        hot = np.array([[name in rows[x][1] for name in names] for x in files], np.uint8)
        labels = hot if is_multi else hot.argmax(1).astype(np.int32)
        groups = np.array([rows[x][2] for x in files], object) if has_groups else None
        listed[split] = Listed(files, labels, groups)
    return names, listed
