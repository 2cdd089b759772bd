"""Tells grey data from colour, when a few images or pixels are the exception."""

import numpy as np

from caps_jax.data.dataset import Split, classes_of
from caps_jax.support.errors import some_of

_STRAY_SHARE = 0.05
_LEAST_SPREAD, _MOST_JUDGED = 2, 2000


def is_colourful(images: np.ndarray) -> bool:
    """Whether most of them have more colour than a small mark gives."""
    few = images[:: 1 + len(images) // _MOST_JUDGED]
    return images.shape[3] == 3 and bool(np.median(spread(few)) >= _LEAST_SPREAD)


def spread(images: np.ndarray) -> np.ndarray:
    """The mean gap between the highest and the lowest channel, for each of `[N, H, W, 3]`."""
    chunks = np.array_split(images, 1 + images.size // 2**22)
    planes = (np.moveaxis(chunk, -1, 0) for chunk in chunks)
    gaps = (np.maximum(np.maximum(r, g), b) - np.minimum(np.minimum(r, g), b) for r, g, b in planes)
    return np.concatenate([gap.mean((1, 2)) for gap in gaps])


def strays(train: Split, names: np.ndarray) -> tuple[bool, list[str]]:
    """Whether colour is an accident in these images, and a note that names those that have it.

    It is, if few have any, and it marks no class.
    """
    coloured = spread(train.images) > 0
    if not coloured.any() or is_colourful(train.images):
        return False, []
    labels = classes_of(train.labels)
    members = labels.T > 0 if labels.ndim == 2 else (labels == n for n in np.unique(labels))
    marks_a_class = any(2 * coloured[rows].sum() > rows.sum() for rows in members)
    accident = coloured.mean() <= _STRAY_SHARE and not marks_a_class
    outcome = "are read as grey" if accident else "get the defaults for grey images"
    named = some_of([*map(str, names[coloured])])
    return accident, [f"The images {outcome}, though some colour is in {coloured.sum():,}: {named}"]
