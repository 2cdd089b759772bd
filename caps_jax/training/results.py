"""result.json: a run's scores, and what the user is told of them."""

from typing import Any

import numpy as np

from caps_jax.data.dataset import Split
from caps_jax.training import versions
from caps_jax.training.config import Config
from caps_jax.training.run import Run

_SCORES = ("accuracy", "loss", "examples")


def score_test(run: Run) -> tuple[Split, dict[str, Any], np.ndarray]:
    """The test split, the contents of result.json, and what is kept of each example's output."""
    program, test = run.program, run.scored("test")

    def evaluate(split: Split) -> dict[str, float]:
        return program.steps.evaluate(run.state, run.hyper, split)[0] if split.size else {}

    scores, kept = program.steps.evaluate(run.state, run.hyper, test)
    run.check_finite(scores["loss"], "the test loss", program.total_steps)
    validation = run.last_validation or evaluate(run.scored("validation"))
    result: dict[str, Any] = {f"test_{x}": scores[x] for x in _SCORES if x in scores}
    result |= {f"validation_{x}": validation[x] for x in _SCORES[:2] if x in validation}
    if (copied := run.dataset.copied("test")[run.scored_rows("test")]).any():
        others = evaluate(test.take(~copied))
        result["test_copies"] = int(copied.sum())
        result |= {f"test_{x}_without_copies": others[x] for x in _SCORES[:2] if x in others}
    result |= {
        "steps": program.total_steps,
        "parameters": program.parameters,
        "images_per_second": program.total_steps * run.config.batch_size / run.seconds,
        "implementation": program.implementation,
        "devices": program.devices_of_a_run,
        "versions": versions.current(),
    }
    return test, result, kept


def on_copies(result: dict[str, Any]) -> list[str]:
    if not (copies := result.get("test_copies")):
        return []
    if (accuracy := result.get("test_accuracy_without_copies")) is None:
        return ["Every test image is a copy of a training image, so the score says little"]
    return [
        f"Without the {copies:,} copies of training images, the accuracy is {accuracy:.2%} on "
        f"{result['test_examples'] - copies:,} test images"
    ]


def on_recalling(result: dict[str, Any], config: Config) -> list[str]:
    """What the user should know of a result that was not computed now."""
    lines = [
        f"Recalling a finished run, from {versions.of_result(result)}. "
        "To train again, give a new --workdir"
    ]
    if config.eval_limit and "versions" not in result:
        lines.append(
            "It was scored on the first --eval_limit examples, which may lack some classes: "
            "remove its result.json to score it again"
        )
    return lines
