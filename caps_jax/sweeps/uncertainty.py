"""The interval on a difference between two settings, as a claim about new seeds and new data."""

import math
from collections.abc import Sequence

import numpy as np
from scipy import special

from caps_jax.support.intervals import Interval

_ERROR_RATE = 0.05


def interval(
    differences: Sequence[float], replicates: Sequence[np.ndarray], comparisons: int
) -> Interval | None:
    """Returns an interval on the mean difference, or None if there is too little to go by.

    Two sources of luck each give a margin. They are added in squares, which covers at least as
    often as each alone (Banerjee, 1961). Bonferroni's correction makes all of a sweep's intervals
    hold together, 19 times in 20.

    - The margin for the seeds or folds is Student's. Two seeds' scores may tie by chance, so their
      variance is taken to be at least what their disagreement on single examples implies.
    - That for the scored examples inverts a score test, as Wilson's interval does. Student's would
      be too narrow for a few groups, whose examples tend to be all right or all wrong.

    Args:
        differences: The difference of the scores for each seed or fold.
        replicates: For each set of scored examples, each seed's difference without each of its
            blocks, `[seeds, blocks]`. Folds have a set each, and seeds share one.
        comparisons: The number of differences that could have been claimed.
    """
    level = 1 - _ERROR_RATE / (2 * comparisons)
    z = special.ndtri(level)
    degrees = sum(x.shape[1] - 1 for x in replicates)
    if len(differences) < 2 or degrees + 1 <= z**2:
        return None
    disagreement = _jackknife_variance(replicates[0] - replicates[0].mean(0)).sum()
    variance = max(np.var(differences, ddof=1), disagreement / (len(differences) - 1))
    variance_of_runs = variance / len(differences)
    of_each_set = [_jackknife_variance(x.mean(0)) for x in replicates]
    variance_of_examples = sum(of_each_set) / len(replicates) ** 2
    margin = math.hypot(
        special.stdtrit(len(differences) - 1, level) * math.sqrt(variance_of_runs),
        z * math.sqrt(variance_of_examples * degrees / (degrees + 1 - z**2)),
    )
    mean = float(np.mean(differences))
    return (mean - margin, mean + margin) if math.isfinite(margin) else None


def _jackknife_variance(replicates: np.ndarray) -> np.ndarray:
    return (replicates.shape[-1] - 1) * np.var(replicates, -1)
