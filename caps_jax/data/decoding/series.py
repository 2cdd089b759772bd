"""Signals: arrays `[N, L, C]` in any units, in which a shorter series ends in NaN."""

from collections.abc import Iterable

import numpy as np

from caps_jax.data.decoding.pixels import PixelRange, as_range

MAX_LENGTH = 2**20


def with_nan(series: np.ma.MaskedArray) -> np.ndarray:
    return np.ma.filled(series.astype(np.float64), np.nan)


def lengths_of(series: np.ndarray, first_row: int | None = None) -> np.ndarray:
    """Returns each series' length. `first_row` numbers the rows in messages.

    Raises:
        ValueError: A value is infinite, or NaN stands anywhere but at the end.
    """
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


def measure_range(chunks: Iterable[np.ma.MaskedArray]) -> PixelRange:
    """Returns each channel's mean, and its mean plus its standard deviation.

    Those are the values that become 0 and 1. A constant channel becomes 0.
    """
    moments = []
    for chunk in map(with_nan, chunks):
        steps = chunk[~np.isnan(chunk[..., 0])]
        offsets = steps - steps[0]  # So a constant's mean and variance have no rounding error.
        moments.append((len(steps), steps[0] + offsets.mean(0), offsets.var(0)))
    counts, means, variances = map(np.array, zip(*moments, strict=True))
    mean = means[0] + np.average(means - means[0], 0, counts)
    std = np.sqrt(np.average(variances + (means - mean) ** 2, 0, counts))
    is_constant = std <= 1e-14 * np.abs(mean)
    return as_range(mean, mean + np.where(is_constant, np.maximum(np.abs(mean), 1), std))


def scaled(series: np.ma.MaskedArray, value_range: PixelRange) -> np.ndarray:
    low, high = np.array(value_range)
    return ((with_nan(series) - low) / (high - low)).astype(np.float32)
