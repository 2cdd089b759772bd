"""Image files with a mask file each: in images/ and masks/, or as a CSV lists them."""

import collections
import dataclasses
import functools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from caps_jax.data import mask_values, oddities
from caps_jax.data.dataset import Split
from caps_jax.data.files import Tree, composed, is_image
from caps_jax.data.image_files import Listed, look, source_of
from caps_jax.data.mask_values import Mask, Scheme
from caps_jax.data.rows import Rows
from caps_jax.data.source import FEWEST_GROUPS, Part, Reading, Source, split_named, split_within
from caps_jax.models import images
from caps_jax.support.errors import RunError, some_of


class _Pair(NamedTuple):
    image: Path
    mask: Path
    group: str | None = None


def read_mask_folders(tree: Tree, reading: Reading) -> Source:
    """The two folders are at the top, or in a folder for each split, or hold one for each."""
    splits, folders = {}, _folders(tree)
    used = [x for pair in folders.values() for x in pair if x]
    others = [x.name for x in tree.folders(tree.root) if not any(y.is_relative_to(x) for y in used)]
    notes = [f"Left out, as no part of this layout: {some_of(others)}"] * bool(others)
    for split, (pictures, masks) in folders.items():
        files = tree.images(pictures)
        if not files:
            raise RunError(f"{pictures} holds no images")
        if split == "test" and not (masks and tree.images(masks)):
            notes.append(f"Left out, as they have no masks: the {len(files):,} test images")
        elif masks is None:
            raise RunError(f"{pictures} has no folder of masks to go with it")
        else:
            splits[split], strays = _paired(tree, files, pictures, masks)
            notes += [f"Left out, as no image has its name: {some_of(strays)}"] * bool(strays)
    groups = {x.group for x in splits["train"]}
    if named := sorted(x for x in groups if x and not x.startswith("/")):
        are_enough = len(groups) >= FEWEST_GROUPS
        notes += reading.keeps_groups * [
            f"Each folder of images is a group, such as {named[0]}: --nogroups ignores them"
            if are_enough
            else "The folders of images are too few to be kept apart. If they are patients or "
            "specimens, the scores will be too high"
        ]
    if not named or len(groups) < FEWEST_GROUPS:
        splits = {k: [x._replace(group=None) for x in pairs] for k, pairs in splits.items()}
    return _source(tree, splits, reading, notes)


def read_mask_listing(path: Path, reading: Reading) -> Source:
    column = reading.mask_column or "mask"
    rows = Rows(path, reading, [column], "--mask_column")
    rows.leave_out_unlabelled_test(rows.sheet.column(column) or [])
    found = zip(rows.roles, rows.files_in(column), rows.groups(), strict=True)
    unique = rows.unique([*found], "mask", "keep one row for each image")
    splits = collections.defaultdict(list)
    for image, (role, mask, group) in sorted(unique.items()):
        splits[role].append(_Pair(image, mask, group or None))
    if "train" not in splits:
        raise RunError(f"{path} has no row whose split is train")
    return _source(rows.tree, splits, reading, rows.notes)


def _folders(tree: Tree) -> dict[str, tuple[Path, Path | None]]:
    def inside(folder: Path | None, *names: str) -> Path | None:
        found = tree.folders(folder) if folder else []
        return next((x for x in found if x.name.casefold() in names), None)

    def both(folder: Path) -> tuple[Path | None, Path | None]:
        return inside(folder, "images", "image"), inside(folder, "masks", "mask")

    pictures, masks = both(tree.root)
    if pictures is None:
        parts = [(split_within(x.name), *both(x)) for x in tree.folders(tree.root)]
        parts = [x for x in parts if x[1]]
    elif any(split_named(x.name) for x in tree.folders(pictures)):
        entries = (x for x in tree.entries(pictures) if x.is_dir() or is_image(x))
        parts = [(split_named(x.name), x, inside(masks, x.name.casefold())) for x in entries]
    else:
        parts = [("train", pictures, masks)]
    splits = [split for split, *_ in parts]
    if "train" not in splits:
        raise RunError(
            f"{tree.root} must hold images/ and masks/, or train/ with those in it, and has "
            f"{some_of([x.name for x in tree.entries(tree.root)]) or 'nothing'}"
        )
    if odd := [str(x) for split, x, _ in parts if split is None or splits.count(split) > 1]:
        raise RunError(f"{some_of(odd)} is not plainly one of the splits: rename or --exclude it")
    found: dict[str, Any] = {str(split): rest for split, *rest in parts}
    return found


def _paired(
    tree: Tree, files: list[Path], pictures: Path, masks: Path
) -> tuple[list[_Pair], list[str]]:
    """Each image with its mask, whose name may add a word like "mask"; and the masks left over."""

    def key(path: Path, folder: Path) -> str:
        return composed(str(PurePosixPath(path.relative_to(folder)).with_suffix("")))

    exact, loose = collections.defaultdict(list), collections.defaultdict(list)
    for path in (every := tree.images(masks)):
        exact[key(path, masks)].append(path)
        loose[oddities.bare(key(path, masks)).casefold()].append(path)
    found = {
        x: exact[key(x, pictures)]
        or exact[composed(x.relative_to(pictures).as_posix())]
        or loose[oddities.bare(key(x, pictures)).casefold()]
        for x in files
    }
    if lacking := [tree.name(x) for x in files if not found[x]]:
        raise RunError(
            f"{tree.name(masks)}/ has no mask for {len(lacking):,} of the images: "
            f"{some_of(lacking)}. Add one of the same name, even if empty, or --exclude the image"
        )
    takers = collections.defaultdict(list)
    for image, paths in found.items():
        takers[paths[0]].append(image)
    if several := [
        " and ".join(map(tree.name, x)) for x in (*found.values(), *takers.values()) if x[1:]
    ]:
        raise RunError(
            f"an image and a mask must be each other's only match: {some_of(several, 3, '; ')}"
        )

    def group(path: Path) -> str:
        first, *rest = path.relative_to(pictures).parts
        return composed(first) if rest else f"/{tree.name(path)}"

    pairs = [_Pair(x, found[x][0], group(x)) for x in files]
    return pairs, [tree.name(x) for x in every if x not in takers]


def _source(
    tree: Tree, splits: dict[str, list[_Pair]], reading: Reading, notes: list[str]
) -> Source:
    every = [pair for pairs in splits.values() for pair in pairs]
    with ThreadPoolExecutor(max_workers=4) as pool:
        found = [*pool.map(functools.partial(_inspected, tree), every)]
    if faults := [x for x in found if isinstance(x, str)]:
        raise RunError(
            f"repair or --exclude {len(faults):,} of the pairs: {some_of(faults, 20, '; ')}"
        )
    summaries: dict[str, Any] = {tree.name(x.mask): y for x, y in zip(every, found, strict=True)}
    scheme = Scheme.of(summaries, reading)

    def listed(pairs: list[_Pair]) -> Listed:
        groups = np.array([x.group for x in pairs], object) if pairs[0].group else None
        return Listed([x.image for x in pairs], np.array([x.mask for x in pairs], object), groups)

    each = {split: listed(pairs) for split, pairs in splits.items()}
    source = source_of(tree, scheme.names, each, reading.edition, [*notes, *scheme.notes])
    parts = {
        split: dataclasses.replace(x, read=functools.partial(_with_masks, x, scheme))
        for split, x in source.parts.items()
    }
    return dataclasses.replace(source, parts=parts)


def _inspected(tree: Tree, pair: _Pair) -> Mask | str:
    """The mask's summary, or what is wrong with the pair."""
    size, mask = look(images.upright_size, pair.image), look(Mask.of, pair.mask)
    if isinstance(size, ValueError) or isinstance(mask, ValueError):
        return str(size if isinstance(size, ValueError) else mask)
    if pair.image == pair.mask:
        return f"{tree.name(pair.image)} is its own mask"
    if mask.values.shape != size:
        theirs, ours = ("{1}x{0}".format(*x) for x in (size, mask.values.shape))
        return f"{tree.name(pair.mask)} is {ours}, and its image is {theirs}"
    return mask.summary()


def _with_masks(
    part: Part, scheme: Scheme, pixel_range: Any, size: tuple[int, int]
) -> Iterator[Split]:
    """The part's examples, with each mask in the place of its file's name."""

    def labels(path: Path) -> np.ndarray:
        with images.opened(path) as image:
            return mask_values.resized(scheme.labels(Mask.of(image)), size)

    for pixels, paths in part.read(pixel_range, size):
        yield Split(pixels, np.array([*map(labels, paths)]))
