"""Accelerators that are not there, as devices that a program can be compiled for."""

import os
from typing import Any

from jax.experimental import topologies

# An H100 SXM's limits, as the fields of XLA's GpuTargetConfigProto.
_H100 = {
    "name": '"NVIDIA H100 80GB HBM3"',
    "cuda_compute_capability": "{major: 9 feature_extension: ACCELERATED_FEATURES}",
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "l2_cache_size": 50 * 2**20,
    "device_memory_size": 79 * 2**30,
    "memory_bandwidth": 3350 * 10**9,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
}
_TPUS = {"v4": "v4:2x2x1", "v5e": "v5e:2x2", "v6e": "v6e:2x2"}

# These answer what libtpu would otherwise ask a cloud metadata server.
_NO_METADATA_SERVER = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "ENABLE_RUNTIME_UPTIME_TELEMETRY": "0",
}

TARGETS = {"h100": "gpu"} | dict.fromkeys(_TPUS, "tpu")  # and the kernel for each


def absent_devices(target: str) -> list[Any]:
    """Needs the target's compiler, which is JAX's CUDA plug-in or libtpu, and no hardware."""
    if target in _TPUS:
        os.environ.update(_NO_METADATA_SERVER)
        return topologies.get_topology_desc(_TPUS[target], "tpu").devices
    limits = " ".join(f"{name}: {value}" for name, value in _H100.items())
    config = (
        f'gpu_device_info {{{limits}}} platform_name: "CUDA" '
        f"device_description_str: {_H100['name']} dnn_version_info {{major: 9 minor: 10}}"
    )
    return topologies.get_topology_desc(
        "h100", "cuda", target_config=config, topology="1x1x4"
    ).devices
