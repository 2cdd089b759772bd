"""result.json: a run's scores, and what the user is told of them."""

import functools
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from caps_jax.data.dataset import Split
from caps_jax.models.saved import RESULT_FILE
from caps_jax.support.console import complain
from caps_jax.support.errors import one_line
from caps_jax.support.signals import deferred_stops
from caps_jax.training import hosts, versions
from caps_jax.training.config import Config
from caps_jax.training.selection import Monitor

if TYPE_CHECKING:
    from caps_jax.tasks.task import Task
    from caps_jax.training.run import Run

_drawing = threading.Lock()  # Matplotlib is not safe in several threads.


def publish(run: "Run", result: dict[str, Any], draw: Callable[[], object]) -> dict[str, Any]:
    """Writes the result and then its pictures, so that no picture can cost it."""

    def write() -> None:
        with deferred_stops():
            run.folder.write(RESULT_FILE, result)
            try:
                with _drawing:
                    draw()
            except Exception as error:  # Fonts, plots and memory fail in many ways.
                complain(
                    f"The result is saved, but its pictures failed ({one_line(error)}). To try "
                    f"again, remove {run.folder}/{RESULT_FILE} and run the same command"
                )
            run.folder.place.push()

    run.wait()
    hosts.agreed(write)
    return result


def scores_on(
    split: str,
    evaluate: Callable[[Split], tuple[dict[str, float], np.ndarray]],
    task: "Task",
    examples: Split,
    copied: np.ndarray,
    groups: np.ndarray | None,
) -> tuple[dict[str, Any], np.ndarray]:
    """The scores under result.json's names, also without any copies; and the outputs."""
    scores, outputs = evaluate(examples)
    result: dict[str, Any] = {f"{split}_{x}": scores.get(x) for x in (*task.scores, "examples")}
    if copied.any():
        result[f"{split}_copies"] = int(copied.sum())
    if copied.any() and not copied.all():
        others, _ = evaluate(examples.take(~copied))
        result |= {f"{split}_{x}_without_copies": others.get(x) for x in task.scores}
    if np.isfinite(outputs).all():
        details = task.details(outputs, examples.labels, groups)
        result |= {f"{split}_{name}": x for name, x in details.items()}
    return result, outputs


def score(run: "Run") -> tuple[dict[str, Any], Callable[[], None]]:
    """The contents of a trained run's result.json, and the function that writes its pictures."""
    program, task, best = run.program, run.program.learner.task, run.last.best
    evaluate = functools.partial(run.steps.evaluate, run.state, run.hyper)
    rows, groups = run.scored_rows("test"), run.dataset.groups.get("test")
    about = run.dataset.copied("test")[rows], None if groups is None else groups[rows]
    result, outputs = scores_on("test", evaluate, task, run.scored("test"), *about)
    run.check_finite(result["test_loss"], "the test loss", run.step)
    if run.dataset.validation.size:
        known = best.scores if best else run.last_validation
        validation = known or evaluate(run.scored("validation"))[0]
        result |= {f"validation_{x}": validation.get(x) for x in task.scores}
    result |= {
        "steps": run.step,
        **({"best_step": best.step} if best else {}),
        **({"trained_in": run.trained_in.name} if run.trained_in else {}),
        "parameters": program.parameters,
        "images_per_second": run.step * run.config.batch_size / run.last.seconds,
        "implementation": program.implementation,
        "devices": len(run.devices),
        "versions": versions.current(),
    }
    return result, task.conclude(run, result, outputs)


def on_scores(result: dict[str, Any]) -> list[str]:
    """What a reader of the test scores should know."""
    step = result.get("best_step")
    chosen = [f"The model is that of step {step:,}, which was best in validation"] if step else []
    return [*chosen, *_on_copies(result)]


def _on_copies(result: dict[str, Any]) -> list[str]:
    if not (copies := result.get("test_copies")):
        return []
    if not (key := next((x for x in result if x.endswith("_without_copies")), None)):
        return ["Every test image is a copy of a training image, so the score says little"]
    monitor = Monitor(key.removeprefix("test_").removesuffix("_without_copies"))
    return [
        f"Without the {copies:,} copies of training images, the {monitor.name} is "
        f"{monitor.in_words(result[key])} on {result['test_examples'] - copies:,} test images"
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
