"""What each dimension of a class capsule stands for, as in figure 4 of the paper."""

import numpy as np
from flax import nnx

from caps_jax.reports.pixels import to_picture

NUDGES = np.linspace(-0.25, 0.25, 11, dtype=np.float32)
MOST_DIMS = 32

_LARGEST_SIDE = 48
_decode = nnx.jit(lambda decoder, capsules, targets: decoder(capsules, targets))


def perturb(decoder: nnx.Module, capsules: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Redraws the longest of `[J, O]` with its first dimensions nudged, as small uint8 images.

    The result is `[dimensions, nudges, H, W, C]`.
    """
    capsules = np.asarray(capsules, np.float32)
    targets = np.broadcast_to(
        np.arange(len(lengths)) == lengths.argmax(), (len(NUDGES), len(lengths))
    )
    rows = []
    for direction in np.eye(min(capsules.shape[1], MOST_DIMS), capsules.shape[1], dtype=np.float32):
        drawn = np.asarray(_decode(decoder, capsules + NUDGES[:, None, None] * direction, targets))
        side = min(max(drawn.shape[1:3]), _LARGEST_SIDE)
        rows.append([np.atleast_3d(np.asarray(to_picture(image, side))) for image in drawn])
    return np.array(rows)


def as_grid(drawn: np.ndarray) -> np.ndarray:
    """One image, with a row for each dimension and a white line between the pictures."""
    drawn = np.pad(drawn, [(0, 0), (0, 0), (0, 1), (0, 1), (0, 0)], constant_values=255)
    dims, nudges, height, width, channels = drawn.shape
    return drawn.swapaxes(1, 2).reshape(dims * height, nudges * width, channels)
