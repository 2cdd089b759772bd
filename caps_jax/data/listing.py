"""A CSV file with a row for each image: its path, its label, and perhaps its group and split."""

import collections
import functools
import itertools
import os
import re
from pathlib import Path, PurePosixPath

import numpy as np

from caps_jax.data.files import Tree, composed
from caps_jax.data.image_files import Listed, source_of
from caps_jax.data.labels import check_class_count
from caps_jax.data.sheet import Sheet
from caps_jax.data.source import Reading, Source, split_named
from caps_jax.support.errors import RunError, some_of

Labels = frozenset[str]

_FLAGS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}
_MISSING = {"", "nan", "na", "n/a", "#n/a", "null", "?", "-"}
_ID_WORDS = re.compile("patient|subject|case|specimen|study|lesion|slide|group|tile|animal")


def read_listing(path: Path, reading: Reading) -> Source:
    """The order of the rows does not matter."""
    names = {"path": reading.path_column, "label": reading.label_column}
    names |= {"group": reading.group_column, "split": reading.split_column}
    paths, *classes = (names["path"] or "path"), *(names["label"] or "label").split(",")
    needed = [paths, *classes, *filter(None, [names["group"], names["split"]])]
    sheet = Sheet(path, needed, "name the columns with --path_column, --label_column and the like")
    optional = {x: x if names[x] is None else str(names[x]) for x in ("group", "split")}
    groups, splits = (sheet.column(x) if x else None for x in optional.values())

    tree = Tree(path.parent, reading.exclude)
    files, roles = _files(sheet, paths, tree), _roles(sheet, splits)
    labels = _flagged(sheet, classes) if len(classes) > 1 else _named(sheet, classes[0], reading)
    notes = []
    tested = [x for x, role in zip(labels, roles, strict=True) if role == "test"]
    if tested and not any(tested):
        notes.append(f"Left out, as they have no labels: the {len(tested):,} test rows")
        roles = ["" if role == "test" else role for role in roles]
    roles = ["" if tree.is_excluded(x) else role for x, role in zip(files, roles, strict=True)]
    counts = {len(x) for x, role in zip(labels, roles, strict=True) if role}
    if not (is_multi := max(counts, default=0) > 1 or (len(classes) > 1 and 0 in counts)):
        unlabelled = [bool(role) and not x for x, role in zip(labels, roles, strict=True)]
        sheet.refuse(unlabelled, "no label", "fill it in, or remove the row")
    else:
        line = next(n for n, x in zip(sheet.lines, labels, strict=True) if len(x) != 1)
        notes.append(f"An image may have any number of classes, since line {line} has not just one")
    if groups:
        missing = [bool(r) and x.casefold() in _MISSING for x, r in zip(groups, roles, strict=True)]
        sheet.refuse(
            [x and reading.groups for x in missing], "no group", "fill it in, or give --nogroups"
        )
    elif ids := [x for x in sheet.unused(needed) if _ID_WORDS.search(x)]:
        notes.append(f"If images share a {ids[0]}, keep them in one split: --group_column={ids[0]}")

    kinds = map(_plain_group, groups) if groups else itertools.repeat("")
    rows = _unique(sheet, files, [*zip(roles, labels, kinds, strict=False)])
    class_names, listed = _by_split(path, rows, is_multi, bool(groups))
    return source_of(tree, class_names, listed, reading.edition, notes)


def _files(sheet: Sheet, column: str, tree: Tree) -> list[Path]:
    """A name that is no file's may lack its folders or its suffix, or be in other letter case."""

    @functools.cache
    def endings() -> dict[str, set[Path]]:
        found = collections.defaultdict(set)
        for path in tree.images(tree.root):
            name = PurePosixPath(composed(tree.name(path)).replace("\xa0", " ").casefold())
            for parts in (name.parts, name.with_suffix("").parts):
                for n in range(len(parts)):
                    found["/".join(parts[n:])].add(path)
        return found

    def matches(cell: str) -> list[Path]:
        name = PurePosixPath(cell.replace("\\", "/"))
        if os.path.isfile(exact := tree.root / name):  # noqa: PTH113 (A name may be too long.)
            return [exact]
        return sorted(endings().get(_plain(str(name)).casefold(), ()))

    cells = sheet.column(column) or []
    sheet.refuse([not cell for cell in cells], f"no {column}", "fill it in, or remove the row")
    found = [*map(matches, cells)]
    absent = [not paths and cell for cell, paths in zip(cells, found, strict=True)]
    sheet.refuse(absent, "an image that is not found", f"a path leads from {tree.root}/")
    several = [len(x) > 1 and " or ".join(map(tree.name, x[:2])) for x in found]
    sheet.refuse(several, "a name that fits several files", "give more of it, or --exclude some")
    return [x for (x,) in found]


def _roles(sheet: Sheet, cells: list[str] | None) -> list[str]:
    if cells is None:
        return ["train"] * len(sheet.lines)
    cure = "write train, val or test, or ignore the column with --split_column="
    sheet.refuse([not split_named(x) and (x or True) for x in cells], "an unknown split", cure)
    return [str(split_named(x)) for x in cells]


def _flagged(sheet: Sheet, columns: list[str]) -> list[Labels]:
    """The labels of a column for each class."""
    table = {x.strip(): [_plain(c).casefold() for c in sheet.column(x) or []] for x in columns}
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
    labels = [frozenset(_plain(x.strip()) for x in cell.split(separator)) - {""} for cell in cells]
    counts = collections.Counter(itertools.chain(*labels))
    unsure = [next((x for x in each if x.casefold() in _MISSING - {"-"}), "") for each in labels]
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


def _unique(
    sheet: Sheet, files: list[Path], rows: list[tuple[str, Labels, str]]
) -> dict[Path, tuple[str, Labels, str]]:
    """Each file's split, labels and group. A row that is given twice counts once."""
    known: dict[Path, tuple[str, Labels, str]] = {}
    clashes = [
        bool(row[0]) and known.setdefault(file, row) != row and file.name
        for file, row in zip(files, rows, strict=True)
    ]
    cure = "keep one row for each image, with | between its labels"
    sheet.refuse(clashes, "an image again, with another label, group or split,", cure)
    return known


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


def _plain(cell: str) -> str:
    """A whole number, without the decimals that pandas and spreadsheets may add."""
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", cell)


def _plain_group(cell: str) -> str:
    """Spellings are merged: two groups that are taken for one leak nothing."""
    return re.sub(r"^0+(?=\d)", "", "".join(_plain(cell).casefold().split()))
