"""Optuna's sampler and pruner. One Optuna trial is one setting, with all its seeds and folds."""

import collections
import hashlib
import json
import math
import statistics
from collections.abc import Callable, Collection

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.trial import FrozenTrial, TrialState

from caps_jax.runs import records
from caps_jax.support import console
from caps_jax.support.errors import Damaged, RunError
from caps_jax.support.settings import Settings, frozen
from caps_jax.sweeps.journal import FILE_NAME, Journal
from caps_jax.sweeps.results import Outcome
from caps_jax.sweeps.space import Axes, Space, label_of, sweepable, without_repeats
from caps_jax.sweeps.trials import FAILED, Trial, TrialPlanner

# Successive halving lets a setting past a rung if it is in the best 1 / _FACTOR of those there.
_FACTOR, _RUNGS = 2, (15, 30, 60)  # The rungs are in percent of a run.
_RANDOM_PROPOSALS = 10


def open_studies(
    space: Space, planner: TrialPlanner, planned: list[Trial], read_only: bool = False
) -> list["Study"]:
    """Returns a study for each method, or none if the sweep neither searches nor prunes.

    The sweep's folder must have been claimed, unless it is `read_only`.
    """
    if space.search != "tpe" and not space.prune:
        return []
    journal = Journal(planner.directory.path, read_only)
    methods = space.methods(space.axes(planner.fixed))
    return [Study(space, planner, journal, method, planned) for method in methods]


class Study:
    """One method's study. Changing a fixed flag, a TPE range or the user's code starts a new one.

    Attributes:
        proposed: The trials that TPE has added, also in earlier runs of the same command.
        drawn: The number of settings that TPE has proposed.
    """

    def __init__(
        self,
        space: Space,
        planner: TrialPlanner,
        journal: Journal,
        method: Settings,
        planned: list[Trial],
    ) -> None:
        self._space, self._planner, self.method = space, planner, method
        self.journal, self._storage = journal, journal.storage
        planned = [trial for trial in planned if trial.is_of(method)]
        self._is_tpe, self._monitor = space.search == "tpe", planned[0].run.program.monitor
        axes = space.axes(planner.fixed)
        self._axes = axes._replace(grids=axes.grids | {k: [x] for k, x in method.items()})
        self._direction = "maximize" if self._monitor.sign > 0 else "minimize"
        self._planned = collections.defaultdict(list)  # The trials of each setting, by its JSON.
        if not self._is_tpe:
            for trial in planned:
                self._planned[_to_json(without_repeats(trial.point))].append(trial)
        fixed = sweepable(planner.fixed) | method | {"dataset": planned[0].run.dataset.digest}
        # A grid's values may change within one study, and TPE's may not.
        searched: Settings = dict.fromkeys(without_repeats(axes.by_name), False)
        if self._is_tpe:
            searched = {name: repr(x) for name, x in _distributions(self._axes).items()}
        self._study = self._open(key=(fixed, self._monitor.name, searched))
        self._study_id = self._storage.get_study_id_from_name(self._study.study_name)

        self.proposed: list[Trial] = []
        self._trials: dict[int, list[Trial]] = {}  # By the number of Optuna's trial.
        self._numbers: dict[str, list[int]] = collections.defaultdict(list)  # By trial name.
        known = _settings_in(self._study)
        self.drawn = len(known)
        if self._is_tpe:
            for number, setting in known.items():
                self._add(number, self._trials_of(setting))
        else:
            numbers = {_to_json(setting): number for number, setting in known.items()}
            for text, trials in self._planned.items():
                setting = without_repeats(trials[0].point)
                number = numbers[text] if text in numbers else self._new(setting, trials)
                self._add(number, trials)

    @property
    def trials_to_come(self) -> int:
        draws = max(0, self._space.draws - self.drawn) if self._is_tpe else 0
        return draws * len(self._axes.repeats)

    def can_propose(self, running: Collection[str]) -> bool:
        """TPE needs scores to go by, so it waits until half of its proposals have ended."""
        pending = {self._numbers[name][0] for name in running if name in self._numbers}
        is_informed = self.drawn < _RANDOM_PROPOSALS or 2 * len(pending) <= self.drawn
        return is_informed and self.trials_to_come > 0

    def propose(self, say: Callable[[str], None]) -> list[Trial]:
        """Returns the trials of one more setting."""
        # The seed follows the count, so that a resumed sweep does not draw its first values again.
        seed = (1_000_003 * self._space.draw_seed + self.drawn) % 2**32
        history = self._study.get_trials(deepcopy=False)
        params = next_params(history, _distributions(self._axes), self._direction, seed, self.drawn)
        setting = _setting(self._axes, params)
        trials = self._trials_of(setting, say)
        self._planner.record_flags(trials)
        self._add(self._new(setting, trials), trials)
        self.drawn += 1
        return trials

    def can_wait(self, trial: Trial) -> bool:
        """A setting's other seeds start later, since its first seed may be pruned."""
        first_seed = self._trials[self._number(trial)][0]
        return self._space.prune and trial.name != first_seed.name

    def rungs(self, trial: Trial) -> dict[int, int]:
        """Returns the rungs by their steps. A run of very few steps may have fewer rungs."""
        total = trial.run.program.total_steps
        rungs = {total * rung // 100: rung for rung in _RUNGS if self._space.prune}
        return {step: rung for step, rung in rungs.items() if 0 < step < total}

    def report(self, trial: Trial, step: int, score: float) -> None:
        """Gives the pruner a setting's score at a rung, unless another of its seeds has."""
        number, rung = self._number(trial), self.rungs(trial)[step]
        known = self._storage.get_trial(self._id(number))
        if known.state == TrialState.RUNNING and rung not in known.intermediate_values:
            optuna.Trial(self._study, self._id(number)).report(score, rung)
            self._judge(number)

    def is_pruned(self, trial: Trial) -> bool:
        return self._space.prune and self._state(self._number(trial)) == TrialState.PRUNED

    def on_done(self, trial: Trial) -> None:
        """Tells Optuna the score of the trial's setting, once all its seeds are done."""
        for number in self._numbers[trial.name]:
            runs = self._trials[number]
            if self._state(number) != TrialState.RUNNING or not all(x.is_done() for x in runs):
                continue
            outcomes = [Outcome.of(x) for x in runs]
            if any(x.status == FAILED for x in outcomes):
                self._study.tell(number, state=TrialState.FAIL)
            elif all(x.has_score for x in outcomes):
                self._study.tell(number, statistics.fmean(x.score for x in outcomes))

    def _judge(self, number: int) -> None:
        if optuna.Trial(self._study, self._id(number)).should_prune():
            self._study.tell(number, state=TrialState.PRUNED)

    def _open(self, key: object) -> optuna.Study:
        """Returns the journal's first study of this key that is current, or else a new one."""
        name = f"{self._space.search}-{hashlib.sha256(_to_json(key).encode()).hexdigest()[:12]}"
        number = 1
        while True:
            study = optuna.create_study(
                storage=self._storage,
                study_name=name if number == 1 else f"{name}-{number}",
                direction=self._direction,
                pruner=optuna.pruners.SuccessiveHalvingPruner(_RUNGS[0], _FACTOR),
                load_if_exists=True,
            )
            if self._is_current(study):
                return study
            number += 1

    def _is_current(self, study: optuna.Study) -> bool:
        """Returns whether a study's trials are the runs that its settings give today."""
        trials = study.get_trials(deepcopy=False)
        for number, setting in _settings_in(study).items():
            if self._is_tpe:
                _check_within(self._axes, setting)
            now = {trial.name for trial in self._trials_of(setting)}
            then = trials[number].user_attrs.get("trials")
            if then is None:  # Format 2 did not list them.
                is_outdated = bool(self._planner.outdated)
            else:
                is_outdated = bool(then) and now.isdisjoint(then)
            if now and is_outdated:
                return False
        return True

    def _trials_of(
        self, setting: Settings, say: Callable[[str], None] = console.say
    ) -> list[Trial]:
        """Returns a setting's trials. There are none if it cannot run, or is not in this grid."""
        text = _to_json(setting)
        if self._is_tpe and text not in self._planned:
            points = [{k: (setting | x)[k] for k in self._axes.by_name} for x in self._axes.repeats]
            try:
                self._planned[text] = self._planner.plan(points)
            except Damaged:
                raise
            except RunError as error:
                say(f"The proposal {label_of(setting)} cannot run: {error}")
                self._planned[text] = []
        return self._planned.get(text, [])

    def _new(self, setting: Settings, trials: list[Trial]) -> int:
        """Adds an Optuna trial in one write. Its parameters are what a dashboard shows."""
        params = {k: str(x) if k in self._axes.grids else x for k, x in setting.items()}
        new = optuna.trial.create_trial(
            state=TrialState.RUNNING if trials else TrialState.FAIL,
            params=params,
            distributions={k: x for k, x in _distributions(self._axes).items() if k in params},
            user_attrs={"setting": setting, "trials": [trial.name for trial in trials]},
        )
        trial_id = self._storage.create_new_trial(self._study_id, new)
        return self._storage.get_trial_number_from_id(trial_id)

    def _add(self, number: int, trials: list[Trial]) -> None:
        """Ties trials to an Optuna trial, and tells the pruner what they have already logged."""
        self._trials[number] = trials
        for trial in trials:
            if self._is_tpe and trial.name not in self._numbers:
                self.proposed.append(trial)
            self._numbers[trial.name].append(number)
        if not self._space.prune or self._state(number) != TrialState.RUNNING:
            return
        self._judge(number)  # A kill may have come between a report and its verdict.
        for trial in trials:
            for line in records.read_log(trial.run.folder.path):
                if self._monitor.column in line and line["step"] in self.rungs(trial):
                    self.report(trial, line["step"], line[self._monitor.column])

    def _number(self, trial: Trial) -> int:
        """Returns the number of its Optuna trial: the first, if several gave the same run."""
        return self._numbers[trial.name][0]

    def _id(self, number: int) -> int:
        return self._storage.get_trial_id_from_study_id_trial_number(self._study_id, number)

    def _state(self, number: int) -> TrialState:
        return self._storage.get_trial(self._id(number)).state


def next_params(
    history: list[FrozenTrial],
    distributions: dict[str, BaseDistribution],
    direction: str,
    seed: int,
    drawn: int,
) -> Settings:
    """Returns TPE's next proposal, after `drawn` others.

    TPE moves towards its best trials, even if all of them have diverged, and ignores failed ones.
    It does move away from running ones. So it is shown a copy in which failed trials still run.
    """

    def as_shown(trial: FrozenTrial) -> FrozenTrial:
        has_diverged = trial.state == TrialState.COMPLETE and not math.isfinite(trial.value or 0)
        if trial.state != TrialState.FAIL and not has_diverged:  # Release 0.3 stored infinity.
            return trial
        return optuna.trial.create_trial(
            state=TrialState.RUNNING, params=trial.params, distributions=trial.distributions
        )

    # Optuna would count only finished trials, of which there are few on many devices.
    startup = _RANDOM_PROPOSALS if drawn < _RANDOM_PROPOSALS else 0
    sampler = optuna.samplers.TPESampler(n_startup_trials=startup, seed=seed, constant_liar=True)
    copy = optuna.create_study(direction=direction, sampler=sampler)
    copy.add_trials([as_shown(trial) for trial in history if trial.params])
    return copy.ask(distributions).params


def _settings_in(study: optuna.Study) -> dict[int, Settings]:
    """Returns the setting of each of a study's trials, by its number."""
    return {
        trial.number: {name: frozen(x) for name, x in trial.user_attrs["setting"].items()}
        for trial in study.get_trials(deepcopy=False)
        if "setting" in trial.user_attrs
    }


def notes_on_tpe(draws: int, studies: list[Study]) -> list[str]:
    """Returns what the user is told at the start of a search."""
    if draws <= _RANDOM_PROPOSALS:
        note = (
            f"TPE cannot search with --draws={draws}, since its first {_RANDOM_PROPOSALS} settings "
            f"are random: give --draws={3 * _RANDOM_PROPOSALS} or more"
        )
    else:
        note = (
            f"TPE draws {_RANDOM_PROPOSALS} settings at random. Each further one waits until half "
            "of those before it have ended"
        )
    if studies[0].journal.was_empty or any(study.drawn for study in studies):
        return [note]
    return [note, "This is a new search, since the flags or your code have changed"]


def _distributions(axes: Axes) -> dict[str, BaseDistribution]:
    result: dict[str, BaseDistribution] = {
        name: CategoricalDistribution([*map(str, values)])
        for name, values in without_repeats(axes.grids).items()
    }
    for name, (low, high, log) in axes.ranges.items():
        kind = IntDistribution if isinstance(low, int) else FloatDistribution
        result[name] = kind(low, high, log=log)
    return result


def _setting(axes: Axes, params: Settings) -> Settings:
    """Returns the setting for Optuna's parameters, in which a grid's values are text."""
    chosen = {}
    for name, values in without_repeats(axes.grids).items():
        by_text = {str(x): x for x in values}
        chosen[name] = by_text[params[name]]
    return chosen | {name: bounds.rounded(params[name]) for name, bounds in axes.ranges.items()}


def _check_within(axes: Axes, setting: Settings) -> None:
    """Refuses a value outside the grid: a journal from someone else could name code to import."""
    for name, values in without_repeats(axes.grids).items():
        if setting.get(name) not in values:
            raise RunError(
                f"{FILE_NAME} holds a {name} that is not in the grid: {setting.get(name)!r}"
            )


def _to_json(value: object) -> str:
    return json.dumps(value, sort_keys=True)
