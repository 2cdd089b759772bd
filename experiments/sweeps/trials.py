"""Groups trials by the program that they can share, and runs each group a wave at a time."""

import contextlib
import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

from experiments.data.dataset import Dataset
from experiments.errors import RunError
from experiments.training import hosts, recipes
from experiments.training.config import Config
from experiments.training.finish import finish
from experiments.training.folder import default_path
from experiments.training.loop import fit
from experiments.training.program import Program
from experiments.training.run import Diverged, Run
from experiments.training.scoring import Hyperparameters
from experiments.training.step import Learner


@dataclasses.dataclass(frozen=True)
class Trial:
    """`varied` holds the settings that the sweep chose."""

    varied: dict[str, Any]
    run: Run
    notes: list[str]

    def is_done(self) -> bool:
        return self.run.folder.has_ended() or self.run.folder.failure() is not None


def plan(
    fixed: dict[str, Any],
    points: list[dict[str, Any]],
    folder: Path,
    load: Callable[[Config], Dataset] = recipes.load_for,
    learner: type[Learner] = Learner,
) -> list[Trial]:
    """Raises RunError for any trial that cannot run, and writes nothing."""
    asked = [Config(**fixed | point) for point in points]
    datasets: dict[tuple[Any, ...], Dataset] = {}
    programs: dict[Config, Program] = {}
    trials: dict[str, Trial] = {}
    untraced = {name: getattr(Config, name) for name in Hyperparameters._fields}
    for point, flags in zip(points, asked, strict=True):
        source = tuple(getattr(flags, name) for name in recipes.DATA_SETTINGS)
        dataset = datasets[source] = datasets.get(source) or load(flags)
        if not dataset.validation.size:
            raise RunError("a sweep ranks by validation score, so --validation_size cannot be 0")
        config = recipes.with_defaults(fixed | point, dataset)
        shared = dataclasses.replace(config, **untraced)
        if shared not in programs:
            programs[shared] = Program(shared, dataset, side_by_side=True, learner=learner)
        name = default_path(config.describe(dataset)).name
        run = Run(dataclasses.replace(config, workdir=str(folder / name)), programs[shared])
        trials.setdefault(name, Trial(point, run, recipes.unused(fixed | point, config)))
    return list(trials.values())


def by_program(trials: list[Trial]) -> dict[Program, list[Trial]]:
    groups: dict[Program, list[Trial]] = {}
    for trial in trials:
        groups.setdefault(trial.run.program, []).append(trial)
    return groups


def run_all(trials: list[Trial], conclude: Callable[[Run], object] = finish) -> None:
    """`conclude` scores a run that has reached its last step, and writes its result."""
    for program, group in by_program(trials).items():
        program.compile()
        seats = program.steps.seats
        for start in range(0, len(group), seats):
            _run_wave(group[start : start + seats], conclude)


def _run_wave(trials: list[Trial], conclude: Callable[[Run], object]) -> None:
    runs = [trial.run for trial in trials]
    with contextlib.ExitStack() as claims:
        for run in runs:
            run.open(claims)
        for trial, failure in zip(trials, fit(runs), strict=True):
            try:
                if failure:
                    raise failure
                conclude(trial.run)
            except Diverged as error:
                print(f"{trial.run.folder.path.name} failed: {error}", flush=True)
                if hosts.leads():
                    trial.run.folder.write_failure(str(error))
            del trial.run.state  # A long sweep could not keep them all in memory.
