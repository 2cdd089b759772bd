"""Loads the data that --dataset names: it picks a reader, resizes the images and splits them."""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from caps_jax.data import diagnostics, mask_values, splits, tfds
from caps_jax.data.arrays import InMemory, reading_errors, source_of_arrays
from caps_jax.data.csv_files import read_listing
from caps_jax.data.dataset import Dataset, PackedMask, Split, fingerprints, hashes_of
from caps_jax.data.files import Tree, is_volume
from caps_jax.data.folders import read_folders
from caps_jax.data.idx import idx_files, read_idx
from caps_jax.data.images import NO_VOLUMES, Decoding, allowing_large_images, conform
from caps_jax.data.labels import check_class_count, without_unused
from caps_jax.data.mask_files import read_mask_folders, read_mask_listing
from caps_jax.data.npz import read_npz
from caps_jax.data.pixels import check_range_fits, choose_range, parse_range
from caps_jax.data.source import Reading, Source, check_memory
from caps_jax.data.split_record import SplitRecord
from caps_jax.support.console import format_shape, progress_bar
from caps_jax.support.errors import RunError, some_of
from caps_jax.support.settings import names_of

DEFAULT_SIDE, MASK_SIDE, MAX_SIDE = 64, 256, 512

_MNIST = Path(__file__).parent / "mnist_files"
_MIN_PICTURE_SIDE, _MAX_ASPECT = 16, 4
_DEFAULT, _DECODING = Reading(), Decoding()
_CSV_SETTINGS = [x for x in names_of(Reading) if x.endswith(("_column", "_separator"))]
_LABEL_SETTINGS = ["label_column", "label_separator", "multi_label"]
_MASK_SETTINGS = ["mask_column", "mask_folder", "mask_threshold", "ignore_value", "background"]


def load(
    dataset: str,
    *,
    image_size: int | None = None,
    multiple: int = 1,
    validation_size: int | None = None,
    image_shape: Sequence[int] | None = None,
    reading: Reading = _DEFAULT,
    decoding: Decoding = _DECODING,
    earlier: SplitRecord | None = None,
) -> Dataset:
    """Reads, resizes and splits a source for a new run, or stops if it could mean two things.

    Each side is rounded to a `multiple`, unless `image_shape` gives the shape. The pixel range is
    chosen here, and not by `decoding`. Images keep the splits that they had in the `earlier` run.
    """
    with allowing_large_images():
        source = _open(dataset, reading)
        if doubts := [*source.doubts, *filter(None, [source.group_doubt])]:
            raise RunError(doubts[0])
        largest = MASK_SIDE if reading.masks else DEFAULT_SIDE
        side = image_size or min(max(source.shape[:2]), largest)
        shape = tuple(image_shape or _scaled(source.shape, side, multiple))
        notes = _note_resizing(source, shape, is_asked_for=image_size is not None)
        _check_source(source, shape)
        if reading.masks and len(source.class_names) < 2:
            value = some_of(source.class_names) or "to ignore"
            raise RunError(f"the masks have only the value {value}, so there is nothing to learn")
        check_class_count(len(source.class_names))
        counts = splits.counts_to_hold_out(source, validation_size, reading)
        decoding = _with_requested_range(decoding._replace(pixel_range=None), reading)
        inherited = earlier.decoding.pixel_range if earlier else None
        pixel_range, range_notes = choose_range(
            source.raw_images(decoding), source.white, decoding.pixel_range, inherited
        )
        decoding = decoding._replace(pixel_range=pixel_range)
        data = _read_all(dataset, source, shape, decoding, may_be_grey=image_shape is None)
    check_class_count(len(data.class_names))
    data = dataclasses.replace(data, notes=(*data.notes, *notes, *range_notes))
    return _split(data, counts, validation_size is not None, earlier, reading)


def load_whole(
    dataset: str,
    size: int | Sequence[int],
    reading: Reading = _DEFAULT,
    decoding: Decoding = _DECODING,
) -> Dataset:
    """Returns a source's own splits, with nothing held out. The splits that it lacks are empty.

    `size` is the longer side of the images, or their shape. No pixel range is measured. What would
    stop `load` is left in the data's `doubts`, since a saved run may have been trained despite it.
    """
    decoding = _with_requested_range(decoding, reading)
    with allowing_large_images():
        source = _open(dataset, reading)
        shape = _scaled(source.shape, size) if isinstance(size, int) else tuple(size)
        _check_source(source, shape)
        doubts = [*source.doubts]
        try:
            if not reading.pixel_range:
                check_range_fits(source.raw_images(decoding), source.white, decoding.pixel_range)
        except RunError as error:
            doubts.append(str(error))
        data = _read_all(dataset, source, shape, decoding, may_be_grey=False)
    data = dataclasses.replace(data, doubts=tuple(doubts), group_doubt=source.group_doubt)
    return splits.pooled(data) if reading.folds else data


def address(dataset: str) -> str | None:
    """Returns a value of --dataset that works from any folder, or None for arrays in memory."""
    if isinstance(dataset, InMemory):
        return None
    return dataset if is_named(dataset) else str(Path(dataset).expanduser().resolve())


def is_at_hand(dataset: str) -> bool:
    return is_named(dataset) or Path(dataset).expanduser().exists()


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
    elif path.is_file() and path.suffix.lower() in (".csv", ".tsv", ".txt"):
        source = read_mask_listing(path, reading) if reading.masks else read_listing(path, reading)
    elif is_volume(path):
        raise RunError(f"{path} is a volume, and {NO_VOLUMES}")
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
        source = dataclasses.replace(source, parts=parts, group_doubt=None)
    flags = ", ".join(f"--{x}" for x in unused if getattr(reading, x) != getattr(_DEFAULT, x))
    notes = [f"Without effect on this kind of data: {flags}"] if flags else []
    return dataclasses.replace(source, notes=(*source.notes, *notes))


def _with_requested_range(decoding: Decoding, reading: Reading) -> Decoding:
    """--pixel_range is in the units of a DICOM file."""
    if requested := parse_range(reading.pixel_range):
        return decoding._replace(pixel_range=requested, dicom_scaled=False)
    return decoding


def _note_resizing(source: Source, shape: tuple[int, ...], is_asked_for: bool) -> list[str]:
    """Returns a note on any resizing. By default, arrays are resized only if they are pictures."""
    if source.shape[:2] == shape[:2]:
        return []
    shorter, longer = sorted(source.shape[:2])
    is_picture = source.root or (shorter >= _MIN_PICTURE_SIDE and longer <= _MAX_ASPECT * shorter)
    before, after = format_shape(source.shape[:2]), format_shape(shape[:2])
    if not is_picture and not is_asked_for:
        raise RunError(
            f"arrays of {before} are not plainly pictures, and would be resized to {after}. "
            f"Signals are not taken. If they are pictures, give --image_size, at most {MAX_SIDE}"
        )
    return [f"The images are resized from {'typically ' if source.root else ''}{before} to {after}"]


def _split(
    data: Dataset,
    counts: dict[str, int],
    exact_validation: bool,
    earlier: SplitRecord | None,
    reading: Reading,
) -> Dataset:
    """Makes the splits that the data lacks, and checks them all."""
    num_own, data = data.train.size, splits.pooled(data) if reading.folds else data
    previous = np.full(data.train.size, "", object)
    if earlier:
        previous = earlier.splits_of(data)
        inherited = np.union1d(earlier.trained, data.fingerprints["train"][previous == "train"])
        known = np.count_nonzero(previous)
        note = f"{known:,} images are known from the --init_from run, and keep their split"
        notes = (*data.notes, note) if counts else data.notes
        data = dataclasses.replace(data, inherited=inherited, notes=notes)
    data = splits.make_splits(data, num_own, counts, exact_validation, previous, reading)
    validated = data.validation.size and "validation" not in data.held_out
    data = data if reading.keep_copies else splits.without_copies(data, overwrite=True)
    if validated and not data.validation.size:
        raise RunError(
            "all validation images are copies of test images: remove or --exclude that split, and "
            "a new one is made. --keep_copies keeps them"
        )
    splits.check_splits(data, reading)
    return data


def _read_all(
    dataset: str, source: Source, shape: tuple[int, ...], decoding: Decoding, may_be_grey: bool
) -> Dataset:
    """Reads the source's own splits. If `may_be_grey`, images without colour get one channel."""
    notes = list(source.notes)
    names = {split: part.names for split, part in source.parts.items()}
    read = {"train": _read(source, "train", decoding, shape, may_be_grey)}
    train = read["train"].examples
    if may_be_grey and train.images.shape[3] == 3:
        is_grey, colour_notes = diagnostics.has_stray_colour(train, names["train"])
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
        name_of_source(dataset),
        classes.names,
        data["train"],
        data.get("validation", empty),
        data.get("test", empty),
        names=names,
        groups={split: x.groups for split, x in source.parts.items() if x.groups is not None},
        origins={split: x.origins for split, x in read.items()},
        own_masks={split: x.masks for split, x in read.items() if is_resized},
        notes=(*notes, *classes.notes),
        decoding=decoding,
        root=source.root,
    )


def _scaled(shape: tuple[int, ...], longer_side: int, multiple: int = 1) -> tuple[int, ...]:
    scale = longer_side / max(shape[:2])
    return *(multiple * max(1, round(side * scale / multiple)) for side in shape[:2]), shape[2]


def _check_source(source: Source, shape: tuple[int, ...]) -> None:
    names = source.class_names
    if len(set(names)) < len(names):
        repeated = [name for name in names if names.count(name) > 1]
        raise RunError(f"classes share the name {some_of(repeated)}")
    count = sum(len(part.names) for part in source.parts.values())
    needed = count * math.prod(shape) + source.working_bytes
    cure = "lower --image_size, or use fewer or smaller images"
    check_memory(needed, f"reading {count:,} images to {format_shape(shape)}", cure)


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
    part, grey = source.parts[split], may_be_grey and shape[2] == 3
    images = np.zeros((len(part.names), *shape[:2], 1 if grey else shape[2]), np.uint8)
    labels, origins, masks, done = [], [], list[PackedMask](), 0
    with progress_bar(len(images), desc="Reading images", delay=3, leave=False) as bar:
        for pixels, chunk_labels in part.read(decoding, (shape[0], shape[1])):
            if root := source.root:
                names = part.names[done : done + len(pixels)]
                origins.append(hashes_of((root / name).read_bytes() for name in names))
            else:
                origins.append(fingerprints(pixels))
            if pixels.shape[1:] != shape:
                pixels = _conformed(pixels, shape)
            if chunk_labels.ndim == 3:
                masks += map(PackedMask, chunk_labels)
                chunk_labels = np.array([mask_values.resized(x, shape) for x in chunk_labels])
            if grey and (pixels != pixels[..., :1]).any():
                in_colour = np.zeros((len(images), *shape), np.uint8)
                in_colour[:done] = images[:done]
                images, grey = in_colour, False
            images[done : done + len(pixels)] = pixels[..., : images.shape[-1]]
            labels.append(chunk_labels)
            done += len(pixels)
            bar.update(len(pixels))
    examples = Split(images, np.concatenate(labels))
    return _Read(examples, np.concatenate(origins), np.array(masks, object))


def _conformed(images: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    with reading_errors("an image"):
        return np.fromiter((conform(x, shape) for x in images), (np.uint8, shape), len(images))
