"""How much memory there is, and how a command takes it.

A process that outgrows the host's is killed, with no error.
"""

import ctypes
import importlib.util
import os
import platform

import jax

# M_ARENA_MAX, M_MMAP_MAX and M_TRIM_THRESHOLD of glibc's malloc.h. Only the first thread's arena
# can hold a large block, and a threshold of -1 is never reached.
_KEEPING = {-8: 1, -4: 0, -1: -1}
_GPU_SHARES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")


def keep_freed_blocks() -> None:
    """Stops glibc from giving a step's scratch memory back, to be faulted in again at the next.

    It must come before JAX starts its threads. They then share one arena, which could slow the
    compiler on the many cores of an accelerator's host, so that is left alone. So is a process
    whose user has tuned malloc.
    """
    plug_ins = any(map(importlib.util.find_spec, ("jax_plugins", "libtpu")))
    on_cpu = jax.config.values["jax_platforms"] == "cpu" or not plug_ins
    tuned = "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "")
    if on_cpu and not tuned and platform.libc_ver()[0] == "glibc":
        for option, value in _KEEPING.items():
            ctypes.CDLL(None).mallopt(option, value)


def share_gpu() -> None:
    """Leaves PyTorch half of a GPU, of which JAX takes three quarters when it first uses it."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if not any(map(os.environ.get, _GPU_SHARES)):
        os.environ[_GPU_SHARES[0]] = "0.5"


def host_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def device_bytes() -> int:
    """For one device. CPU devices share the host's."""
    stats = jax.local_devices()[0].memory_stats()
    return stats["bytes_limit"] if stats else host_bytes() // jax.local_device_count()


def in_words(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.0f} MiB"
