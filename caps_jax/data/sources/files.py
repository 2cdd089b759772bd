"""Finds the images among a user's files."""

import collections
import contextlib
import fnmatch
import json
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from caps_jax.data.decoding.dicom import is_dicom
from caps_jax.data.decoding.images import NO_VOLUMES, is_volume
from caps_jax.data.sources.source import check_count
from caps_jax.support.errors import RunError, some_of

Key = TypeVar("Key")

# Pillow cannot read the last two, but they are photos, so they get an error and are not skipped.
_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif"),
    *(".ppm", ".pgm", ".avif", ".heic", ".heif"),
}
_SYSTEM_FILES = {"thumbs.db", "desktop.ini", "__macosx", "__pycache__", "@eadir"}


class Listed(NamedTuple):
    """What the folders or a CSV file say of one image file.

    Attributes:
        group: The group that a column states, or "".
        root: The folder below which its subfolders may be groups, such as its class's.
    """

    split: str
    label: Any
    group: str = ""
    root: Path | None = None


class Tree:
    """A user's folder, without hidden files, this package's own output, or excluded paths."""

    def __init__(self, root: Path, exclude: Sequence[str] = ()) -> None:
        self.root = root
        self._excluded: dict[str, set[Path]] = {pattern: set() for pattern in exclude}

    def name(self, path: Path) -> str:
        return (path.relative_to(self.root) if path.is_relative_to(self.root) else path).as_posix()

    def entries(self, folder: Path) -> list[Path]:
        """Returns a folder's files and subfolders, in the same order on every system."""
        paths = [x for x in _visible(folder) if not self.is_excluded(x) and not _is_output(x)]
        return sorted(paths, key=lambda path: (nfc(path.name), path.name))

    def folders(self, folder: Path) -> list[Path]:
        return [path for path in self.entries(folder) if path.is_dir()]

    def files(self, folder: Path, ancestors: tuple[Path, ...] = ()) -> list[Path]:
        """Returns the files at any depth. It follows links, but not those back to `ancestors`."""
        files: list[Path] = []
        if (resolved := folder.resolve()) in ancestors:
            return files
        for path in self.entries(folder):
            files += self.files(path, (*ancestors, resolved)) if path.is_dir() else [path]
            check_count(len(files))
        return files

    def images(self, folder: Path) -> list[Path]:
        """Returns the images at any depth. A folder that has only volumes is refused."""
        files = self.files(folder)
        images = [path for path in files if is_image(path)]
        if not images and (volumes := [x for x in files if is_volume(x)]):
            raise RunError(f"{volumes[0]} is a volume, and {NO_VOLUMES}")
        return images

    def notes(self) -> list[str]:
        """Returns a note for each --exclude pattern, on what it has matched so far."""
        return [
            f"Left out by --exclude={pattern}: {some_of(sorted(map(self.name, paths)), 3)}"
            if paths
            else f"Without effect, as nothing matches it: --exclude={pattern}"
            for pattern, paths in self._excluded.items()
        ]

    def is_excluded(self, path: Path) -> bool:
        """Returns whether a pattern matches the end of the path, and records it for `notes`."""
        matched = False
        for pattern, paths in self._excluded.items():
            suffix = nfc(pattern).removeprefix("./").strip("/")
            name = f"/{nfc(self.name(path))}"
            if name.endswith(f"/{suffix}") or fnmatch.fnmatchcase(name, f"*/{suffix}"):
                paths.add(path)
                matched = True
        return matched


def paths_by(keys: dict[Path, Key]) -> dict[Key, list[Path]]:
    """Returns the paths that have each key, in their order. Any other key gives an empty list."""
    paths = collections.defaultdict(list)
    for path, key in keys.items():
        paths[key].append(path)
    return paths


def nfc(name: str) -> str:
    """Normalises a name's Unicode, because macOS encodes accents differently from Linux."""
    return unicodedata.normalize("NFC", name)


def is_image(path: Path) -> bool:
    return is_picture(path) or is_dicom(path)


def is_picture(path: Path) -> bool:
    """Returns whether it is an image other than DICOM. Callers prefer these to DICOM originals."""
    return path.suffix.lower() in _SUFFIXES


def _visible(folder: Path) -> list[Path]:
    return [p for p in folder.iterdir() if p.name[0] != "." and p.name.lower() not in _SYSTEM_FILES]


def _is_output(path: Path, depth: int = 3) -> bool:
    """Returns whether it is a run, a sweep or a study, or a folder that holds only those."""
    if not depth or not path.is_dir():
        return False
    if any(_has_key(path / name, "format_version") for name in ("config.json", "sweep.json")):
        return True
    has_output = path.name == "runs"
    for entry in _visible(path):
        is_plot = entry.suffix == ".png" and _has_key(entry.with_suffix(".json"), "workloads")
        if is_plot or _is_output(entry, depth - 1):
            has_output = True
        elif is_image(entry) or (entry.is_dir() and _visible(entry)):
            return False
    return has_output


def _has_key(path: Path, key: str) -> bool:
    """Returns whether the path is a JSON file with an object that has this key."""
    with contextlib.suppress(ValueError, TypeError):
        return path.is_file() and key in json.loads(path.read_bytes())
    return False
