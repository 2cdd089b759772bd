"""Scores a trained run on its test split, and writes result.json and the report."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from caps_jax.data.dataset import Split
from caps_jax.data.images import centre_crop
from caps_jax.reports.findings import Findings
from caps_jax.reports.pictures import drawing
from caps_jax.reports.registry import REPORTS
from caps_jax.reports.score_tables import score_lines
from caps_jax.runs import records
from caps_jax.runs.folder import current_versions
from caps_jax.support.console import complain
from caps_jax.support.errors import one_line
from caps_jax.support.signals import deferred_stops
from caps_jax.support.writing import write_csv
from caps_jax.tasks.task import Monitor, Result, Scores, Task
from caps_jax.training import hosts
from caps_jax.training.run import Run


def score_split(
    name: str,
    evaluate: Callable[[np.ndarray | slice], tuple[Scores, np.ndarray]],
    task: Task,
    labels: np.ndarray,
    is_copy: np.ndarray,
    groups: np.ndarray | None,
) -> tuple[Result, np.ndarray]:
    """Returns a split's scores under their names in result.json, and its `eval_outputs`.

    `evaluate` scores some of the rows. `is_copy` marks the images that have been trained on, which
    only --keep_copies leaves in. If there are any, it also scores without them.
    """
    scores, outputs = evaluate(slice(None))
    result: Result = {f"{name}_{x}": scores.get(x) for x in (*task.scores, "examples")}
    if is_copy.any():
        result[f"{name}_copies"] = int(is_copy.sum())
    if is_copy.any() and not is_copy.all():
        others, _ = evaluate(~is_copy)
        result |= {f"{name}_{x}_without_copies": others.get(x) for x in task.scores}
    if np.isfinite(outputs).all():
        details = task.details(outputs, labels, groups)
        result |= {f"{name}_{key}": x for key, x in details.items()}
    return result, outputs


def score(run: Run) -> tuple[Result, Callable[[], None]]:
    """Returns the contents of result.json, and a function that writes the report.

    All processes must call this, since it uses all of the run's devices.
    """
    program, task, best, state = run.program, run.program.task, run.last.best, run.tested_state
    evaluate = functools.partial(run.evaluate, state, "test")
    test, is_copy = run.scored("test"), run.dataset.copied("test")[run.scored_rows("test")]
    result, outputs = score_split("test", evaluate, task, test.labels, is_copy, _test_groups(run))
    run.check_finite(result["test_loss"], "the test loss", run.step)
    tables = {records.PREDICTIONS: ("test", outputs)}
    if run.dataset.validation.size:
        known = None if best else run.last_validation
        scores, validation_outputs = known or run.evaluate(state, "validation")
        scores = best.scores if best else scores
        result |= {f"validation_{x}": scores.get(x) for x in task.scores}
        outputs, calibration = task.calibrate(outputs, validation_outputs)
        result |= calibration
        if run.config.folds:
            tables[records.FOLD_PREDICTIONS] = "validation", validation_outputs
    result |= {
        "steps": run.step,
        **({"best_step": best.step} if best else {}),
        "parameters": program.parameters,
        "images_per_second": run.step * run.config.batch_size / run.last.seconds,
        "implementation": program.implementation,
        "devices": len(run.devices),
        "versions": current_versions(),
    }
    shown = task.rows_to_show(outputs, test.labels)
    shown_output = run.steps.predict(state, run.hyper, test.take(shown))

    def write_report() -> None:
        for name, (split, split_outputs) in tables.items():
            if table := task.predictions(split_outputs, run.scored(split).labels):
                rows = zip(["example", *_names(run, split).tolist()], table, strict=True)
                write_csv(run.folder.path / name, ([example, *row] for example, row in rows))
        REPORTS[task.name](_findings(run, result, outputs, shown, shown_output), run.folder.path)

    return result, write_report


def publish(run: Run, result: Result, write_report: Callable[[], None] | None) -> Result:
    """Writes the result before the report, so that a failed picture cannot lose it."""

    def write() -> None:
        with deferred_stops():
            run.folder.write_record(records.RESULT, result)
            try:
                if write_report:
                    with drawing():
                        write_report()
            except Exception as error:  # Fonts, plots and memory fail in many ways.
                complain(
                    f"The result is saved, but its pictures failed ({one_line(error)}). To try "
                    f"again, remove {run.folder}/{records.RESULT} and run the same command"
                )
            run.folder.directory.push()

    run.wait()
    hosts.run_on_primary_and_broadcast(write)
    return result


def summary(run: Run, result: Result) -> list[str]:
    """Returns the lines with which a command ends."""
    last = f"{run.program.task.summary(result)}. Files are in {run.folder}"
    return [*_caveats(result), *score_lines(result, "test"), last]


def notes_on_finished(result: Result) -> list[str]:
    """Returns what the user should know of a result that was computed earlier."""
    versions = ", ".join(f"{name} {version}" for name, version in result["versions"].items())
    if result["versions"] != current_versions():
        versions += ", which is not the code that runs now"
    line = f"Recalling a finished run, from {versions}. To train again, give a new --workdir"
    return [line, result["warning"]] if "warning" in result else [line]


def _caveats(result: Result) -> list[str]:
    """Returns what a reader of the test scores should know."""
    lines = []
    if step := result.get("best_step"):
        lines.append(f"The model is that of step {step:,}, which was best in validation")
    if copies := result.get("test_copies"):
        if key := next((x for x in result if x.endswith("_without_copies")), None):
            monitor = Monitor(key.removeprefix("test_").removesuffix("_without_copies"))
            others = result["test_examples"] - copies
            lines.append(
                f"Without the {copies:,} copies of training images, the {monitor.name} is "
                f"{monitor.in_words(result[key])} on {others:,} test images"
            )
        else:
            lines.append("Every test image is a copy of a training image, so the score says little")
    return lines


def _names(run: Run, split: str) -> np.ndarray:
    names = run.dataset.names.get(split, np.arange(run.dataset.splits[split].size))
    return names[run.scored_rows(split)]


def _test_groups(run: Run) -> np.ndarray | None:
    groups = run.dataset.groups.get("test")
    return None if groups is None else groups[run.scored_rows("test")]


def _findings(
    run: Run, result: Result, outputs: np.ndarray, shown: np.ndarray, shown_output: Any
) -> Findings:
    program, dataset, rows = run.program, run.dataset, run.scored_rows("test")
    state, test, trace = run.tested_state, dataset.test.take(rows), None
    network = program.image_learner.model(state, run.hyper)
    if size := program.probe_size:  # A batch of the probe's size needs no further compiling.
        trace = run.steps.trace(state, run.hyper, run.scored("test").images[np.resize(shown, size)])
    images = test.images
    if not dataset.decoding.is_tiled:
        images = centre_crop(images, run.description.network.image_shape)
    return Findings(
        title=f"{network.title} on {dataset.name}",
        summary=[program.hardware, *program.summary(), *program.autotune_lines, *dataset.notes],
        caveats=_caveats(result),
        result=result,
        log=records.read_log(run.folder.path),
        steps_per_epoch=dataset.train.size / run.config.batch_size,
        task=program.task,
        dataset=dataset,
        test=Split(images, test.labels),
        names=_names(run, "test"),
        groups=_test_groups(run),
        outputs=outputs,
        shown=shown,
        shown_output=shown_output,
        trace=trace,
        decoder=getattr(network, "decoder", None),
    )
