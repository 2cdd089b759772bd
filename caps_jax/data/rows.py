"""The rows of a CSV file that lists images: each one's file, split and group."""

import collections
import functools
import os
import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from caps_jax.data.files import Tree, composed
from caps_jax.data.sheet import Sheet
from caps_jax.data.source import Reading, split_named

MISSING = {"", "nan", "na", "n/a", "#n/a", "null", "?", "-"}

_ID_WORDS = re.compile("patient|subject|case|specimen|study|lesion|slide|group|tile|animal")


class Rows:
    """A sheet that has the columns `targets`, which `flag` names.

    Attributes:
        roles: Each row's split, or "" if it is left out.
    """

    def __init__(self, path: Path, reading: Reading, targets: Sequence[str], flag: str) -> None:
        names = {"group": reading.group_column, "split": reading.split_column}
        paths = reading.path_column or "path"
        self._needed, self._reading = [paths, *targets, *filter(None, names.values())], reading
        cure = f"name the columns with --path_column, {flag} and the like"
        self.sheet, self.tree = Sheet(path, self._needed, cure), Tree(path.parent, reading.exclude)
        optional = (usual if name is None else name for usual, name in names.items())
        self._groups, splits = (self.sheet.column(x) if x else None for x in optional)
        self.notes: list[str] = []
        self.roles = ["train"] * len(self.sheet.lines)
        self.files = self.files_in(paths)
        self.roles = _roles(self.sheet, splits)

    def leave_out_unlabelled_test(self, targets: Sequence[Any]) -> None:
        """Also leaves out the rows that --exclude matches."""
        tested = [x for x, role in zip(targets, self.roles, strict=True) if role == "test"]
        if tested and not any(tested):
            self.notes.append(f"Left out, as they have no labels: the {len(tested):,} test rows")
            self.roles = ["" if role == "test" else role for role in self.roles]
        pairs = zip(self.files, self.roles, strict=True)
        self.roles = ["" if self.tree.is_excluded(x) else role for x, role in pairs]

    def groups(self) -> list[str]:
        """Each row's group. All are "" if the sheet has none."""
        if not self._groups:
            if ids := [x for x in self.sheet.unused(self._needed) if _ID_WORDS.search(x)]:
                self.notes.append(
                    f"If images share a {ids[0]}, keep them in one split: --group_column={ids[0]}"
                )
            return [""] * len(self.roles)
        pairs = zip(self._groups, self.roles, strict=True)
        missing = [
            bool(role) and self._reading.groups and x.casefold() in MISSING for x, role in pairs
        ]
        self.sheet.refuse(missing, "no group", "fill it in, or give --nogroups")
        return [*map(_plain_group, self._groups)]

    def unique(self, rows: list[Any], target: str, cure: str) -> dict[Path, Any]:
        """Each file's row, which starts with its split. One that is given twice counts once."""
        known: dict[Path, Any] = {}
        clashes = [
            bool(row[0]) and known.setdefault(file, row) != row and file.name
            for file, row in zip(self.files, rows, strict=True)
        ]
        self.sheet.refuse(clashes, f"an image again, with another {target}, group or split,", cure)
        return known

    def files_in(self, column: str) -> list[Path]:
        """A name that is no file's may lack its folders or its suffix, or be in other letter case.

        A row that is left out needs none.
        """
        sheet, tree = self.sheet, self.tree
        cells = [
            x if role else None
            for x, role in zip(sheet.column(column) or [], self.roles, strict=True)
        ]
        sheet.refuse([x == "" for x in cells], f"no {column}", "fill it in, or remove the row")
        found = [self._matches(x) if x else [tree.root] for x in cells]
        absent = [not paths and cell for cell, paths in zip(cells, found, strict=True)]
        sheet.refuse(absent, "an image that is not found", f"a path leads from {tree.root}/")
        several = [len(x) > 1 and " or ".join(map(tree.name, x[:2])) for x in found]
        sheet.refuse(
            several, "a name that fits several files", "give more of it, or --exclude some"
        )
        return [x for (x,) in found]

    def _matches(self, cell: str) -> list[Path]:
        name = PurePosixPath(cell.replace("\\", "/"))
        if os.path.isfile(exact := self.tree.root / name):  # noqa: PTH113 (A name may be too long.)
            return [exact]
        return sorted(self._endings.get(plain(str(name)).casefold(), ()))

    @functools.cached_property
    def _endings(self) -> dict[str, set[Path]]:
        found = collections.defaultdict(set)
        for path in self.tree.images(self.tree.root):
            name = PurePosixPath(composed(self.tree.name(path)).replace("\xa0", " ").casefold())
            for parts in (name.parts, name.with_suffix("").parts):
                for n in range(len(parts)):
                    found["/".join(parts[n:])].add(path)
        return found


def _roles(sheet: Sheet, cells: list[str] | None) -> list[str]:
    if cells is None:
        return ["train"] * len(sheet.lines)
    cure = "write train, val or test, or ignore the column with --split_column="
    sheet.refuse([not split_named(x) and (x or True) for x in cells], "an unknown split", cure)
    return [str(split_named(x)) for x in cells]


def plain(cell: str) -> str:
    """A whole number, without the decimals that pandas and spreadsheets may add."""
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", cell)


def _plain_group(cell: str) -> str:
    """Spellings are merged: two groups that are taken for one leak nothing."""
    return re.sub(r"^0+(?=\d)", "", "".join(plain(cell).casefold().split()))
