"""The choice among back ends, shared by routing and the convolution."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from caps_jax.kernels import native


@dataclasses.dataclass(frozen=True)
class Kernel:
    """A back end that is made for one platform. "xla" runs everywhere, so it needs no entry."""

    platform: str
    missing: Callable[[], str | None]


KERNELS = {"cpu": Kernel("cpu", native.missing)}
IMPLEMENTATIONS = ("xla", *KERNELS)


def obstacle(name: str, dtype: DTypeLike) -> str | None:
    """Why the named kernel cannot serve arrays of this type, or None if it can."""
    if jnp.dtype(dtype).itemsize > 4:
        return f'it computes in float32, and "xla" is the one for {jnp.dtype(dtype)}'
    return KERNELS[name].missing()


def check_name(implementation: str | None) -> None:
    """Raises ValueError for an implementation that does not exist."""
    if implementation is not None and implementation not in IMPLEMENTATIONS:
        raise ValueError(f"implementation must be one of {IMPLEMENTATIONS}, got {implementation!r}")


def by_platform(implementation: str | None, dtype: DTypeLike) -> dict[str, str]:
    """The back end for each platform that has one; the key "default" stands for all others.

    Raises ValueError if a named implementation cannot run: only None ever falls back.
    """
    check_name(implementation)
    if implementation is None:
        usable = {k.platform: name for name, k in KERNELS.items() if not obstacle(name, dtype)}
        return usable | {"default": "xla"}
    if implementation == "xla":
        return {"default": "xla"}
    if reason := obstacle(implementation, dtype):
        raise ValueError(f'implementation "{implementation}" cannot run: {reason}')
    return {KERNELS[implementation].platform: implementation}


def choose(implementation: str | None, platform: str, dtype: DTypeLike) -> tuple[str, str | None]:
    """The back end that runs on a platform and, if a faster one was passed over, why."""
    table = by_platform(implementation, dtype)
    if platform in table:
        return table[platform], None
    if "default" not in table:
        raise ValueError(f'implementation "{implementation}" cannot run on a {platform}: use "xla"')
    passed_over = [name for name, kernel in KERNELS.items() if kernel.platform == platform]
    return "xla", obstacle(passed_over[0], dtype) if passed_over and not implementation else None


def dispatch(branches: dict[str, Callable[..., Array]], *args: Any) -> Array:
    """Calls the branch of the platform that the program is lowered for."""
    if branches.keys() == {"default"}:
        return branches["default"](*args)
    return lax.platform_dependent(*args, **branches)
