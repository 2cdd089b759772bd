"""What a workload hands to a race, and what the race has to run it on."""

import dataclasses
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from caps_jax.kernels import backends, forms
from caps_jax.racing import checks
from caps_jax.racing.timing import Contender
from caps_jax.support.memory import device_bytes

if TYPE_CHECKING:
    from caps_jax.racing.layer import Layer

TEXTBOOK = "Textbook JAX"
TORCH, TORCH_EAGER = "torch.compile", "PyTorch eager"
PEERS = (TEXTBOOK, TORCH, TORCH_EAGER)

# Compiles a contender, and returns it with results that should match the float64 ones.
Build = Callable[[], tuple[Contender, Sequence[Any]]]


@dataclasses.dataclass(frozen=True)
class Case:
    """Contenders that do the same work.

    Attributes:
        tolerance: Of the relative error against `expected`.
        inspect: Takes a contender's results, and names any fault that their norms would hide.
        host: Does only the host's part of the first contender's work.
    """

    mode: str
    batch_size: int
    expected: Sequence[np.ndarray]
    builds: dict[str, Build]
    tolerance: float
    least_flops: int | None = None
    inspect: Callable[[Sequence[Any]], str | None] = lambda _: None
    host: Contender | None = None


@dataclasses.dataclass(frozen=True)
class Setup:
    """What a race is run with. The benchmark supplies the peers, `pytorch` and `textbook`."""

    implementations: tuple[str, ...]
    pytorch: ModuleType | None
    dtype: str = "float32"
    precision: str = "default"
    textbook: Callable[..., Any] | None = None

    @property
    def tolerance(self) -> float:
        """The relative error that one routing layer may have."""
        return checks.tolerance(jax.default_backend(), self.dtype, self.precision)


def kernel_obstacle(dtype: str) -> str | None:
    """Why this platform's kernel is left out, if it is."""
    name = jax.default_backend()
    return backends.obstacle(name, dtype) if name in backends.KERNELS else "there is none"


def implementations_here(dtype: str) -> tuple[str, ...]:
    """The back ends that can run on this platform. The default is the first."""
    if kernel_obstacle(dtype):
        return ("xla",)
    kernel = jax.default_backend()
    return (kernel, "xla") if backends.choose(None, kernel, dtype)[0] == kernel else ("xla", kernel)


def forms_here(dtype: str, layer: "Layer") -> list[str]:
    """Every form of those back ends that the device has room for."""

    def fits(implementation: str) -> bool:
        back_end, form = backends.split(implementation)
        needed = forms.footprint(str(back_end), form or "streamed", layer.sizes, layer.passes)
        return needed < device_bytes() / 2

    return [x for name in implementations_here(dtype) for x in backends.with_forms(name) if fits(x)]


def ours(implementation: str) -> str:
    return f'caps_jax "{implementation}"'


def compile_jax(function: Callable[..., Any], *inputs: Any) -> tuple[Any, int | None]:
    """The compiled function, and the scratch memory that XLA gives it."""
    compiled = jax.jit(function).lower(*inputs).compile()
    return compiled, scratch_bytes(compiled)


def scratch_bytes(compiled: Any) -> int | None:
    memory = compiled.memory_analysis()
    return memory.temp_size_in_bytes if memory else None
