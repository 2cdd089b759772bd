"""Trains the capsule network of Sabour, Frosst and Hinton (2017) on MNIST.

python -m experiments.mnist --routing_iters=3

Defaults that are not shown follow the model: see docs/training.md.
Run the same command again to resume a run, or to see its result.
"""

from caps_jax.training.config import Config
from caps_jax.training.hosts import Cluster
from experiments import command, train

if __name__ == "__main__":
    command.run_on_flags(
        [Config, Cluster], lambda given: train.main({"dataset": "mnist"} | given), options=True
    )
