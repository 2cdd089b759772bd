"""Trains a transforming auto-encoder, and asks how well its poses tell how an image has moved.

python -m experiments.studies.transforming_autoencoder --transform=shift

It draws input, target and output, and predicted against true shift. No label is used.
Run the same command again to resume a run, or to see its result.
"""

from typing import Any

import numpy as np

from caps_jax.data.dataset import Dataset
from caps_jax.reports.redrawings import EXAMPLES, draw_redrawings, plot_shifts
from caps_jax.support.console import say
from caps_jax.support.errors import RunError
from caps_jax.support.writing import write_png
from caps_jax.tasks.redrawing import Redrawer, RedrawingConfig
from caps_jax.training.finish import each_class_in_turn, write_and_draw
from caps_jax.training.loop import complete
from caps_jax.training.planning import resolve
from caps_jax.training.program import Program
from caps_jax.training.results import score_test
from caps_jax.training.run import Run
from experiments import command

_EXAMPLES_IN_A_RUN = 1_100_000  # 20 epochs of MNIST
_FEWEST_TO_FIT = 10
_FLAGS = (
    *("dataset", "image_size", "validation_size", "transform", "max_shift"),
    *("exclude", "layout", "label", "pixel_range"),
    *("num_capsules", "recognition_units", "generation_units"),
    *("epochs", "steps", "batch_size", "learning_rate", "schedule", "warmup", "seed"),
    *("eval_limit", "workdir", "log_every", "checkpoint_every"),
)


def main(given: dict[str, Any]) -> dict[str, Any]:
    config, dataset = resolve(given, _with_defaults, RedrawingConfig)
    run = Run(config, Program(config, dataset, learner=Redrawer))
    result = complete(run, _conclude)
    say(
        f"The poses explain {result['test_explained_variance']:.1%} of the variance of the true "
        f"shift on {result['test_examples']:,} test images. The squared error of an image is "
        f"{result['test_loss']:.2f}. Files are in {run.folder.path}"
    )
    return result


def _with_defaults(given: dict[str, Any], dataset: Dataset) -> RedrawingConfig:
    asked = RedrawingConfig(**given)
    if dataset.validation.size < _FEWEST_TO_FIT or not asked.max_shift:
        raise RunError(
            f"reading shifts from poses needs {_FEWEST_TO_FIT} validation images, and a "
            "--max_shift of at least 1"
        )
    length: dict[str, Any] = (
        {} if asked.steps else {"epochs": _EXAMPLES_IN_A_RUN / dataset.train.size}
    )
    return RedrawingConfig(**length | given)


def explained_variance(true: np.ndarray, predicted: np.ndarray) -> float:
    """R^2, over both axes together."""
    total = np.square(true - true.mean(0)).sum()
    return float(1 - np.square(true - predicted).sum() / total) if total else 0.0


def _conclude(run: Run) -> dict[str, Any]:
    """Poses have a scale of their own, so a 2x2 map to pixels is fitted on validation images."""
    steps, validation = run.program.steps, run.scored("validation")
    _, known = steps.evaluate(run.state, run.hyper, validation)
    to_pixels = np.linalg.lstsq(known[:, 1], known[:, 0], rcond=None)[0]
    test, result, shifts = score_test(run)
    true, predicted = shifts[:, 0], shifts[:, 1] @ to_pixels
    result |= {
        "validation_explained_variance": explained_variance(known[:, 0], known[:, 1] @ to_pixels),
        "test_explained_variance": explained_variance(true, predicted),
    }
    shown = test.take(each_class_in_turn(test.labels)[:EXAMPLES])
    redrawn = steps.predict(run.state, run.hyper, shown)

    def draw() -> None:
        write_png(run.folder.path / "transformed.png", draw_redrawings(*redrawn[:3]))
        plot = plot_shifts(true, predicted, result["test_explained_variance"])
        write_png(run.folder.path / "shifts.png", plot)

    write_and_draw(run, result, draw)
    return result


if __name__ == "__main__":
    command.run_on_flags([RedrawingConfig], main, only=_FLAGS)
