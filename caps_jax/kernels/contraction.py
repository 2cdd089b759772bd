"""Matrix products over strided axes on the "cpu" back end, by cpp/contraction.h."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from jax import Array

from caps_jax.kernels import native

Strides = Mapping[str, int]  # in values, by the letter of an axis

_BLOCK = 192 * 64  # values of the result: the least that is worth a task
_ENOUGH_TASKS = 8
_LEAST_DEPTH = 512  # of a part


def einsum(subscripts: str, *operands: Array) -> Array:
    """As `jnp.einsum` of two float32 arrays, without transposed copies, and with no derivative.

    It adds up the products of several pairs, if they are given in turn. The result's last axes
    should come from the second operand, since they lie in the vector lanes.
    """
    letters, (left, right) = subscripts.replace("->", ",").split(","), operands[:2]
    sizes = dict(zip(letters[0] + letters[1], left.shape + right.shape, strict=True))
    shape = tuple(sizes[x] for x in letters[2])
    strides = map(strides_of, letters, (left.shape, right.shape, shape))
    return contract(operands, sizes, [*strides], shape)


def strides_of(letters: str, shape: Sequence[int]) -> dict[str, int]:
    """The strides of a dense array."""
    return {x: math.prod(shape[n + 1 :]) for n, x in enumerate(letters)}


def contract(
    operands: Sequence[Array],
    sizes: Mapping[str, int],
    strides: Sequence[Strides],
    shape: tuple[int, ...],
    batch: str | None = None,
) -> Array:
    """Multiplies two strided views, and sums over the axes that the result does not have.

    Args:
        operands: Left and right, or several such pairs in turn, whose products are added.
        sizes: Of each axis.
        strides: Of the axes on the left, on the right and in the result. Views may overlap.
        shape: Of the result.
        batch: For a result whose view overlaps or has gaps, its leading axis. Values that fall on
            the same place are then added up.
    """
    (in_left, in_right, in_result), terms = strides, len(operands) // 2
    groups = [
        [x for x in in_result if x in in_left and (x in in_right or x == batch)],
        [x for x in in_result if x not in in_right and x != batch],
        [x for x in in_result if x not in in_left],
        [x for x in in_right if x not in in_result],
    ]
    axes = [
        (n, sizes[x], *(view.get(x, 0) for view in strides))
        for n, group in enumerate(groups)
        for x in group
        if sizes[x] != 1
    ]
    counts = [x.size for x in operands] + [math.prod(shape)]
    for view, size in zip([in_left, in_right] * terms + [in_result], counts, strict=True):
        last = sum((sizes[x] - 1) * stride for x, stride in view.items())
        assert last < size or 0 in sizes.values(), "the C++ trusts that a view lies in its array"
    entries, rows, columns, depth = (math.prod(sizes[x] for x in group) for group in groups)
    tasks = max(1, entries * math.ceil(rows * columns / _BLOCK))
    parts = 1 if batch else max(1, min(_ENOUGH_TASKS // tasks, terms * depth // _LEAST_DEPTH))
    attributes = {"axes": np.array(axes, np.int64).ravel(), "overlapping": bool(batch)}
    return native.add_parts(
        *native.call("caps_contract", [(parts, *shape)], *operands, **attributes)
    )
