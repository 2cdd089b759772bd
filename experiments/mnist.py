"""Trains the capsule network of Sabour, Frosst and Hinton (2017) on MNIST.

python -m experiments.mnist --routing_iters=3

Defaults that are not shown follow the model: see docs/training.md.
Run the same command again to resume a run, or to see its result.
"""

from typing import Any

from caps_jax.training import hosts
from experiments import command, train


def main(given: dict[str, Any]) -> None:
    train.main({"dataset": "mnist"} | given)


if __name__ == "__main__":
    command.run_on_flags(train.FLAGS, main, options=True, set_up_jax=hosts.join_others)
