"""Says what a command runs on."""

import jax

from caps_jax.kernels import backends
from experiments.errors import RunError
from experiments.training.config import Config


def choose_back_end(config: Config) -> tuple[str, str]:
    """Its name, and the line that tells the user what the run is on."""
    devices = jax.local_devices()
    try:
        name, reason = backends.choose(config.implementation, devices[0].platform, config.dtype)
    except ValueError as error:
        raise RunError(str(error)) from error
    line = f'Devices: {len(devices)} x {devices[0].device_kind}. Back end: "{name}"'
    return name, f"{line}, which is slower, because {reason}" if reason else line
