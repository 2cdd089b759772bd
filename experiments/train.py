"""Trains a capsule network on your own images.

python -m experiments.train --dataset=photos/

--dataset is mnist, tfds:NAME, a folder of class folders, a .csv that lists images, a folder of
IDX files, or an .npz. With --task=segmentation, a folder holds images/ and masks/.
Defaults that are not shown follow the data and the model: see docs/training.md.
Run the same command again to resume a run, or to see its result.
"""

from typing import Any

from caps_jax.support.errors import RunError
from caps_jax.training import hosts
from caps_jax.training.config import Config
from caps_jax.training.loop import train
from caps_jax.training.planning import resolve
from experiments import command


def main(given: dict[str, Any]) -> None:
    if not given.keys() & {"dataset", "continue_from"}:
        raise RunError("give --dataset: mnist, tfds:NAME, a folder, a .csv or an .npz")
    with hosts.joined(given) as flags:
        train(*resolve(flags))


if __name__ == "__main__":
    command.run_on_flags([Config, hosts.Cluster], main, options=True)
