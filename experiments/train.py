"""Trains a capsule network on your own images.

python -m experiments.train --dataset=photos/

--dataset is mnist, tfds:NAME, a folder of class folders, a folder of IDX files, or an .npz.
The defaults shown for the flags are MNIST's. Other data gets its own: see docs/own-data.md.
Run the same command again to resume a run, or to see its result.
"""

from typing import Any

from experiments import command
from experiments.errors import RunError
from experiments.training import hosts
from experiments.training.config import Config
from experiments.training.loop import train
from experiments.training.planning import resolve


def main(given: dict[str, Any]) -> None:
    if "dataset" not in given:
        raise RunError("give --dataset: mnist, tfds:NAME, a folder or an .npz")
    with hosts.joined(given) as flags:
        train(*resolve(flags))


if __name__ == "__main__":
    command.run_on_flags([Config, hosts.Cluster], main)
