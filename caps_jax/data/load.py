"""From the value of --dataset to a Dataset."""

import dataclasses
import importlib
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from caps_jax.data import colour, groups, mask_values, oddities, ranges, splitting
from caps_jax.data.arrays import InMemory, naming_faults, pair_up
from caps_jax.data.dataset import Dataset, Split
from caps_jax.data.earlier import Earlier
from caps_jax.data.files import Tree
from caps_jax.data.folders import read_folders
from caps_jax.data.idx import idx_files, read_idx
from caps_jax.data.labels import check_class_count, without_unused
from caps_jax.data.listing import read_listing
from caps_jax.data.mask_files import read_mask_folders, read_mask_listing
from caps_jax.data.npz import read_npz
from caps_jax.data.source import Part, Reading, Source
from caps_jax.models.images import conform
from caps_jax.models.pixels import PixelRange
from caps_jax.support import console
from caps_jax.support.errors import RunError, some_of
from caps_jax.support.memory import host_bytes, in_words

DEFAULT_SIDE, MASK_SIDE, MAX_SIDE = 64, 256, 512

_MNIST = Path(__file__).parent / "mnist_files"
_USUAL = Reading()
_COLUMNS = [x for x in Reading.settings() if x.endswith(("_column", "_separator"))]
# The settings of class labels, and of masks.
_OF_LABELS = ("label_column", "label_separator"), ("mask_column", "mask_threshold", "ignore_value")


def load(
    dataset: str,
    *,
    image_size: int | None = None,
    multiple: int = 1,
    validation_size: int | None = None,
    image_shape: Sequence[int] | None = None,
    reading: Reading = _USUAL,
    earlier: Earlier | None = None,
) -> Dataset:
    """Reads, resizes and splits a source.

    Each side becomes a `multiple` of so many pixels. `image_shape` overrules the data's own. Images
    keep the splits that they had in `earlier`.
    """
    source = _open(dataset, reading)
    side = image_size or min(max(source.shape[:2]), MASK_SIDE if reading.masks else DEFAULT_SIDE)
    shape = tuple(image_shape or _scaled(source.shape, side, multiple))
    _check(source, shape)
    if reading.masks and len(source.class_names) < 2:
        found = some_of(source.class_names) or "to ignore"
        raise RunError(f"the masks have only the value {found}, so there is nothing to learn")
    check_class_count(len(source.class_names))
    counts = splitting.counts_to_hold_out(source, validation_size, reading)
    if leak := groups.in_two_splits(source):
        if not Path(dataset).expanduser().is_dir():
            raise RunError(f"{leak}: mend or drop the splits, or give --nogroups")
        # Folders in two splits may share a name by chance.
        source = dataclasses.replace(source, notes=(*source.notes, f"{leak}, which may flatter"))
    whole = _read_all(source, shape, image_shape is None, reading, earlier)
    whole = dataclasses.replace(whole, name=name_of_source(dataset))
    result = splitting.split(whole, counts, validation_size is not None, earlier, reading)
    check_class_count(len(result.class_names))
    if empty := np.array(result.class_names)[result.class_counts == 0].tolist():
        raise RunError(f"there is no training image of the class {some_of(empty)}")
    return dataclasses.replace(result, notes=(*result.notes, *oddities.copies_of_training(result)))


def load_whole(
    dataset: str, size: int | Sequence[int], reading: Reading = _USUAL, as_run: bool = False
) -> Dataset:
    """A source's own splits, with every example in its place. Those that it lacks are empty.

    `size` is the longer side, or the whole shape. If `as_run`, no pixel range is measured.
    """
    source = _open(dataset, reading)
    shape = _scaled(source.shape, size) if isinstance(size, int) else tuple(size)
    _check(source, shape)
    whole = _read_all(source, shape, False, reading, None, as_run)
    whole = splitting.pooled(whole) if reading.folds else whole
    return dataclasses.replace(whole, name=name_of_source(dataset))


def load_as_run(dataset: str, run: Earlier, reading: Reading) -> Dataset:
    """A source's own splits, read at a run's size and with its black and white."""
    ends = reading.pixel_range or run.description.pixel_range
    reading = dataclasses.replace(reading, pixel_range=(ends[0], ends[1]) if ends else None)
    return load_whole(dataset, run.description.input_shape, reading, as_run=True)


def address(dataset: str) -> str | None:
    """The value of --dataset that names this source from any folder, if there is one."""
    if isinstance(dataset, InMemory):
        return None
    return dataset if is_named(dataset) else str(Path(dataset).expanduser().resolve())


def is_named(dataset: str) -> bool:
    return dataset == "mnist" or dataset.startswith("tfds:")


def name_of_source(dataset: str) -> str:
    if is_named(dataset) or isinstance(dataset, InMemory):
        return str(dataset)
    path = Path(dataset).expanduser()
    return path.resolve().name if path.is_dir() else path.stem


def _open(dataset: str, reading: Reading) -> Source:
    """The source, with a note on the settings that its kind has no use for."""
    path = _MNIST if dataset == "mnist" else Path(dataset).expanduser()
    if isinstance(dataset, InMemory):
        source, idle = (
            pair_up("the data", dataset.arrays, [], reading),
            ["exclude", "layout", "label"],
        )
    elif reading.masks and is_named(dataset):
        raise RunError(f"{dataset} has no masks: give a folder of images/ and masks/, or a .csv")
    elif reading.masks and path.is_dir():
        source, idle = read_mask_folders(Tree(path, reading.exclude), reading), ["layout", "label"]
    elif dataset.startswith("tfds:"):  # TFDS is slow to import, and only this needs it.
        tfds = importlib.import_module("caps_jax.data.tfds")
        source, idle = tfds.read_tfds(dataset[5:], reading), ["exclude", "layout"]
    elif path.is_dir() and idx_files(tree := Tree(path, reading.exclude)):
        source, idle = read_idx(tree, reading), ["layout", "label"]
    elif path.is_dir():
        source, idle = read_folders(tree, reading), ["label"]
    elif path.is_file() and path.suffix.lower() == ".npz":
        source, idle = read_npz(path, reading), ["exclude", "layout", "label"]
    elif path.is_file() and path.suffix.lower() in (".csv", ".tsv"):
        read = read_mask_listing if reading.masks else read_listing
        source, idle = read(path, reading), ["layout", "label"]
    else:
        found = "is neither" if path.exists() else "does not exist"
        raise RunError(
            f"--dataset must be mnist, tfds:NAME, a folder, a .csv or an .npz, and {path} {found}"
        )
    idle += _COLUMNS if path.is_dir() or not source.root else []
    idle += [x for x in _OF_LABELS[not reading.masks] if x not in idle]
    if not reading.keeps_groups:
        parts = {k: dataclasses.replace(x, groups=None) for k, x in source.parts.items()}
        source = dataclasses.replace(source, parts=parts)
    flags = ", ".join(f"--{x}" for x in idle if getattr(reading, x) != getattr(_USUAL, x))
    notes = [f"Without effect on this kind of data: {flags}"] if flags else []
    return dataclasses.replace(source, notes=(*source.notes, *notes))


def _read_all(
    source: Source,
    shape: tuple[int, ...],
    may_be_grey: bool,
    reading: Reading,
    earlier: Earlier | None,
    as_run: bool = False,
) -> Dataset:
    """The source's own splits. Those that it lacks are empty."""
    pixel_range, notes = reading.pixel_range if as_run else None, list(source.notes)
    if reading.edition > 1 and not as_run:
        inherited = earlier and earlier.description.pixel_range
        of_run = (inherited[0], inherited[1]) if inherited else None
        pixel_range, on_range = ranges.choose(source, reading.pixel_range, of_run)
        notes += on_range
    names = {split: part.names for split, part in source.parts.items()}
    train = _read(source.parts["train"], pixel_range, shape, may_be_grey)
    if reading.edition > 1 and train.images.shape[3] == 3:
        is_grey, on_colour = colour.strays(train, names["train"])
        if may_be_grey:
            notes += on_colour
            train = (
                train._replace(images=_conformed(train.images, (*shape[:2], 1)))
                if is_grey
                else train
            )
    data = {
        split: train if split == "train" else _read(part, pixel_range, train.images.shape[1:])
        for split, part in source.parts.items()
    }
    classes = without_unused(source.class_names, {split: x.labels for split, x in data.items()})
    data = {split: Split(x.images, classes.labels[split]) for split, x in data.items()}
    notes += [
        *classes.notes,
        *oddities.twin_classes(classes.names),
        *oddities.darkness(train.images),
    ]
    lacking = {split: data["train"].take(slice(0)) for split in ("validation", "test")}
    about: dict[str, Any] = {"edition": reading.edition, "pixel_range": pixel_range}
    about |= lacking | data | {"root": source.root}
    about["groups"] = {k: x.groups for k, x in source.parts.items() if x.groups is not None}
    return Dataset("", classes.names, names=names, notes=tuple(notes), **about)


def _scaled(shape: tuple[int, ...], longer_side: int, multiple: int = 1) -> tuple[int, ...]:
    scale = longer_side / max(shape[:2])
    return *(multiple * max(1, round(side * scale / multiple)) for side in shape[:2]), shape[2]


def _check(source: Source, shape: tuple[int, ...]) -> None:
    names = source.class_names
    if len(set(names)) < len(names):
        raise RunError(
            f"classes share the name {some_of([n for n in names if names.count(n) > 1])}"
        )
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
    """If `may_be_grey`, three channels are kept as one until an image with colour turns up."""
    grey = may_be_grey and shape[2] == 3
    images = np.zeros((len(part.names), *shape[:2], 1 if grey else shape[2]), np.uint8)
    labels, done = [], 0
    quiet: dict[str, Any] = {"delay": 3, "leave": False, "disable": None, "file": console.Stderr()}
    with tqdm(desc="Reading images", total=len(images), **quiet) as bar:
        for pixels, chunk_labels in part.read(pixel_range, (shape[0], shape[1])):
            if pixels.shape[1:] != shape:
                pixels = _conformed(pixels, shape)
            if chunk_labels.ndim == 3 and chunk_labels.shape[1:] != shape[:2]:
                chunk_labels = np.array([mask_values.resized(x, shape) for x in chunk_labels])
            if grey and (pixels != pixels[..., :1]).any():
                grey, earlier, images = False, images, np.zeros((len(images), *shape), np.uint8)
                images[:done] = earlier[:done]
                del earlier
            images[done : done + len(pixels)] = pixels[..., : images.shape[-1]]
            labels.append(chunk_labels)
            done += len(pixels)
            bar.update(len(pixels))
    return Split(images, np.concatenate(labels))


def _conformed(images: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    with naming_faults("an image"):
        return np.fromiter((conform(x, shape) for x in images), (np.uint8, shape), len(images))
