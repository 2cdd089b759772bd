"""How much memory there is. A process that outgrows the host's is killed, with no error."""

import os

import jax


def host_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def device_bytes() -> int:
    """For one device. CPU devices share the host's."""
    stats = jax.local_devices()[0].memory_stats()
    return stats["bytes_limit"] if stats else host_bytes() // jax.local_device_count()


def in_words(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.0f} MiB"
