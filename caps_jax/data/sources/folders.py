"""Reads image files in class folders, and works out which folders are splits and which classes."""

import collections
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from caps_jax.data.settings import Reading
from caps_jax.data.sources.files import Listed, Tree, is_image, is_picture, nfc
from caps_jax.data.sources.image_files import source_of
from caps_jax.data.sources.labels import doubts_about
from caps_jax.data.sources.source import Source, split_named, split_within
from caps_jax.data.sources.twins import doubt_about_twins
from caps_jax.support.errors import RunError, some_of

_ClassFolders = dict[str, Path]  # By the name of the class.

_LITERAL = "--layout=literal"


class _Layout(NamedTuple):
    """Each split's class folders, and notes for the user on how they were chosen."""

    splits: dict[str, _ClassFolders]
    notes: list[str]


def read_folders(tree: Tree, reading: Reading) -> Source:
    is_literal = reading.layout == "literal"
    layout = _literal_layout(tree) if is_literal else _inferred_layout(tree)
    names, notes = tuple(sorted(layout.splits["train"])), layout.notes
    files = {x: tree.files(x) for folders in layout.splits.values() for x in folders.values()}
    # If every class has ordinary images, any DICOM files are taken for their originals.
    has_pictures = all(any(map(is_picture, files[x])) for x in layout.splits["train"].values())
    is_read = is_picture if has_pictures else is_image
    images = {folder: [*filter(is_read, paths)] for folder, paths in files.items()}
    listed: dict[Path, Listed] = {}
    for split, folders in layout.splits.items():
        _check_classes(tree, split, folders, images, names)
        for name, folder in sorted(folders.items()):
            listed |= dict.fromkeys(images[folder], Listed(split, names.index(name), root=folder))
    unread = [path for paths in files.values() for path in paths if path not in listed]
    if ignored := sorted(map(tree.name, unread + _files_outside_classes(tree, files))):
        notes.append(f"Left out, as no image in a class folder: {some_of(ignored)}")
    doubts = _doubt_about_originals(tree, [*listed], unread)
    if not is_literal:
        doubts += _doubt_about_classes(tree, names) + doubt_about_twins(tree, [*listed])
    return source_of(tree, names, listed, reading, notes, doubts)


def _doubt_about_originals(tree: Tree, read: list[Path], unread: list[Path]) -> list[str]:
    stems = {path.stem for path in read}
    if scans := [tree.name(x) for x in unread if not {x.stem, x.name} & stems and is_image(x)]:
        return [
            f"the classes hold both pictures and DICOM files, such as {scans[0]}, which could be "
            "their originals or further examples: leave one kind out, as with --exclude='*.dcm'"
        ]
    return []


def _doubt_about_classes(tree: Tree, names: Sequence[str]) -> list[str]:
    if {"images", "masks"} <= {name.casefold() for name in names}:
        return [f"images and masks would be classes: give --task=segmentation, or {_LITERAL}"]
    return doubts_about(names, str(tree.root), f"merge or --exclude folders, or give {_LITERAL}")


def _check_classes(
    tree: Tree,
    split: str,
    folders: _ClassFolders,
    images: dict[Path, list[Path]],
    names: Sequence[str],
) -> None:
    if unknown := sorted(folders.keys() - names):
        raise RunError(
            f"{folders[unknown[0]].parent} has classes that training lacks: {some_of(unknown)}"
        )
    empty = [str(x) for x in folders.values() if not images[x] and not tree.images(x)]
    if empty and (split == "train" or len(empty) == len(folders)):
        raise RunError(
            f"no images in the class folder {some_of(empty)}: fill, remove or --exclude it"
        )


def _files_outside_classes(tree: Tree, classes: Collection[Path]) -> list[Path]:
    above = {x for folder in classes for x in folder.parents if x.is_relative_to(tree.root)}
    return [path for folder in above for path in tree.entries(folder) if not path.is_dir()]


def _literal_layout(tree: Tree) -> _Layout:
    """Takes the top folders for splits if all are named as splits, and otherwise for classes."""
    folders = tree.folders(tree.root)
    splits = _exactly_named_splits(folders) or {"train": tree.root}
    return _Layout({split: _class_folders(tree, folder) for split, folder in splits.items()}, [])


def _inferred_layout(tree: Tree) -> _Layout:
    """Also accepts the usual layouts of downloads, and refuses a layout that is ambiguous."""
    top = _unwrapped(tree, tree.root)
    layout = _splits_above_classes(tree, top) or _splits_inside_classes(tree, top)
    layout = layout or _Layout({"train": _class_folders(tree, top)}, [])
    _check_unambiguous(tree, layout.splits["train"].values())
    if top != tree.root:
        layout.notes.insert(0, f"Read from {tree.name(top)}, the only folder there")
    return layout


def _unwrapped(tree: Tree, folder: Path, classes: Collection[str] = ()) -> Path:
    """Descends through wrappers: folders whose only subfolder has subfolders and is no class."""
    inside = tree.folders(folder)
    if len(inside) != 1 or nfc(inside[0].name) in classes or not tree.folders(inside[0]):
        return folder
    if folder.resolve().is_relative_to(inside[0].resolve()):  # A link leads back up.
        return folder
    return _unwrapped(tree, inside[0], classes)


def _splits_above_classes(tree: Tree, top: Path) -> _Layout | None:
    """Returns the layout SPLIT/CLASS, or None if the top folders are not splits."""
    folders = tree.folders(top)
    named: dict[str, list[Path]] = {}
    for name_of in (split_within, split_named):  # An exact name wins over a mention.
        pairs = [(name_of(path.name), path) for path in folders]
        named |= {s: [path for x, path in pairs if x == s] for s, _ in pairs if s}
    if "train" not in named or not _are_splits(tree, folders, named["train"][0]):
        return None
    for split, paths in named.items():
        if len(paths) > 1:
            both = " and ".join(map(tree.name, paths[:2]))
            raise RunError(f"{both} could each be the {split} split: leave one out with --exclude")
    splits = {"train": _class_folders(tree, _unwrapped(tree, named["train"][0]))}
    notes = []
    for split, (folder,) in ((s, x) for s, x in named.items() if s != "train"):
        inner = _unwrapped(tree, folder, splits["train"])
        names = _subfolder_names(tree, inner)
        if len(names) > 1 or names & splits["train"].keys():
            splits[split] = _class_folders(tree, inner)
        else:
            notes.append(f"Left out, as it has no folders of the classes: {tree.name(folder)}")
    if guessed := [f"{x[0].name} as {s}" for s, x in named.items() if not split_named(x[0].name)]:
        notes.append(f"Read as splits: {', '.join(guessed)}")
    if others := [tree.name(path) for path in folders if [path] not in named.values()]:
        notes.append(f"Left out, as no split: {some_of(others)}")
    return _Layout(splits, notes)


def _are_splits(tree: Tree, folders: list[Path], train: Path) -> bool:
    """Returns whether the folders are splits. Among vehicles, "train" would be a class."""
    others = [path for path in folders if path != train]
    if all(split_named(path.name) for path in folders):
        return True
    classes = _subfolder_names(tree, _unwrapped(tree, train))
    if any(
        len(classes & _subfolder_names(tree, _unwrapped(tree, path, classes))) > 1
        for path in others
    ):
        return bool(split_named(train.name)) or any(split_within(x.name) for x in others)
    if len(classes) < 2 or any(map(is_image, tree.entries(train))):
        return False
    if any(split_within(path.name) for path in others) or not any(map(tree.images, others)):
        return True
    if split_named(train.name):
        raise RunError(
            f"{train} could be the training split or a class. If it is the split, leave out "
            f"{some_of([path.name for path in others])} with --exclude; if not, give {_LITERAL}"
        )
    return False


def _splits_inside_classes(tree: Tree, top: Path) -> _Layout | None:
    """Returns the layout CLASS/SPLIT, or None unless each class has folders for splits."""
    splits: dict[str, _ClassFolders] = {}
    for name, folder in _class_folders(tree, top).items():
        if not (inside := _exactly_named_splits(tree.folders(folder))):
            return None
        for split, path in inside.items():
            splits.setdefault(split, {})[name] = path
    return _Layout(splits, [f"Read as splits: the folders within each class of {top}"])


def _exactly_named_splits(folders: list[Path]) -> dict[str, Path] | None:
    """Returns the folders by split, if each has the name of a different split and one is train."""
    splits = {split: path for path in folders if (split := split_named(path.name))}
    return splits if "train" in splits and len(splits) == len(folders) else None


def _check_unambiguous(tree: Tree, classes: Collection[Path]) -> None:
    """Refuses classes whose subfolders share names: they are more often sites or splits."""
    inside = {folder: _subfolder_names(tree, _unwrapped(tree, folder)) for folder in classes}
    counts = collections.Counter(name for names in inside.values() for name in names)
    shared = {name for name, count in counts.items() if count > 1}
    alike = [x for x, names in inside.items() if len(names & shared) >= max(2, len(names) / 2)]
    if len(alike) >= max(2, len(classes) / 2):
        raise RunError(
            f"{some_of([*map(tree.name, alike)], 3)} each hold folders named "
            f"{some_of(sorted(shared), 3)}, so either could be the classes. If the inner ones are, "
            "name the outer ones train, val and test, or give one of them as --dataset. If the "
            f"outer ones are, give {_LITERAL}"
        )


def _subfolder_names(tree: Tree, folder: Path) -> set[str]:
    return {nfc(path.name) for path in tree.folders(folder)}


def _class_folders(tree: Tree, folder: Path) -> _ClassFolders:
    paths = tree.folders(folder)
    classes = {nfc(path.name): path for path in paths}
    if not classes:
        tree.images(folder)  # This names volumes as the cause.
        raise RunError(f"{folder} has no class folders: put each class's images in a folder there")
    if duplicates := [path.name for path in paths if path not in classes.values()]:
        raise RunError(f"{folder} has two folders named {some_of(duplicates)}: merge them")
    return classes
