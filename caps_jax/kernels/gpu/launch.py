"""Compiles a kernel of cuda/ with NVRTC, and launches it from a JAX program.

XLA launches the PTX itself, so no host code is built. Its target for that is internal to XLA, and
so CI compiles it on each supported version of JAX.
"""

import ctypes
import functools
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, core, lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from caps_jax.jax_utils import vary_like

SOURCES = Path(__file__).with_name("cuda")
XLA_TARGET = "__gpu$xla.gpu.ptx"

_MIN_CAPABILITY = 8  # Ampere, the first with TF32 products
_INSTALL_HINT = 'install the "cuda" extra, or "cuda12" for an older driver'


class Kernel(NamedTuple):
    """One launch of a function.

    Attributes:
        file, name: The function's file in cuda/, and its name.
        grid: The number of blocks along x and y.
        warps: The number of warps in a block.
        constants: The names and values of the macros that the file is compiled with.
    """

    file: str
    name: str
    grid: tuple[int, int]
    warps: int
    constants: tuple[tuple[str, Any], ...]

    @property
    def source(self) -> str:
        macros = (*self.constants, ("WARPS", self.warps))
        lines = [f"#define {name} {value}" for name, value in macros]
        return "\n".join([*lines, f'#include "{self.file}"', ""])


def launch(kernel: Kernel, shapes: Sequence[tuple[int, ...]], *arrays: Array) -> list[Array]:
    """Runs a kernel on float32 arrays, and returns float32 results of the given shapes."""
    results = launch_p.bind(*arrays, kernel=kernel, shapes=tuple(shapes))
    return [vary_like(result, *arrays) for result in results]


def load_error() -> str | None:
    """Returns why this machine cannot use the kernels and how to fix that, or None if it can."""
    device = jax.local_devices()[0]
    # Without a GPU, a program may still be compiled for one.
    capability = getattr(device, "compute_capability", f"{_MIN_CAPABILITY}.0")
    major = capability.partition(".")[0]  # An AMD GPU gives a name instead.
    if not major.isdecimal() or int(major) < _MIN_CAPABILITY:
        return (
            f"the kernel needs an NVIDIA GPU of compute capability {_MIN_CAPABILITY}.0 or more, "
            f"and a {device.device_kind} has {capability}"
        )
    return _load_nvrtc()


@functools.cache
def _load_nvrtc() -> str | None:
    """Loads NVRTC, or returns why that failed."""
    try:
        from cuda import pathfinder
        from cuda.bindings import nvrtc

        # JAX's plug-in loads NVRTC, but not the library beside it that NVRTC needs to compile.
        folder = Path(pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path).parent
        for path in folder.glob("libnvrtc-builtins.so.*"):
            ctypes.CDLL(str(path))
        nvrtc.nvrtcVersion()  # This fails if cuda-bindings is for another major version of CUDA.
    except (ImportError, OSError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        return f"the kernel's compiler, NVRTC, is missing ({cause}): {_INSTALL_HINT}"
    return None


@functools.cache
def to_ptx(source: str) -> str:
    """Compiles a source to PTX, which the driver then compiles for the device at hand."""
    from cuda.bindings import nvrtc

    options = [b"--gpu-architecture=compute_80", b"--std=c++17", b"-I" + os.fsencode(SOURCES)]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    try:
        (error,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if error:
            log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, log)
            raise RuntimeError(f"NVRTC failed with {error.name}: {log.decode(errors='replace')}")
        ptx = bytearray(nvrtc.nvrtcGetPTXSize(program)[1])
        nvrtc.nvrtcGetPTX(program, ptx)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    # A driver refuses a version that is newer than itself, and the code needs nothing after 7.8.
    return re.sub(r"\.version \S+", ".version 7.8", ptx.decode().rstrip("\0"), count=1)


def _lower(ctx: Any, *arrays: Any, kernel: Kernel, shapes: Any) -> Any:
    sizes = {
        "grid_x": kernel.grid[0],
        "grid_y": kernel.grid[1],
        "grid_z": 1,
        "block_x": 32 * kernel.warps,
        "block_y": 1,
        "block_z": 1,
        "shared_mem_bytes": 0,  # This is the dynamic shared memory.
    }
    attributes = {name: np.int32(size) for name, size in sizes.items()}
    code = {"name": kernel.name, "kernel_type": "ptx", "kernel_data": to_ptx(kernel.source)}
    return jax.ffi.ffi_lowering(XLA_TARGET)(ctx, *arrays, **code, **attributes)


def _results(*_: Any, kernel: Kernel, shapes: Any) -> list[Any]:
    return [core.ShapedArray(shape, jnp.float32) for shape in shapes]


def _run(*arrays: Array, **params: Any) -> list[Array]:
    with jax.disable_jit(False):
        return jax.jit(functools.partial(launch_p.bind, **params))(*arrays)


def _batch(arrays: Sequence[Array], axes: Sequence[int | None], **params: Any) -> Any:
    """Launches the kernel once for each mapped element."""
    mapped = {
        n: jnp.moveaxis(arrays[n], axis, 0) for n, axis in enumerate(axes) if axis is not None
    }

    def launch_on(slices: dict[int, Array]) -> list[Array]:
        return launch_p.bind(*(slices.get(n, x) for n, x in enumerate(arrays)), **params)

    results = lax.map(launch_on, mapped)
    return results, [0] * len(results)


# With a primitive of its own, a kernel is compiled only when a program is lowered for a GPU.
launch_p = Primitive("caps_jax_cuda")
launch_p.multiple_results = True
launch_p.def_impl(_run)
launch_p.def_abstract_eval(_results)
batching.primitive_batchers[launch_p] = _batch
mlir.register_lowering(launch_p, _lower)
