"""Reads images that each have a mask file, from images/ and masks/ or from a CSV file."""

import collections
import dataclasses
import functools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from caps_jax.data import diagnostics, images, mask_values
from caps_jax.data.csv_files import Rows
from caps_jax.data.dataset import Split
from caps_jax.data.files import Tree, is_image, nfc
from caps_jax.data.image_files import FileList, source_of, try_read
from caps_jax.data.mask_values import Mask, Scheme
from caps_jax.data.source import MIN_GROUPS, Part, Reading, Source, split_named, split_within
from caps_jax.support.errors import RunError, some_of


class _Pair(NamedTuple):
    image: Path
    mask: Path
    group: str | None = None


def read_mask_folders(tree: Tree, reading: Reading) -> Source:
    """Reads images/ and masks/, or SPLIT/images/ and SPLIT/masks/, or images/SPLIT/ and so on."""
    splits, notes, folders = {}, [], _folders(tree)
    used = [x for pair in folders.values() for x in pair if x]
    others = [x.name for x in tree.folders(tree.root) if not any(y.is_relative_to(x) for y in used)]
    if others:
        notes.append(f"Left out, as no part of this layout: {some_of(others)}")
    for split, (pictures, masks) in folders.items():
        files = tree.images(pictures)
        if not files:
            raise RunError(f"{pictures} holds no images")
        if split == "test" and not (masks and tree.images(masks)):
            notes.append(f"Left out, as they have no masks: the {len(files):,} test images")
        elif masks is None:
            raise RunError(f"{pictures} has no folder of masks to go with it")
        else:
            splits[split], unmatched = _paired(tree, files, pictures, masks)
            if unmatched:
                notes.append(f"Left out, as no image has its name: {some_of(unmatched)}")
    groups = {x.group for x in splits["train"]}
    subfolders = sorted(x for x in groups if x and not x.startswith("/"))
    if subfolders and reading.groups:
        notes.append(
            f"Each folder of images is a group, such as {subfolders[0]}: --nogroups ignores them"
            if len(groups) >= MIN_GROUPS
            else "The folders of images are too few to be kept apart. If they are patients or "
            "specimens, the scores will be too high"
        )
    if not subfolders or len(groups) < MIN_GROUPS:
        splits = {k: [x._replace(group=None) for x in pairs] for k, pairs in splits.items()}
    return _source(tree, splits, reading, notes)


def read_mask_listing(path: Path, reading: Reading) -> Source:
    column = reading.mask_column or "mask"
    rows = Rows(path, reading, [column], "--mask_column")
    rows.drop_unused_rows(rows.sheet.column(column) or [])
    entries = zip(rows.splits, rows.files_in(column), rows.groups(), strict=True)
    unique = rows.unique([*entries], "mask", "keep one row for each image")
    splits = collections.defaultdict(list)
    for image, (split, mask, group) in sorted(unique.items()):
        splits[split].append(_Pair(image, mask, group or None))
    if "train" not in splits:
        raise RunError(f"{path} has no row whose split is train")
    return _source(rows.tree, splits, reading, rows.notes)


def _folders(tree: Tree) -> dict[str, tuple[Path, Path | None]]:
    """Returns each split's folder of images, and its folder of masks if it has one."""

    def subfolder(folder: Path | None, *names: str) -> Path | None:
        folders = tree.folders(folder) if folder else []
        return next((x for x in folders if x.name.casefold() in names), None)

    def folder_pair(folder: Path) -> tuple[Path | None, Path | None]:
        return subfolder(folder, "images", "image"), subfolder(folder, "masks", "mask")

    pictures, masks = folder_pair(tree.root)
    if pictures is None:
        parts = [(split_within(x.name), *folder_pair(x)) for x in tree.folders(tree.root)]
        parts = [x for x in parts if x[1]]
    elif any(split_named(x.name) for x in tree.folders(pictures)):
        entries = (x for x in tree.entries(pictures) if x.is_dir() or is_image(x))
        parts = [(split_named(x.name), x, subfolder(masks, x.name.casefold())) for x in entries]
    else:
        parts = [("train", pictures, masks)]
    splits = [split for split, *_ in parts]
    if "train" not in splits:
        raise RunError(
            f"{tree.root} must hold images/ and masks/, or train/ with those in it, and has "
            f"{some_of([x.name for x in tree.entries(tree.root)]) or 'nothing'}"
        )
    if unclear := [str(x) for split, x, _ in parts if split is None or splits.count(split) > 1]:
        raise RunError(
            f"{some_of(unclear)} is not plainly one of the splits: rename or --exclude it"
        )
    return {split: (x, y) for split, x, y in parts if split and x}


def _paired(
    tree: Tree, files: list[Path], pictures: Path, masks: Path
) -> tuple[list[_Pair], list[str]]:
    """Pairs images with masks, whose names may add a word like "mask". Also lists the rest."""

    def key(path: Path, folder: Path) -> str:
        return nfc(str(PurePosixPath(path.relative_to(folder)).with_suffix("")))

    exact, loose = collections.defaultdict(list), collections.defaultdict(list)
    mask_files = tree.images(masks)
    for path in mask_files:
        exact[key(path, masks)].append(path)
        loose[diagnostics.without_role_words(key(path, masks)).casefold()].append(path)
    masks_of = {
        x: exact[key(x, pictures)]
        or exact[nfc(x.relative_to(pictures).as_posix())]
        or loose[diagnostics.without_role_words(key(x, pictures)).casefold()]
        for x in files
    }
    if lacking := [tree.name(x) for x in files if not masks_of[x]]:
        raise RunError(
            f"{tree.name(masks)}/ has no mask for {len(lacking):,} of the images: "
            f"{some_of(lacking)}. Add one of the same name, even if empty, or --exclude the image"
        )
    images_of = collections.defaultdict(list)
    for image, paths in masks_of.items():
        images_of[paths[0]].append(image)
    if ambiguous := [x for x in (*masks_of.values(), *images_of.values()) if len(x) > 1]:
        listed = some_of([" and ".join(map(tree.name, x)) for x in ambiguous], 3, "; ")
        raise RunError(f"an image and a mask must be each other's only match: {listed}")

    def group(path: Path) -> str:
        first, *rest = path.relative_to(pictures).parts
        return nfc(first) if rest else f"/{tree.name(path)}"

    pairs = [_Pair(x, masks_of[x][0], group(x)) for x in files]
    return pairs, [tree.name(x) for x in mask_files if x not in images_of]


def _source(
    tree: Tree, splits: dict[str, list[_Pair]], reading: Reading, notes: list[str]
) -> Source:
    all_pairs = [pair for pairs in splits.values() for pair in pairs]
    with ThreadPoolExecutor(max_workers=4) as pool:
        results = [*pool.map(functools.partial(_inspected, tree), all_pairs)]
    if problems := [x for x in results if isinstance(x, str)]:
        listed = some_of(problems, 20, "; ")
        raise RunError(f"repair or --exclude {len(problems):,} of the pairs: {listed}")
    names = (tree.name(pair.mask) for pair in all_pairs)
    summaries: dict[str, Any] = dict(zip(names, results, strict=True))
    scheme = Scheme.of(summaries, reading)

    # The masks' paths stand in for the labels, until `_with_masks` reads them.
    def file_list(pairs: list[_Pair]) -> FileList:
        groups = np.array([x.group for x in pairs], object) if pairs[0].group else None
        return FileList([x.image for x in pairs], np.array([x.mask for x in pairs], object), groups)

    file_lists = {split: file_list(pairs) for split, pairs in splits.items()}
    source = source_of(tree, scheme.names, file_lists, reading.jpeg_draft, [*notes, *scheme.notes])
    parts = {
        split: dataclasses.replace(x, read=functools.partial(_with_masks, x, scheme))
        for split, x in source.parts.items()
    }
    return dataclasses.replace(source, parts=parts)


def _inspected(tree: Tree, pair: _Pair) -> Mask | str:
    """Returns the mask's `summary`, or a message on what is wrong with the pair."""
    size, mask = try_read(images.upright_size, pair.image), try_read(Mask.of, pair.mask)
    if isinstance(size, ValueError) or isinstance(mask, ValueError):
        return str(size if isinstance(size, ValueError) else mask)
    if pair.image == pair.mask:
        return f"{tree.name(pair.image)} is its own mask"
    if mask.values.shape != size:
        image_size, mask_size = ("{1}x{0}".format(*x) for x in (size, mask.values.shape))
        return f"{tree.name(pair.mask)} is {mask_size}, and its image is {image_size}"
    return mask.summary()


def _with_masks(
    part: Part, scheme: Scheme, pixel_range: Any, size: tuple[int, int]
) -> Iterator[Split]:
    """Yields the part's examples, with each mask's path replaced by its labels."""

    def labels(path: Path) -> np.ndarray:
        with images.opened(path) as image:
            return mask_values.resized(scheme.labels(Mask.of(image)), size)

    for pixels, paths in part.read(pixel_range, size):
        yield Split(pixels, np.array([*map(labels, paths)]))
