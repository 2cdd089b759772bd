"""Trains on the device at hand, and checks and times every way to route on it.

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

from caps_jax.data.load import load
from caps_jax.support import memory
from caps_jax.support.console import say
from caps_jax.support.errors import RunError, one_line
from caps_jax.support.settings import PATH, POSITIVE, check, setting
from caps_jax.training.config import Config
from caps_jax.training.loop import train
from experiments import benchmark, command

_CHECKED = "paper,odd,shared,batch1"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    workdir: str = setting("runs/accelerator", "The folder for the results.", PATH)
    steps: int | None = setting(None, "Training steps, instead of one epoch.", POSITIVE)

    def __post_init__(self) -> None:
        check(self)


def stages(settings: Settings) -> dict[str, Callable[[], object]]:
    folder = Path(settings.workdir)

    def race(name: str, **flags: Any) -> Callable[[], object]:
        return functools.partial(
            benchmark.main, benchmark.Settings(json=str(folder / f"{name}.json"), **flags)
        )

    def training(name: str, **flags: Any) -> Callable[[], object]:
        config = Config(workdir=str(folder / name), steps=settings.steps, **flags)
        return lambda: train(config, load("mnist"))

    unopposed = {"workload": _CHECKED, "baselines": False, "forward": False}
    return {
        "default": training("default", autotune=False),
        "peers": race("peers", workload="paper,shared,sequence256"),
        "float32": race("float32", precision="highest", **unopposed),
        "bfloat16": race("bfloat16", dtype="bfloat16", **unopposed),
        "raced": training("raced", autotune=True),
    }


def main(settings: Settings) -> None:
    memory.share_gpu()
    outcomes, failed = [], []
    for name, stage in stages(settings).items():
        say(f"\n== {name}")
        start, outcome = time.perf_counter(), "passed"
        try:
            stage()
        except Exception as error:  # Compilers raise many types.
            if isinstance(error, RunError) and error.is_stop:
                raise
            outcome = f"FAILED: {one_line(error)}"
            failed.append(name)
        outcomes.append(f"{name:10}{time.perf_counter() - start:5.0f} s  {outcome}")
    say("", *outcomes)
    if failed:
        raise RunError(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    command.run(Settings, main)
