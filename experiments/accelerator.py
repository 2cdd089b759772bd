"""Checks the kernel of the device at hand, times it, and trains on it.

python -m experiments.accelerator --workdir=runs/accelerator

It is the first thing to run on a new GPU or TPU. Each stage writes its own results, and one that
fails does not stop the others.
"""

import dataclasses
import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from experiments import benchmark, command
from experiments.benchmarks.entries import implementations_here
from experiments.command import PATH, POSITIVE, setting
from experiments.data.load import load
from experiments.errors import RunError, one_line
from experiments.training.config import Config
from experiments.training.loop import train

_CHECKED = "paper,odd,shared,batch1"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    workdir: str = setting("runs/accelerator", "The folder for the results.", PATH)
    steps: int | None = setting(None, "Training steps, instead of one epoch.", POSITIVE)

    def __post_init__(self) -> None:
        command.check(self)


def stages(settings: Settings) -> dict[str, Callable[[], object]]:
    folder, kernel = Path(settings.workdir), implementations_here("float32")[0]

    def race(name: str, **flags: Any) -> Callable[[], object]:
        return functools.partial(
            benchmark.main, benchmark.Settings(json=str(folder / f"{name}.json"), **flags)
        )

    config = Config(workdir=str(folder / "mnist"), implementation=kernel, steps=settings.steps)
    return {
        "float32": race("float32", workload=_CHECKED, precision="highest", baselines=False),
        "bfloat16": race("bfloat16", workload=_CHECKED, dtype="bfloat16", baselines=False),
        "peers": race("peers", workload="paper"),
        "training": lambda: train(config, load("mnist")),
    }


def main(settings: Settings) -> None:
    outcomes, failed = [], []
    for name, stage in stages(settings).items():
        print(f"\n== {name}", flush=True)
        start, outcome = time.perf_counter(), "passed"
        try:
            stage()
        except Exception as error:  # Compilers raise many types.
            if isinstance(error, RunError) and error.is_stop:
                raise
            outcome = f"FAILED: {one_line(error)}"
            failed.append(name)
        outcomes.append(f"{name:10}{time.perf_counter() - start:5.0f} s  {outcome}")
    print("", *outcomes, sep="\n")
    if failed:
        raise RunError(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    command.run(Settings, main)
