"""Tells whether images have colour."""

import numpy as np

from caps_jax.data.dataset import Split, classes_of
from caps_jax.data.tiles import Ragged
from caps_jax.support.errors import some_of

_MAX_STRAY_FRACTION = 0.05
_MIN_CHROMA, _MAX_SAMPLED = 2, 2000


def is_colourful(images: np.ndarray) -> bool:
    """Returns whether most images have more colour than a small coloured mark would give."""
    sample = images[:: 1 + len(images) // _MAX_SAMPLED]
    return images.shape[3:] == (3,) and bool(np.median(_chroma(sample)) >= _MIN_CHROMA)


def _chroma(images: np.ndarray) -> np.ndarray:
    """Returns the mean gap between each image's highest and lowest channel, in levels of 8 bits."""
    if isinstance(images, Ragged):
        return np.concatenate([_chroma(x[None]) for x in images])
    chunks = np.array_split(images, 1 + images.size // 2**22)
    planes = (np.moveaxis(chunk, -1, 0) for chunk in chunks)
    gaps = (np.maximum(np.maximum(r, g), b) - np.minimum(np.minimum(r, g), b) for r, g, b in planes)
    means = np.concatenate([gap.mean((1, 2)) for gap in gaps])
    return means if images.dtype == np.uint8 else 255 * means


def has_stray_colour(train: Split, names: np.ndarray) -> tuple[bool, list[str]]:
    """Returns whether the images are grey but for stray colour, and a note on those that have it.

    Colour is stray if few images have any, and no class has it in most of its images.
    """
    coloured = _chroma(train.images) > 0
    if not coloured.any() or is_colourful(train.images):
        return False, []
    labels = classes_of(train.labels)
    members = labels.T > 0 if labels.ndim == 2 else (labels == n for n in np.unique(labels))
    marks_a_class = any(2 * coloured[rows].sum() > rows.sum() for rows in members)
    is_stray = coloured.mean() <= _MAX_STRAY_FRACTION and not marks_a_class
    outcome = "are read as grey" if is_stray else "get the defaults for grey images"
    named = some_of([*map(str, names[coloured])])
    return is_stray, [f"The images {outcome}, though some colour is in {coloured.sum():,}: {named}"]
