"""Finds the groups of images that must stay in one split, such as a patient's.

They are named by folders, by file names, by DICOM tags, or by a column or an array.
"""

import collections
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import scipy  # It imports each subpackage on first use, which keeps --help quick.

from caps_jax.data.dataset import is_lone, lone_group, normalized_group
from caps_jax.data.sources.files import Tree, nfc

_BEINGS = "patient|subject|person|participant|donor|animal|mouse|pat|subj?|case"
NAMED_BEING = rf"(?i)(?<![a-z])(?:{_BEINGS})[-_ ]?\d+"

Place = tuple[object, str]  # An example's label, and its split.


def matches_in(paths: Iterable[str], pattern: str) -> list[str]:
    """Returns each path's first match, or that match's group, or "" if it has none."""
    matches = map(re.compile(pattern).search, paths)
    return [normalized_group(x[bool(x.re.groups)] or "") if x else "" for x in matches]


def named_groups(tree: Tree, places: dict[Path, Place]) -> dict[Path, str] | None:
    """Returns the groups that paths name, as patient17/a.png and case3_slice2.png do.

    `places` has each file's class and split. It returns None unless most files have such a name,
    and the names both vary and repeat within a place. Otherwise they are classes, or counters.
    """
    names = matches_in(map(tree.name, places), NAMED_BEING)
    found = {x: re.sub("[-_]", "", name) for x, name in zip(places, names, strict=True) if name}
    pairs = {(places[path], name) for path, name in found.items()}
    labels = {label for label, _ in places.values()}
    is_the_class = 1 < len(labels) >= len({(label, name) for (label, _), name in pairs})
    if 2 * len(found) <= len(places) or len(pairs) == len(found) or is_the_class:
        return None
    return {path: found.get(path) or lone_group(tree.name(path)) for path in places}


def folder_groups(
    tree: Tree, roots: dict[Path, Path], places: dict[Path, Place]
) -> dict[Path, str] | None:
    """Returns each image's group, or None if no name and no folder could be one.

    `roots` has the folder below which each image lies, such as its class's. Failing `named_groups`,
    a group is a folder at the first depth below those at which the images of any root part ways.
    """
    if named := named_groups(tree, places):
        return named
    below = {path: path.relative_to(root).parts for path, root in roots.items()}
    for depth in range(max(map(len, below.values()), default=1) - 1):
        groups = {
            k: normalized_group(nfc(x[depth])) if len(x) > depth + 1 else lone_group(tree.name(k))
            for k, x in below.items()
        }
        by_root = collections.defaultdict(set)
        for path, group in groups.items():
            by_root[roots[path]].add("" if is_lone(group) else group)
        if any(len(x) > 1 for x in by_root.values()):
            return groups
    return None


def note_on(groups: dict[Path, str] | None) -> list[str]:
    if not groups:
        return []
    example = max(groups.values(), key=lambda group: not is_lone(group))
    return [f"The paths name groups, such as {example}: --nogroups ignores them"]


def joined(groups: Sequence[str], others: Sequence[str]) -> np.ndarray:
    """Merges two groupings of the same images: those that share a group in either are in one.

    The result has the names of `groups`, where they are not lone.
    """
    (names, ids), (_, other_ids) = (np.unique(x, return_inverse=True) for x in (groups, others))
    nodes = len(names) + other_ids.max() + 1
    links = scipy.sparse.coo_array((np.ones(len(ids)), (ids, len(names) + other_ids)), (nodes,) * 2)
    components = scipy.sparse.csgraph.connected_components(links, directed=False)[1][ids]
    rows = sorted(zip(groups, others, components, strict=True), key=lambda x: not is_lone(x[0]))
    name_of = {n: other if is_lone(group) else group for group, other, n in rows}
    return np.array([name_of[n] for n in components], object)
