"""Finds the groups of images that must stay in one split, such as a patient's.

They are named by folders, by file names, by DICOM tags, or by a column or an array.
"""

import collections
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import scipy  # It imports each subpackage on first use, which keeps --help quick.

from caps_jax.data.dataset import is_lone, lone_group, normalized_group
from caps_jax.data.files import Tree, nfc

_BEING = "patient|subject|person|participant|donor|animal|mouse"
_BEING_HEADING = re.compile(f"{_BEING}|(^|_)((pt|pat|subj)_?(id|no)?|pid|mrn)$")
_PART_HEADING = re.compile(
    "case|specimen|study|lesion|slide|tile|series|exam|video|visit|^group|(^|_)(u?id|eye|scan|wsi)$"
)
_NAMED_BEING = re.compile(rf"(?<![a-z])({_BEING}|pat|subj?|case)[-_ ]?(\d+)", re.IGNORECASE)


def names_a_being(heading: str) -> bool:
    """Returns whether a heading, in lower case, is one such as patient_id."""
    return bool(_BEING_HEADING.search(heading))


def names_a_group(heading: str) -> bool:
    """Like `names_a_being`, but also for a part of one, such as a lesion or a study."""
    return names_a_being(heading) or bool(_PART_HEADING.search(heading))


def named_groups(tree: Tree, files: Sequence[Path]) -> dict[Path, str] | None:
    """Returns the groups that paths name, as patient17/a.png and case3_slice2.png do.

    It returns None unless most files have such a name, and some below one top folder share it.
    """
    found = {x: match for x in files if (match := _NAMED_BEING.search(tree.name(x)))}
    groups = {path: normalized_group(x[1] + x[2]) for path, x in found.items()}
    by_folder = {(Path(x.string).parent.parts[:1], groups[k]) for k, x in found.items()}
    if 2 * len(found) <= len(files) or len(by_folder) == len(found):
        return None
    return {path: groups.get(path) or lone_group(tree.name(path)) for path in files}


def folder_groups(tree: Tree, roots: dict[Path, Path]) -> dict[Path, str] | None:
    """Returns each image's group, or None if no name and no folder could be one.

    `roots` has the folder below which each image lies, such as its class's. Failing `named_groups`,
    a group is a folder at the first depth below those at which the images of any root part ways.
    """
    if named := named_groups(tree, [*roots]):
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
