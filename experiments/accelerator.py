"""Trains on the device at hand, and checks and times every way to route on it.

python -m experiments.accelerator --workdir=runs/accelerator

It is the first thing to run on a new GPU or TPU. Each stage writes its own results, and one that
fails does not stop the others.
"""

import dataclasses
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from caps_jax.support import memory
from caps_jax.support.console import say
from caps_jax.support.errors import RunError, one_line
from caps_jax.support.settings import PATH, POSITIVE, Checked, setting
from caps_jax.training.loop import train
from caps_jax.training.planning import plan_run
from experiments import benchmark, command

_CHECKED_WORKLOADS = "paper,odd,shared,batch1"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(Checked):
    workdir: str = setting("runs/accelerator", "The folder for the results.", PATH)
    steps: int | None = setting(None, "Trains for this many steps, instead of one epoch.", POSITIVE)


def stages(settings: Settings) -> dict[str, Callable[[], object]]:
    folder = Path(settings.workdir)

    def race(name: str, **flags: Any) -> Callable[[], object]:
        chosen = benchmark.Settings(json=str(folder / f"{name}.json"), **flags)
        return lambda: benchmark.main(chosen)

    def training(name: str, **flags: Any) -> Callable[[], object]:
        flags |= {"dataset": "mnist", "workdir": str(folder / name), "steps": settings.steps}
        return lambda: train(plan_run(flags))

    no_baselines = {"workload": _CHECKED_WORKLOADS, "baselines": False, "forward": False}
    return {
        "default": training("default", autotune=False),
        "peers": race("peers", workload="paper,shared,sequence256"),
        "float32": race("float32", precision="highest", **no_baselines),
        "bfloat16": race("bfloat16", dtype="bfloat16", **no_baselines),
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
