"""Signals: arrays `[N, L, C]` in any units, in which a shorter series ends in NaN."""

from collections.abc import Iterable

import numpy as np

from caps_jax.data.pixels import FLAT, PixelRange, as_range
from caps_jax.support.errors import RunError

MAX_LENGTH = 2**20

_FAR, _FAINT = 50, 1 / 300  # in standard deviations of the training data


def lengths_of(series: np.ndarray, first_row: int | None = None) -> np.ndarray:
    """Returns each series' length. `first_row` numbers the rows in messages.

    Raises:
        ValueError: A value is no real number, or NaN stands anywhere but at the end.
    """
    if series.dtype.kind not in "biuf":
        raise ValueError(f"a series must hold real numbers, got {series.dtype}")
    is_nan = np.isnan(series)
    lengths = (~is_nan.all(2)).sum(1)
    is_padding = np.arange(series.shape[1]) >= lengths[:, None]
    has_gaps = (is_nan != is_padding[..., None]).any((1, 2))
    faults = {
        "is all NaN": lengths == 0,
        "has an infinite value": np.isinf(series).any((1, 2)),
        "has NaN that is not at the end of all its channels: fill the gaps": has_gaps,
    }
    for fault, rows in faults.items():
        if rows.any():
            name = "the series" if first_row is None else f"series {first_row + rows.argmax()}"
            raise ValueError(f"{name} {fault}")
    return lengths


def with_length(series: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Pads or trims the NaN of floats `[..., L, C]`, to give each series a `shape` (L, C)."""
    (length, channels), own = shape, series.shape[-2]
    if series.shape[-1] != channels:
        raise ValueError(
            f"the model takes series of [length, {channels}], and this is {series.shape[-2:]}"
        )
    if not np.isnan(series[..., length:, :]).all():
        raise ValueError(f"the model takes series of up to {length:,} steps: cut this into windows")
    margins = [(0, 0)] * (series.ndim - 2) + [(0, max(0, length - own)), (0, 0)]
    return np.pad(series[..., :length, :], margins, constant_values=np.nan)


def measure_range(chunks: Iterable[np.ndarray], is_used: np.ndarray | None = None) -> PixelRange:
    """Returns each channel's mean, and its mean plus its standard deviation.

    Those are the values that become 0 and 1. A constant channel becomes 0. `is_used` says which
    series count.
    """
    moments, done = [], 0
    for chunk in chunks:
        used = chunk if is_used is None else chunk[is_used[done : done + len(chunk)]]
        steps, done = used[~np.isnan(used[..., 0])].astype(np.float64), done + len(chunk)
        moments += [(len(steps), *_moments(steps))] if len(steps) else []
    counts, means, variances = map(np.array, zip(*moments, strict=True))
    mean = np.average(means, 0, counts)
    std = np.sqrt(np.average(variances + (means - mean) ** 2, 0, counts))
    is_constant = std <= 1e-14 * np.abs(mean)
    return as_range(mean, mean + np.where(is_constant, np.maximum(np.abs(mean), 1), std))


def _moments(steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns each channel's mean and variance. Those of a constant have no rounding error."""
    offsets = steps - steps[0]
    return steps[0] + offsets.mean(0), offsets.var(0)


def check_no_channel_is_flat(chunk: np.ndarray, value_range: PixelRange) -> None:
    """Refuses a scale that a few extreme values have stretched, as a mark for "no data" does."""
    x = chunk.astype(np.float64)
    typical = np.median(np.nanmedian(np.abs(x - np.nanmedian(x, 1, keepdims=True)), 1), 0)
    stds = np.broadcast_to(np.subtract(*value_range[::-1]), typical.shape)
    for n in np.flatnonzero((typical > 0) & (typical < FLAT * stds)):
        raise RunError(
            f"channel {n + 1} has a standard deviation of {stds[n]:.3g}, but varies by only "
            f"{typical[n]:.3g} in a typical series. If an extreme value marks missing data, fill "
            "the gaps, and pad with NaN. If the values are real, give --layout=literal, and "
            "perhaps --standardize"
        )


def scaled(series: np.ndarray, value_range: PixelRange) -> np.ndarray:
    low, high = np.array(value_range)
    return ((series.astype(np.float64) - low) / (high - low)).astype(np.float32)


def is_far_off(scaled_series: np.ndarray) -> bool:
    """Returns whether some channel seems to be in other units than the training data."""
    steps = scaled_series.reshape(-1, scaled_series.shape[-1])
    typical, spread = np.nanmedian(np.abs(steps), 0), np.nanstd(steps - steps[:1], 0)
    return bool(((typical > _FAR) | ((spread > 0) & (spread < _FAINT))).any())
