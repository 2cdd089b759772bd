"""Reads the examples of a `Source` into memory, at one shape or at their own sizes."""

import math
from typing import Any

import numpy as np

from caps_jax.data import colour
from caps_jax.data.dataset import Dataset, PackedMask, Split
from caps_jax.data.decoding import mask_values
from caps_jax.data.decoding.images import Decoding, conform
from caps_jax.data.kind import Kind
from caps_jax.data.sources.arrays import reading_errors
from caps_jax.data.sources.labels import without_unused
from caps_jax.data.sources.source import Chunk, Part, Source, check_memory
from caps_jax.data.tiles import Ragged
from caps_jax.support.console import format_shape, progress_bar


def read_all(
    name: str, source: Source, shape: tuple[int, ...], decoding: Decoding, may_be_grey: bool
) -> Dataset:
    """Reads the source's own splits. If `may_be_grey`, images without colour get one channel."""
    check_fits(source, shape, decoding)
    clipped = {split: _clipped(x, decoding, source.white) for split, x in source.parts.items()}
    notes = list(source.notes)
    names = {split: part.names for split, part in source.parts.items()}
    own_masks = {}
    train, own_masks["train"] = _read(source.parts["train"], decoding, shape, may_be_grey)
    if may_be_grey and train.images.shape[3:] == (3,):
        examples = Split(train.images, train.labels)
        is_grey, colour_notes = colour.has_stray_colour(examples, names["train"])
        notes += colour_notes
        if is_grey:
            train = train._replace(images=_conformed(train.images, (*shape[:2], 1)))
    read = {"train": train}
    for split, part in source.parts.items():
        if split != "train":
            read[split], own_masks[split] = _read(part, decoding, train.images.shape[1:])
    classes = without_unused(source.class_names, {split: x.labels for split, x in read.items()})
    data = {split: Split(x.images, classes.labels[split]) for split, x in read.items()}
    empty = data["train"].take(slice(0))
    is_resized = any(x.shape != shape[:2] for masks in own_masks.values() for x in masks)
    return Dataset(
        name,
        classes.names,
        data["train"],
        data.get("validation", empty),
        data.get("test", empty),
        names=names,
        groups={split: x.groups for split, x in source.parts.items() if x.groups is not None},
        origins={split: x.origins for split, x in read.items()},
        own_masks=own_masks if is_resized else {},
        notes=(*notes, *classes.notes),
        label_values={k: x for k, x in source.label_values.items() if k in classes.names},
        clipped=clipped,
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


def _clipped(part: Part, decoding: Decoding, white: int) -> list[bool]:
    """Returns which of a part's raw images the pixel range, or the cut to 8 bits, would spoil."""
    if decoding.kind is Kind.SERIES or not (decoding.pixel_range or decoding.kind.dtype == "uint8"):
        return []
    return [x for chunk in part.raw(decoding) for x in decoding.clips(chunk, white)]


def _read(
    part: Part, decoding: Decoding, shape: tuple[int, ...], may_be_grey: bool = False
) -> tuple[Chunk, np.ndarray]:
    """Returns all of a split, and its `own_masks` as in `Dataset`.

    If `may_be_grey`, it keeps one channel until a coloured image turns up.
    """
    is_tiled, dtype = decoding.kind.is_tiled, decoding.kind.dtype
    grey = may_be_grey and shape[2:] == (3,)
    stored = (*shape[:-1], 1) if grey else shape
    size = None if is_tiled else (shape[0], shape[1])
    images: Any = [] if is_tiled else np.zeros((len(part.names), *stored), dtype)
    labels, origins, own_masks, done = [], [], list[PackedMask](), 0
    with progress_bar(len(part.names), desc="Reading images", delay=3, leave=False) as bar:
        for pixels, chunk_labels, chunk_origins in part.read(decoding, size):
            if grey and (pixels != pixels[..., :1]).any():
                images, grey, stored = _with_colour(images, done), False, shape
            pixels = pixels[..., :1] if grey else pixels
            if is_tiled:
                images += [*_conformed(pixels, (*pixels.shape[1:3], stored[2]))]
            else:
                images[done : done + len(pixels)] = _conformed(pixels, stored)
            if chunk_labels.ndim == 3 and not is_tiled:
                own_masks += map(PackedMask, chunk_labels)
                chunk_labels = np.array([mask_values.resized(x, shape) for x in chunk_labels])
            labels.append(chunk_labels)
            origins.append(chunk_origins)
            done += len(pixels)
            bar.update(len(pixels))
    if is_tiled:
        masks = Ragged([x for chunk in labels for x in chunk], shape[:2], np.uint8)
        whole = Chunk(Ragged(images, stored, dtype), masks, np.concatenate(origins))
    else:
        whole = Chunk(images, np.concatenate(labels), np.concatenate(origins))
    return whole, np.array(own_masks, object)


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
            conformed = [conform(x, (*x.shape[:2], shape[2])) for x in images]
            return Ragged(conformed, shape, images.dtype)
        return np.fromiter((conform(x, shape) for x in images), (images.dtype, shape), len(images))
