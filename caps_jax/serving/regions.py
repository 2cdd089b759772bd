"""Which regions of an image made the answer, by covering each in turn. It suits any classifier."""

from collections.abc import Sequence

import numpy as np
from flax import nnx
from jax import Array
from PIL import Image

from caps_jax.models.trained import TrainedModel
from caps_jax.reports.pixels import to_picture
from caps_jax.reports.routing_maps import tinted

_CELLS, _COVERED = 12, 3  # along each side
_SIDE = 384


def evidence(model: TrainedModel, pixels: np.ndarray, batch_size: int) -> np.ndarray:
    """For each cell of a grid, how far the best class's lead falls while the cell is covered.

    The lead is in logits, over the best other class or, with several labels, over the threshold.
    A cover has the image's median colour. Any flat patch disturbs a network, so the fall is counted
    from the median over all covers.
    """
    rows, columns = (np.arange(side) * _CELLS // side for side in pixels.shape[:2])
    firsts, cells = np.arange(1 - _COVERED, _CELLS)[:, None], np.arange(_CELLS)
    spans = (firsts <= cells) & (cells < firsts + _COVERED)
    covers = [a[:, None] & b for a in spans for b in spans]
    plain = np.median(pixels, (0, 1)).astype(np.uint8)
    images = [pixels, *(np.where(x[rows][:, columns, None], plain, pixels) for x in covers)]
    logits = _logits(model, images, batch_size)
    best = logits[0].argmax()
    lead = logits[:, best] - (0 if model.multi_label else np.delete(logits, best, 1).max(1))
    return np.tensordot(np.median(lead[1:]) - lead[1:], np.array(covers), 1) / _COVERED**2


def draw(image: np.ndarray, values: np.ndarray) -> Image.Image:
    """The image, and a copy that is red where it speaks for the answer and blue where against."""
    left = to_picture(image, _SIDE).convert("RGB")
    right = tinted(left, values / (np.abs(values).max() or 1), Image.Resampling.BICUBIC)
    return Image.fromarray(np.hstack([np.asarray(left), np.asarray(right)]))


def _logits(model: TrainedModel, images: Sequence[np.ndarray], size: int) -> np.ndarray:
    batches = (images[start : start + size] for start in range(0, len(images), size))
    parts = [_batch_logits(model, np.resize(x, (size, *model.image_shape))) for x in batches]
    return np.concatenate(parts, dtype=np.float32)[: len(images)]


@nnx.jit
def _batch_logits(model: TrainedModel, images: np.ndarray) -> Array:
    return model(images).logits.astype(np.float32)
