"""Trains a capsule network on your own images.

python -m experiments.train --dataset=photos/

--dataset is mnist, tfds:NAME, a folder of class folders, a .csv that lists images, a folder of
IDX files, or an .npz. With --task=segmentation, a folder holds images/ and masks/.
Defaults that are not shown follow the data and the model: see docs/training.md.
Run the same command again to resume a run, or to see its result.
"""

from typing import Any

from caps_jax.config.settings import Config
from caps_jax.training import hosts
from experiments import command

FLAGS = Config, hosts.Cluster


def main(given: dict[str, Any]) -> None:
    from caps_jax.training.loop import train
    from caps_jax.training.planning import plan_run

    with hosts.connected(given) as flags:
        train(plan_run(flags))


if __name__ == "__main__":
    command.run_on_flags(FLAGS, main, options=True, set_up_jax=hosts.join_others)
