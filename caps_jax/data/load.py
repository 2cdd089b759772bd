"""Loads the data that --dataset names: it picks a reader, resizes the images and splits them."""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from caps_jax.data import diagnostics, mask_values, splits, tfds
from caps_jax.data.arrays import InMemory, reading_errors, source_of_arrays
from caps_jax.data.csv_files import read_listing
from caps_jax.data.dataset import Dataset, Split
from caps_jax.data.files import Tree
from caps_jax.data.folders import read_folders
from caps_jax.data.idx import idx_files, read_idx
from caps_jax.data.images import conform
from caps_jax.data.labels import check_class_count, without_unused
from caps_jax.data.mask_files import read_mask_folders, read_mask_listing
from caps_jax.data.npz import read_npz
from caps_jax.data.pixels import PixelRange, choose_range, parse_range
from caps_jax.data.source import Part, Reading, Source
from caps_jax.data.split_record import SplitRecord
from caps_jax.support.console import progress_bar
from caps_jax.support.errors import RunError, some_of
from caps_jax.support.memory import host_bytes, in_words
from caps_jax.support.settings import names_of

DEFAULT_SIDE, MASK_SIDE, MAX_SIDE = 64, 256, 512

_MNIST = Path(__file__).parent / "mnist_files"
_DEFAULT = Reading()
_CSV_SETTINGS = [x for x in names_of(Reading) if x.endswith(("_column", "_separator"))]
_LABEL_SETTINGS = ["label_column", "label_separator"]
_MASK_SETTINGS = ["mask_column", "mask_threshold", "ignore_value"]


def load(
    dataset: str,
    *,
    image_size: int | None = None,
    multiple: int = 1,
    validation_size: int | None = None,
    image_shape: Sequence[int] | None = None,
    reading: Reading = _DEFAULT,
    earlier: SplitRecord | None = None,
) -> Dataset:
    """Reads, resizes and splits a source.

    Each side is rounded to a `multiple`, unless `image_shape` gives the shape. Images keep the
    splits that they had in the `earlier` run.
    """
    source = _open(dataset, reading)
    side = image_size or min(max(source.shape[:2]), MASK_SIDE if reading.masks else DEFAULT_SIDE)
    shape = tuple(image_shape or _scaled(source.shape, side, multiple))
    _check_source(source, shape)
    if reading.masks and len(source.class_names) < 2:
        value = some_of(source.class_names) or "to ignore"
        raise RunError(f"the masks have only the value {value}, so there is nothing to learn")
    check_class_count(len(source.class_names))
    counts = splits.counts_to_hold_out(source, validation_size, reading)
    notes = []
    if leak := splits.shared_groups(source):
        if not Path(dataset).expanduser().is_dir():
            raise RunError(f"{leak}: mend or drop the splits, or give --nogroups")
        notes.append(f"{leak}, which may flatter")  # Folders may share a name by chance.
    requested = parse_range(reading.pixel_range)
    inherited = earlier.pixel_range if earlier else None
    pixel_range, range_notes = choose_range(source.raw_images(), source.white, requested, inherited)
    source = dataclasses.replace(source, notes=(*source.notes, *notes, *range_notes))
    data = _read_all(source, shape, pixel_range, may_be_grey=image_shape is None)
    data = dataclasses.replace(data, name=name_of_source(dataset), jpeg_draft=reading.jpeg_draft)
    result = splits.make_splits(data, counts, validation_size is not None, earlier, reading)
    check_class_count(len(result.class_names))
    if empty := np.array(result.class_names)[result.class_counts == 0].tolist():
        raise RunError(f"there is no training image of the class {some_of(empty)}")
    notes = diagnostics.note_training_copies(result)
    return dataclasses.replace(result, notes=(*result.notes, *notes))


def load_whole(
    dataset: str,
    size: int | Sequence[int],
    reading: Reading = _DEFAULT,
    pixel_range: PixelRange | None = None,
) -> Dataset:
    """Returns a source's own splits, with nothing held out. The splits that it lacks are empty.

    `size` is the longer side of the images, or their shape. No pixel range is measured.
    """
    source = _open(dataset, reading)
    shape = _scaled(source.shape, size) if isinstance(size, int) else tuple(size)
    _check_source(source, shape)
    data = _read_all(source, shape, pixel_range, may_be_grey=False)
    data = splits.pooled(data) if reading.folds else data
    return dataclasses.replace(data, name=name_of_source(dataset), jpeg_draft=reading.jpeg_draft)


def load_like(dataset: str, record: SplitRecord, reading: Reading) -> Dataset:
    """Returns a source's own splits, preprocessed as a saved run's images were."""
    reading = dataclasses.replace(reading, jpeg_draft=record.jpeg_draft)
    pixel_range = parse_range(reading.pixel_range) or record.pixel_range
    return load_whole(dataset, record.image_shape, reading, pixel_range)


def address(dataset: str) -> str | None:
    """Returns a value of --dataset that works from any folder, or None for arrays in memory."""
    if isinstance(dataset, InMemory):
        return None
    return dataset if is_named(dataset) else str(Path(dataset).expanduser().resolve())


def is_named(dataset: str) -> bool:
    """Returns whether the data set is given by name, and not by a path."""
    return dataset == "mnist" or dataset.startswith("tfds:")


def name_of_source(dataset: str) -> str:
    if is_named(dataset) or isinstance(dataset, InMemory):
        return str(dataset)
    path = Path(dataset).expanduser()
    return path.resolve().name if path.is_dir() else path.stem


def _open(dataset: str, reading: Reading) -> Source:
    """Returns the source, with a note on any given settings that have no effect on its kind."""
    path = _MNIST if dataset == "mnist" else Path(dataset).expanduser()
    tree, unused = Tree(path, reading.exclude), ["layout", "label"]
    if isinstance(dataset, InMemory):
        source = source_of_arrays("the data", dataset.arrays, [], reading)
        unused = ["exclude", *unused]
    elif reading.masks and is_named(dataset):
        raise RunError(f"{dataset} has no masks: give a folder of images/ and masks/, or a .csv")
    elif reading.masks and path.is_dir():
        source = read_mask_folders(tree, reading)
    elif dataset.startswith("tfds:"):
        source, unused = tfds.read_tfds(dataset[5:], reading), ["exclude", "layout"]
    elif path.is_dir() and idx_files(tree):
        source = read_idx(tree, reading)
    elif path.is_dir():
        source, unused = read_folders(tree, reading), ["label"]
    elif path.is_file() and path.suffix.lower() == ".npz":
        source, unused = read_npz(path, reading), ["exclude", *unused]
    elif path.is_file() and path.suffix.lower() in (".csv", ".tsv"):
        source = read_mask_listing(path, reading) if reading.masks else read_listing(path, reading)
    else:
        problem = "is neither" if path.exists() else "does not exist"
        raise RunError(
            f"--dataset must be mnist, tfds:NAME, a folder, a .csv or an .npz, and {path} {problem}"
        )
    if path.is_dir() or not source.root:
        unused += _CSV_SETTINGS
    unused += [x for x in (_LABEL_SETTINGS if reading.masks else _MASK_SETTINGS) if x not in unused]
    if not reading.groups:
        parts = {k: dataclasses.replace(x, groups=None) for k, x in source.parts.items()}
        source = dataclasses.replace(source, parts=parts)
    flags = ", ".join(f"--{x}" for x in unused if getattr(reading, x) != getattr(_DEFAULT, x))
    notes = [f"Without effect on this kind of data: {flags}"] if flags else []
    return dataclasses.replace(source, notes=(*source.notes, *notes))


def _read_all(
    source: Source, shape: tuple[int, ...], pixel_range: PixelRange | None, may_be_grey: bool
) -> Dataset:
    """Reads the source's own splits. If `may_be_grey`, images without colour get one channel."""
    notes = list(source.notes)
    names = {split: part.names for split, part in source.parts.items()}
    train = _read(source.parts["train"], pixel_range, shape, may_be_grey)
    if may_be_grey and train.images.shape[3] == 3:
        is_grey, colour_notes = diagnostics.has_stray_colour(train, names["train"])
        notes += colour_notes
        if is_grey:
            train = train._replace(images=_conformed(train.images, (*shape[:2], 1)))
    data = {
        split: train if split == "train" else _read(part, pixel_range, train.images.shape[1:])
        for split, part in source.parts.items()
    }
    classes = without_unused(source.class_names, {split: x.labels for split, x in data.items()})
    data = {split: Split(x.images, classes.labels[split]) for split, x in data.items()}
    notes += [*classes.notes, *diagnostics.note_similar_classes(classes.names)]
    notes += diagnostics.note_dark_images(train.images)
    empty = data["train"].take(slice(0))
    fields: dict[str, Any] = {"validation": empty, "test": empty} | data
    fields |= {"names": names, "pixel_range": pixel_range, "root": source.root}
    groups = {split: x.groups for split, x in source.parts.items() if x.groups is not None}
    return Dataset("", classes.names, notes=tuple(notes), groups=groups, **fields)


def _scaled(shape: tuple[int, ...], longer_side: int, multiple: int = 1) -> tuple[int, ...]:
    scale = longer_side / max(shape[:2])
    return *(multiple * max(1, round(side * scale / multiple)) for side in shape[:2]), shape[2]


def _check_source(source: Source, shape: tuple[int, ...]) -> None:
    names = source.class_names
    if len(set(names)) < len(names):
        repeated = [name for name in names if names.count(name) > 1]
        raise RunError(f"classes share the name {some_of(repeated)}")
    count = sum(len(part.names) for part in source.parts.values())
    if (needed := count * math.prod(shape)) > host_bytes() / 2:
        raise RunError(
            f"{count:,} images of {shape} take {in_words(needed)}, and the limit is half of the "
            f"{in_words(host_bytes())} that this process may use: lower --image_size, or use "
            "fewer images"
        )


def _read(
    part: Part, pixel_range: PixelRange | None, shape: tuple[int, ...], may_be_grey: bool = False
) -> Split:
    """Reads one split. If `may_be_grey`, it keeps one channel until a coloured image turns up."""
    grey = may_be_grey and shape[2] == 3
    images = np.zeros((len(part.names), *shape[:2], 1 if grey else shape[2]), np.uint8)
    labels, done = [], 0
    with progress_bar(len(images), desc="Reading images", delay=3, leave=False) as bar:
        for pixels, chunk_labels in part.read(pixel_range, (shape[0], shape[1])):
            if pixels.shape[1:] != shape:
                pixels = _conformed(pixels, shape)
            if chunk_labels.ndim == 3 and chunk_labels.shape[1:] != shape[:2]:
                chunk_labels = np.array([mask_values.resized(x, shape) for x in chunk_labels])
            if grey and (pixels != pixels[..., :1]).any():
                in_colour = np.zeros((len(images), *shape), np.uint8)
                in_colour[:done] = images[:done]
                images, grey = in_colour, False
            images[done : done + len(pixels)] = pixels[..., : images.shape[-1]]
            labels.append(chunk_labels)
            done += len(pixels)
            bar.update(len(pixels))
    return Split(images, np.concatenate(labels))


def _conformed(images: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    with reading_errors("an image"):
        return np.fromiter((conform(x, shape) for x in images), (np.uint8, shape), len(images))
