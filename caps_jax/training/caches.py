"""The folder in which commands keep compiled programs and the outcomes of races."""

import hashlib
import os
import re
from pathlib import Path

import jax

from caps_jax.support.settings import is_address

_CPU_INFO = Path("/proc/cpuinfo")
_SECONDS_WORTH_KEEPING = 0.1  # By default JAX keeps no program that compiles within a second.


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "caps_jax"


def keep_compiled_programs(folder: str | None, is_sweep: bool = False) -> None:
    """Keeps compiled programs in `folder`, or none if it is "". None means a default, if safe.

    Several processes on CPUs keep none, whatever the folder.
    """
    if jax.default_backend() == "cpu" and jax.process_count() > 1:
        # On jax 0.12.1, a CPU program from the cache waits for ever for a newly compiled peer.
        jax.config.update("jax_enable_compilation_cache", False)
    if folder is None:
        default = _default_folder(is_sweep)
        if default is None or jax.config.values["jax_compilation_cache_dir"]:
            return
        folder = str(default)
    path = folder if is_address(folder) else str(Path(folder).expanduser())
    jax.config.update("jax_compilation_cache_dir", path if folder else None)
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", _SECONDS_WORTH_KEEPING)
    # XLA would keep a GPU's autotuning there too, and ends the process if it cannot write that.
    jax.config.update("jax_persistent_cache_enable_xla_caches", "none")


def _default_folder(is_sweep: bool) -> Path | None:
    platform, is_alone = jax.default_backend(), jax.process_count() == 1
    if platform == "cpu" and is_alone and _CPU_INFO.exists():
        # A program suits only its own instruction set, and hosts may share a home folder.
        features = re.findall(r"(?m)^(?:flags|Features)\s*:.*", _CPU_INFO.read_text())
        digest = hashlib.sha256("".join(features[:1]).encode()).hexdigest()[:12]
        folder = cache_folder() / f"cpu-{digest}" if features else None
    elif platform == "gpu":
        # Only process 0 writes to a cache, and GPUs that compile without it may wait for it.
        folder = cache_folder() if is_alone else None
    else:
        # A cached program that leaves out chip 0 can halt the core (jax-ml/jax#38004).
        folder = cache_folder() if platform == "tpu" and not is_sweep else None
    return folder if folder and _can_write(folder) else None


def _can_write(folder: Path) -> bool:
    """JAX would warn of each program that it cannot keep."""
    nearest = next(filter(os.path.exists, (folder, *folder.absolute().parents)))
    return nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)
