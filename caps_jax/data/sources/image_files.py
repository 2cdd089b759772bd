"""Makes a `Source` from lists of labelled image files, which come from folders or a CSV file."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from caps_jax.data.dataset import Split, lone_group
from caps_jax.data.decoding import images
from caps_jax.data.decoding.images import Decoding, Header
from caps_jax.data.decoding.pixels import MAX_CHANNELS, is_8_bit_picture
from caps_jax.data.settings import Reading
from caps_jax.data.sources import source
from caps_jax.data.sources.files import Tree
from caps_jax.data.sources.groups import joined, matches_in
from caps_jax.data.sources.source import Part, Source
from caps_jax.support.errors import RunError, some_of
from caps_jax.support.memory import host_bytes

T = TypeVar("T")

_CHUNK, _MOST_MEASURED = 256, 512
_DIM_FRACTION = 0.1
_MAX_THREADS, _PIXELS_AT_ONCE = 4, 2**26
_BYTES_PER_PIXEL = 24  # This bounds what decoding an image, or scoring its mask, takes.
_KEPT_FRACTION = 1 / 8  # of the memory, for images that are decoded to measure their range


class FileList(NamedTuple):
    """One split's files, with their labels, and any groups and further columns."""

    files: list[Path]
    labels: np.ndarray
    groups: np.ndarray | None = None
    columns: dict[str, np.ndarray] | None = None


def source_of(
    tree: Tree,
    class_names: Sequence[str],
    splits: dict[str, FileList],
    reading: Reading,
    notes: Sequence[str],
    doubts: Sequence[str],
) -> Source:
    """Reads the files' headers. The patients of DICOM files become groups, or join them."""
    for x in splits.values():
        source.check_count(len(x.files))
    if reading.group_pattern:
        splits = _grouped_by(reading.group_pattern, tree, splits)
    files = ImageFiles([path for x in splits.values() for path in x.files])
    groups = _groups(tree, splits, files.headers)
    deep = {k: [path for path in x.files if files.headers[path].is_deep] for k, x in splits.items()}
    parts = {
        split: Part(
            names=np.array([*map(tree.name, x.files)], object),
            read=functools.partial(files.read, x.files, x.labels),
            raw=functools.partial(
                files.raw, deep[split], _MOST_MEASURED if split == "train" else 64
            ),
            labels=x.labels,
            columns=x.columns or {},
            groups=groups.get(split),
        )
        for split, x in splits.items()
    }
    train = splits["train"].files
    sizes = [files.headers[train[n]].size for n in source.sample(len(train))]
    bands = _common_bands(tree, files.headers)
    if any(any(x.ids) for x in files.headers.values()):
        notes = [*notes, "DICOM files of one patient stay in one split, unless --nogroups is given"]
    return Source(
        class_names=tuple(class_names),
        parts=parts,
        shape=(*source.typical_shape(sizes), bands),
        notes=(*notes, *tree.notes()),
        has_masks=reading.masks,
        white=images.MAX_16_BIT,
        root=tree.root,
        doubts=(*doubts, *_doubts_about_headers(tree, files.headers)),
        working_bytes=files.threads * files.largest * _BYTES_PER_PIXEL * math.ceil(bands / 3),
        may_keep_depth=len(deep["train"]) >= _DIM_FRACTION * len(train),
        pixels=sum(math.prod(x.size) for x in files.headers.values()),
    )


def _grouped_by(pattern: str, tree: Tree, splits: dict[str, FileList]) -> dict[str, FileList]:
    paths = {split: [*map(tree.name, x.files)] for split, x in splits.items()}
    found = {split: matches_in(x, pattern) for split, x in paths.items()}
    if not any(found["train"]):
        raise RunError(f"--group_pattern matches no path, such as {paths['train'][0]}")
    groups = {
        k: [x or lone_group(y) for x, y in zip(found[k], paths[k], strict=True)] for k in paths
    }
    return {
        split: x._replace(groups=np.array(groups[split], object)) for split, x in splits.items()
    }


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
    if (count := max(examples, default=3)) > MAX_CHANNELS:
        raise RunError(f"the files have {count} bands, and {MAX_CHANNELS} are the limit")
    return count


def attempt(function: Callable[[Path], T], path: Path) -> T | ValueError:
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

    def __init__(self, files: Sequence[Path]) -> None:
        results = {path: attempt(images.read_header, path) for path in files}
        _refuse_unreadable([str(x) for x in results.values() if isinstance(x, ValueError)])
        self.headers = {path: x for path, x in results.items() if isinstance(x, Header)}
        self.largest = max((math.prod(x.size) for x in self.headers.values()), default=1)
        self.threads = max(1, min(_MAX_THREADS, _PIXELS_AT_ONCE // self.largest))
        self._decoded: dict[Path, np.ndarray] = {}
        self._room = _KEPT_FRACTION * host_bytes()

    def raw(self, files: Sequence[Path], limit: int, decoding: Decoding) -> Iterator[np.ndarray]:
        """Yields the raw values of at most `limit` of the files, and keeps them for `read`."""
        for path in (files[n] for n in source.sample(len(files), limit)):
            if isinstance(pixels := attempt(decoding.raw, path), np.ndarray):
                self._room -= pixels.nbytes
                if self._room > 0:
                    self._decoded[path] = pixels
                if not is_8_bit_picture(pixels.dtype, pixels.shape[2]):
                    yield pixels[None]

    def read(
        self,
        files: Sequence[Path],
        labels: np.ndarray,
        decoding: Decoding,
        size: tuple[int, int] | None,
    ) -> Iterator[Split]:
        """Yields the images at any `size`. At the end it fails for all unreadable files."""

        def resized(path: Path) -> np.ndarray:
            raw = self._decoded.pop(path, None)
            raw = decoding.raw(path, size and max(size)) if raw is None else raw
            with images.naming_errors(path):
                pixels = decoding.scaled(raw)
                return images.conform(pixels, (*size, pixels.shape[2])) if size else pixels

        errors: list[str] = []
        with ThreadPoolExecutor(self.threads) as pool:
            step = _CHUNK if size else self.threads
            for start in range(0, len(files), step):
                chunk = slice(start, start + step)
                results: list[Any] = list(
                    pool.map(functools.partial(attempt, resized), files[chunk])
                )
                errors += [str(x) for x in results if isinstance(x, ValueError)]
                if not errors:
                    yield from (
                        Split(x[None], y) for x, y in zip(results, labels[chunk, None], strict=True)
                    )
        _refuse_unreadable(errors)


def _refuse_unreadable(errors: list[str]) -> None:
    if errors:
        named = some_of(errors, 20, "; ")
        raise RunError(f"repair, remove or --exclude {len(errors)} of the files: {named}")


def _groups(
    tree: Tree, splits: dict[str, FileList], headers: dict[Path, Header]
) -> dict[str, np.ndarray]:
    """Returns each split's groups: the given ones, joined by DICOM's patients or else its studies.

    A tag that is the same in all files has been anonymised. It counts only if nothing else does.
    """
    given = {split: x.groups for split, x in splits.items() if x.groups is not None}
    files = [path for x in splits.values() for path in x.files]
    patients, studies = zip(*(headers[x].ids for x in files), strict=True)
    tags = next((x for x in (patients, studies) if len({*x}) > 1), () if given else patients)
    if not any(tags):
        return given
    lone = [lone_group(tree.name(path)) for path in files]
    tagged = [x or y for x, y in zip(tags, lone, strict=True)]
    merged = joined(tagged, [*np.concatenate([*given.values()])] if given else lone)
    ends = np.cumsum([len(x.files) for x in splits.values()])
    return dict(zip(splits, np.split(merged, ends[:-1]), strict=True))


def _doubts_about_headers(tree: Tree, headers: dict[Path, Header]) -> list[str]:
    """Finds files in several units, or that are more than pictures. A few dark photos are not."""
    by_unit = {x.units: tree.name(path) for path, x in headers.items() if x.units}
    if len(by_unit) > 1:
        each = " and ".join(f"{name} is in {units}" for units, name in by_unit.items())
        return [f"the files have different Units, as {each}: convert them, or --exclude one kind"]
    losses = {path: x.loss for path, x in headers.items() if x.loss}
    if sum(x == images.DIM for x in losses.values()) < _DIM_FRACTION * len(headers):
        losses = {path: x for path, x in losses.items() if x != images.DIM}
    others = f". So do {len(losses) - 1:,} more files" if len(losses) > 1 else ""
    first = [*losses.items()][:1]
    return [f"{tree.name(k)} {x}, or leave it out with --exclude{others}" for k, x in first]
