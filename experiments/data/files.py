"""Finds the images among a user's files."""

import unicodedata
from pathlib import Path

from experiments.data.source import check_count

# Pillow cannot read the last two, but they are photos, so they are named and not passed over.
_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif"),
    *(".ppm", ".pgm", ".avif", ".heic", ".heif"),
}
_LITTER = {"thumbs.db", "desktop.ini", "__macosx", "__pycache__", "@eadir"}


def visible(folder: Path) -> list[Path]:
    """A folder's entries in a fixed order, without what systems and editors leave in it."""
    paths = (p for p in folder.iterdir() if p.name[0] != "." and p.name.lower() not in _LITTER)
    return sorted(paths, key=lambda path: (unicodedata.normalize("NFC", path.name), path.name))


def is_image(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES


def find_images(folder: Path, skipped: list[Path], above: tuple[Path, ...] = ()) -> list[Path]:
    """The images at any depth, also behind links. Other files are added to `skipped`."""
    found: list[Path] = []
    if (here := folder.resolve()) in above:
        return found
    for path in visible(folder):
        if path.is_dir():
            found += find_images(path, skipped, (*above, here))
        else:
            (found if is_image(path) else skipped).append(path)
        check_count(len(found))
    return found
