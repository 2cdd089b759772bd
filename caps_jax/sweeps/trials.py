"""Groups trials by the program that they can share, and runs each group a wave at a time."""

import contextlib
import dataclasses
from pathlib import Path
from typing import Any

from caps_jax.support.console import say
from caps_jax.support.errors import RunError
from caps_jax.training import hosts, recipes
from caps_jax.training.config import Config
from caps_jax.training.hyperparameters import Hyperparameters
from caps_jax.training.loop import fit
from caps_jax.training.planning import Load, resolve_all
from caps_jax.training.program import Program
from caps_jax.training.results import finish, on_recalling
from caps_jax.training.run import Diverged, Run


@dataclasses.dataclass(frozen=True)
class Trial:
    """One run of a sweep, with the settings that were `varied` for it."""

    varied: dict[str, Any]
    run: Run
    notes: list[str]

    def is_done(self) -> bool:
        return self.run.folder.has_ended() or self.run.folder.failure() is not None


def plan(
    fixed: dict[str, Any],
    points: list[dict[str, Any]],
    folder: Path,
    load: Load = recipes.load_for,
    task: str | None = None,
) -> list[Trial]:
    """The trials at these points. It raises RunError if one cannot run, and writes nothing."""
    programs: dict[Config, Program] = {}
    untraced = {name: getattr(Config, name) for name in (*Hyperparameters._fields, "workdir")}
    trials = []
    for given, config, dataset, notes in resolve_all([fixed | x for x in points], folder, load):
        if not dataset.validation.size:
            raise RunError("a sweep ranks by validation score, so --validation_size cannot be 0")
        shared = dataclasses.replace(config, **untraced)
        if shared not in programs:
            programs[shared] = Program(shared, dataset, side_by_side=True, task=task)
        varied = {name: given[name] for name in points[0]}
        trials.append(Trial(varied, Run(config, programs[shared]), notes))
    if len({trial.run.program.learner.task_name for trial in trials}) > 1:
        raise RunError(
            "these models have different tasks, and no score in common: sweep each alone"
        )
    return trials


def on_recalled(trials: list[Trial]) -> list[str]:
    """What the user should know of those that had finished, each line once."""
    results = ((trial.run.folder.result(), trial.run.config) for trial in trials)
    return [
        *dict.fromkeys(
            x for result, config in results if result for x in on_recalling(result, config)
        )
    ]


def by_program(trials: list[Trial]) -> dict[Program, list[Trial]]:
    groups: dict[Program, list[Trial]] = {}
    for trial in trials:
        groups.setdefault(trial.run.program, []).append(trial)
    return groups


def run_all(trials: list[Trial], pictures: bool = True) -> None:
    """Trains and scores the trials, as many at once as there are devices."""
    for program, group in by_program(trials).items():
        program.compile()
        slots = program.steps.slots
        for start in range(0, len(group), slots):
            _run_wave(group[start : start + slots], pictures)


def _run_wave(trials: list[Trial], pictures: bool) -> None:
    runs = [trial.run for trial in trials]
    with contextlib.ExitStack() as claims:
        for run in runs:
            run.open(claims)
        for trial, failure in zip(trials, fit(runs), strict=True):
            try:
                if failure:
                    raise failure
                finish(trial.run, pictures)
            except Diverged as error:
                say(f"{trial.run.folder.path.name} failed: {error}")
                if hosts.leads():
                    trial.run.folder.write_failure(str(error))
            del trial.run.state  # A long sweep could not keep them all in memory.
