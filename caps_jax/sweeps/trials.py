"""Turns the points of a sweep into runs. Those that differ only in traced settings share a step."""

import contextlib
import dataclasses
import functools
from collections.abc import Collection
from pathlib import Path
from typing import Any

from caps_jax.config.defaults import DECIDING
from caps_jax.config.settings import LOGGING, SELECTION, LossSettings
from caps_jax.data.dataset import Dataset
from caps_jax.runs import matching, records
from caps_jax.runs.description import Description, folder_name, unused_settings
from caps_jax.runs.directories import RunDir
from caps_jax.runs.folder import read_result
from caps_jax.runs.saved import SavedRun
from caps_jax.support.errors import RunError
from caps_jax.support.settings import Settings, frozen, names_of, values_of
from caps_jax.sweeps import folder
from caps_jax.sweeps.space import label_of, sweepable, without_repeats
from caps_jax.tasks.task import Task
from caps_jax.training import results
from caps_jax.training.own_code import program_key
from caps_jax.training.planning import Plan, RunPlanner
from caps_jax.training.program import Program
from caps_jax.training.run import Run
from caps_jax.training.step import without_traced_settings

FINISHED, FAILED, PRUNED, UNFINISHED = "finished", "failed", "pruned", "unfinished"
# For each status of a trial that was given up, the file that holds the reason.
REASON_FILES = {FAILED: records.FAILURE, PRUNED: records.PRUNED}


def status_of(path: Path) -> tuple[str, str | None]:
    """Returns a trial's status, and the reason if it was given up."""
    if read_result(path):
        return FINISHED, None
    for status, name in REASON_FILES.items():
        record = records.read_record(path / name)
        if record:
            return status, record["reason"]
    return UNFINISHED, None


@dataclasses.dataclass(frozen=True)
class Trial:
    """One run of a sweep.

    Attributes:
        point: Its values of the settings that the sweep varies.
        notes, unused: As in its `Plan`.
    """

    point: Settings
    run: Run
    notes: list[str]
    unused: Collection[str] = ()

    @property
    def varied(self) -> Settings:
        """The values of `point` that act on it."""
        return {name: x for name, x in self.point.items() if name not in self.unused}

    @property
    def name(self) -> str:
        return self.run.folder.path.name

    @property
    def label(self) -> str:
        return label_of(self.varied) or self.name

    def is_of(self, method: Settings) -> bool:
        """Returns whether it belongs to one of `Space.methods`."""
        return method.items() <= self.point.items()

    def is_done(self, is_pruned: bool = False) -> bool:
        """Returns whether it need not run. `is_pruned` says whether this sweep has pruned it.

        One that another sweep has pruned goes on. A trial that failed with an error is tried again,
        but one that diverged would only do so again.
        """
        path = self.run.folder.path
        status, _ = status_of(path)
        if status == FAILED:
            return "traceback" not in (records.read_record(path / records.FAILURE) or {})
        return status == FINISHED or (status == PRUNED and is_pruned)


class TrialPlanner:
    """Makes a sweep's trials, and keeps the data and the programs that they share.

    It reads the folder's trials once, so planning takes the same time however many there are.

    Args:
        fixed: The flags that all trials have.
        directory: The sweep's folder.
        dataset, task_cls: If given, they replace what the flags name.

    Attributes:
        saved: The trials that were in the folder at the start.
        outdated: For each trial in the folder whose user's code has changed since, what has.
    """

    def __init__(
        self,
        fixed: Settings,
        directory: RunDir,
        dataset: Dataset | None = None,
        task_cls: type[Task] | None = None,
    ) -> None:
        self.fixed, self.directory, self._task_cls = fixed, directory, task_cls
        self.saved = matching.saved_runs(directory.path)
        self._index = matching.RunIndex(self.saved, is_named=True)
        self.outdated: dict[str, list[str]] = {}
        self._runs = RunPlanner(dataset)
        # experiments/studies bring their own data, and keep unrelated trials in one folder.
        self._inherits_defaults = dataset is None
        self._datasets: dict[str, Dataset] = {}  # By digest.
        self._programs: dict[Any, Program] = {}
        self._checked_code: set[str] = set()

    def plan(self, points: list[Settings]) -> list[Trial]:
        """Returns a trial for each point, but only one for points that give the same run.

        It raises RunError if a trial cannot run, and it writes nothing.
        """
        trials: dict[str, Trial] = {}
        for point in points:
            plan = self._plan(point)
            existing = self._index.find(plan.description)
            self._note_outdated(plan.description, existing)
            name = existing.path.name if existing else folder_name(plan.description)
            if name in trials:
                trials[name].notes.extend(plan.notes)
            else:
                run = self._run(plan.as_saved(existing), self.directory / name, point)
                trials[name] = Trial(point, run, plan.notes, plan.unused)
        _check_comparable([trial.run for trial in trials.values()])
        return list(trials.values())

    def record_flags(self, trials: list[Trial], confirm: bool = False) -> None:
        """Adds the trials' flags to sweep.json. A varied one that has no effect there is None."""
        flags = {x.name: sweepable(self.fixed) | dict.fromkeys(x.point) | x.varied for x in trials}
        folder.record_flags(self.directory, flags, confirm)

    @functools.cached_property
    def _recorded(self) -> dict[str, Settings]:
        return folder.read(self.directory.path).flags

    def _plan(self, point: Settings) -> Plan:
        try:
            plan = self._runs.plan(self.fixed | point)
        except RunError:  # A sweep that has begun goes on, though a new one is refused.
            inherited = self._with_first_defaults(point, {})
            if not inherited:
                raise
            return inherited
        if self._index.find(plan.description):
            return plan
        not_recorded = values_of(plan.config, ("exclude", *SELECTION, *LOGGING))
        return self._with_first_defaults(point, not_recorded) or plan

    def _note_outdated(self, wanted: Description, existing: SavedRun | None) -> None:
        runs = [x for x in self._index.with_settings_of(wanted) if x is not existing]
        if wanted.sources.keys() - self._checked_code:
            self._checked_code |= wanted.sources.keys()
            runs += [x for x in self.saved if matching.changed_names(x.description, wanted)]
        for run in runs:
            self.outdated[run.path.name] = matching.changes(run.description, wanted)

    def _run(self, plan: Plan, directory: RunDir, point: Settings) -> Run:
        config = plan.config
        if not plan.dataset.validation.size:
            raise RunError("a sweep ranks by validation, so --validation_size cannot be 0")
        dataset = self._datasets.setdefault(plan.dataset.digest, plan.dataset)
        traceable = self._runs.tracer.traceable_options(config, dataset)
        traced = tuple((role, name) for role, name in traceable if name in point)
        key = program_key(config, dataset, traced)
        if key not in self._programs:
            shared = without_traced_settings(config)
            self._programs[key] = Program(
                shared, dataset, one_device=True, task_cls=self._task_cls, traced=traced
            )
        run = Run(config, plan.description, self._programs[key], directory)
        run.check()
        return run

    def _with_first_defaults(self, point: Settings, further: Settings) -> Plan | None:
        """Plans a trial with the defaults that its sweep began with, in case one has changed.

        It returns None if the data or the user's code has changed too, since the trial is then new.
        """
        siblings = self.saved if self._inherits_defaults else []
        sibling = _sibling(self.fixed, point, siblings, self._recorded)
        if not sibling:
            return None
        with contextlib.suppress(RunError):
            plan = self._runs.plan(further | self.fixed | point, sibling)
            then, now = sibling.description, plan.description
            if then.sources.keys() == now.sources.keys() and not matching.changed_names(then, now):
                return plan
        return None


def notes_on_finished(trials: list[Trial]) -> list[str]:
    """Returns the notes on trials that had finished before this command, each note once."""
    finished = filter(None, (read_result(trial.run.folder.path) for trial in trials))
    notes = (results.notes_on_finished(result, "finished trials") for result in finished)
    return list(dict.fromkeys(line for lines in notes for line in lines))


def _check_comparable(runs: list[Run]) -> None:
    """Refuses runs whose scores do not measure the same thing."""
    if len({run.program.task.name for run in runs}) > 1:
        raise RunError(
            "these models have different tasks, and no score in common: sweep each alone"
        )
    losses = [_loss_settings(run) for run in runs if run.program.monitor.sign < 0]
    all_names = {name for loss in losses for name in loss}
    names = [x for x in sorted(all_names) if any(y.get(x) != losses[0].get(x) for y in losses)]
    if names:
        raise RunError(
            f"these trials differ in {', '.join(names)}, so each has a loss of its own, and the "
            "lowest need not be the best model: give another --monitor"
        )


def _loss_settings(run: Run) -> Settings:
    """Returns the settings that define a run's validation loss."""
    ignored = {"class_weights", "spread_start", *unused_settings(run.description)}
    settings = values_of(run.config, [x for x in names_of(LossSettings) if x not in ignored])
    return settings | run.description.options.get("loss", {})


def _sibling(
    fixed: Settings, point: Settings, saved: list[SavedRun], recorded: dict[str, Settings]
) -> SavedRun | None:
    """Returns a saved trial of the same command, whose defaults also apply to this point.

    If a trial's flags were never recorded, it is enough that its settings agree with the command.
    """
    flags = without_repeats(sweepable(fixed) | point)
    shared = {name: frozen(x) for name, x in flags.items() if name in fixed or name in DECIDING}
    for run in saved:
        theirs = recorded.get(run.path.name)
        if theirs is None:
            theirs = flags | run.description.settings()
        elif without_repeats(theirs).keys() != flags.keys():
            continue
        if all(frozen(theirs[name]) in (x, None) for name, x in shared.items()):
            return run
    return None
