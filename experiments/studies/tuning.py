"""Tunes a network's learning rate, trains its seeds, and scores the runs."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from caps_jax.data.dataset import Dataset, Split
from caps_jax.runs import records
from caps_jax.runs.directories import RunDir
from caps_jax.runs.folder import read_result
from caps_jax.support.console import say
from caps_jax.support.errors import RunError
from caps_jax.sweeps import trials, workers
from caps_jax.tasks.task import Task
from caps_jax.training.run import Run
from caps_jax.training.step import State


def tune_rate(
    settings: dict[str, Any],
    dataset: Dataset,
    rates: Sequence[float],
    seeds: int,
    folder: Path,
    task: type[Task] | None = None,
) -> tuple[list[Run], list[float]]:
    """Returns a run for each seed at the best of the ascending `rates`, and the rates tried.

    The first seed's validation score decides. A rate at which any seed diverges is passed over.
    """
    points = [{"learning_rate": rate, "seed": seed} for rate in rates for seed in range(seeds)]
    planner = trials.TrialPlanner(settings, RunDir(folder), dataset, task)
    planned = planner.plan(points)
    say(*trials.notes_on_finished(planned))
    by_rate = [planned[start : start + seeds] for start in range(0, len(planned), seeds)]
    ranking = _search_rates(planner, [first for first, *_ in by_rate])
    tried = [rates[index] for index in sorted(ranking)]
    for group in (by_rate[index] for index in ranking):
        _run_unfinished(planner, group)
        if all(trial.run.folder.has_ended() for trial in group):
            return [trial.run for trial in group], tried
    raise RunError(f"at each of the rates {tried}, a run diverged: see failure.json in {folder}")


def accuracy(run: Run, state: State, split: Split) -> float:
    return run.steps.evaluate(state, run.hyper, split).scores["accuracy"]


def error_on_test(run: Run) -> float:
    return 1 - _final_scores(run)["test_accuracy"]


def final_validation_accuracy(run: Run) -> float:
    return _final_scores(run)["validation_accuracy"]


def early_stopped_state(run: Run, level: float) -> State:
    """Returns the run's state when it was at the validation accuracy `level`.

    That is its first checkpoint to reach the level, or the one before it if that is nearer.
    """
    gaps = {}
    for step in records.checkpoint_steps(run.folder.path):
        gaps[step] = accuracy(run, run.saved_state(step), run.dataset.validation) - level
        if gaps[step] >= 0:
            break
    last_two = list(gaps)[-2:]
    return run.saved_state(min(last_two, key=lambda step: abs(gaps[step])))


def with_checkpoints(settings: dict[str, Any], count: int = 20) -> dict[str, Any]:
    """Returns settings that keep about `count` checkpoints, for `early_stopped_state`."""
    every = math.ceil(settings["steps"] / count)
    return settings | {"keep_every": every, "keep_checkpoints": 1}


def _search_rates(planner: trials.TrialPlanner, by_rate: list[trials.Trial]) -> list[int]:
    """Runs trials from the middle outwards, until the best has no neighbour left to try.

    Returns the indices of the trials that ran, the best first.
    """
    ranking = [len(by_rate) // 2]
    while True:
        best = ranking[0]
        around = range(max(best - 1, 0), min(best + 2, len(by_rate)))
        _run_unfinished(planner, [by_rate[index] for index in around])
        ranking = sorted({*ranking, *around}, key=lambda x: (_rank(by_rate[x].run), x))
        if ranking[0] == best:
            return ranking


def _run_unfinished(planner: trials.TrialPlanner, group: list[trials.Trial]) -> None:
    errors = workers.run_all(group, workers.Devices(planner))
    if errors:
        raise RunError(errors[0])


def _final_scores(run: Run) -> dict[str, Any]:
    return read_result(run.folder.path) or {}


def _rank(run: Run) -> tuple[float, float]:
    """Returns a sort key. A run that has diverged has no scores, and comes last."""
    scores = _final_scores(run)
    return (-scores["validation_accuracy"], scores["validation_loss"]) if scores else (1, 0)
