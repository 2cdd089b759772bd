"""A folder of class folders, with or without train, val and test above them."""

import functools
import itertools
import unicodedata
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from caps_jax.models import images
from experiments.data import source
from experiments.data.dataset import Split
from experiments.data.files import find_images, is_image, visible
from experiments.data.source import Part, Source
from experiments.errors import RunError, some_of

_CHUNK = 256


def read_folders(root: Path) -> Source:
    folders = _split_folders(root)
    classes = {split: _class_folders(folder) for split, folder in folders.items()}
    names = tuple(sorted(classes["train"]))
    parts, files = {}, {}
    skipped = [path for folder in {root, *folders.values()} for path in _loose_files(folder)]
    for split, by_name in classes.items():
        if unknown := sorted(by_name.keys() - names):
            raise RunError(f"{folders[split]} has classes that training lacks: {some_of(unknown)}")
        found = [find_images(by_name[name], skipped) if name in by_name else [] for name in names]
        empty = [
            str(by_name[n]) for n, x in zip(names, found, strict=True) if n in by_name and not x
        ]
        if empty and (split == "train" or not any(found)):
            raise RunError(f"no images in the class folder {some_of(empty)}: fill or remove it")
        files[split] = [*itertools.chain.from_iterable(found)]
        labels = np.repeat(np.arange(len(names), dtype=np.int32), [len(x) for x in found])
        source.check_count(len(labels))
        relative = np.array([path.relative_to(root).as_posix() for path in files[split]], object)
        parts[split] = Part(relative, functools.partial(_read, files[split], labels))
    left_out = some_of(sorted(path.relative_to(root).as_posix() for path in skipped))
    notes = (f"Left out, as no image in a class folder: {left_out}",) if skipped else ()
    return Source(names, parts, _typical_shape(files["train"]), notes)


def _split_folders(root: Path) -> dict[str, Path]:
    """A folder named train that holds the images themselves is a class, as of vehicles."""
    folders = [path for path in visible(root) if path.is_dir()]
    splits = {source.split_named(path.name): path for path in folders}
    if "train" not in splits:
        return {"train": root}
    only_splits = None not in splits and len(splits) == len(folders)
    if not only_splits and any(map(is_image, _loose_files(splits["train"]))):
        return {"train": root}
    if not only_splits:
        raise RunError(
            f"{root} must hold either class folders, or one each of train, val and test; "
            f"it holds {some_of([path.name for path in folders], 8)}"
        )
    return {str(split): path for split, path in splits.items()}


def _class_folders(folder: Path) -> dict[str, Path]:
    """macOS spells accents in another way than Linux, and both mean one class."""
    paths = [path for path in visible(folder) if path.is_dir()]
    classes = {unicodedata.normalize("NFC", path.name): path for path in paths}
    if not classes:
        raise RunError(f"{folder} has no class folders: put each class's images in a folder there")
    if twins := [path.name for path in paths if path not in classes.values()]:
        raise RunError(f"{folder} has two folders named {some_of(twins)}: merge them")
    return classes


def _loose_files(folder: Path) -> list[Path]:
    return [path for path in visible(folder) if not path.is_dir()]


def _decode(path: Path, size: tuple[int, int] | None) -> np.ndarray | ValueError:
    try:
        pixels = images.read(path)
    except ValueError as error:
        return error
    return images.conform(pixels, (*size, 3)) if size else pixels


def _typical_shape(files: Sequence[Path]) -> tuple[int, ...]:
    decoded = (_decode(files[n], None) for n in source.sample(len(files)))
    shapes = [x.shape for x in decoded if isinstance(x, np.ndarray)]
    return source.typical_shape(shapes or [(1, 1, 3)])  # Reading will name the unreadable ones.


def _read(files: Sequence[Path], labels: np.ndarray, size: tuple[int, int]) -> Iterator[Split]:
    """It reads to the end before it fails, so that one run names all the unreadable files."""
    errors: list[str] = []
    with ThreadPoolExecutor(max_workers=4) as pool:
        for start in range(0, len(files), _CHUNK):
            chunk = slice(start, start + _CHUNK)
            decoded = list(pool.map(functools.partial(_decode, size=size), files[chunk]))
            errors += [str(x) for x in decoded if isinstance(x, ValueError)]
            if not errors:
                yield Split(np.array(decoded), labels[chunk])
    if errors:
        raise RunError(f"repair or remove {len(errors)} of the files: {some_of(errors, 20, '; ')}")
