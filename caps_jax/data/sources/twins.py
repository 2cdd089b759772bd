"""Finds the files among a class's images that are masks or copies of others."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from caps_jax.data.decoding.images import Decoding, conform
from caps_jax.data.sources.files import Tree, is_picture, paths_by
from caps_jax.data.sources.source import sample
from caps_jax.support.errors import some_of

_MASK_WORD = re.compile(
    r"[-_. ]?(?<![a-z])(masks?|seg|segmentations?|gt|ground.?truths?|labels?|anno\w*|superpixels)"
    r"(?![a-z])",
    re.IGNORECASE,
)
_IMAGE_WORD = re.compile(r"[-_. ]?(?<![a-z])(images?|imgs?)(?![a-z])", re.IGNORECASE)
_PAIRS_COMPARED, _THUMBNAIL, _ALIKE, _TWO_VALUES = 16, (16, 16, 1), 0.97, 0.9


def without_role_words(name: str) -> str:
    """Removes words such as "mask" and "image" from a file's name."""
    return _IMAGE_WORD.sub("", _MASK_WORD.sub("", name))


def doubt_about_twins(tree: Tree, files: Sequence[Path]) -> list[str]:
    """Finds paths that differ only in a word such as "mask", or in their suffix alone."""
    has_masks = any(_MASK_WORD.search(tree.name(x)) for x in files)
    names = {}
    for path in files:
        has_suffix = is_picture(path) or path.suffix == ".dcm"
        name = tree.name(path.with_suffix("") if has_suffix else path)
        names[path] = Path(without_role_words(name) if has_masks else name)
    pairs = sample([paths[:2] for paths in paths_by(names).values() if paths[1:]], _PAIRS_COMPARED)
    twins = [x for x in pairs if x[0].with_suffix("") != x[1].with_suffix("") or _are_related(*x)]
    if not twins:
        return []
    named = some_of([" and ".join(map(tree.name, pair)) for pair in twins], 3, "; ")
    return [
        f"of {named}, one may be a mask or a copy of the other: leave those out with "
        "--exclude=PATTERN, or give --layout=literal if each is an example"
    ]


def _are_related(first: Path, second: Path) -> bool:
    """Returns whether two images look alike, or just one of them is nearly all of two values."""
    try:
        images = [Decoding().read(path) for path in (first, second)]
    except ValueError:  # Reading reports it.
        return True
    counts = [np.sort(np.unique(x[..., 0], return_counts=True)[1]) for x in images]
    are_plain = [x[-2:].sum() > _TWO_VALUES * x.sum() for x in counts]
    small = [conform(x, _THUMBNAIL).ravel() for x in images]
    with np.errstate(invalid="ignore"):
        return are_plain[0] != are_plain[1] or np.corrcoef(small)[0, 1] > _ALIKE
