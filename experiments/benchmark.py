"""Times routing and the whole training step against textbook JAX and torch.compile.

python -m experiments.benchmark --json=timings.json

The sizes are the paper's. PyTorch takes part if it is installed: pip install -e ".[benchmark]"
"""

import dataclasses
import json
from pathlib import Path
from typing import Any

import jax

from experiments import command
from experiments.benchmarks import timing, workloads
from experiments.command import POSITIVE, one_of, setting
from experiments.errors import RunError
from experiments.training.config import Config
from experiments.training.hardware import choose_back_end

_WORKLOADS = {
    "routing": ("Routing 1152x8 -> 10x16, with gradients", workloads.routing),
    "step": ("Training step, with the decoder and Adam", workloads.training_step),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    workload: str = setting("all", "What to time.", one_of("all", *_WORKLOADS))
    batch_size: int = setting(128, "Examples in a batch.", POSITIVE)
    routing_iters: int = setting(3, "Routing iterations.", POSITIVE)
    rounds: int = setting(9, "How often each contender is timed.", POSITIVE)
    json: str | None = setting(None, "A file to write the timings to.")

    def __post_init__(self) -> None:
        command.check(self)
        if self.json and (Path(self.json).is_dir() or not Path(self.json).parent.is_dir()):
            raise RunError(f"--json must name a file in a folder that exists, got {self.json}")


def main(settings: Settings) -> None:
    # Without shifts, every contender sees the same images, and so must compute the same loss.
    config = Config(
        batch_size=settings.batch_size, routing_iters=settings.routing_iters, max_shift=0
    )
    back_end, hardware = choose_back_end(config)
    print(hardware, flush=True)
    pytorch = workloads.find_pytorch()
    if not pytorch:
        print('PyTorch is left out: it is not installed for this device (the "benchmark" extra)')
    report: dict[str, Any] = {
        "hardware": hardware,
        "jax": jax.__version__,
        "torch": pytorch and pytorch.torch.__version__,
        "batch_size": settings.batch_size,
        "routing_iters": settings.routing_iters,
        "workloads": {},
    }
    for name, (title, contenders) in _WORKLOADS.items():
        if settings.workload in ("all", name):
            sizes = f"batch {settings.batch_size}, {settings.routing_iters} iterations, float32"
            print(f"\n{title}: {sizes}", flush=True)
            timings = timing.race(contenders(config, back_end, pytorch), settings.rounds)
            print(timing.table(timings, settings.batch_size), flush=True)
            report["workloads"][name] = [dataclasses.asdict(t) for t in timings]
    if settings.json:
        Path(settings.json).write_text(json.dumps(report, indent=2) + "\n", encoding="utf-8")


if __name__ == "__main__":
    command.run(Settings, main)
