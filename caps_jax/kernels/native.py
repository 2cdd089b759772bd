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

_INSTALL_HINT = "install a C++17 compiler, then caps_jax again (in a checkout: pip install -e .)"


@functools.cache
def library() -> ctypes.CDLL:
    """Loads the library. Raises OSError if it cannot be loaded."""
    # Python started in a checkout imports the checkout, while `pip install .` put the library in
    # site-packages. Its name is a hash of the sources, so a copy found there is the right one.
    folders = [Path(__file__).parent, *(Path(root, "caps_jax", "kernels") for root in sys.path)]
    pattern = f"{library_name()}.*"
    paths = [path for folder in folders for path in folder.glob(pattern)]
    if not paths:
        raise OSError("it was not built from these sources")
    return ctypes.CDLL(str(paths[0]))


@functools.cache
def _register(handler: str) -> None:
    jax.ffi.register_ffi_target(handler, jax.ffi.pycapsule(library()[handler]), platform="cpu")


def load_error() -> str | None:
    """Returns why the library cannot be loaded and how to fix that, or None if it loads."""
    try:
        library()
    except OSError as error:
        return f"the C++ kernel is missing ({error}): {_INSTALL_HINT}"
    return None


def call(
    handler: str, shapes: Sequence[tuple[int, ...]], *arrays: Array, **attributes: Any
) -> list[Array]:
    """Runs a handler on float32 arrays, and returns float32 results of the given shapes."""
    _register(handler)
    results = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    function = jax.ffi.ffi_call(handler, results, vmap_method="sequential")
    return [vary_like(result, *arrays) for result in function(*arrays, **attributes)]


def add_parts(parts: Array) -> Array:
    """Sums over the first axis. Unlike `jnp.sum`, this has a fixed order, and is fast on a CPU."""
    return functools.reduce(jnp.add, parts)
