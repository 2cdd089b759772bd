"""Measures the available memory, and tunes how a command allocates it.

A process that exceeds the host's memory is killed without a message, so sizes are checked first.
"""

import contextlib
import ctypes
import importlib.util
import math
import os
import platform
from pathlib import Path

import jax

# M_ARENA_MAX, M_MMAP_MAX and M_TRIM_THRESHOLD of glibc's malloc.h. Only the first thread's arena
# can hold a large block, and a threshold of -1 is never reached.
_KEEP_FREED = {-8: 1, -4: 0, -1: -1}
_RETURN_FREED = {-4: 65_536, -1: 2**17}  # glibc's defaults
_HEADROOM = 8  # times a step's memory. Kept blocks fragment, and can take six times as much.
_GPU_FRACTION_VARS = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
_OVERHEAD_BYTES = 2**30  # roughly what Python, JAX and the compiler take
_PROCESS, _CGROUPS = Path("/proc/self"), Path("/sys/fs/cgroup")
# The folder and the file that hold a cgroup's memory limit, by controller: cgroup v2, then v1.
_CGROUP_LIMITS = {"": ("", "memory.max"), "memory": ("memory", "memory.limit_in_bytes")}

_malloc_options: dict[int, int] = {}  # Only commands set these, and never the library.


def keep_freed_blocks() -> None:
    """Makes glibc keep freed memory, so that each step does not fault its scratch pages in again.

    Call it before JAX starts its threads. It makes them share one arena, which could slow the
    compiler on a host with many cores. So it does nothing on an accelerator's host, nor if the user
    has tuned malloc.
    """
    has_plugins = any(map(importlib.util.find_spec, ("jax_plugins", "libtpu")))
    on_cpu = jax.config.values["jax_platforms"] == "cpu" or not has_plugins
    is_tuned = "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "")
    if on_cpu and not is_tuned and platform.libc_ver()[0] == "glibc":
        _tune_malloc(_KEEP_FREED)


def make_room(step_bytes: int, available_bytes: int) -> None:
    """Undoes `keep_freed_blocks` if a step takes a large part of the available memory."""
    if _malloc_options and _HEADROOM * step_bytes > available_bytes:
        _tune_malloc(_RETURN_FREED)


def share_gpu() -> None:
    """Limits JAX to half of the GPU's memory, so that PyTorch can use the other half."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if not any(map(os.environ.get, _GPU_FRACTION_VARS)):
        os.environ[_GPU_FRACTION_VARS[0]] = "0.5"


def host_bytes() -> int:
    """Returns the machine's memory, or the limit that a container or a scheduler sets on it."""
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *_cgroup_limits()])


def device_bytes() -> int:
    """Returns the memory of one device. CPU devices each get an equal part of the host's."""
    stats = jax.local_devices()[0].memory_stats()
    return stats["bytes_limit"] if stats else host_bytes() // jax.local_device_count()


def room_for_step(data_bytes: int) -> int:
    """Returns the bytes that one device has for a step, given `data_bytes` of images on the host.

    CPU devices share the host's memory with the images and the process. If the process holds more
    than its usual size, most of the excess has been freed and can be used again.
    """
    if jax.default_backend() != "cpu":
        return device_bytes()
    taken = min(max(_resident_bytes(), data_bytes), data_bytes + _OVERHEAD_BYTES)
    return max(0, host_bytes() - taken) // jax.local_device_count()


def in_words(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{math.ceil(size / 2**20):,} MiB"


def _tune_malloc(options: dict[int, int]) -> None:
    _malloc_options.update(options)
    for option, value in options.items():
        ctypes.CDLL(None).mallopt(option, value)


def _cgroup_limits() -> list[int]:
    """Returns the memory limits of this process's cgroups and of their ancestors."""
    limits = []
    for line in _read(_PROCESS / "cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        for controller in _CGROUP_LIMITS.keys() & controllers.split(","):
            (folder, name), path = _CGROUP_LIMITS[controller], Path(group.lstrip("/"))
            texts = (_read(_CGROUPS / folder / x / name) for x in (path, *path.parents))
            limits += [int(text) for text in texts if text.strip().isdecimal()]
    return limits


def _resident_bytes() -> int:
    """Returns the memory that this process holds, or 0 on a system other than Linux."""
    pages = _read(_PROCESS / "statm").split()
    return int(pages[1]) * os.sysconf("SC_PAGE_SIZE") if pages else 0


def _read(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text(encoding="utf-8", errors="surrogateescape")
    return ""
