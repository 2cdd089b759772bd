"""The confidence interval that sweeps and benchmarks put on a mean."""

import math
import statistics
from collections.abc import Sequence

import scipy  # It imports each subpackage on first use, which keeps commands quick.

Interval = tuple[float, float]


def t_interval(values: Sequence[float]) -> Interval | None:
    """Returns Student's 95% interval for the mean, or None if there are under two values.

    >>> [round(x, 3) for x in t_interval([1, 2, 3])]
    [-0.484, 4.484]
    """
    if (count := len(values)) < 2:
        return None
    mean, error = statistics.fmean(values), statistics.stdev(values) / math.sqrt(count)
    margin = float(scipy.special.stdtrit(count - 1, 0.975)) * error
    return mean - margin, mean + margin
