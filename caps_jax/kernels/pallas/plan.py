"""How a platform pads the arrays and cuts up the work."""

import dataclasses
import math
from typing import Any, NamedTuple


class Work(NamedTuple):
    """A count for each axis that the kernels loop over."""

    row_blocks: int
    positions: int
    types: int


@dataclasses.dataclass(frozen=True)
class Plan:
    """Everything in which the platforms differ.

    Attributes:
        lanes: The examples in a row block, which is the last axis of every array but `w`.
        in_dim, out_dim: D and O, padded.
        tile: The parents that one product makes votes for.
        sums_block, gradients_block: What one step of each kernel's grid takes.
        sequential: Steps run in order and add to one result. If not, each has a result of its own.
        sums_options, gradients_options: Each kernel's compiler parameters.
    """

    lanes: int
    in_dim: int
    out_dim: int
    tile: int
    sums_block: Work
    gradients_block: Work
    sequential: bool
    sums_options: Any
    gradients_options: Any


def round_up(n: int, multiple: int) -> int:
    return math.ceil(n / multiple) * multiple


def even_block(count: int, most: int) -> int:
    """A block size of at most `most`, and at least 1, that leaves little padding."""
    return math.ceil(count / math.ceil(count / max(1, most)))
