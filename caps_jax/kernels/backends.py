"""The choice among back ends, shared by routing and the convolution."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from caps_jax import capsules
from caps_jax.kernels import cpu, native
from caps_jax.kernels.cpu import squashing
from caps_jax.kernels.forms import FORMS
from caps_jax.kernels.pallas import gpu, launch, tpu
from caps_jax.kernels.passes import Passes


@dataclasses.dataclass(frozen=True)
class Kernel:
    """A back end that is made for one platform. "xla" runs everywhere, so it needs no entry.

    Attributes:
        platform: As JAX names it in lowering.
        forms: By name. Each takes one device's `u` and `w`, the `sizes` of the whole call, `leaky`
            and `precision`.
        missing: Why it cannot be used on this machine, and the cure; None if it can.
        takes_bfloat16: If not, the inputs are widened to float32 first.
        squash: For the sums `[B, J, O]` of its passes.
    """

    platform: str
    forms: dict[str, Callable[..., Passes]] = dataclasses.field(hash=False)
    missing: Callable[[], str | None] = lambda: None
    takes_bfloat16: bool = True
    squash: Callable[[Array], Array] = capsules.squash


KERNELS = {
    "cpu": Kernel("cpu", cpu.FORMS, native.missing, takes_bfloat16=False, squash=squashing.squash),
    "gpu": Kernel("cuda", {"streamed": functools.partial(launch.prepare, gpu.plan)}, gpu.missing),
    "tpu": Kernel("tpu", {"streamed": functools.partial(launch.prepare, tpu.plan)}),
}
PLAIN = "plain"  # No back end: the stock operations alone, as converters to other formats need.
_XLA = {"cpu": "xla", "default": "xla"}  # It takes other forms on a CPU.


def with_forms(back_end: str) -> tuple[str, ...]:
    """The implementations that fix a back end's form. With only one, that is its own name."""
    forms = KERNELS[back_end].forms if back_end in KERNELS else FORMS
    return tuple(f"{back_end}:{form}" for form in forms) if len(forms) > 1 else (back_end,)


IMPLEMENTATIONS = ("xla", *KERNELS, *with_forms("xla"), *with_forms("cpu"))


def split(implementation: str | None) -> tuple[str | None, str | None]:
    """The back end and the form, where they are named."""
    check_name(implementation)
    back_end, _, form = (implementation or "").partition(":")
    return back_end or None, form or None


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
    name, _ = split(implementation)
    if name is None:
        return _XLA if obstacle("cpu", dtype) else _XLA | {"cpu": "cpu"}
    if name == "xla":
        return _XLA
    if reason := obstacle(name, dtype):
        raise ValueError(f'implementation "{implementation}" cannot run: {reason}')
    return {KERNELS[name].platform: name}


def choose(implementation: str | None, platform: str, dtype: DTypeLike) -> tuple[str, str | None]:
    """The implementation for a device's platform and, if a faster one was passed over, why."""
    table = by_platform(implementation, dtype)
    name = table.get("cuda" if platform == "gpu" else platform, table.get("default"))
    if name is None:
        raise ValueError(wrong_platform(str(implementation)))
    if implementation:
        return implementation, None
    return name, obstacle("cpu", dtype) if platform == "cpu" else None


def wrong_platform(implementation: str) -> str:
    platform = KERNELS[str(split(implementation)[0])].platform
    return (
        f'implementation "{implementation}" runs only on the {platform} platform, '
        'and this is another: use "xla", or name none'
    )


def dispatch(branches: dict[str, Callable[..., Any]], *args: Any) -> Any:
    """Calls the branch of the platform that the program is lowered for."""
    if branches.keys() == {"default"}:
        return branches["default"](*args)
    return lax.platform_dependent(*args, **branches)
