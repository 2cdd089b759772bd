"""Which code gave a result."""

import functools
import importlib.metadata
from pathlib import Path
from typing import Any

from caps_jax import __version__
from caps_jax.kernels.sources import package_digest


@functools.cache
def current() -> dict[str, str]:
    """`sources` changes with any edit to the library or the runner."""
    others = {name: importlib.metadata.version(name) for name in ("jax", "flax", "optax")}
    return {"caps_jax": __version__, "sources": package_digest(Path(__file__).parents[1]), **others}


def of_result(result: dict[str, Any]) -> str:
    """A result's versions in words, and whether they are today's."""
    theirs = result.get("versions") or {"caps_jax": "0.1"}
    words = ", ".join(f"{name} {version}" for name, version in theirs.items())
    return words if theirs == current() else f"{words}, which is not the code that runs now"
