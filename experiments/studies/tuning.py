"""Trains one network of a study as every other is trained: at its best learning rate."""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from caps_jax.data.dataset import Dataset, Split
from caps_jax.models import saved
from caps_jax.storage.places import Place
from caps_jax.support.console import say
from caps_jax.support.errors import RunError
from caps_jax.sweeps import trials, workers
from caps_jax.sweeps.results import Outcome
from caps_jax.training.run import Run
from caps_jax.training.step import State


def tuned(
    settings: dict[str, Any],
    dataset: Dataset,
    rates: Sequence[float],
    seeds: int,
    folder: Path,
    task: str | None = None,
) -> tuple[list[Run], list[float]]:
    """A finished run for each seed at the best of the ascending `rates`, and the rates tried.

    The first seed's validation score decides. A rate at which any seed diverges is passed over.
    """
    points = [{"learning_rate": rate, "seed": seed} for rate in rates for seed in range(seeds)]
    planner = trials.Planner(
        settings, Place(folder), lambda _, n: dataclasses.replace(dataset, edition=n), task
    )
    planned = planner.plan(points)
    say(*trials.on_recalled(planned))
    by_rate = [planned[start : start + seeds] for start in range(0, len(planned), seeds)]
    ranking = _bracketed(planner, [first for first, *_ in by_rate])
    tried = [rates[index] for index in sorted(ranking)]
    for group in (by_rate[index] for index in ranking):
        _complete(planner, group)
        if all(trial.run.folder.has_ended() for trial in group):
            return [trial.run for trial in group], tried
    raise RunError(f"at each of the rates {tried}, a run diverged: see failure.json in {folder}")


def state_of(run: Run, step: int | None = None) -> State:
    """The run's state at that step, by default the last."""
    return run.folder.restore(run.program.shapes, step).state


def accuracy(run: Run, state: State, split: Split) -> float:
    return run.steps.evaluate(state, run.hyper, split)[0]["accuracy"]


def error_on_test(run: Run) -> float:
    """The test error that the run ended with."""
    return 1 - (run.folder.result() or {})["test_accuracy"]


def last_validation(run: Run) -> float:
    return Outcome.of(trials.Trial({}, run, [])).scores["validation_accuracy"]


def stopped_at(run: Run, level: float) -> State:
    """The run, stopped early at a validation accuracy.

    That is its first checkpoint to reach the level, or the one before it if that is nearer.
    """
    gaps = {}
    for step in saved.checkpoint_steps(run.folder.path):
        gaps[step] = accuracy(run, state_of(run, step), run.dataset.validation) - level
        if gaps[step] >= 0:
            break
    return state_of(run, min(list(gaps)[-2:], key=lambda step: abs(gaps[step])))


def with_checkpoints(settings: dict[str, Any], count: int = 20) -> dict[str, Any]:
    """Settings under which `stopped_at` has about so many to choose from."""
    every = math.ceil(settings["steps"] / count)
    return settings | {"keep_every": every, "keep_checkpoints": 1}


def _bracketed(planner: trials.Planner, ladder: list[trials.Trial]) -> list[int]:
    """Runs trials from the middle outwards, until the best has no neighbour left to try.

    Returns the places of those that ran, the best first.
    """
    ranking = [len(ladder) // 2]
    while True:
        best = ranking[0]
        around = range(max(best - 1, 0), min(best + 2, len(ladder)))
        _complete(planner, [ladder[index] for index in around])
        ranking = sorted({*ranking, *around}, key=lambda x: (_rank(Outcome.of(ladder[x])), x))
        if ranking[0] == best:
            return ranking


def _complete(planner: trials.Planner, group: list[trials.Trial]) -> None:
    if left := [trial for trial in group if not trial.is_done()]:
        workers.run_all(planner, left, pictures=False)


def _rank(outcome: Outcome) -> tuple[float, float]:
    scores = outcome.scores
    return (-scores["validation_accuracy"], scores["validation_loss"]) if scores else (1, 0)
