"""Says what a command runs on."""

import jax

from caps_jax.kernels import backends
from caps_jax.support.errors import RunError
from caps_jax.training.config import Config


def choose_back_end(config: Config) -> tuple[str, str]:
    """Its name, and the line that tells the user what the run is on."""
    devices = jax.devices()
    try:
        name, reason = backends.choose(config.implementation, devices[0].platform, config.dtype)
    except ValueError as error:
        raise RunError(str(error)) from error
    processes = f" in {jax.process_count()} processes" * (jax.process_count() > 1)
    line = f'Devices: {len(devices)} x {devices[0].device_kind}{processes}. Back end: "{name}"'
    return name, f"{line}, which is slower, because {reason}" if reason else line
