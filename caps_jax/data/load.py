"""Loads the data that --dataset names: it picks a reader, resizes the images and splits them."""

import collections
import dataclasses
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from caps_jax.data.dataset import Dataset
from caps_jax.data.decoding import series
from caps_jax.data.decoding.images import NO_VOLUMES, Decoding, allowing_large_images, is_volume
from caps_jax.data.decoding.pixels import Ends, PixelRange, choose_scaling, is_near, with_gaps
from caps_jax.data.decoding.scale import ADVICE, Scale
from caps_jax.data.kind import Kind
from caps_jax.data.reading import check_fits, read_all
from caps_jax.data.settings import DEFAULT_SIDE, MAX_SIDE, TILE_SIDE, Reading, parse_range
from caps_jax.data.sources import tfds
from caps_jax.data.sources.arrays import InMemory, source_of_arrays
from caps_jax.data.sources.csv_files import read_listing
from caps_jax.data.sources.files import Tree
from caps_jax.data.sources.folders import read_folders
from caps_jax.data.sources.idx import idx_files, read_idx
from caps_jax.data.sources.labels import check_class_count
from caps_jax.data.sources.mask_files import read_mask_folders, read_mask_listing
from caps_jax.data.sources.npz import read_npz
from caps_jax.data.sources.source import Source
from caps_jax.data.splits import holding_out
from caps_jax.data.splits.record import SplitRecord
from caps_jax.data.splits.suspects import doubt_about_groups
from caps_jax.support.console import format_shape
from caps_jax.support.errors import RunError, some_of
from caps_jax.support.settings import names_of

_MNIST = Path(__file__).parent / "mnist_files"
_MIN_PICTURE_SIDE, _MAX_ASPECT = 16, 4
_DEFAULT, _DECODING = Reading(), Decoding()
_CSV_SETTINGS = {x for x in names_of(Reading) if x.endswith(("_column", "_separator"))}
_SOURCE_SETTINGS = {"exclude", "layout", "label", *_CSV_SETTINGS}  # Only some sources use each.
_LABEL_SETTINGS = {"label_column", "label_separator", "multi_label"}
_MASK_SETTINGS = {"mask_column", "mask_folder", "mask_threshold", "ignore_value", "background"}
_VALIDATION_IS_TESTED = (
    "The data has no test split, so its validation split is tested, and a new one is made"
)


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

    Each side is rounded to a `multiple`, unless `image_shape` gives the shape. Images with masks
    keep their sizes, unless a size is given. The scaling is chosen here, and not by `decoding`.
    Images keep the splits that they had in the `earlier` run.
    """
    with allowing_large_images():
        source = _open(dataset, reading)
        if "validation" in source.parts and "test" not in source.parts:
            # A test split that is cut from the training images might flatter.
            source.parts["test"] = source.parts.pop("validation")
            source.notes.append(_VALIDATION_IS_TESTED)
        if doubts := source.doubts or doubt_about_groups(source, reading):
            raise RunError(doubts[0])
        # Images with masks are tiled unless they are given a size, or the earlier run's were not.
        is_tiled = (
            bool(earlier and earlier.decoding.kind.is_tiled) if image_shape else not image_size
        )
        is_tiled &= reading.masks
        shape, notes = _choose_shape(source, image_size, multiple, image_shape, is_tiled)
        if reading.masks and len(source.class_names) < 2:
            value = some_of(source.class_names) or "to ignore"
            raise RunError(f"the masks have only the value {value}, so there is nothing to learn")
        check_class_count(len(source.class_names))
        counts = holding_out.counts_to_hold_out(source, validation_size, reading)
        decoding = decoding._replace(kind=Kind.of_image(is_deep=False, is_tiled=is_tiled))
        check_fits(source, shape, decoding)
        inherited = earlier.decoding.pixel_range if earlier else None
        decoding, range_notes = _choose_scaling(source, decoding, reading, inherited)
        may_be_grey = image_shape is None
        data = read_all(name_of_source(dataset), source, shape, decoding, may_be_grey)
    check_class_count(len(data.class_names))
    data = dataclasses.replace(data, notes=(*data.notes, *notes, *range_notes))
    data = _split(data, counts, validation_size is not None, earlier, reading)
    for split in ("test", "validation") if reading.check_scale else ():
        if split not in data.held_out:
            check_scale(data, split, data.scale)
    return data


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
    with allowing_large_images():
        source = _open(dataset, reading)
        shape = _scaled(source.shape, size) if isinstance(size, int) else tuple(size)
        _check_kind(source, shape)
        decoding = _as_requested(decoding, reading)
        data = read_all(name_of_source(dataset), source, shape, decoding, may_be_grey=False)
    group_doubts = tuple(doubt_about_groups(source, reading))
    return dataclasses.replace(data, doubts=tuple(source.doubts), group_doubts=group_doubts)


def check_scale(data: Dataset, split: str, scale: Scale) -> None:
    """Refuses a split that seems to be on another scale than a run's training examples."""
    # A split that was made here comes from the source's training part.
    images, clipped = data.splits[split].images, data.clipped.get(split, data.clipped["train"])
    if len(images) and (misfit := scale.misfit(images, clipped)):
        raise RunError(f"of the {split} examples, {misfit}: {ADVICE}")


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
    tree = Tree(path, reading.exclude)
    if reading.masks and reading.input == "series":
        raise RunError("--input=series is for classification: a series has one label")
    if isinstance(dataset, InMemory):
        source, used = source_of_arrays("the data", dataset.arrays, reading), {"layout"}
    elif reading.input == "series" and path.suffix.lower() != ".npz":
        raise RunError(f"--input=series takes an .npz, or arrays in `fit`, and not {dataset}")
    elif reading.masks and is_named(dataset):
        raise RunError(f"{dataset} has no masks: give a folder of images/ and masks/, or a .csv")
    elif dataset.startswith("tfds:"):
        source, used = tfds.read_tfds(dataset.removeprefix("tfds:"), reading), {"label"}
    elif reading.masks and path.is_dir():
        source, used = read_mask_folders(tree, reading), {"exclude", "layout"}
    elif path.is_dir():
        read = read_idx if idx_files(tree) else read_folders
        source, used = read(tree, reading), {"exclude", "layout"}
    elif path.is_file() and path.suffix.lower() == ".npz":
        source, used = read_npz(path, reading), {"layout", "group_column"}
    elif path.is_file() and path.suffix.lower() in (".csv", ".tsv", ".txt"):
        source = read_mask_listing(path, reading) if reading.masks else read_listing(path, reading)
        used = {"exclude", *_CSV_SETTINGS} | ({"layout"} if reading.masks else set())
    elif is_volume(path):
        raise RunError(f"{path} is a volume, and {NO_VOLUMES}")
    else:
        problem = "is neither" if path.exists() else "does not exist"
        raise RunError(
            f"--dataset must be mnist, tfds:NAME, a folder, a .csv or an .npz, and {path} {problem}"
        )
    if reading.group_pattern and not source.root:
        raise RunError(f"--group_pattern is for paths, and {dataset} has none: give --group_column")
    if repeated := [x for x, n in collections.Counter(source.class_names).items() if n > 1]:
        raise RunError(f"classes share the name {some_of(repeated)}")
    if not reading.groups:
        for part in source.parts.values():
            part.groups = None
    source.notes += _note_unused(reading, used)
    return source


def _note_unused(reading: Reading, used: set[str]) -> list[str]:
    """Names the given settings that have no effect. `used` are the source's `_SOURCE_SETTINGS`."""
    unused = (_SOURCE_SETTINGS - used) | (_LABEL_SETTINGS if reading.masks else _MASK_SETTINGS)
    if reading.input == "series":
        unused.add("pixel_range")
    flags = [f"--{x}" for x in sorted(unused) if getattr(reading, x) != getattr(_DEFAULT, x)]
    return [f"Without effect on this kind of data: {', '.join(flags)}"] if flags else []


def _as_requested(decoding: Decoding, reading: Reading) -> Decoding:
    """Applies --nodata and --pixel_range. The latter is in the units of a DICOM file."""
    if reading.nodata is not None:
        decoding = decoding._replace(nodata=reading.nodata)
    if reading.input != "series" and (requested := parse_range(reading.pixel_range)):
        return decoding._replace(pixel_range=requested, is_window=True, dicom_scaled=False)
    return decoding


def _choose_shape(
    source: Source, side: int | None, multiple: int, given: Sequence[int] | None, is_tiled: bool
) -> tuple[tuple[int, ...], list[str]]:
    """Returns the shape of an example or of a tile, and a note on any resizing."""
    _check_kind(source, given or source.shape)
    if len(source.shape) == 2:
        if side:
            raise RunError("--image_size is for images: series keep their length")
        return (max(source.shape[0], given[0] if given else 0), source.shape[1]), []
    if is_tiled:
        return tuple(given or (*(min(n, TILE_SIDE) for n in source.shape[:2]), source.shape[2])), []
    shorter, longer = sorted(source.shape[:2])
    # A long image gets the area of a square one, so that its shorter side does not vanish.
    usual = DEFAULT_SIDE * (math.sqrt(longer / shorter) if longer > 2 * shorter else 1)
    shape = tuple(
        given or _scaled(source.shape, side or min(longer, round(usual), MAX_SIDE), multiple)
    )
    return shape, _note_resizing(source, shape, is_asked_for=side is not None)


def _check_kind(source: Source, shape: Sequence[int]) -> None:
    if len(shape) != len(source.shape):
        kind = "series" if len(shape) == 2 else "images"
        raise RunError(f"the run takes {kind}: give such data, with --input={kind}")


def _choose_scaling(
    source: Source, decoding: Decoding, reading: Reading, inherited: PixelRange | None
) -> tuple[Decoding, list[str]]:
    """Returns the decoding with its range and depth, and any notes on those."""
    decoding = _as_requested(decoding._replace(pixel_range=None, is_window=False), reading)

    def raw() -> Iterator[np.ma.MaskedArray]:
        return (with_gaps(x, decoding.nodata) for x in source.parts["train"].raw(decoding))

    if len(source.shape) == 2:
        if reading.check_scale:
            Ends.joined([*map(Ends.of, raw())]).check_no_mark()
        measured = series.measure_range(raw())
        chosen = inherited if inherited and is_near(measured, inherited) else measured
        return decoding._replace(kind=Kind.SERIES, pixel_range=chosen), []
    found = choose_scaling(
        raw(), source.white, decoding.pixel_range, inherited, reading.check_scale
    )
    kind = Kind.of_image(found.is_deep and source.may_keep_depth, decoding.kind.is_tiled)
    return decoding._replace(kind=kind, pixel_range=found.pixel_range), found.notes


def _note_resizing(source: Source, shape: tuple[int, ...], is_asked_for: bool) -> list[str]:
    """Returns a note on any resizing. By default, arrays are resized only if they are pictures."""
    if source.shape[:2] == shape[:2]:
        return []
    shorter, longer = sorted(source.shape[:2])
    is_compact = source.shape[2] == 3 or longer <= _MAX_ASPECT * shorter
    is_picture = source.root or (shorter >= _MIN_PICTURE_SIDE and is_compact)
    before, after = format_shape(source.shape[:2]), format_shape(shape[:2])
    if not is_picture and not is_asked_for:
        raise RunError(
            f"arrays of {before} are not plainly pictures, and would be resized to {after}. "
            "If they are signals, give --input=series. If they are pictures, give --image_size, "
            f"at most {MAX_SIDE}"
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
    num_own, data = data.train.size, holding_out.pooled(data) if reading.folds else data
    previous = np.full(data.train.size, "", object)
    if earlier:
        previous = earlier.splits_of(data)
        inherited = np.union1d(earlier.trained, data.fingerprints["train"][previous == "train"])
        known = np.count_nonzero(previous)
        note = f"{known:,} images are known from the --init_from run, and keep their split"
        notes = (*data.notes, note) if counts else data.notes
        data = dataclasses.replace(data, inherited=inherited, notes=notes)
    data = holding_out.make_splits(data, num_own, counts, exact_validation, previous, reading)
    validated = data.validation.size and "validation" not in data.held_out
    data = data if reading.keep_copies else holding_out.without_copies(data)
    if validated and not data.validation.size:
        raise RunError(
            "all validation images are copies of test images: remove or --exclude that split, and "
            "a new one is made. --keep_copies keeps them"
        )
    holding_out.check_splits(data, reading)
    return data


def _scaled(shape: tuple[int, ...], longer_side: int, multiple: int = 1) -> tuple[int, ...]:
    scale = longer_side / max(shape[:2])
    return *(multiple * max(1, round(side * scale / multiple)) for side in shape[:2]), shape[2]
