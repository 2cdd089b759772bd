"""The scale of a run's training examples, and the check of any later examples against it."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from caps_jax.data.kind import Kind

ADVICE = "save them on the scale of the training data or, if they are, give --nocheck_scale"

_VALUES_MEASURED, _FEWEST_MEASURED, _MOST_MEASURED = 2**23, 64, 2000
_RARE, _MANY = 0.01, 0.25  # These are shares of the examples.
_FLAT, _VERY_FLAT = 1 / 2, 1 / 16  # These are factors on `least_span`.
_FEW_PICTURES = 8


class Scale(NamedTuple):
    """Each channel's measures over the training split, with pictures taken as floats in 0..1.

    Attributes:
        low, high, mean, std: Of all its values. A constant channel has a span and a std of 1.
        least_span: The span of values within one example, which nearly all examples exceed.
    """

    low: tuple[float, ...]
    high: tuple[float, ...]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    least_span: tuple[float, ...]

    @classmethod
    def of(cls, examples: np.ndarray, kind: Kind) -> "Scale":
        """Measures an even sample of the examples."""
        sample = [*_sample(examples)]
        lows, highs = _extents(sample)
        low, high = lows.min(0), highs.max(0)
        if kind.dtype == np.uint8:  # A picture keeps its hues.
            low, high = np.full_like(low, low.min()), np.full_like(high, high.max())
        values = np.concatenate(sample)
        is_constant = highs.max(0) == lows.min(0)
        std = np.where(is_constant, 1, values.std(0, np.float64))
        spans = np.ma.masked_equal(highs - lows, 0).T
        least_span = [np.quantile(x.compressed(), _RARE) if x.count() else 0 for x in spans]
        high = np.where(high > low, high, low + 1)
        measures = low, high, values.mean(0, np.float64), std, least_span
        return cls(*(tuple(map(float, x)) for x in measures))

    @classmethod
    def assumed(cls, kind: Kind) -> "Scale":
        """Returns a scale for a run that has none, by which only gross errors are found."""
        low, high = (-25.0, 25.0) if kind is Kind.SERIES else (0.0, 1.0)
        return cls((low,), (high,), (0.0,), (1.0,), (1 / 64,))

    def misfit(self, examples: Sequence[np.ndarray], are_clipped: Sequence[bool]) -> str | None:
        """Says how many of some examples seem to be on another scale, unless only a few are.

        `are_clipped` says which ones, or which of a sample, the run's pixel range has spoilt.
        """
        lows, highs = _extents([*_sample(examples)])
        low, high, least_span = map(np.array, (self.low, self.high, self.least_span))
        is_far = (np.maximum(highs - high, low - lows) > high - low).any(1)
        far = max(is_far.mean(), np.mean(are_clipped) if len(are_clipped) else 0)
        if far > _MANY:
            return f"{far:.0%} would be cut off or left blank by the range of the training data"
        with np.errstate(divide="ignore", invalid="ignore"):
            # A blank channel, now or in training, says nothing of the scale.
            log_ratios = np.ma.masked_invalid(np.log((highs - lows) / least_span))
        is_flat = (log_ratios.mean(1) < np.log(_FLAT)) | (log_ratios.min(1) < np.log(_VERY_FLAT))
        if examples[0].dtype == np.uint8 and len(examples) < _FEW_PICTURES:  # They may be dark.
            is_flat = log_ratios.max(1) < np.log(_VERY_FLAT)
        if (flat := is_flat.filled(False).mean()) > _MANY:
            return f"{flat:.0%} vary far less than the training data"
        return None


def _sample(examples: Sequence[np.ndarray] | np.ndarray) -> Iterable[np.ndarray]:
    """Yields some examples as floats `[values, C]`, without padding. Large ones are thinned."""
    count = int(np.clip(_VALUES_MEASURED // examples[0].size, _FEWEST_MEASURED, _MOST_MEASURED))
    # An even stride could fall in step with the order of the classes.
    for row in np.random.RandomState(0).permutation(len(examples))[:count]:
        x = examples[row].reshape(-1, examples[row].shape[-1])
        excess = x.size * _FEWEST_MEASURED // _VALUES_MEASURED
        x = x[:: excess | 1]  # An odd stride does not keep to a few columns of an even width.
        yield x / np.float32(255) if x.dtype == np.uint8 else x[~np.isnan(x[:, 0])]


def _extents(examples: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Returns each example's lowest and highest value in each channel, both `[N, C]`."""
    lows, highs = np.array([(x.min(0), x.max(0)) for x in examples], np.float64).swapaxes(0, 1)
    return lows, highs
