"""Reads the examples of a `Source` into memory, at one shape or at their own sizes."""

import math
from typing import Any, NamedTuple

import numpy as np

from caps_jax.data import colour
from caps_jax.data.dataset import Dataset, PackedMask, Split, fingerprints, hashes_of
from caps_jax.data.decoding import mask_values
from caps_jax.data.decoding.images import Decoding, conform
from caps_jax.data.sources.arrays import reading_errors
from caps_jax.data.sources.labels import without_unused
from caps_jax.data.sources.source import Source, check_memory
from caps_jax.data.tiles import Ragged
from caps_jax.support.console import format_shape, progress_bar


def read_all(
    name: str, source: Source, shape: tuple[int, ...], decoding: Decoding, may_be_grey: bool
) -> Dataset:
    """Reads the source's own splits. If `may_be_grey`, images without colour get one channel."""
    check_fits(source, shape, decoding)
    notes = list(source.notes)
    names = {split: part.names for split, part in source.parts.items()}
    read = {"train": _read(source, "train", decoding, shape, may_be_grey)}
    train = read["train"].examples
    if may_be_grey and train.images.shape[3:] == (3,):
        is_grey, colour_notes = colour.has_stray_colour(train, names["train"])
        notes += colour_notes
        if is_grey:
            train = train._replace(images=_conformed(train.images, (*shape[:2], 1)))
    for split in source.parts:
        read[split] = read.get(split) or _read(source, split, decoding, train.images.shape[1:])
    data = {split: x.examples for split, x in read.items()} | {"train": train}
    classes = without_unused(source.class_names, {split: x.labels for split, x in data.items()})
    data = {split: Split(x.images, classes.labels[split]) for split, x in data.items()}
    empty = data["train"].take(slice(0))
    is_resized = any(x.shape != shape[:2] for part in read.values() for x in part.masks)
    return Dataset(
        name,
        classes.names,
        data["train"],
        data.get("validation", empty),
        data.get("test", empty),
        names=names,
        groups={split: x.groups for split, x in source.parts.items() if x.groups is not None},
        origins={split: x.origins for split, x in read.items()},
        own_masks={split: x.masks for split, x in read.items() if is_resized},
        notes=(*notes, *classes.notes),
        label_values={k: x for k, x in source.label_values.items() if k in classes.names},
        decoding=decoding,
        root=source.root,
    )


def check_fits(source: Source, shape: tuple[int, ...], decoding: Decoding) -> None:
    count = sum(len(part.names) for part in source.parts.values())
    pixels, size = count * math.prod(shape[:-1]), f"to {format_shape(shape)}"
    if decoding.kind.is_tiled:
        pixels, size = source.pixels or count * math.prod(source.shape[:2]), "at their own size"
    needed = pixels * (shape[-1] * decoding.kind.dtype.itemsize + decoding.kind.is_tiled)
    cure = "give a lower --image_size, or use fewer or smaller images"
    check_memory(needed + source.working_bytes, f"reading {count:,} images {size}", cure)


class _Read(NamedTuple):
    """A split, with its `origins` and any `own_masks` as in `Dataset`."""

    examples: Split
    origins: np.ndarray
    masks: np.ndarray


def _read(
    source: Source,
    split: str,
    decoding: Decoding,
    shape: tuple[int, ...],
    may_be_grey: bool = False,
) -> _Read:
    """Reads one split. If `may_be_grey`, it keeps one channel until a coloured image turns up."""
    part, grey = source.parts[split], may_be_grey and shape[2:] == (3,)
    dtype = decoding.kind.dtype
    stored = (*shape[:-1], 1) if grey else shape
    size = None if decoding.kind.is_tiled else (shape[0], shape[1])
    images: Any = [] if decoding.kind.is_tiled else np.zeros((len(part.names), *stored), dtype)
    labels, origins, masks, done = [], [], list[PackedMask](), 0
    with progress_bar(len(part.names), desc="Reading images", delay=3, leave=False) as bar:
        for pixels, chunk_labels in part.read(decoding, size):
            if root := source.root:
                names = part.names[done : done + len(pixels)]
                origins.append(hashes_of((root / name).read_bytes() for name in names))
            else:
                origins.append(fingerprints(pixels))
            if grey and (pixels != pixels[..., :1]).any():
                images, grey, stored = _with_colour(images, done), False, shape
            pixels = pixels[..., :1] if grey else pixels
            if decoding.kind.is_tiled:
                images += [*_conformed(pixels, (*pixels.shape[1:3], stored[2]))]
            else:
                images[done : done + len(pixels)] = _conformed(pixels, stored)
            if chunk_labels.ndim == 3 and not decoding.kind.is_tiled:
                masks += map(PackedMask, chunk_labels)
                chunk_labels = np.array([mask_values.resized(x, shape) for x in chunk_labels])
            labels.append(chunk_labels)
            done += len(pixels)
            bar.update(len(pixels))
    if decoding.kind.is_tiled:
        own_masks = Ragged([x for chunk in labels for x in chunk], shape[:2], np.uint8)
        examples = Split(Ragged(images, stored, dtype), own_masks)
    else:
        examples = Split(images, np.concatenate(labels))
    raw = None if dtype == np.uint8 else part.origins
    return _Read(examples, raw() if raw else np.concatenate(origins), np.array(masks, object))


def _with_colour(grey: Any, filled: int) -> Any:
    """Gives the grey images so far three channels."""
    if isinstance(grey, list):
        return [x.repeat(3, 2) for x in grey]
    in_colour = np.zeros((*grey.shape[:3], 3), grey.dtype)
    in_colour[:filled] = grey[:filled]
    return in_colour


def _conformed(images: Any, shape: tuple[int, ...]) -> Any:
    """Gives each image or series the shape. `Ragged` images take only its channels."""
    if images.shape[1:] == shape:
        return images
    with reading_errors("an example"):
        if isinstance(images, Ragged):
            return Ragged(
                [conform(x, (*x.shape[:2], shape[2])) for x in images], shape, images.dtype
            )
        return np.fromiter((conform(x, shape) for x in images), (images.dtype, shape), len(images))
