"""Scores a split again without each block of its examples, which shows the luck of their draw.

This is the delete-a-group jackknife. The blocks follow from the split alone, so two runs on one
split can be paired block by block.
"""

import numpy as np

from caps_jax.tasks.bootstrap import float_or_none
from caps_jax.tasks.task import Task

MAX_BLOCKS = 100


def weights(count: int, groups: np.ndarray | None) -> np.ndarray:
    """Returns `[N, R]`, with a 0 where an example is in a block. A group is never divided."""
    units = np.arange(count) if groups is None else np.unique(groups, return_inverse=True)[1]
    blocks = np.random.RandomState(0).permutation(units.max() + 1) % MAX_BLOCKS
    return (blocks[units, None] != np.arange(blocks.max() + 1)).astype(np.float64)


def replicates(
    task: Task,
    score: str,
    metrics: dict[str, np.ndarray],
    outputs: np.ndarray,
    labels: np.ndarray,
    groups: np.ndarray | None,
) -> list[float | None]:
    """Returns a score without each block. It is None where the rest does not define it."""
    kept = weights(len(outputs), groups)
    with np.errstate(invalid="ignore"):
        if score in metrics:
            values = metrics[score] @ kept / kept.sum(0)
        else:
            values = task.weighted(outputs, labels, kept)[score]
    return [float_or_none(x) for x in values]
