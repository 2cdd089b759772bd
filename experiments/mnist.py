"""Trains the capsule network of Sabour, Frosst and Hinton (2017) on MNIST.

python -m experiments.mnist --routing_iters=3

Run the same command again to resume a run, or to see its result.
"""

from experiments import command
from experiments.data.mnist import load_mnist
from experiments.training.config import Config
from experiments.training.loop import train


def main(config: Config) -> None:
    train(config, load_mnist(config.validation_size))


if __name__ == "__main__":
    command.run(Config, main)
