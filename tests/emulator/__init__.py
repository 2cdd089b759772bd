"""Runs the source of the "gpu" kernels on a CPU, through the package's own launch."""

import ctypes
import functools
import hashlib
import os
import subprocess
from pathlib import Path

import jax

from caps_jax.kernels.gpu import launch

HERE = Path(__file__).parent
TARGET = "emulated_launch"


def install(patch, folder, flags=()):
    """Makes a launch call g++ in place of NVRTC, and device.cc in place of a GPU.

    `flags` are further flags for compiling the kernels.
    """
    device = _device(Path(folder))
    kernel_flags = "-O1", *flags, f"-I{launch.SOURCES}", "-include", str(HERE / "cuda.h")
    patch.setattr(launch, "XLA_TARGET", TARGET)
    patch.setattr(launch, "to_ptx", lambda x: _built(Path(folder), x, kernel_flags, device))


@functools.cache
def _device(folder):
    flags = "-O2", f"-I{HERE}", "-isystem", jax.ffi.include_dir()
    path = _built(folder, f'#include "device.cc"  // {jax.__version__}', flags)
    jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(ctypes.CDLL(path)[TARGET]), "cpu")
    return path


def _built(folder, source, flags, *libraries):
    """Returns the path of a shared library, which is built only once for all processes."""
    name = hashlib.sha256(repr((source, flags, libraries, _files())).encode()).hexdigest()[:24]
    path = folder / f"{name}.so"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(f".{os.getpid()}")
        command = ["g++", "-std=c++17", "-w", "-shared", "-fPIC", *flags, "-o", unfinished]
        subprocess.run(
            [*command, "-xc++", "-", "-xnone", *libraries], input=source, text=True, check=True
        )
        unfinished.rename(path)
    return str(path)


@functools.cache
def _files():
    files = [*launch.SOURCES.iterdir(), HERE / "cuda.h", HERE / "device.cc"]
    return [file.read_text() for file in sorted(files)]
