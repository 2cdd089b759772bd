"""Trains a transforming auto-encoder, and asks how well its poses tell how an image has moved.

python -m experiments.studies.transforming_autoencoder --transform=shift

It draws input, target and output, and predicted against true shift. No label is used.
Run the same command again to resume a run, or to see its result.
"""

from typing import Any

from caps_jax.config.settings import Config
from caps_jax.training.loop import train
from caps_jax.training.planning import plan_run
from experiments import command

_FLAGS = (
    *("dataset", "image_size", "validation_size", "transform", "max_shift"),
    *("exclude", "layout", "label", "pixel_range"),
    *("num_capsules", "recognition_units", "generation_units"),
    *("epochs", "steps", "batch_size", "learning_rate", "schedule", "warmup", "seed"),
    *("eval_limit", "workdir", "log_every", "checkpoint_every"),
)


def main(given: dict[str, Any]) -> dict[str, Any]:
    return train(plan_run({"dataset": "mnist", "model": "transforming_autoencoder"} | given))


if __name__ == "__main__":
    command.run_on_flags([Config], main, only=_FLAGS, options=True)
