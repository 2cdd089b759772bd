"""Do capsules need less data? Accuracy on MNIST from 10 to 1,000 examples a class.

python -m experiments.studies.low_data
"""

import dataclasses

import numpy as np

from caps_jax.data.dataset import Split
from experiments import command
from experiments.studies import digits, tuning
from experiments.studies.study import ARMS, Settings, open_study

# The examples for each class, the training settings, and the numbers of validation and test digits.
_SIZES = {
    "tiny": ((10, 20), {"steps": 2}, 20, 20),
    "small": ((10, 100, 1000), {"steps": 700, "batch_size": 32}, 1000, 5000),
    "full": ((10, 30, 100, 300, 1000), {"steps": 5000}, 5000, 10_000),
}


def main(settings: Settings) -> None:
    counts, training, *split_sizes = _SIZES[settings.size]
    with open_study("low_data", settings) as study:
        whole, shared = digits.mnist("mnist", *split_sizes), study.network | training
        for count in counts:
            data = dataclasses.replace(whole, train=first_of_each_class(whole.train, count))
            for arm, run in study.compare(ARMS, shared, data, case=f"{count} a class"):
                error = tuning.error_on_test(run)
                study.table("Test error", "examples a class").add(arm, count, error)


def first_of_each_class(split: Split, count: int) -> Split:
    rows = [np.flatnonzero(split.labels == label)[:count] for label in np.unique(split.labels)]
    return split.take(np.sort(np.concatenate(rows)))


if __name__ == "__main__":
    command.run(Settings, main)
