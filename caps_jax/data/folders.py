"""Image files in class folders."""

import itertools
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from caps_jax.data import layout
from caps_jax.data.files import Tree, composed, is_image, is_picture
from caps_jax.data.image_files import Listed, source_of
from caps_jax.data.source import FEWEST_GROUPS, Reading, Source
from caps_jax.support.errors import RunError, some_of


def read_folders(tree: Tree, reading: Reading) -> Source:
    as_given = reading.layout == "literal" or reading.edition == 1
    found = layout.literal(tree) if as_given else layout.inferred(tree)
    names = tuple(sorted(found.splits["train"]))
    splits, strays = {}, _outside_classes(tree, found)
    files = {
        k: {name: tree.files(x) for name, x in each.items()} for k, each in found.splits.items()
    }
    has_pictures = all(any(map(is_picture, paths)) for paths in files["train"].values())
    is_read = is_picture if has_pictures else is_image
    for split, folders in found.splits.items():
        inside = files[split]
        strays += [x for paths in inside.values() for x in paths if not is_read(x)]
        images = {name: [*filter(is_read, paths)] for name, paths in inside.items()}
        _check_classes(split, folders, images, names)
        by_class = [images.get(name, []) for name in names]
        labels = np.repeat(np.arange(len(names), dtype=np.int32), [len(x) for x in by_class])
        groups = [x for paths in by_class for x in _groups(tree, paths)]
        splits[split] = Listed([*itertools.chain(*by_class)], labels, np.array(groups, object))
    notes = [*found.notes]
    if {"images", "masks"} <= {name.casefold() for name in names}:
        notes.append("images and masks are taken for classes: did you mean --task=segmentation?")
    if strays:
        notes.append(
            f"Left out, as no image in a class folder: {some_of(sorted(map(tree.name, strays)))}"
        )
    are_groups, on_groups = _judge_groups(splits["train"], names)
    if not are_groups:
        splits = {split: x._replace(groups=None) for split, x in splits.items()}
    notes += on_groups * reading.keeps_groups
    return source_of(tree, names, splits, reading.edition, notes)


def _check_classes(
    split: str, folders: layout.Classes, images: dict[str, list[Path]], names: Sequence[str]
) -> None:
    if unknown := sorted(folders.keys() - names):
        raise RunError(
            f"{folders[unknown[0]].parent} has classes that training lacks: {some_of(unknown)}"
        )
    empty = [str(folders[name]) for name, paths in images.items() if not paths]
    if empty and (split == "train" or len(empty) == len(images)):
        raise RunError(
            f"no images in the class folder {some_of(empty)}: fill, remove or --exclude it"
        )


def _outside_classes(tree: Tree, found: layout.Layout) -> list[Path]:
    classes = {folder for folders in found.splits.values() for folder in folders.values()}
    above = {x for folder in classes for x in folder.parents if x.is_relative_to(tree.root)}
    return [path for folder in above for path in tree.entries(folder) if not path.is_dir()]


def _groups(tree: Tree, paths: list[Path]) -> list[str]:
    """The first folder in which a class's images differ. One without is a group by itself."""
    shared = len(Path(os.path.commonpath({x.parent for x in paths} or ["."])).parts)
    return [
        composed(x.parts[shared]) if len(x.parts) > shared + 1 else f"/{tree.name(x)}"
        for x in paths
    ]


def _judge_groups(train: Listed, names: Sequence[str]) -> tuple[bool, list[str]]:
    """Whether the folders inside the classes can be kept apart, and a note if there are any."""
    groups = np.asarray(train.groups)
    if not (folders := sorted({x for x in groups if not x.startswith("/")})):
        return False, []
    few = [x for n, x in enumerate(names) if len({*groups[train.labels == n]}) < FEWEST_GROUPS]
    if few:
        return False, [
            f"The folders inside the classes are not kept apart, as {some_of(few)} has fewer than "
            f"{FEWEST_GROUPS}. If they are patients or specimens, the scores will be too high"
        ]
    return True, [
        f"Each folder inside a class is a group, such as {folders[0]}: --nogroups ignores them"
    ]
