"""Trains the capsule network of Sabour, Frosst and Hinton (2017) on MNIST.

python -m experiments.mnist --routing_iters=3

Defaults that are not shown follow the model: see docs/training.md.
Run the same command again to resume a run, or to see its result.
"""

from experiments import command, train

if __name__ == "__main__":
    command.run_on_flags(train.FLAGS, lambda x: train.main({"dataset": "mnist"} | x), options=True)
