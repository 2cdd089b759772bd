"""Checks and times the package on the device at hand, and ends with a table for a report.

python -m experiments.accelerator

It is the first thing to run on a new GPU or TPU. It checks each way to route against float64, times
those that are right, and trains on MNIST. A check that fails does not stop the others.
"""

import dataclasses

from caps_jax.support.settings import PATH, POSITIVE, Checked, setting
from experiments import command


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(Checked):
    workdir: str = setting("runs/accelerator", "The folder for report.md.", PATH)
    steps: int | None = setting(None, "Trains for this many steps, instead of one epoch.", POSITIVE)
    minutes: float = setting(8.0, "No further check starts after this many minutes.", POSITIVE)


def main(settings: Settings) -> None:
    from experiments.benchmarks.device_report import report_on_device

    report_on_device(settings.workdir, settings.steps, 60 * settings.minutes)


if __name__ == "__main__":
    command.run(Settings, main)
