"""result.json: a run's scores, and what the user is told of them."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from caps_jax.data.dataset import Split
from caps_jax.models.saved import RESULT_FILE
from caps_jax.support.console import complain
from caps_jax.support.errors import one_line
from caps_jax.support.signals import deferred_stops
from caps_jax.training import hosts, versions
from caps_jax.training.config import Config

if TYPE_CHECKING:
    from caps_jax.training.run import Run


def finish(run: "Run", pictures: bool = True) -> dict[str, Any]:
    """Scores a run on the test split. The result is written first, so no picture can cost it."""
    result, outputs = _score(run)
    draw = run.program.learner.task.conclude(run, result, outputs) if pictures else lambda: None

    def write() -> None:
        with deferred_stops():
            run.folder.write_result(result)
            try:
                draw()
            except Exception as error:  # Fonts, plots and memory fail in many ways.
                complain(
                    f"The result is saved, but its pictures failed ({one_line(error)}). To try "
                    f"again, remove {run.folder.path / RESULT_FILE} and run the same command"
                )

    hosts.agreed(write)
    return result


def scores_on_test(
    evaluate: Callable[[Split], tuple[dict[str, float], np.ndarray]],
    names: Sequence[str],
    test: Split,
    copied: np.ndarray,
) -> tuple[dict[str, Any], np.ndarray]:
    """The scores under result.json's names, also without any copies; and the outputs."""
    scores, outputs = evaluate(test)
    result: dict[str, Any] = {f"test_{x}": scores[x] for x in (*names, "examples")}
    if copied.any():
        result["test_copies"] = int(copied.sum())
    if copied.any() and not copied.all():
        others, _ = evaluate(test.take(~copied))
        result |= {f"test_{x}_without_copies": others[x] for x in names}
    return result, outputs


def _score(run: "Run") -> tuple[dict[str, Any], np.ndarray]:
    program, names = run.program, run.program.learner.task.scores
    evaluate = functools.partial(program.steps.evaluate, run.state, run.hyper)
    copied = run.dataset.copied("test")[run.scored_rows("test")]
    result, outputs = scores_on_test(evaluate, names, run.scored("test"), copied)
    run.check_finite(result["test_loss"], "the test loss", program.total_steps)
    if run.dataset.validation.size:
        validation = run.last_validation or evaluate(run.scored("validation"))[0]
        result |= {f"validation_{x}": validation[x] for x in names}
    result |= {
        "steps": program.total_steps,
        "parameters": program.parameters,
        "images_per_second": program.total_steps * run.config.batch_size / run.seconds,
        "implementation": program.implementation,
        "devices": program.devices_of_a_run,
        "versions": versions.current(),
    }
    return result, outputs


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
