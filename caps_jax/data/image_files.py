"""Labelled image files, wherever their list came from."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
from PIL import Image

from caps_jax.data import oddities, source
from caps_jax.data.dataset import Split
from caps_jax.data.files import Tree
from caps_jax.data.source import Part, Source
from caps_jax.models import images
from caps_jax.models.pixels import PixelRange
from caps_jax.support.errors import RunError, some_of

Found = TypeVar("Found")

_CHUNK, _MOST_MEASURED = 256, 512


class Listed(NamedTuple):
    """One split's files, with their labels and any groups."""

    files: list[Path]
    labels: np.ndarray
    groups: np.ndarray | None = None


class _Header(NamedTuple):
    deep: bool
    pages: bool


def source_of(
    tree: Tree,
    class_names: Sequence[str],
    splits: dict[str, Listed],
    edition: int,
    notes: list[str],
) -> Source:
    parts = {}
    for split, (files, labels, groups) in splits.items():
        source.check_count(len(files))
        read = functools.partial(_read, files, labels, edition)
        parts[split] = Part(np.array([*map(tree.name, files)], object), read, groups)
    every = [*itertools.chain.from_iterable(x.files for x in splits.values())]
    train = splits["train"].files
    headers = {x: header for x in every if isinstance(header := look(_header, x), _Header)}
    deep = [path for path in train if path in headers and headers[path].deep]
    paged = [tree.name(path) for path, header in headers.items() if header.pages]
    notes = [*notes, *oddities.masks([*map(tree.name, every)])]
    notes += [f"Only the first page or frame is read of {some_of(paged)}"] * bool(paged)
    return Source(
        tuple(class_names),
        parts,
        _typical_shape(train, edition),
        (*notes, *tree.notes()),
        functools.partial(_stored, [deep[n] for n in source.sample(len(deep), _MOST_MEASURED)]),
        images.DEEP_WHITE,
        tree.root,
    )


def look(
    at: Callable[[Image.Image], Found], path: Path, mapped: bool = False
) -> Found | ValueError:
    """An unreadable file gives its error, and is named when all are read."""
    try:
        with images.opened(path, mapped) as image:
            return at(image)
    except RunError:
        raise
    except ValueError as error:
        return error


def _header(image: Image.Image) -> _Header:
    """A camera's second picture in a JPEG is a preview."""
    pages = image.format != "MPO" and getattr(image, "is_animated", False)
    return _Header(images.is_deep(image), pages)


def _typical_shape(files: Sequence[Path], edition: int) -> tuple[int, ...]:
    found = (look(images.upright_size, files[n], edition == 1) for n in source.sample(len(files)))
    return source.typical_shape([(*x, 3) for x in found if isinstance(x, tuple)] or [(1, 1, 3)])


def _stored(files: Sequence[Path]) -> Iterator[np.ndarray]:
    decoded = (look(images.decode, path) for path in files)
    return (pixels[None] for pixels in decoded if isinstance(pixels, np.ndarray))


def _read(
    files: Sequence[Path],
    labels: np.ndarray,
    edition: int,
    pixel_range: PixelRange | None,
    size: tuple[int, int],
) -> Iterator[Split]:
    """Yields the resized images. It fails only at the end, and names all unreadable files."""

    def resized(image: Image.Image) -> np.ndarray:
        decoded = images.decode(image, max(size) if edition > 1 else None)
        return images.conform(images.to_rgb(decoded, pixel_range), (*size, 3))

    errors: list[str] = []
    with ThreadPoolExecutor(max_workers=4) as pool:
        for start in range(0, len(files), _CHUNK):
            chunk = slice(start, start + _CHUNK)
            found = list(pool.map(lambda x: look(resized, x, edition == 1), files[chunk]))
            errors += [str(x) for x in found if isinstance(x, ValueError)]
            if not errors:
                yield Split(np.array(found), labels[chunk])
    if errors:
        named = some_of(errors, 20, "; ")
        raise RunError(f"repair, remove or --exclude {len(errors)} of the files: {named}")
