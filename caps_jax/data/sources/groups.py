"""Finds the groups of images that must stay in one split, such as a patient's.

They are named by folders, by file names, by DICOM tags, or by a column or an array.
"""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import scipy  # It imports each subpackage on first use, which keeps --help quick.

from caps_jax.data.dataset import is_lone, lone_group, normalized_group
from caps_jax.data.decoding.images import Header
from caps_jax.data.settings import Reading
from caps_jax.data.sources.files import Listed, Tree, nfc
from caps_jax.support.errors import RunError

_BEINGS = "patient|subject|person|participant|donor|animal|mouse|pat|subj?|case"
NAMED_BEING = rf"(?i)(?<![a-z])(?:{_BEINGS})[-_ ]?\d+"

Groups = dict[Path, str]  # It leaves out the files that have no group.


def groups_of(tree: Tree, listed: dict[Path, Listed], reading: Reading) -> tuple[Groups, list[str]]:
    """Returns the groups of --group_pattern, of a column or else of the paths, and any note."""
    if reading.group_pattern:
        groups = _matching(tree, listed, reading.group_pattern)
        train = [path for path, x in listed.items() if x.split == "train"]
        if groups.keys().isdisjoint(train):
            raise RunError(f"--group_pattern matches no path, such as {tree.name(train[0])}")
        return groups, []
    stated = {path: x.group for path, x in listed.items() if x.group}
    if stated or not reading.groups:
        return stated, []
    groups = _named_groups(tree, listed) or _folder_groups(listed)
    if not groups:
        return {}, []
    example = next(iter(groups.values()))
    return groups, [f"The paths name groups, such as {example}: --nogroups ignores them"]


def matches_in(paths: Iterable[str], pattern: str) -> list[str]:
    """Returns each path's first match, or that match's group, or "" if it has none."""
    matches = map(re.compile(pattern).search, paths)
    return [normalized_group(x[bool(x.re.groups)] or "") if x else "" for x in matches]


def _matching(tree: Tree, listed: dict[Path, Listed], pattern: str) -> Groups:
    matches = matches_in(map(tree.name, listed), pattern)
    return {path: match for path, match in zip(listed, matches, strict=True) if match}


def _named_groups(tree: Tree, listed: dict[Path, Listed]) -> Groups:
    """Returns the groups that paths name, as patient17/a.png and case3_slice2.png do.

    There are none unless most files have such a name, and the names both vary and repeat within a
    class and a split. Otherwise they are classes, or counters.
    """
    names = {k: re.sub("[-_]", "", x) for k, x in _matching(tree, listed, NAMED_BEING).items()}
    distinct = {(listed[path].split, listed[path].label, name) for path, name in names.items()}
    labels = {x.label for x in listed.values()}
    is_the_class = 1 < len(labels) >= len({(label, name) for _, label, name in distinct})
    if 2 * len(names) <= len(listed) or len(distinct) == len(names) or is_the_class:
        return {}
    return names


def _folder_groups(listed: dict[Path, Listed]) -> Groups:
    """Returns the folders at the first depth at which the images below any root part ways."""
    below = {path: path.relative_to(x.root).parts[:-1] for path, x in listed.items() if x.root}
    roots = {x.root for x in listed.values()}
    for depth in range(max(map(len, below.values()), default=0)):
        groups = {k: normalized_group(nfc(x[depth])) for k, x in below.items() if len(x) > depth}
        ways = {(x.root, groups.get(path, "")) for path, x in listed.items()}
        if len(ways) > len(roots):
            return groups
    return {}


def with_patients(tree: Tree, groups: Groups, headers: dict[Path, Header]) -> dict[Path, str]:
    """Joins `groups` by DICOM's patients, or else its studies. Then all files have one, or none.

    A tag that is the same in all files has been anonymised. It counts only if nothing else does.
    """
    patients, studies = zip(*(x.ids for x in headers.values()), strict=True)
    tags = next((x for x in (patients, studies) if len({*x}) > 1), () if groups else patients)
    if not groups and not any(tags):
        return {}
    lone = {path: lone_group(tree.name(path)) for path in headers}
    if not any(tags):
        return lone | groups
    tagged = [tag or lone[path] for path, tag in zip(headers, tags, strict=True)]
    return dict(zip(headers, _joined(tagged, [*(lone | groups).values()]), strict=True))


def _joined(groups: Sequence[str], others: Sequence[str]) -> list[str]:
    """Merges two groupings of the same images: those that share a group in either are in one.

    The result has the names of `groups`, where they are not lone.
    """
    (names, ids), (_, other_ids) = (np.unique(x, return_inverse=True) for x in (groups, others))
    nodes = len(names) + other_ids.max() + 1
    links = scipy.sparse.coo_array((np.ones(len(ids)), (ids, len(names) + other_ids)), (nodes,) * 2)
    components = scipy.sparse.csgraph.connected_components(links, directed=False)[1][ids]
    rows = sorted(zip(groups, others, components, strict=True), key=lambda x: not is_lone(x[0]))
    name_of = {n: other if is_lone(group) else group for group, other, n in rows}
    return [name_of[n] for n in components]
