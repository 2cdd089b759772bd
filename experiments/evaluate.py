"""Scores a trained run again: on all its test images, with other iterations, or on other data.

python -m experiments.evaluate --workdir=RUN
python -m experiments.evaluate --workdir=RUN --routing_iters=1 --split=validation
python -m experiments.evaluate --workdir=RUN --dataset=more_photos/ --json=scores.json

Of other data, any test split is scored, or else all of it. The run's folder is not changed.
"""

from typing import Any

from caps_jax.serving.settings import EvaluateSettings as Settings
from experiments import command


def main(given: dict[str, Any]) -> None:
    from caps_jax.serving.evaluation import print_scores

    print_scores(given)


if __name__ == "__main__":
    command.run_on_flags([Settings], main)
