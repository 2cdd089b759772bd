"""What each dimension of a class capsule stands for, as in figure 4 of the paper."""

import numpy as np
from flax import nnx

NUDGES = np.linspace(-0.25, 0.25, 11, dtype=np.float32)

_decode = nnx.jit(lambda decoder, capsules, targets: decoder(capsules, targets))


def perturb(decoder: nnx.Module, capsules: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Redraws the longest of `[J, O]` with each dimension nudged: `[O, nudges, H, W, C]`."""
    capsules = np.asarray(capsules, np.float32)
    classes, dims = capsules.shape
    nudged = capsules + (np.eye(dims, dtype=np.float32)[:, None] * NUDGES[:, None])[:, :, None]
    longest = np.arange(classes) == lengths.argmax()
    targets = np.broadcast_to(longest, nudged.shape[:-1])
    return np.asarray(_decode(decoder, nudged, targets), np.float32)


def as_grid(drawn: np.ndarray) -> np.ndarray:
    """One image, with a row for each dimension and a white line between the pictures."""
    drawn = np.pad(drawn, [(0, 0), (0, 0), (0, 1), (0, 1), (0, 0)], constant_values=1)
    dims, nudges, height, width, channels = drawn.shape
    return drawn.swapaxes(1, 2).reshape(dims * height, nudges * width, channels)
