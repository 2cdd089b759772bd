"""Makes a `Source` from lists of labelled image files, which come from folders or a CSV file."""

import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
from PIL import Image

from caps_jax.data import diagnostics, images, source
from caps_jax.data.dataset import Split
from caps_jax.data.files import Tree
from caps_jax.data.pixels import PixelRange
from caps_jax.data.source import Part, Source
from caps_jax.support.errors import RunError, some_of

T = TypeVar("T")

_CHUNK, _MAX_MEASURED = 256, 512


class FileList(NamedTuple):
    """One split's files, with their labels and any groups."""

    files: list[Path]
    labels: np.ndarray
    groups: np.ndarray | None = None


class _Header(NamedTuple):
    is_over_8_bits: bool
    has_pages: bool


def source_of(
    tree: Tree,
    class_names: Sequence[str],
    splits: dict[str, FileList],
    jpeg_draft: bool,
    notes: list[str],
) -> Source:
    parts = {}
    for split, (files, labels, groups) in splits.items():
        source.check_count(len(files))
        read = functools.partial(_read, files, labels, jpeg_draft)
        parts[split] = Part(np.array([*map(tree.name, files)], object), read, groups)
    all_files, train = [path for x in splits.values() for path in x.files], splits["train"].files
    results = {path: try_read(_header, path) for path in all_files}
    headers = {path: x for path, x in results.items() if isinstance(x, _Header)}
    raw = [path for path in train if path in headers and headers[path].is_over_8_bits]
    measured = [raw[n] for n in source.sample(len(raw), _MAX_MEASURED)]
    notes = [*notes, *diagnostics.note_possible_masks([*map(tree.name, all_files)])]
    if paged := [tree.name(path) for path, header in headers.items() if header.has_pages]:
        notes.append(f"Only the first page or frame is read of {some_of(paged)}")
    return Source(
        tuple(class_names),
        parts,
        _typical_shape(train),
        (*notes, *tree.notes()),
        functools.partial(_raw_images, measured),
        images.MAX_16_BIT,
        tree.root,
    )


def try_read(function: Callable[[Image.Image], T], path: Path) -> T | ValueError:
    """Returns `function` of an image file, or the error, so that all bad files can be listed."""
    try:
        with images.opened(path) as image:
            return function(image)
    except RunError:
        raise
    except ValueError as error:
        return error


def _header(image: Image.Image) -> _Header:
    # The second picture in a camera's JPEG, which Pillow calls MPO, is only a preview.
    has_pages = image.format != "MPO" and getattr(image, "is_animated", False)
    return _Header(images.is_over_8_bits(image), has_pages)


def _typical_shape(files: Sequence[Path]) -> tuple[int, ...]:
    sizes = (try_read(images.upright_size, files[n]) for n in source.sample(len(files)))
    return source.typical_shape([(*x, 3) for x in sizes if isinstance(x, tuple)] or [(1, 1, 3)])


def _raw_images(files: Sequence[Path]) -> Iterator[np.ndarray]:
    decoded = (try_read(images.decode, path) for path in files)
    return (pixels[None] for pixels in decoded if isinstance(pixels, np.ndarray))


def _read(
    files: Sequence[Path],
    labels: np.ndarray,
    jpeg_draft: bool,
    pixel_range: PixelRange | None,
    size: tuple[int, int],
) -> Iterator[Split]:
    """Yields the resized images. It fails only at the end, and names all unreadable files."""

    def resized(image: Image.Image) -> np.ndarray:
        decoded = images.decode(image, max(size) if jpeg_draft else None)
        return images.conform(images.to_rgb(decoded, pixel_range), (*size, 3))

    errors: list[str] = []
    with ThreadPoolExecutor(max_workers=4) as pool:
        for start in range(0, len(files), _CHUNK):
            chunk = slice(start, start + _CHUNK)
            results = list(pool.map(functools.partial(try_read, resized), files[chunk]))
            errors += [str(x) for x in results if isinstance(x, ValueError)]
            if not errors:
                yield Split(np.array(results), labels[chunk])
    if errors:
        named = some_of(errors, 20, "; ")
        raise RunError(f"repair, remove or --exclude {len(errors)} of the files: {named}")
