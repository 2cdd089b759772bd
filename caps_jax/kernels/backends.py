"""The choice among back ends, shared by routing and the convolution."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from caps_jax.kernels import cpu, native
from caps_jax.kernels.pallas import gpu, launch, tpu
from caps_jax.kernels.passes import Passes


@dataclasses.dataclass(frozen=True)
class Kernel:
    """A back end that is made for one platform. "xla" runs everywhere, so it needs no entry.

    Attributes:
        platform: As JAX names it in lowering.
        prepare: Takes `u`, `w`, `leaky` and `precision`.
        missing: Why it cannot be used in this installation, and the cure; None if it can.
        takes_bfloat16: If not, the inputs are widened to float32 first.
        proven: It was measured right and faster than "xla" on real hardware, so None picks it.
    """

    platform: str
    prepare: Callable[..., Passes]
    missing: Callable[[], str | None] = lambda: None
    takes_bfloat16: bool = True
    proven: bool = False


KERNELS = {
    "cpu": Kernel("cpu", cpu.prepare, native.missing, takes_bfloat16=False, proven=True),
    "gpu": Kernel("cuda", functools.partial(launch.prepare, gpu.plan), gpu.missing),
    "tpu": Kernel("tpu", functools.partial(launch.prepare, tpu.plan)),
}
IMPLEMENTATIONS = ("xla", *KERNELS)
PLAIN = "plain"  # No back end: the stock operations alone, as converters to other formats need.
_XLA = {"cpu": "xla", "default": "xla"}  # It takes another form on a CPU.


def obstacle(name: str, dtype: DTypeLike) -> str | None:
    """Why the named kernel cannot serve arrays of this type, or None if it can."""
    if jnp.dtype(dtype).itemsize > 4:
        return f'it computes in float32, and "xla" is the one for {jnp.dtype(dtype)}'
    return KERNELS[name].missing()


def check_name(implementation: str | None) -> None:
    """Raises ValueError for an implementation that does not exist."""
    if implementation not in (names := (None, *IMPLEMENTATIONS, PLAIN)):
        raise ValueError(f"implementation must be one of {names}, got {implementation!r}")


def by_platform(implementation: str | None, dtype: DTypeLike) -> dict[str, str]:
    """The back end for each platform that has one; the key "default" stands for all others.

    Raises ValueError if a named implementation cannot run: only None ever falls back.
    """
    check_name(implementation)
    if implementation is None:
        proven = {name: k for name, k in KERNELS.items() if k.proven}
        return _XLA | {k.platform: name for name, k in proven.items() if not obstacle(name, dtype)}
    if implementation == "xla":
        return _XLA
    if reason := obstacle(implementation, dtype):
        raise ValueError(f'implementation "{implementation}" cannot run: {reason}')
    return {KERNELS[implementation].platform: implementation}


def choose(implementation: str | None, platform: str, dtype: DTypeLike) -> tuple[str, str | None]:
    """The back end for a device's platform and, if a faster one was passed over, why."""
    platform = "cuda" if platform == "gpu" else platform
    table = by_platform(implementation, dtype)
    name = table.get(platform, table.get("default"))
    if name is None:
        raise ValueError(wrong_platform(str(implementation)))
    proven = [n for n, k in KERNELS.items() if k.platform == platform and k.proven]
    return name, obstacle(proven[0], dtype) if proven and not implementation else None


def wrong_platform(name: str) -> str:
    return (
        f'implementation "{name}" runs only on the {KERNELS[name].platform} platform, '
        'and this is another: use "xla", or name none'
    )


def dispatch(branches: dict[str, Callable[..., Any]], *args: Any) -> Any:
    """Calls the branch of the platform that the program is lowered for."""
    if branches.keys() == {"default"}:
        return branches["default"](*args)
    return lax.platform_dependent(*args, **branches)
