"""Signals: arrays `[N, L, C]` in any units, in which a shorter series ends in NaN."""

from collections.abc import Iterable

import numpy as np

from caps_jax.data.pixels import PixelRange, as_range

MAX_LENGTH = 2**20

_FAR = 50  # standard deviations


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
        moments += [(len(steps), steps.mean(0), steps.var(0))] if len(steps) else []
    counts, means, variances = map(np.array, zip(*moments, strict=True))
    mean = np.average(means, 0, counts)
    std = np.sqrt(np.average(variances + (means - mean) ** 2, 0, counts))
    is_constant = std <= 1e-14 * np.abs(mean)
    return as_range(mean, mean + np.where(is_constant, np.maximum(np.abs(mean), 1), std))


def scaled(series: np.ndarray, value_range: PixelRange) -> np.ndarray:
    low, high = np.array(value_range)
    return ((series.astype(np.float64) - low) / (high - low)).astype(np.float32)


def is_far_off(scaled_series: np.ndarray) -> bool:
    """Returns whether some channel seems to be in other units than the training data."""
    typical = np.nanmedian(np.abs(scaled_series).reshape(-1, scaled_series.shape[-1]), 0)
    return bool((typical > _FAR).any())
