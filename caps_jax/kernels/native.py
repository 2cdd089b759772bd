"""Opens the compiled C++ library and calls its XLA handlers."""

import ctypes
import functools
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from caps_jax.jax_utils import vary_like
from caps_jax.kernels.sources import library_name

_HANDLERS = (
    "caps_route_sums",
    "caps_route_input_grads",
    "caps_projected_sums",
    "caps_projected_input_grads",
    "caps_attend",
    "caps_sum_positions",
    "caps_contract",
    "caps_store_votes",
    "caps_stored_sums",
    "caps_stored_input_grads",
    "caps_squash",
    "caps_conv_transform",
    "caps_conv_multiply",
    "caps_conv_weight_grad",
    "caps_em_moments",
    "caps_em_scores",
    "caps_em_grads",
)
_CURE = "install a C++17 compiler, then caps_jax again (in a checkout: pip install -e .)"


@functools.cache
def library() -> ctypes.CDLL:
    """The library, with its handlers registered. Raises OSError if it cannot be had."""
    # Python started in a checkout imports the checkout, while `pip install .` put the library in
    # site-packages. Its name is a hash of the sources, so a copy found there is the right one.
    folders = [Path(__file__).parent, *(Path(root, "caps_jax", "kernels") for root in sys.path)]
    pattern = f"{library_name()}.*"
    paths = [path for folder in folders for path in folder.glob(pattern)]
    if not paths:
        raise OSError("it was not built from these sources")
    opened = ctypes.CDLL(str(paths[0]))
    for name in _HANDLERS:
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(opened[name]), platform="cpu")
    return opened


def missing() -> str | None:
    """Why the library cannot be used, and the cure; None if it can."""
    try:
        library()
    except OSError as error:
        return f"the C++ kernel is missing ({error}): {_CURE}"
    return None


def call(
    handler: str, shapes: Sequence[tuple[int, ...]], *arrays: Array, **attributes: Any
) -> list[Array]:
    """Runs a handler on float32 arrays, and returns float32 results of the given shapes."""
    library()
    results = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    function = jax.ffi.ffi_call(handler, results, vmap_method="sequential")
    return [vary_like(result, *arrays) for result in function(*arrays, **attributes)]


def add_parts(parts: Array) -> Array:
    """The sum over the first axis. Unlike XLA's own, it has a fixed order, and is fast."""
    return functools.reduce(jnp.add, parts)
