"""How much memory there is, and how a command takes it.

A process that outgrows the host's is killed, with no error.
"""

import contextlib
import ctypes
import importlib.util
import os
import platform
import resource
from pathlib import Path

import jax

# M_ARENA_MAX, M_MMAP_MAX and M_TRIM_THRESHOLD of glibc's malloc.h. Only the first thread's arena
# can hold a large block, and a threshold of -1 is never reached.
_KEEPING = {-8: 1, -4: 0, -1: -1}
_RETURNING = {-4: 65_536, -1: 2**17}  # glibc's defaults
_ROOM_FOR_KEEPING = 8  # in steps. Kept blocks break up, and have come to take four.
_GPU_SHARES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
_OWN_BYTES = 2**30  # about, for Python, JAX and the compiler
_PROCESS, _CGROUPS = Path("/proc/self"), Path("/sys/fs/cgroup")
# By controller: the folder and the file that hold a group's limit, in versions 2 and 1.
_CGROUP_LIMITS = {"": ("", "memory.max"), "memory": ("memory", "memory.limit_in_bytes")}

_tuned: dict[int, int] = {}  # Only a command does so, and never the library.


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
        _tune_malloc(_KEEPING)


def make_room(step: int, room: int) -> None:
    """Undoes `keep_freed_blocks` for a step that takes a large part of the memory."""
    if _tuned and _ROOM_FOR_KEEPING * step > room:
        _tune_malloc(_RETURNING)


def share_gpu() -> None:
    """Leaves PyTorch half of a GPU, of which JAX takes three quarters when it first uses it."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if not any(map(os.environ.get, _GPU_SHARES)):
        os.environ[_GPU_SHARES[0]] = "0.5"


def host_bytes() -> int:
    """The machine's memory, or less under a container's, a scheduler's or ulimit's cap."""
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *_cgroup_caps(), *_ulimit_caps()])


def device_bytes() -> int:
    """The memory of one device. CPU devices share the host's."""
    stats = jax.local_devices()[0].memory_stats()
    return stats["bytes_limit"] if stats else host_bytes() // jax.local_device_count()


def room_for_step(data: int) -> int:
    """A device's free memory. On a CPU, the data and the process itself take their share.

    What the process holds beyond its usual size has mostly been freed. A queued step has its
    addresses already, and ulimit counts those.
    """
    if jax.default_backend() != "cpu":
        return device_bytes()
    taken = min(max(_own_bytes()[1], data), data + _OWN_BYTES)
    rooms = [host_bytes() - taken, *((cap - taken) // 2 for cap in _ulimit_caps())]
    return max(0, min(rooms)) // jax.local_device_count()


def in_words(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.0f} MiB"


def _tune_malloc(options: dict[int, int]) -> None:
    _tuned.update(options)
    for option, value in options.items():
        ctypes.CDLL(None).mallopt(option, value)


def _cgroup_caps() -> list[int]:
    """The caps of this process's groups, and of all groups above them."""
    caps = []
    for line in _read(_PROCESS / "cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        for controller in _CGROUP_LIMITS.keys() & controllers.split(","):
            (folder, name), below = _CGROUP_LIMITS[controller], Path(group.lstrip("/"))
            texts = (_read(_CGROUPS / folder / x / name) for x in (below, *below.parents))
            caps += [int(text) for text in texts if text.strip().isdecimal()]
    return caps


def _ulimit_caps() -> list[int]:
    """The caps of ulimit, less the addresses that JAX's threads reserve and never use."""
    mapped, resident, data = _own_bytes()
    reserved = {resource.RLIMIT_AS: mapped - resident, resource.RLIMIT_DATA: data - resident}
    return [
        max(0, cap - max(0, unused))
        for limit, unused in reserved.items()
        if (cap := resource.getrlimit(limit)[0]) != resource.RLIM_INFINITY
    ]


def _own_bytes() -> list[int]:
    """What this process has mapped, what of that is in memory, and what is data. Linux tells."""
    pages = _read(_PROCESS / "statm").split() or ["0"] * 6
    return [int(pages[n]) * resource.getpagesize() for n in (0, 1, 5)]


def _read(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text(encoding="utf-8", errors="surrogateescape")
    return ""
