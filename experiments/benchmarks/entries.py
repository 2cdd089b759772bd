"""What a workload hands to the benchmark, and what the benchmark has to run it on."""

import dataclasses
import importlib
import importlib.util
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import jax
import numpy as np

from caps_jax.kernels import backends
from experiments.benchmarks.timing import Contender

TEXTBOOK = "Textbook JAX"
TORCH = "torch.compile"

# Compiles a contender, and returns it with results that should match the float64 ones.
Build = Callable[[], tuple[Contender, Sequence[Any]]]


@dataclasses.dataclass(frozen=True)
class Heat:
    """Contenders that do the same work. `host` does only the host's part of the first one's."""

    mode: str
    expected: Sequence[np.ndarray]
    builds: dict[str, Build]
    least_flops: int | None = None
    host: Contender | None = None


@dataclasses.dataclass(frozen=True)
class Setup:
    """`pytorch` is benchmarks/pytorch.py, if PyTorch can use the device that JAX is on."""

    implementations: tuple[str, ...]
    pytorch: ModuleType | None
    dtype: str = "float32"
    precision: str = "default"

    @property
    def tolerance(self) -> float:
        """Of the relative error. By default, accelerators round the factors of a product."""
        exact = jax.default_backend() == "cpu" or self.precision == "highest"
        return 1e-4 if exact and self.dtype == "float32" else 5e-2


def implementations_here(dtype: str) -> tuple[str, ...]:
    """This platform's kernel, proven or not, if it can run; and "xla"."""
    name = jax.default_backend()
    usable = name in backends.KERNELS and not backends.obstacle(name, dtype)
    return (name, "xla") if usable else ("xla",)


def find_pytorch() -> ModuleType | None:
    if importlib.util.find_spec("torch") is None:
        return None
    pytorch = importlib.import_module("experiments.benchmarks.pytorch")
    return pytorch if pytorch.DEVICE else None


def ours(implementation: str) -> str:
    return f'caps_jax "{implementation}"'


def compile_jax(function: Callable[..., Any], *inputs: Any) -> tuple[Any, int | None]:
    """The compiled function, and the scratch memory that XLA gives it."""
    compiled = jax.jit(function).lower(*inputs).compile()
    return compiled, scratch_bytes(compiled)


def scratch_bytes(compiled: Any) -> int | None:
    memory = compiled.memory_analysis()
    return memory.temp_size_in_bytes if memory else None
