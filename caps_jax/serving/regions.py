"""Occlusion maps: which regions of an image support a classifier's prediction."""

from collections.abc import Sequence

import numpy as np
from flax import nnx
from jax import Array
from PIL import Image

from caps_jax.reports.pictures import tinted, to_picture
from caps_jax.serving.model import TrainedModel

_CELLS, _COVERED = 12, 3  # The side of the grid and the side of a cover, in cells.
_SIDE = 384


def evidence(model: TrainedModel, pixels: np.ndarray, batch_size: int) -> np.ndarray:
    """Returns, for each cell of a grid, how far the top class's margin falls when it is covered.

    The margin is in logits, over the second class or, with several labels, over the threshold. A
    cover has the image's median colour. Any flat patch disturbs a network, so the fall is measured
    from the median margin over all covers.
    """
    rows, columns = (np.arange(side) * _CELLS // side for side in pixels.shape[:2])
    starts, cells = np.arange(1 - _COVERED, _CELLS)[:, None], np.arange(_CELLS)
    spans = (starts <= cells) & (cells < starts + _COVERED)
    covers = [a[:, None] & b for a in spans for b in spans]
    fill = np.median(pixels, (0, 1)).astype(pixels.dtype)
    images = [pixels, *(np.where(x[rows][:, columns, None], fill, pixels) for x in covers)]
    logits = _logits(model, images, batch_size)
    best = logits[0].argmax()
    margin = logits[:, best] - (0 if model.multi_label else np.delete(logits, best, 1).max(1))
    return np.tensordot(np.median(margin[1:]) - margin[1:], np.array(covers), 1) / _COVERED**2


def draw(image: np.ndarray, values: np.ndarray) -> Image.Image:
    """Returns the image beside a copy that is red where `values` are positive, and else blue."""
    left = to_picture(image, _SIDE).convert("RGB")
    right = tinted(left, values / (np.abs(values).max() or 1), Image.Resampling.BICUBIC)
    return Image.fromarray(np.hstack([np.asarray(left), np.asarray(right)]))


def _logits(model: TrainedModel, images: Sequence[np.ndarray], batch_size: int) -> np.ndarray:
    batches = (images[start : start + batch_size] for start in range(0, len(images), batch_size))
    parts = [_batch_logits(model, np.resize(x, (batch_size, *model.image_shape))) for x in batches]
    return np.concatenate(parts, dtype=np.float32)[: len(images)]


@nnx.jit
def _batch_logits(model: TrainedModel, images: np.ndarray) -> Array:
    return model(images).logits.astype(np.float32)
