"""Matrix products over strided axes for the "cpu" back end. The kernel is cpp/contraction.h."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from jax import Array

from caps_jax.kernels import native

Strides = Mapping[str, int]  # Maps the letter of an axis to its stride, in values.

_MIN_TASK_SIZE = 192 * 64  # The fewest values of the result that are worth a task.
_TARGET_TASKS = 8
_MIN_PART_DEPTH = 512  # A long sum is split into parts of at least this many terms.


def einsum(subscripts: str, *operands: Array) -> Array:
    """Like `jnp.einsum` of two float32 arrays, without transposed copies. Not differentiable.

    If several pairs of operands are given in a row, their products are added. The result's last
    axes should come from the second operand, because the kernel vectorises over them.
    """
    letters, (left, right) = subscripts.replace("->", ",").split(","), operands[:2]
    sizes = dict(zip(letters[0] + letters[1], left.shape + right.shape, strict=True))
    shape = tuple(sizes[x] for x in letters[2])
    strides = map(strides_of, letters, (left.shape, right.shape, shape))
    return contract(operands, sizes, list(strides), shape)


def strides_of(letters: str, shape: Sequence[int]) -> dict[str, int]:
    """Returns the strides of a contiguous row-major array whose axes have these letters."""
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
        operands: The left and right arrays, or several such pairs, whose products are added.
        sizes: The size of each axis, by its letter.
        strides: The strides of the left, the right and the result. Views may overlap.
        shape: The shape of the result.
        batch: The result's leading axis, which is required if the result's view overlaps or has
            gaps. Values that land on the same element are then added up.
    """
    (in_left, in_right, in_result), terms = strides, len(operands) // 2
    groups = [  # batch, rows, columns and depth, as in cpp/kernels.h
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
        assert last < size or 0 in sizes.values(), "a strided view must lie within its array"
    entries, rows, columns, depth = (math.prod(sizes[x] for x in group) for group in groups)
    tasks = max(1, entries * math.ceil(rows * columns / _MIN_TASK_SIZE))
    parts = 1 if batch else max(1, min(_TARGET_TASKS // tasks, terms * depth // _MIN_PART_DEPTH))
    attributes = {"axes": np.array(axes, np.int64).ravel(), "overlapping": bool(batch)}
    (results,) = native.call("caps_contract", [(parts, *shape)], *operands, **attributes)
    return native.add_parts(results)
