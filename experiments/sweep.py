"""Trains many runs side by side, one on each device, and ranks them by a validation score.

python -m experiments.sweep --workdir=runs/sweep --grid=routing_iters=1,3 --grid=seed=0,1

It takes every flag of experiments.train. The same command resumes, and a wider grid runs only what
is new. See docs/sweeps.md.
"""

from caps_jax.sweeps.space import Space
from caps_jax.sweeps.sweep import sweep as main
from caps_jax.training.config import Config
from caps_jax.training.hosts import Cluster
from experiments import command

if __name__ == "__main__":
    command.run_on_flags([Space, Config, Cluster], main, options=True)
