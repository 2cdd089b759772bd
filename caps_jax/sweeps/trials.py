"""Turns points of a sweep into runs. Those that differ only in traced numbers share a program."""

import dataclasses
import threading
from pathlib import Path
from typing import Any

from caps_jax.data.dataset import Dataset
from caps_jax.models import saved
from caps_jax.storage.places import Place
from caps_jax.support.errors import RunError
from caps_jax.training import recipes
from caps_jax.training.config import Config
from caps_jax.training.hyperparameters import untraced
from caps_jax.training.identity import Settings
from caps_jax.training.planning import Load, data_key, resolve_all
from caps_jax.training.program import Program
from caps_jax.training.results import on_recalling
from caps_jax.training.run import Run

FINISHED, FAILED, PRUNED, UNFINISHED = "finished", "failed", "pruned", "unfinished"
# The file that gives the reason for each way to be given up.
VERDICTS = {FAILED: saved.FAILURE_FILE, PRUNED: saved.PRUNED_FILE}


def status_of(folder: Path) -> tuple[str, str | None]:
    """Where a trial stands, and why it was given up if it was."""
    if saved.read_result(folder) is not None:
        return FINISHED, None
    records = ((status, saved.read_record(folder / x, "reason")) for status, x in VERDICTS.items())
    return next(((status, x["reason"]) for status, x in records if x), (UNFINISHED, None))


@dataclasses.dataclass(frozen=True)
class Trial:
    """One run of a sweep, with the settings that were `varied` for it."""

    varied: Settings
    run: Run
    notes: list[str]

    @property
    def name(self) -> str:
        return self.run.folder.path.name

    def is_done(self, prunes: bool = False) -> bool:
        """A sweep that does not prune takes a pruned trial to its end."""
        return status_of(self.run.folder.path)[0] in (FINISHED, FAILED, *[PRUNED] * prunes)


class Planner:
    """Makes a sweep's trials, and keeps the data and the programs that they share."""

    def __init__(
        self, fixed: Settings, place: Place, load: Load = recipes.load_for, task: str | None = None
    ) -> None:
        self.fixed, self.place, self._read, self._task = fixed, place, load, task
        self._datasets: dict[Any, Dataset] = {}
        self._programs: dict[tuple[Config, int], Program] = {}
        self._lock = threading.RLock()

    def plan(self, points: list[Settings]) -> list[Trial]:
        """The trials at these points. It raises RunError if one cannot run, and writes nothing."""
        trials = []
        plans = resolve_all([self.fixed | x for x in points], self.place.path, self._load)
        for given, config, dataset, notes in plans:
            if not dataset.validation.size:
                raise RunError("a sweep ranks by validation, so --validation_size cannot be 0")
            place = self.place / Path(str(config.workdir)).name
            run = Run(config, self.program(config, dataset.edition), place)
            run.check()
            trials.append(Trial({name: given[name] for name in points[0]}, run, notes))
        if len({program.learner.task_name for program in self._programs.values()}) > 1:
            raise RunError(
                "these models have different tasks, and no score in common: sweep each alone"
            )
        return trials

    def program(self, config: Config, edition: int) -> Program:
        if (key := (untraced(config), edition)) not in self._programs:
            with self._lock:
                if key not in self._programs:
                    dataset = self._load(config, edition)
                    self._programs[key] = Program(key[0], dataset, True, self._task)
        return self._programs[key]

    def _load(self, config: Config, edition: int) -> Dataset:
        with self._lock:
            key = data_key(config), edition
            self._datasets[key] = self._datasets.get(key) or self._read(config, edition)
            return self._datasets[key]


def on_recalled(trials: list[Trial]) -> list[str]:
    """What the user should know of those that had finished, each line once."""
    results = ((trial.run.folder.result(), trial.run.config) for trial in trials)
    return [
        *dict.fromkeys(
            x for result, config in results if result for x in on_recalling(result, config)
        )
    ]
