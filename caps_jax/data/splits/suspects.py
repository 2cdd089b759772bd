"""Finds groups that the user has not named, and that a split would cut.

A *candidate* is anything that an example carries besides its pixels and its label: a column, an
array, or a part of its file's name. One rule says whether it is suspect.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from caps_jax.data.settings import Reading
from caps_jax.data.sources.groups import NAMED_BEING, matches_in
from caps_jax.data.sources.source import Source

_BEINGS = "patient|subject|person|participant|donor|animal|mouse|pt|pat|subj|pid|mrn"
_PARTS = "case|specimen|study|lesion|slide|tile|series|exam|video|visit|group|u?id|eye|scan|wsi"
_NAMING = r"(.*_)?({})s?(_?instance)?_?(u?ids?|no|nr|num|number|name|code|key)?"
_MOST_WORDS = 6
_FEWEST_VALUES, _VALUES_PER_CLASS, _FEWEST_EXAMPLES = 5, 1.5, 0.1
_MIXED_BY_CHANCE, _NEARLY_NONE = 4, 0.2


class _Suspect(NamedTuple):
    """They sort with patients first, then with named things, and then with the widest groups."""

    is_no_being: bool
    is_unnamed: bool
    num_values: int
    what: str
    flag: str


def doubt_about_groups(source: Source, reading: Reading) -> list[str]:
    """Returns a message on the widest suspect, unless a flag has settled the groups."""
    if not reading.groups or reading.group_column is not None or reading.group_pattern is not None:
        return []
    candidates, suspects = [*_candidates(source, reading.masks)], []
    if not candidates:
        return []
    labels, units = _labels(source, reading.masks), _units(source, bool(reading.folds))
    splits = np.repeat(range(len(source.parts)), [len(x.names) for x in source.parts.values()])
    for heading, pattern, values in candidates:
        is_known = values != ""
        names, ids, sizes = np.unique(values[is_known], return_inverse=True, return_counts=True)
        if len(names) < 2 or _count_pairs(ids, units[is_known]) == len(names):
            continue
        # Files are often numbered afresh in each split, so only repeats within one count.
        places = ids * len(source.parts) + (splits[is_known] if pattern else 0)
        repeats = np.bincount(places)[places] > 1
        is_being = bool(re.fullmatch(_NAMING.format(_BEINGS), heading))
        is_named = is_being or bool(re.fullmatch(_NAMING.format(_PARTS), heading))
        pairs = _count_pairs(ids, labels[is_known])
        is_the_label = not reading.masks and pairs == len(names) <= labels.max() + 1
        if (is_named and not is_the_label) or (
            repeats.sum() >= _FEWEST_EXAMPLES * len(values)
            and _goes_with_labels(ids[repeats], labels[is_known][repeats], labels)
            and (pattern or not reading.masks)
        ):
            what = f"a part of their name, such as {names[sizes.argmax()]}"
            flag = f"--group_pattern='{pattern}'" if pattern else f"--group_column={heading}"
            what = what if pattern else f"their {heading}"
            suspects.append(_Suspect(not is_being, not is_named, len(names), what, flag))
    if not suspects:
        return []
    widest = min(suspects, key=lambda x: x[:3])
    has_groups = source.parts["train"].groups is not None
    otherwise = "--group_pattern= to keep the present groups" if has_groups else "--nogroups"
    return [
        f"some examples share {widest.what}, and scores are too high if such examples are both "
        f"trained and tested on: give {widest.flag} or, if they are independent, {otherwise}"
    ]


def _candidates(source: Source, has_masks: bool) -> Iterator[tuple[str, str | None, np.ndarray]]:
    """Yields a heading or a pattern, and each example's value as text, or "" if it has none."""
    parts = source.parts.values()
    for heading in dict.fromkeys(name for x in parts for name in x.columns):
        columns = [x.columns.get(heading, np.full(len(x.names), "")) for x in parts]
        yield heading, None, np.concatenate(columns).astype(str)
    for pattern in _name_parts(has_masks) if source.root else ():
        yield "", pattern, np.array([y for x in parts for y in matches_in(x.names, pattern)])


def _name_parts(has_masks: bool) -> list[str]:
    """Returns patterns for the parts of a file's name that could name a group."""
    less_last_counter, last_word = r"([^/]*[^/\d])\d+[^/\d]*$", r"([^/_ -]+)\.\w+$"
    first_number, words = r"(\d+)[^/]*$", range(_MOST_WORDS)
    first_words = [rf"([^/]+?(?:[_ -][^/]+?){{{n}}})[_ -][^/]*$" for n in words]
    one_word = [rf"(?:[^/_ -]+[_ -]){{{n}}}([^/_ .-]+)[^/]*$" for n in words[1:]]
    # Without labels to go with, a tile's row or column could not be told from its slide.
    elsewhere = [] if has_masks else [first_number, *one_word, last_word]
    return [NAMED_BEING, less_last_counter, *first_words, *elsewhere]


def _goes_with_labels(ids: np.ndarray, labels: np.ndarray, all_labels: np.ndarray) -> bool:
    """Returns whether values are many, are finer than the classes, and nearly each has one label.

    If one class has most examples, many values have one label by chance. With masks, all do.
    """
    _, ids, sizes = np.unique(ids, return_inverse=True, return_counts=True)
    shares = np.bincount(all_labels) / len(all_labels)
    if len(sizes) < max(_FEWEST_VALUES, _VALUES_PER_CLASS * len(shares)):
        return False
    mixed = np.count_nonzero(np.bincount(np.unique(np.c_[ids, labels], axis=0)[:, 0]) > 1)
    by_chance = sum(
        n * (1 - (shares**size).sum()) for size, n in enumerate(np.bincount(sizes)) if n
    )
    return len(shares) == 1 or (by_chance >= _MIXED_BY_CHANCE and mixed <= _NEARLY_NONE * by_chance)


def _labels(source: Source, has_masks: bool) -> np.ndarray:
    """Numbers each example's label, or its set of labels. All masks count as one label."""
    if has_masks:
        return np.zeros(sum(len(x.names) for x in source.parts.values()), int)
    labels = np.concatenate([x.labels for x in source.parts.values()])
    return np.unique(labels, axis=0, return_inverse=True)[1].ravel()


def _units(source: Source, has_folds: bool) -> np.ndarray:
    """Numbers what no split divides: a part that stays whole, or else a group or an example."""
    divided = [] if len(source.parts) == 3 else ["train"]
    divided = ["train", "validation"] if has_folds else divided
    units = []
    for split, part in source.parts.items():
        within = part.names if part.groups is None else part.groups
        units += [f"{split} {x if split in divided else ''}" for x in within]
    return np.unique(units, return_inverse=True)[1]


def _count_pairs(first: np.ndarray, second: np.ndarray) -> int:
    return len(np.unique(first * (second.max() + 1) + second))
