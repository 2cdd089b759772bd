"""Finds the images among a user's files."""

import fnmatch
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from caps_jax.data.source import check_count
from caps_jax.models import saved
from caps_jax.models.dicom import SUFFIXES as DICOM
from caps_jax.support.errors import some_of

# Pillow cannot read the last two, but they are photos, so they are named and not passed over.
_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif"),
    *(".ppm", ".pgm", ".avif", ".heic", ".heif"),
}
_LITTER = {"thumbs.db", "desktop.ini", "__macosx", "__pycache__", "@eadir"}


class Tree:
    """A user's folder, without litter, this package's own output, and what is to be excluded."""

    def __init__(self, root: Path, exclude: Sequence[str] = ()) -> None:
        self.root = root
        self._excluded: dict[str, set[Path]] = {pattern: set() for pattern in exclude}

    def name(self, path: Path) -> str:
        return (path.relative_to(self.root) if path.is_relative_to(self.root) else path).as_posix()

    def entries(self, folder: Path) -> list[Path]:
        """A folder's files and folders, in a fixed order."""
        paths = [x for x in _visible(folder) if not self.is_excluded(x) and not _is_output(x)]
        return sorted(paths, key=lambda path: (composed(path.name), path.name))

    def folders(self, folder: Path) -> list[Path]:
        return [path for path in self.entries(folder) if path.is_dir()]

    def files(self, folder: Path, above: tuple[Path, ...] = ()) -> list[Path]:
        """The files at any depth, also behind links."""
        found: list[Path] = []
        if (here := folder.resolve()) in above:
            return found
        for path in self.entries(folder):
            found += self.files(path, (*above, here)) if path.is_dir() else [path]
            check_count(len(found))
        return found

    def images(self, folder: Path) -> list[Path]:
        return [path for path in self.files(folder) if is_image(path)]

    def notes(self) -> list[str]:
        """What each pattern has left out so far."""
        return [
            f"Left out by --exclude={pattern}: {some_of(sorted(map(self.name, paths)), 3)}"
            if paths
            else f"Without effect, as nothing matches it: --exclude={pattern}"
            for pattern, paths in self._excluded.items()
        ]

    def is_excluded(self, path: Path) -> bool:
        """A pattern is matched against the path below the root, and each of its ends."""
        matched = False
        for pattern, paths in self._excluded.items():
            tail = composed(pattern).removeprefix("./").strip("/")
            name = f"/{composed(self.name(path))}"
            if name.endswith(f"/{tail}") or fnmatch.fnmatchcase(name, f"*/{tail}"):
                paths.add(path)
                matched = True
        return matched


def composed(name: str) -> str:
    """macOS spells accents in another way than Linux."""
    return unicodedata.normalize("NFC", name)


def is_image(path: Path) -> bool:
    return is_picture(path) or path.suffix.lower() in DICOM


def is_picture(path: Path) -> bool:
    """Whether it is an image other than DICOM. Beside those, DICOM files are their originals."""
    return path.suffix.lower() in _SUFFIXES


def _visible(folder: Path) -> list[Path]:
    return [p for p in folder.iterdir() if p.name[0] != "." and p.name.lower() not in _LITTER]


def _is_output(path: Path, depth: int = 3) -> bool:
    """Whether it is a run, a sweep or a study, or a folder such as runs/ that holds only those."""
    if not depth or not path.is_dir():
        return False
    marks = (path / name for name in (saved.CONFIG_FILE, saved.SWEEP_FILE))
    if any(saved.read_record(mark, "format_version") for mark in marks):
        return True
    found = path.name == "runs"
    for entry in _visible(path):
        is_plot = entry.suffix == ".png" and saved.read_record(
            entry.with_suffix(".json"), "workloads"
        )
        if is_plot or _is_output(entry, depth - 1):
            found = True
        elif is_image(entry) or (entry.is_dir() and _visible(entry)):
            return False
    return found
