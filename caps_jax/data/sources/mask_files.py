"""Reads images that each have a mask file, from images/ and masks/ or from a CSV file."""

import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path, PurePosixPath

from caps_jax.data.decoding import images
from caps_jax.data.decoding.mask_values import Mask, Scheme, Summary
from caps_jax.data.settings import Reading
from caps_jax.data.sources.csv_files import Rows
from caps_jax.data.sources.files import Listed, Tree, is_image, nfc, paths_by
from caps_jax.data.sources.image_files import read_each, source_of
from caps_jax.data.sources.source import Chunk, Source, check_memory, split_named, split_within
from caps_jax.data.sources.twins import without_role_words
from caps_jax.support.errors import RunError, some_of


def read_mask_folders(tree: Tree, reading: Reading) -> Source:
    """Reads a folder of images and one of their masks, or such a pair for each split."""
    folders, notes, doubts = _folders(tree, reading.mask_folder), [], []
    used = [x for pair in folders.values() for x in pair if x]
    others = [x.name for x in tree.folders(tree.root) if not any(y.is_relative_to(x) for y in used)]
    if others:
        notes.append(f"Left out, as no part of this layout: {some_of(others)}")
    listed: dict[Path, Listed] = {}
    for split, (pictures, masks) in folders.items():
        if not (files := tree.images(pictures)):
            raise RunError(f"{pictures} holds no images")
        if not reading.mask_folder and (doubt := _doubt_about_folder(tree, pictures, masks)):
            doubts.append(doubt)
        if split == "test" and not (masks and tree.images(masks)):
            notes.append(f"Left out, as they have no masks: the {len(files):,} test images")
        elif masks is None:
            raise RunError(
                doubts[-1] if doubts else f"{pictures} has no masks/: give --mask_folder"
            )
        else:
            pairs = _paired(tree, pictures, masks)
            listed |= {x: Listed(split, mask, root=pictures) for x, mask in pairs.items()}
            unpaired = sorted({*tree.images(masks)} - {*pairs.values()})
            doubts += _doubt_about_further_masks(tree, files, unpaired)
            if names := [*map(tree.name, unpaired)]:
                notes.append(f"Left out, as no image has its name: {some_of(names)}")
    return _source(tree, listed, reading, notes, doubts)


def read_mask_listing(path: Path, reading: Reading) -> Source:
    column = reading.mask_column or "mask"
    rows = Rows(path, reading, [column], "--mask_column")
    rows.drop_unused_rows(rows.sheet.column(column))
    listed = rows.listed(rows.files_in(column), "mask", "keep one row for each image")
    if "train" not in rows.splits:
        raise RunError(f"{path} has no row whose split is train")
    source = _source(rows.tree, dict(sorted(listed.items())), reading, rows.notes, rows.doubts)
    rows.add_columns(source)
    return source


def _folders(tree: Tree, mask_folder: str | None) -> dict[str, tuple[Path, Path | None]]:
    """Returns each split's folder of images, and its folder of masks if it has one."""

    def subfolder(folder: Path | None, *names: str) -> Path | None:
        folders = tree.folders(folder) if folder else []
        return next((x for x in folders if _plain(x.name) in map(_plain, names)), None)

    def folder_pair(folder: Path) -> tuple[Path | None, Path | None]:
        mask_names = [Path(mask_folder).name] if mask_folder else ["masks", "mask"]
        return subfolder(folder, "images", "image", "imgs", "img"), subfolder(folder, *mask_names)

    def masks_beside(split: Path) -> Path | None:
        """The masks of train/ and val/ are in trainannot/ and valannot/, or the like."""
        word = re.sub("train(ing)?", "", _plain(mask_folder or "masks"))
        return subfolder(tree.root, split.name + word, word + split.name) if word else None

    pictures, masks = folder_pair(tree.root)
    if pictures is None:
        top = tree.folders(tree.root)
        parts = [(split_within(x.name), *folder_pair(x)) for x in top]
        beside = [(split_named(x.name), x, masks_beside(x)) for x in top if split_named(x.name)]
        parts = [x for x in parts if x[1]] or [*beside]
    elif any(split_named(x.name) for x in tree.folders(pictures)):
        entries = (x for x in tree.entries(pictures) if x.is_dir() or is_image(x))
        parts = [(split_named(x.name), x, subfolder(masks, x.name)) for x in entries]
    else:
        parts = [("train", pictures, masks)]
    splits = [split for split, *_ in parts]
    if "train" not in splits:
        raise RunError(
            f"{tree.root} must hold images/ and masks/, or train/ with those in it, and has "
            f"{some_of([x.name for x in tree.entries(tree.root)]) or 'nothing'}. For any other "
            "layout, give a .csv with the columns path and mask"
        )
    if unclear := [str(x) for split, x, _ in parts if split is None or splits.count(split) > 1]:
        raise RunError(
            f"{some_of(unclear)} is not plainly one of the splits: rename or --exclude it"
        )
    if mask_folder and not parts[splits.index("train")][2]:
        raise RunError(
            f"--mask_folder: the training images have no {Path(mask_folder).name}/ beside them"
        )
    return {split: (x, y) for split, x, y in parts if split and x}


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", nfc(name)).casefold()


def _doubt_about_folder(tree: Tree, pictures: Path, masks: Path | None) -> str | None:
    """Finds other folders than `masks` that have a file for most images, or several for each."""
    inner = masks and pictures.parent != masks.parent and pictures.name  # as in images/train/
    level = pictures.parents[bool(inner)]
    beside = [x for x in tree.folders(level) if not split_named(x.name)]
    candidates = [x / inner for x in beside if (x / inner).is_dir()] if inner else beside
    fitting = []
    for folder in (x for x in candidates if x not in (pictures, masks)):
        matches = _matches(tree, pictures, folder)
        each, rest = divmod(len(tree.images(folder)), len(matches))
        if 2 * sum(map(bool, matches.values())) >= len(matches) or (each and not rest):
            fitting.append(folder.relative_to(level).parts[0])
    if not fitting:
        return None
    names = [*fitting, *([masks.relative_to(level).parts[0]] if masks else [])]
    return (
        f"the masks of {tree.name(pictures)}/ could be in {' or '.join(names)}: say which, as in "
        f"--mask_folder={names[0]}"
    )


def _matches(tree: Tree, pictures: Path, masks: Path) -> dict[Path, list[Path]]:
    """Returns the files in `masks` that fit each image.

    The names are the same, or else the same but for a word like "mask", or else the same but for
    the words that all names in their folder begin or end with, as 21_training and 21_manual1 are.
    """

    def names(folder: Path) -> dict[Path, str]:
        paths = {x: PurePosixPath(x.relative_to(folder)) for x in tree.images(folder)}
        return {k: nfc(str(x.with_suffix("") if _has_suffix(k) else x)) for k, x in paths.items()}

    def loose(keys: dict[Path, str]) -> dict[Path, str]:
        return {k: without_role_words(x).casefold() for k, x in keys.items()}

    ours, theirs = names(pictures), names(masks)
    whole = {x: nfc(x.relative_to(pictures).as_posix()) for x in ours}
    exact = paths_by(theirs)
    ways = [(ours, exact), (whole, exact), (loose(ours), paths_by(loose(theirs)))]
    if not any(known[keys[x]] for keys, known in ways for x in ours):
        ways = [(_without_shared_words(ours), paths_by(_without_shared_words(theirs)))]
    return {x: next(filter(None, (known[keys[x]] for keys, known in ways)), []) for x in ours}


def _has_suffix(path: Path) -> bool:
    """A DICOM file may be named by numbers with dots between them."""
    return not path.suffix[1:].isdecimal()


def _without_shared_words(names: dict[Path, str]) -> dict[Path, str]:
    words = [re.split(r"[\W_]+", name.casefold()) for name in names.values()]

    def num_shared(rows: Iterable[list[str]]) -> int:
        return len([*itertools.takewhile(lambda x: len({*x}) == 1, zip(*rows, strict=False))])

    start, end = num_shared(words), num_shared(x[::-1] for x in words)
    return {k: "_".join(x[start : len(x) - end]) for k, x in zip(names, words, strict=True)}


def _paired(tree: Tree, pictures: Path, masks: Path) -> dict[Path, Path]:
    """Returns each image's mask."""
    masks_of = _matches(tree, pictures, masks)
    if lacking := [tree.name(x) for x, paths in masks_of.items() if not paths]:
        raise RunError(
            f"{tree.name(masks)}/ has no mask for {len(lacking):,} of the images: "
            f"{some_of(lacking)}. Add one of the same name, even if empty, or --exclude the image"
        )
    images_of = paths_by({image: paths[0] for image, paths in masks_of.items()})
    if ambiguous := [x for x in (*masks_of.values(), *images_of.values()) if len(x) > 1]:
        listed = some_of([" and ".join(map(tree.name, x)) for x in ambiguous], 3, "; ")
        raise RunError(f"an image and a mask must be each other's only match: {listed}")
    return {image: mask for image, (mask,) in masks_of.items()}


def _doubt_about_further_masks(tree: Tree, files: list[Path], unpaired: list[Path]) -> list[str]:
    """Finds masks without an image whose names hold an image's name, as x_mask_1 holds x."""

    def words(path: Path) -> tuple[str, ...]:
        name = without_role_words(re.sub(r"(?<=\D)(?=\d)", " ", path.stem))
        return tuple(re.findall(r"\d+|[^\W\d_]+", name.casefold()))

    def runs(x: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
        return (x[a:b] for a, b in itertools.combinations(range(len(x) + 1), 2) if b - a < len(x))

    known = {*map(words, files)} if unpaired else set()
    if further := [tree.name(x) for x in unpaired if known.intersection(runs(words(x)))]:
        return [
            f"an image has several masks, and {some_of(further)} would not be read: merge each "
            "image's masks into one file, or leave these out with --exclude"
        ]
    return []


def _source(
    tree: Tree, listed: dict[Path, Listed], reading: Reading, notes: list[str], doubts: list[str]
) -> Source:
    """As `source_of`, for images whose labels are the paths of their masks."""
    # Until the masks are read, all images count as one class.
    unlabelled = {path: x._replace(label=0) for path, x in listed.items()}
    source = source_of(tree, (), unlabelled, reading, notes, doubts)
    check_memory(source.working_bytes, "decoding the largest image and its mask", "make it smaller")
    summaries = read_each(lambda x: _summary(tree, x, listed[x].label), listed, "pairs")
    scheme = Scheme.of({tree.name(listed[k].label): x for k, x in summaries.items()}, reading)
    for split, part in source.parts.items():
        masks = [x.label for x in listed.values() if x.split == split]
        part.read = functools.partial(_with_masks, part.read, masks, scheme)
    source.class_names = scheme.names
    source.notes += scheme.notes
    source.doubts += scheme.doubts
    return source


def _summary(tree: Tree, image: Path, mask: Path) -> Summary:
    """Returns the mask's `summary`, or raises a ValueError on what is wrong with the pair."""
    name, header, size = tree.name(mask), images.read_header(mask), images.read_header(image).size
    if image == mask:
        raise ValueError(f"{name} is its own mask")
    if header.size != size:
        image_size, mask_size = (f"{width}x{height}" for height, width in (size, header.size))
        raise ValueError(f"{name} is {mask_size}, and its image is {image_size}")
    if header.bands != 3:
        raise ValueError(f"{name} has {header.bands} bands, and a mask is one picture")
    if header.loss not in (None, images.DIM):
        raise ValueError(f"{name} {header.loss}")
    return Mask.read(mask).summary()


def _with_masks(
    read: Callable[..., Iterable[Chunk]],
    masks: list[Path],
    scheme: Scheme,
    decoding: images.Decoding,
    size: tuple[int, int] | None,
) -> Iterator[Chunk]:
    """Gives each image its mask's labels. `read` yields one image at a time."""
    for chunk, path in zip(read(decoding, size), masks, strict=True):
        yield chunk._replace(labels=scheme.labels(Mask.read(path))[None])
