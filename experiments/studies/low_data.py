"""Do capsules need less data? Accuracy on MNIST from 10 to 1,000 examples a class.

python -m experiments.studies.low_data
"""

import dataclasses

import numpy as np

from caps_jax.data.dataset import Split
from experiments import command
from experiments.studies import digits, tuning
from experiments.studies.study import ARMS, Settings, Size, open_study

_SIZES = {
    "tiny": Size({"steps": 2}, validation=20, test=20),
    "small": Size({"steps": 700, "batch_size": 32}, validation=1000, test=5000),
    "full": Size({"steps": 5000}, validation=5000, test=10_000),
}
_EXAMPLES_A_CLASS = {"tiny": (10, 20), "small": (10, 100, 1000), "full": (10, 30, 100, 300, 1000)}


def main(settings: Settings) -> None:
    size = _SIZES[settings.size]
    with open_study("low_data", settings) as study:
        whole = digits.mnist("mnist", size.validation, size.test)
        shared = study.network | size.training
        for count in _EXAMPLES_A_CLASS[settings.size]:
            data = dataclasses.replace(whole, train=first_of_each_class(whole.train, count))
            for arm, run in study.compare(ARMS, shared, data, case=f"{count} a class"):
                error = tuning.error_on_test(run)
                study.table("Test error", "examples a class").add(arm, count, error)


def first_of_each_class(split: Split, count: int) -> Split:
    rows = [np.flatnonzero(split.labels == label)[:count] for label in np.unique(split.labels)]
    return split.take(np.sort(np.concatenate(rows)))


if __name__ == "__main__":
    command.run(Settings, main)
