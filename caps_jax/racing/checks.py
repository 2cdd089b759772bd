"""Compares a contender's results with float64."""

from collections.abc import Sequence
from typing import Any

import numpy as np

# Of the relative error. Right routing is at about 4e-4 with a GPU's TF32 products, and at 3e-3 to
# 5e-3 with a TPU's or in bfloat16. Routing that drops one of the paper's children is at 3e-2.
_EXACT, _TF32, _BFLOAT16 = 1e-4, 2e-3, 1.5e-2
_OF_ONE_CHILD = 0.25


def tolerance(platform: str, dtype: str, precision: str) -> float:
    """The relative error that a layer may have. Accelerators round a product's factors."""
    if dtype != "float32":
        return _BFLOAT16
    if platform == "cpu" or precision == "highest":
        return _EXACT
    return _TF32 if platform == "gpu" else _BFLOAT16


def relative_error(results: Sequence[Any], expected: Sequence[np.ndarray]) -> float:
    """The worst of the arrays' errors. It is NaN if any is."""
    errors = [
        np.linalg.norm(np.asarray(got, np.float64) - right) / np.linalg.norm(right)
        for got, right in zip(results, expected, strict=True)
    ]
    return float(np.max(errors))


def wrong_child(du: Any, expected: np.ndarray) -> str | None:
    """Names the child whose gradient `[B, I, D]` is wrong. Among many, one hardly moves a norm."""
    sizes, errors = (np.linalg.norm(x, axis=(0, 2)) for x in (expected, np.float64(du) - expected))
    errors /= np.maximum(sizes, np.median(sizes))
    worst = errors.argmax()
    if errors[worst] < _OF_ONE_CHILD:
        return None
    return f"the gradient of child {worst} differs from float64 by {errors[worst]:.1e}"
