"""Scores a trained run, and writes the files that it ends with. It writes only what is missing.

A sweep's trial gets only what the sweep reads. The command of a lone run adds the rest to any
folder: the intervals in result.json, predictions.csv and the report.
"""

import functools
import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from caps_jax.data.dataset import Split
from caps_jax.data.decoding.images import centre_crop
from caps_jax.reports.findings import Findings
from caps_jax.reports.pictures import drawing
from caps_jax.reports.registry import REPORTS
from caps_jax.reports.score_tables import score_lines
from caps_jax.runs import migration, records
from caps_jax.runs.folder import current_versions, read_result, run_digest
from caps_jax.support.console import complain
from caps_jax.support.errors import one_line
from caps_jax.support.signals import deferred_stops
from caps_jax.support.writing import write_csv, write_json
from caps_jax.tasks import jackknife
from caps_jax.tasks.task import Monitor, Result, Task
from caps_jax.training import hosts
from caps_jax.training.parallel import Evaluation
from caps_jax.training.run import Run

NOT_LEARNT = "not_learnt"  # The key in result.json of the warning on such a run.


def score_split(
    name: str, evaluate: Callable[[np.ndarray | slice], Evaluation], task: Task, is_copy: np.ndarray
) -> tuple[Result, Evaluation]:
    """Returns a split's scores under their names in result.json, and the evaluation behind them.

    `evaluate` scores some of the rows. `is_copy` marks the images that have been trained on, which
    only --keep_copies leaves in. If there are any, it also scores without them.
    """
    evaluation = evaluate(slice(None))
    result: Result = {f"{name}_{x}": evaluation.scores.get(x) for x in (*task.scores, "examples")}
    if is_copy.any():
        result[f"{name}_copies"] = int(is_copy.sum())
    if is_copy.any() and not is_copy.all():
        others = evaluate(~is_copy).scores
        result |= {f"{name}_{x}_without_copies": others.get(x) for x in task.scores}
    return result, evaluation


def details(
    name: str, task: Task, outputs: np.ndarray, labels: np.ndarray, groups: np.ndarray | None
) -> Result:
    """Returns a split's intervals and its scores by class, under their names in result.json."""
    found = task.details(outputs, labels, groups) if np.isfinite(outputs).all() else {}
    return {f"{name}_{key}": x for key, x in found.items()}


def missing_files(run: Run, is_trial: bool) -> set[str]:
    """Returns the files that a run with a result still lacks. A read-only folder lacks none."""
    path, result = run.folder.path, read_result(run.folder.path) or {}
    # A result with a warning was scored in another way, so new files would contradict it.
    if not os.access(path, os.W_OK) or "warning" in result:
        return set()
    wanted = _wanted_files(run, is_trial)
    # The record of a run that started from another covers that one, which need not be at hand.
    if not run.description.init_digest or run.dataset.inherited.size:
        wanted |= {*migration.split_files(path)}
    missing = {name for name in wanted if not (path / name).exists()}
    replicates = is_trial and records.read_record(path / records.JACKKNIFE)
    if replicates and replicates["monitor"] != run.program.monitor.name:
        missing.add(records.JACKKNIFE)
    return missing


def _wanted_files(run: Run, is_trial: bool) -> set[str]:
    wanted = {records.JACKKNIFE if is_trial else records.REPORT}
    if run.program.task.has_predictions and not is_trial:
        wanted.add(records.PREDICTIONS)
    if run.program.task.has_predictions and run.config.folds:
        wanted.add(records.FOLD_PREDICTIONS)
    return wanted


def finish(run: Run, is_trial: bool, free_devices: Callable[[], None] = lambda: None) -> Result:
    """Scores an open run that has taken its last step, writes its files, and returns its result.

    All processes must call this, since it uses all of the run's devices. It calls `free_devices`
    as soon as only files are left to write.
    """
    task, wanted = run.program.task, _wanted_files(run, is_trial)
    result, evaluations = _score(run)
    shown_outputs = evaluations["test"].outputs
    if "validation" in evaluations:
        shown_outputs, calibration = task.calibrate(
            shown_outputs, evaluations["validation"].outputs
        )
        result |= calibration
    draw = _prepare_report(run, shown_outputs) if not is_trial else None
    free_devices()
    if not is_trial:
        labels, groups = run.scored("test").labels, _groups(run, "test")
        result |= details("test", task, evaluations["test"].outputs, labels, groups)

    def write() -> Result:
        """The tables precede the result, and the report follows it and cannot lose it."""
        path = run.folder.path
        with deferred_stops():
            earlier = read_result(path) or {}
            with run.folder.writing():
                if not earlier:  # Any such files are those of an earlier scoring.
                    for name in wanted:
                        (path / name).unlink(missing_ok=True)
                missing = missing_files(run, is_trial)
                _write_tables(run, missing, evaluations)
                whole = result | {"run": run_digest(path)} | earlier
                if result.keys() - earlier.keys():
                    write_json(path / records.RESULT, whole)
            if draw and records.REPORT in missing:
                draw(whole)
            run.folder.directory.push()
        return whole

    run.wait()
    return hosts.run_on_primary_and_broadcast(write)


def _score(run: Run) -> tuple[Result, dict[str, Evaluation]]:
    """Returns the scores that every run has, and the evaluation of each split that is scored."""
    program, best, state = run.program, run.last.best, run.tested_state
    evaluate = functools.partial(run.evaluate, state, "test")
    is_copy = program.test_copies[run.scored_rows("test")]
    result, test = score_split("test", evaluate, program.task, is_copy)
    run.check_finite(result["test_loss"], "the test loss", run.step)
    evaluations = {"test": test}
    if not program.task.beats_constant(test.outputs, run.scored("test").labels):
        result[NOT_LEARNT] = (
            "This run is no better than a constant answer, within the luck of its test examples"
        )
    if run.dataset.validation.size:
        known = None if best else run.last_validation
        evaluations["validation"] = known or run.evaluate(state, "validation")
        scores = evaluations["validation"].scores | (best.scores if best else {})
        result |= {f"validation_{x}": scores.get(x) for x in program.task.scores}
    result["steps"] = run.step
    if best:
        result["best_step"] = best.step
    result |= {
        "parameters": program.parameters,
        "images_per_second": run.step * run.config.batch_size / run.last.seconds,
        "implementation": program.implementation,
        "devices": len(run.devices),
        "versions": current_versions(),
    }
    return result, evaluations


def _write_tables(run: Run, names: set[str], evaluations: dict[str, Evaluation]) -> None:
    task, monitor = run.program.task, run.program.monitor.name
    if names & {*migration.split_files(run.folder.path)}:
        run.write_split_files()
    for name, split in (records.PREDICTIONS, "test"), (records.FOLD_PREDICTIONS, "validation"):
        if name in names:
            table = task.predictions(evaluations[split].outputs, run.scored(split).labels)
            rows = zip(["example", *_names(run, split).tolist()], table, strict=True)
            write_csv(run.folder.path / name, ([example, *row] for example, row in rows))
    if records.JACKKNIFE in names:
        record: dict[str, Any] = {"monitor": monitor}
        for split, evaluation in evaluations.items():
            metrics, outputs = evaluation.metrics, evaluation.outputs
            labels, groups = run.scored(split).labels, _groups(run, split)
            record[split] = jackknife.replicates(task, monitor, metrics, outputs, labels, groups)
        write_json(run.folder.path / records.JACKKNIFE, record)


def _prepare_report(run: Run, outputs: np.ndarray) -> Callable[[Result], None]:
    """Does the devices' part of the report, and returns the function that draws and writes it."""
    task, test = run.program.task, run.scored("test")
    shown = task.rows_to_show(outputs, test.labels)
    shown_output = run.steps.predict(run.tested_state, run.hyper, test.take(shown))

    def draw(result: Result) -> None:
        try:
            with drawing():
                findings = _findings(run, result, outputs, shown, shown_output)
                REPORTS[task.name](findings, run.folder.path)
        except Exception as error:  # Fonts, plots and memory fail in many ways.
            complain(
                f"The result is saved, but its pictures failed ({one_line(error)}). The same "
                "command tries them again"
            )

    return draw


def summary(run: Run, result: Result) -> list[str]:
    """Returns the lines with which a command ends."""
    last = f"{run.program.task.summary(result)}. Files are in {run.folder}"
    return [*score_lines(result, "test"), *_caveats(result), last]


def notes_on_finished(result: Result, what: str = "a finished run") -> list[str]:
    """Returns what the user should know of a result that was computed earlier."""
    versions = ", ".join(f"{name} {version}" for name, version in result["versions"].items())
    if result["versions"] != current_versions():
        versions += ", which is not the code that runs now"
    line = f"Recalling {what}, from {versions}. To train again, give a new --workdir"
    return [line, result["warning"]] if "warning" in result else [line]


def _caveats(result: Result) -> list[str]:
    """Returns what a reader of the test scores should know."""
    lines = []
    step, copies = result.get("best_step"), result.get("test_copies")
    if step:
        lines.append(f"The model is that of step {step:,}, which was best in validation")
    if copies:
        key = next((x for x in result if x.endswith("_without_copies")), None)
        if key:
            monitor = Monitor(key.removeprefix("test_").removesuffix("_without_copies"))
            others = result["test_examples"] - copies
            lines.append(
                f"Without the {copies:,} copies of training images, the {monitor.name} is "
                f"{monitor.in_words(result[key])} on {others:,} test images"
            )
        else:
            lines.append("Every test image is a copy of a training image, so the score says little")
    if NOT_LEARNT in result:
        lines.append(f'{result[NOT_LEARNT]}: see "When it does not learn" in docs/training.md')
    return lines


def _names(run: Run, split: str) -> np.ndarray:
    names = run.dataset.names.get(split, np.arange(run.dataset.splits[split].size))
    return names[run.scored_rows(split)]


def _groups(run: Run, split: str) -> np.ndarray | None:
    groups = run.dataset.groups.get(split)
    return None if groups is None else groups[run.scored_rows(split)]


def _findings(
    run: Run, result: Result, outputs: np.ndarray, shown: np.ndarray, shown_output: Any
) -> Findings:
    program, dataset, rows = run.program, run.dataset, run.scored_rows("test")
    state, test = run.tested_state, dataset.test.take(rows)
    network = program.image_learner.model(state, run.hyper)
    trace = None
    if program.probe_size:  # A batch of the probe's size needs no further compiling.
        probed = np.resize(shown, program.probe_size)
        trace = jax.device_get(run.steps.trace(state, run.hyper, run.scored("test").images[probed]))
    images = test.images
    if not dataset.kind.is_tiled:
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
        groups=_groups(run, "test"),
        outputs=outputs,
        shown=shown,
        shown_output=shown_output,
        trace=trace,
        decoder=getattr(network, "decoder", None),
    )
