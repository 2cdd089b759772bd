"""Makes a `Source` from lists of labelled image files, which come from folders or a CSV file."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import numpy as np

from caps_jax.data.dataset import hashes_of
from caps_jax.data.decoding import images
from caps_jax.data.decoding.images import Decoding, Header
from caps_jax.data.decoding.pixels import MAX_CHANNELS, is_8_bit_picture
from caps_jax.data.settings import Reading
from caps_jax.data.sources import source
from caps_jax.data.sources.files import Listed, Tree, paths_by
from caps_jax.data.sources.groups import groups_of, with_patients
from caps_jax.data.sources.source import Chunk, Part, Source
from caps_jax.support.errors import RunError, some_of
from caps_jax.support.memory import host_bytes

T = TypeVar("T")

_CHUNK, _MOST_MEASURED, _MOST_CHECKED = 256, 512, 64
_DIM_FRACTION = 0.1
_MAX_THREADS, _PIXELS_AT_ONCE = 4, 2**26
_BYTES_PER_PIXEL = 24  # This bounds what decoding an image, or scoring its mask, takes.
_KEPT_FRACTION = 1 / 8  # of the memory, for images that are decoded to measure their range


def source_of(
    tree: Tree,
    class_names: Sequence[str],
    listed: dict[Path, Listed],
    reading: Reading,
    notes: Sequence[str],
    doubts: Sequence[str],
) -> Source:
    """Reads the files' headers, and finds their groups. Labels are indices or multi-hot tuples."""
    splits = paths_by({path: x.split for path, x in listed.items()})
    source.check_count(max(map(len, splits.values())))
    groups, group_notes = groups_of(tree, listed, reading)
    files = ImageFiles(itertools.chain(*splits.values()))
    groups = with_patients(tree, groups, files.headers)
    deep = {k: [path for path in x if files.headers[path].is_deep] for k, x in splits.items()}
    parts = {}
    for split, paths in splits.items():
        labels = np.array([listed[x].label for x in paths])
        labels = labels.astype(np.int32 if labels.ndim == 1 else np.uint8)
        measured = source.sample(deep[split], _MOST_MEASURED if split == "train" else _MOST_CHECKED)
        parts[split] = Part(
            names=np.array([*map(tree.name, paths)], object),
            read=functools.partial(files.read, paths, labels),
            raw=functools.partial(files.raw, measured),
            labels=labels,
            groups=np.array([groups[x] for x in paths], object) if groups else None,
        )
    sizes = [files.headers[x].size for x in source.sample(splits["train"])]
    bands = _common_bands(tree, files.headers)
    if any(any(x.ids) for x in files.headers.values()):
        group_notes += ["DICOM files of one patient stay in one split, unless --nogroups is given"]
    return Source(
        class_names=tuple(class_names),
        parts=parts,
        shape=(*source.typical_shape(sizes), bands),
        notes=[*notes, *group_notes, *tree.notes()],
        white=images.MAX_16_BIT,
        root=tree.root,
        doubts=[*doubts, *_doubts_about_headers(tree, files.headers)],
        working_bytes=files.threads * files.largest * _BYTES_PER_PIXEL * math.ceil(bands / 3),
        may_keep_depth=len(deep["train"]) >= _DIM_FRACTION * len(splits["train"]),
        pixels=sum(math.prod(x.size) for x in files.headers.values()),
    )


def _common_bands(tree: Tree, headers: dict[Path, Header]) -> int:
    """Returns the number of bands, which all files must share."""
    examples = {x.bands: path for path, x in reversed(headers.items())}
    if len(examples) > 1:
        each = [
            f"{tree.name(x)} {'is a picture' if n == 3 else f'has {n} bands'}"
            for n, x in examples.items()
        ]
        raise RunError(
            f"all files must have the same bands, but {' and '.join(each)}: --exclude one kind"
        )
    if (count := max(examples)) > MAX_CHANNELS:
        raise RunError(f"the files have {count} bands, and {MAX_CHANNELS} are the limit")
    return count


def read_each(function: Callable[[Path], T], files: Iterable[Path], what: str) -> dict[Path, T]:
    """Returns `function` of each file, or refuses all for which it raises ValueError."""
    results = {path: _attempt(function, path) for path in files}
    _refuse([x for x in results.values() if isinstance(x, ValueError)], what)
    return {path: x for path, x in results.items() if not isinstance(x, ValueError)}


def _attempt(function: Callable[[Path], T], path: Path) -> T | ValueError:
    """Returns `function` of a file, or the error, so that all bad files can be listed."""
    try:
        return function(path)
    except RunError:
        raise
    except ValueError as error:
        return error


class ImageFiles:
    """Decodes files in threads, and each of them only once if the memory allows.

    Attributes:
        headers: Each file's header.
        largest, threads: The pixels of the largest image, and how many are decoded at once.
    """

    def __init__(self, files: Iterable[Path]) -> None:
        self.headers = read_each(images.read_header, files, "files")
        self.largest = max(math.prod(x.size) for x in self.headers.values())
        self.threads = max(1, min(_MAX_THREADS, _PIXELS_AT_ONCE // self.largest))
        self._decoded: dict[Path, np.ndarray] = {}
        self._room = _KEPT_FRACTION * host_bytes()

    def raw(self, files: Sequence[Path], decoding: Decoding) -> Iterator[np.ndarray]:
        """Yields the raw values of the files, and keeps them for `read`."""
        for path in files:
            pixels = self._decoded[path] if path in self._decoded else _attempt(decoding.raw, path)
            if isinstance(pixels, ValueError):  # `read` reports it.
                continue
            if path not in self._decoded and pixels.nbytes < self._room:
                self._decoded[path] = pixels
                self._room -= pixels.nbytes
            if not is_8_bit_picture(pixels.dtype, pixels.shape[2]):
                yield pixels[None]

    def read(
        self,
        files: Sequence[Path],
        labels: np.ndarray,
        decoding: Decoding,
        size: tuple[int, int] | None,
    ) -> Iterator[Chunk]:
        """Yields the images at any `size`. At the end it fails for all unreadable files."""

        def resized(path: Path) -> np.ndarray:
            raw = self._decoded.pop(path, None)
            raw = decoding.raw(path, size and max(size)) if raw is None else raw
            with images.naming_errors(path):
                pixels = decoding.scaled(raw)
                return images.conform(pixels, (*size, pixels.shape[2])) if size else pixels

        errors, step = [], _CHUNK if size else self.threads
        with ThreadPoolExecutor(self.threads) as pool:
            for start in range(0, len(files), step):
                paths = files[start : start + step]
                results = list(pool.map(functools.partial(_attempt, resized), paths))
                for row, result in enumerate(results, start):
                    if isinstance(result, ValueError):
                        errors.append(result)
                    elif not errors:
                        origins = hashes_of([files[row].read_bytes()])
                        yield Chunk(result[None], labels[row, None], origins)
        _refuse(errors, "files")


def _refuse(errors: list[ValueError], what: str) -> None:
    if errors:
        named = some_of([*map(str, errors)], 20, "; ")
        raise RunError(f"repair, remove or --exclude {len(errors):,} of the {what}: {named}")


def _doubts_about_headers(tree: Tree, headers: dict[Path, Header]) -> list[str]:
    """Finds files in several units, or that are more than pictures. A few dark photos are not."""
    by_unit = {x.units: tree.name(path) for path, x in headers.items() if x.units}
    if len(by_unit) > 1:
        each = " and ".join(f"{name} is in {units}" for units, name in by_unit.items())
        return [f"the files have different Units, as {each}: convert them, or --exclude one kind"]
    losses = {path: x.loss for path, x in headers.items() if x.loss}
    if sum(x == images.DIM for x in losses.values()) < _DIM_FRACTION * len(headers):
        losses = {path: x for path, x in losses.items() if x != images.DIM}
    if not losses:
        return []
    path, loss = next(iter(losses.items()))
    others = f". So do {len(losses) - 1:,} more files" if len(losses) > 1 else ""
    return [f"{tree.name(path)} {loss}, or leave it out with --exclude{others}"]
