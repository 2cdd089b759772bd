"""The one rule for what a folder's layout means: which folders are splits, and which classes."""

import collections
import dataclasses
from collections.abc import Collection
from pathlib import Path

from caps_jax.data.files import Tree, composed, is_image
from caps_jax.data.source import split_named, split_within
from caps_jax.support.errors import RunError, some_of

Classes = dict[str, Path]

_LITERAL = "give --layout=literal"


@dataclasses.dataclass(frozen=True)
class Layout:
    """Each split's class folders, and what the user should know of the choice."""

    splits: dict[str, Classes]
    notes: list[str]


def literal(tree: Tree) -> Layout:
    """The folders are splits if each is named for one and train is among them, and else classes."""
    folders = tree.folders(tree.root)
    splits = _plainly_named(folders) or {"train": tree.root}
    return Layout({split: _classes(tree, folder) for split, folder in splits.items()}, [])


def inferred(tree: Tree) -> Layout:
    """Also reads what downloads look like, and refuses what could mean two things."""
    top = unwrapped(tree, tree.root)
    layout = _splits_above(tree, top) or _splits_below(tree, top)
    layout = layout or Layout({"train": _classes(tree, top)}, [])
    _check_unlike(tree, layout.splits["train"].values())
    wrapper = [f"Read from {tree.name(top)}, the only folder there"] * (top != tree.root)
    return Layout(layout.splits, wrapper + layout.notes)


def unwrapped(tree: Tree, folder: Path, classes: Collection[str] = ()) -> Path:
    """The first folder from here down that is no mere wrapper around another."""
    inside = tree.folders(folder)
    if len(inside) != 1 or composed(inside[0].name) in classes or not tree.folders(inside[0]):
        return folder
    if folder.resolve().is_relative_to(inside[0].resolve()):  # a link that leads back
        return folder
    return unwrapped(tree, inside[0], classes)


def _splits_above(tree: Tree, top: Path) -> Layout | None:
    folders = tree.folders(top)
    named: dict[str, list[Path]] = {}
    for name_of in (split_within, split_named):  # A plain name wins.
        found = [(name_of(path.name), path) for path in folders]
        named |= {s: [path for x, path in found if x == s] for s, _ in found if s}
    if "train" not in named or not _are_splits(tree, folders, named["train"][0]):
        return None
    for split, paths in named.items():
        if len(paths) > 1:
            both = " and ".join(map(tree.name, paths[:2]))
            raise RunError(f"{both} could each be the {split} split: leave one out with --exclude")
    splits = {"train": _classes(tree, unwrapped(tree, named["train"][0]))}
    notes = []
    for split, (folder,) in ((s, x) for s, x in named.items() if s != "train"):
        inner = unwrapped(tree, folder, splits["train"])
        names = _names(tree, inner)
        if len(names) > 1 or names & splits["train"].keys():
            splits[split] = _classes(tree, inner)
        else:
            notes.append(f"Left out, as it has no folders of the classes: {tree.name(folder)}")
    if guessed := [f"{x[0].name} as {s}" for s, x in named.items() if not split_named(x[0].name)]:
        notes.append(f"Read as splits: {', '.join(guessed)}")
    if others := [tree.name(path) for path in folders if [path] not in named.values()]:
        notes.append(f"Left out, as no split: {some_of(others)}")
    return Layout(splits, notes)


def _are_splits(tree: Tree, folders: list[Path], train: Path) -> bool:
    """Among vehicles, a folder named train is a class."""
    others = [path for path in folders if path != train]
    if all(split_named(path.name) for path in folders):
        return True
    classes = _names(tree, unwrapped(tree, train))
    if any(len(classes & _names(tree, unwrapped(tree, path, classes))) > 1 for path in others):
        return bool(split_named(train.name)) or any(split_within(x.name) for x in others)
    if len(classes) < 2 or any(map(is_image, tree.entries(train))):
        return False
    if any(split_within(path.name) for path in others) or not any(map(tree.images, others)):
        return True
    if split_named(train.name):
        raise RunError(
            f"{train} could be the training split or a class. If it is the split, leave out "
            f"{some_of([path.name for path in others])} with --exclude; if not, {_LITERAL}"
        )
    return False


def _splits_below(tree: Tree, top: Path) -> Layout | None:
    """Each class folder has a folder for each split."""
    splits: dict[str, Classes] = {}
    for name, folder in _classes(tree, top).items():
        if not (found := _plainly_named(tree.folders(folder))):
            return None
        for split, path in found.items():
            splits.setdefault(split, {})[name] = path
    return Layout(splits, [f"Read as splits: the folders within each class of {top}"])


def _plainly_named(folders: list[Path]) -> dict[str, Path] | None:
    """The folders by split, if each is named for another one and train is among them."""
    found = {split: path for path in folders if (split := split_named(path.name))}
    return found if "train" in found and len(found) == len(folders) else None


def _check_unlike(tree: Tree, classes: Collection[Path]) -> None:
    """Folders that share their subfolders' names are more often sites, splits or kinds of file."""
    inside = {folder: _names(tree, unwrapped(tree, folder)) for folder in classes}
    counts = collections.Counter(name for names in inside.values() for name in names)
    shared = {name for name, count in counts.items() if count > 1}
    alike = [x for x, names in inside.items() if len(names & shared) >= max(2, len(names) / 2)]
    if len(alike) >= max(2, len(classes) / 2):
        raise RunError(
            f"{some_of([*map(tree.name, alike)], 3)} each hold folders named "
            f"{some_of(sorted(shared), 3)}, so either could be the classes. If the inner ones are, "
            "name the outer ones train, val and test, or give one of them as --dataset. If the "
            f"outer ones are, {_LITERAL}"
        )


def _names(tree: Tree, folder: Path) -> set[str]:
    return {composed(path.name) for path in tree.folders(folder)}


def _classes(tree: Tree, folder: Path) -> Classes:
    paths = tree.folders(folder)
    classes = {composed(path.name): path for path in paths}
    if not classes:
        raise RunError(f"{folder} has no class folders: put each class's images in a folder there")
    if twins := [path.name for path in paths if path not in classes.values()]:
        raise RunError(f"{folder} has two folders named {some_of(twins)}: merge them")
    return classes
