"""Chooses a back end for routing and convolution. The forms are described in forms.py."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import jax.numpy as jnp
from jax import Array, core, lax
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.typing import DTypeLike

from caps_jax import capsules
from caps_jax.kernels import cpu, native
from caps_jax.kernels.forms import FORMS
from caps_jax.kernels.pallas import gpu, launch, tpu
from caps_jax.kernels.passes import Passes


@dataclasses.dataclass(frozen=True)
class Kernel:
    """A back end that is made for one platform. "xla" runs everywhere, so it needs no entry.

    Attributes:
        platform: The platform's name in JAX's lowering.
        forms: Maps a form's name to a function that makes its `Passes` from one device's `u`, `w`
            and `logits`, the `sizes` of the whole call, `leaky` and `precision`.
        load_error: Returns why this machine cannot use the kernel and how to fix that, or None.
        takes_bfloat16: If False, the inputs are cast to float32 first.
        squash: The squash that is applied to the sums `[B, J, O]` of the kernel's passes.
    """

    platform: str
    forms: dict[str, Callable[..., Passes]] = dataclasses.field(hash=False)
    load_error: Callable[[], str | None] = lambda: None
    takes_bfloat16: bool = True
    squash: Callable[[Array], Array] = capsules.squash


KERNELS = {
    "cpu": Kernel("cpu", cpu.FORMS, native.load_error, takes_bfloat16=False, squash=cpu.squash),
    "gpu": Kernel("cuda", {"streamed": partial(launch.prepare, gpu.plan)}, gpu.load_error),
    "tpu": Kernel("tpu", {"streamed": partial(launch.prepare, tpu.plan)}),
}
PLAIN = "plain"  # Uses only standard operations, as converters to other formats require.
_XLA = {"cpu": "xla", "default": "xla"}  # A CPU has its own entry, since its best form differs.


def implementations_of(back_end: str) -> tuple[str, ...]:
    """Returns "back_end:form" for each form of a back end, or its bare name if it has just one."""
    forms = KERNELS[back_end].forms if back_end in KERNELS else FORMS
    return tuple(f"{back_end}:{form}" for form in forms) if len(forms) > 1 else (back_end,)


IMPLEMENTATIONS = ("xla", *KERNELS, *implementations_of("xla"), *implementations_of("cpu"))


def parse_implementation(implementation: str | None) -> tuple[str | None, str | None]:
    """Splits "back_end:form" into its two parts. A part that is not given is None."""
    check_name(implementation)
    back_end, _, form = (implementation or "").partition(":")
    return back_end or None, form or None


def why_unavailable(name: str, dtype: DTypeLike) -> str | None:
    """Returns why the named kernel cannot run here on arrays of this dtype, or None if it can."""
    if jnp.dtype(dtype).itemsize > 4:
        return f'the kernel computes in float32: use "xla" for {jnp.dtype(dtype)}'
    return KERNELS[name].load_error()


def check_name(implementation: str | None) -> None:
    """Raises ValueError for an implementation that does not exist."""
    names = (None, *IMPLEMENTATIONS, PLAIN)
    if implementation not in names:
        raise ValueError(f"implementation must be one of {names}, got {implementation!r}")


def by_platform(implementation: str | None, dtype: DTypeLike) -> dict[str, str]:
    """Maps platforms to back ends. The key "default", if present, covers all other platforms.

    Raises ValueError if a named implementation cannot run: only None ever falls back.
    """
    name, _ = parse_implementation(implementation)
    if name is None:
        return _XLA if why_unavailable("cpu", dtype) else _XLA | {"cpu": "cpu"}
    if name == "xla":
        return _XLA
    if reason := why_unavailable(name, dtype):
        raise ValueError(f'implementation "{implementation}" cannot run: {reason}')
    return {KERNELS[name].platform: name}


def choose(implementation: str | None, platform: str, dtype: DTypeLike) -> tuple[str, str | None]:
    """Returns the implementation for a platform, and why it fell back to "xla", if it did."""
    table = by_platform(implementation, dtype)
    name = table.get("cuda" if platform == "gpu" else platform, table.get("default"))
    if name is None:
        _raise_wrong_platform(implementation=str(implementation))
    if implementation:
        return implementation, None
    return name, why_unavailable("cpu", dtype) if platform == "cpu" else None


def dispatch(branches: dict[str, Callable[..., Any]], *args: Any) -> Any:
    """Calls the branch of the platform that the program is lowered for."""
    if branches.keys() == {"default"}:
        return branches["default"](*args)
    return lax.platform_dependent(*args, **branches)


def zero_or_raise(platform: str, implementation: str) -> Array:
    """Returns a zero that raises ValueError when it is lowered for any other platform."""
    fail = partial(_raise_p.bind, implementation=implementation)
    return lax.platform_dependent(**{platform: lambda: jnp.float32(0)}, default=fail)


def _raise_wrong_platform(*_: Any, implementation: str) -> NoReturn:
    platform = KERNELS[str(parse_implementation(implementation)[0])].platform
    raise ValueError(
        f'implementation "{implementation}" runs only on the {platform} platform, '
        'which is not the one in use: pass "xla" or None'
    )


_raise_p = Primitive("caps_jax_refusal")
_raise_p.def_abstract_eval(lambda implementation: core.ShapedArray((), jnp.float32))
_raise_p.def_impl(_raise_wrong_platform)
mlir.register_lowering(_raise_p, _raise_wrong_platform)
