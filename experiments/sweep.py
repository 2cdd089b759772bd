"""Trains many runs at once, one on each device, and says which settings are better.

python -m experiments.sweep --workdir=runs/sweep --grid=routing_iters=1,3 --grid=seed=0,1,2
python -m experiments.sweep --range=learning_rate=1e-4:1e-1:log --draws=32 --search=tpe --prune
python -m experiments.sweep --compare=routing --grid=routing=dynamic,uniform --confirm=5

It takes every flag of experiments.train. The same command resumes, and a wider grid runs only what
is new. See docs/sweeps.md.
"""

from typing import Any

from caps_jax.config.settings import Config
from caps_jax.sweeps.space import Machines, Space
from caps_jax.training.hosts import Cluster
from experiments import command

FLAGS = Space, Machines, Config, Cluster


def choose_platform(given: dict[str, Any]) -> None:
    Machines(ray=given.get("ray")).choose_platform()


def main(given: dict[str, Any]) -> None:
    from caps_jax.sweeps.sweep import sweep

    sweep(given)


if __name__ == "__main__":
    command.run_on_flags(FLAGS, main, options=True, set_up_jax=choose_platform)
