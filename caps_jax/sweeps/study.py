"""Optuna's sampler and pruner. One Optuna trial is one setting, with all its seeds and folds."""

import collections
import hashlib
import json
import math
import statistics
import tempfile
import threading
import warnings
from collections.abc import Callable, Collection
from pathlib import Path

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock, JournalStorage
from optuna.trial import TrialState

from caps_jax.support.errors import RunError
from caps_jax.support.settings import Settings, frozen
from caps_jax.support.writing import write_together
from caps_jax.sweeps.jobs import Verdict
from caps_jax.sweeps.queue import Search
from caps_jax.sweeps.results import Outcome
from caps_jax.sweeps.space import Axes, Space, sweepable, without_repeats
from caps_jax.sweeps.trials import FAILED, PRUNED, Trial, TrialPlanner

_JOURNAL = "optuna.log"

# Successive halving lets a setting past a rung if it is in the best 1 / _FACTOR of those there.
_FACTOR, _RUNGS = 2, (15, 30, 60)  # The rungs are in percent of a run.
_RANDOM_PROPOSALS = 10


class Study(Search):
    """A search that Optuna guides. Its journal is in the sweep's folder, which must be claimed.

    If the folder is `read_only`, a temporary copy of the journal is used.
    """

    def __init__(
        self, space: Space, planner: TrialPlanner, planned: list[Trial], read_only: bool = False
    ) -> None:
        super().__init__(space.prune)
        self._scratch = tempfile.TemporaryDirectory() if read_only else None
        self._space, self._planner = space, planner
        self._axes, self._is_tpe = space.axes(planner.fixed), space.search == "tpe"
        self._monitor, self._lock = planned[0].run.program.monitor, threading.RLock()
        self._trials: dict[int, list[Trial]] = {}  # By the number of Optuna's trial.
        self._numbers: dict[str, list[int]] = collections.defaultdict(list)  # By trial name.
        self._open(planned[0].run.dataset.digest)
        known = {}
        for trial in self._study.get_trials(deepcopy=False):
            if "setting" in trial.user_attrs:
                known[trial.number] = {k: frozen(x) for k, x in trial.user_attrs["setting"].items()}
            elif trial.state == TrialState.RUNNING:  # A kill came in the middle of a proposal.
                self._study.tell(trial.number, state=TrialState.FAIL)
        self._drawn = len(known)
        if self._is_tpe:
            self.notes = [_note_on_tpe(space.draws)]
            if not known and len(self._storage.get_all_studies()) > 1:
                self.notes.append("This is a new search, since the folder's others had other flags")
            for number, setting in known.items():
                _check_within(self._axes, setting)
                self._plan(number, setting, lambda _: None)
        else:
            self._register(planned, {_to_json(x): number for number, x in known.items()})

    @property
    def trials_to_come(self) -> int:
        draws = max(0, self._space.draws - self._drawn) if self._is_tpe else 0
        return draws * len(self._axes.repeats)

    def can_propose(self, running: Collection[str]) -> bool:
        """TPE needs scores to go by, so it waits until half of its proposals have ended."""
        if not self.trials_to_come:
            return False
        with self._lock:
            pending = {self._numbers[name][0] for name in running}
        return self._drawn < _RANDOM_PROPOSALS or 2 * len(pending) <= self._drawn

    def propose(self, say: Callable[[str], None]) -> list[Trial]:
        with self._lock:
            # Seeded by the count, or a sweep that is resumed would draw its first values again.
            seed = (1_000_003 * self._space.draw_seed + self._drawn) % 2**32
            # Optuna would count only finished trials, of which there are few on many devices.
            startup = _RANDOM_PROPOSALS if self._drawn < _RANDOM_PROPOSALS else 0
            self._study.sampler = optuna.samplers.TPESampler(
                n_startup_trials=startup, seed=seed, constant_liar=True
            )
            asked = self._study.ask(_distributions(self._axes))
            setting = _setting(self._axes, asked.params)
            asked.set_user_attr("setting", setting)
            self._drawn += 1
        trials = self._plan(asked.number, setting, say)
        self._planner.record_flags(trials)
        return trials

    def priority(self, trial: Trial) -> int:
        """A setting's other seeds start later, since its first seed may be pruned."""
        return self.is_pruning and self._trials[self._number(trial)][0].name != trial.name

    def pruning_steps(self, trial: Trial) -> tuple[int, ...]:
        return tuple(self._rungs(trial)) if self.is_pruning else ()

    def should_prune(self, trial: Trial, step: int, score: float) -> bool:
        with self._lock:
            number, rung = self._number(trial), self._rungs(trial)[step]
            known = self._storage.get_trial(self._id(number))
            if known.state == TrialState.RUNNING and rung not in known.intermediate_values:
                live = optuna.Trial(self._study, self._id(number))
                live.report(score, rung)
                if live.should_prune():
                    self._study.tell(number, state=TrialState.PRUNED)
            return self.verdict(trial) is not None

    def verdict(self, trial: Trial) -> Verdict | None:
        is_pruned = self.is_pruning and self._state(self._number(trial)) == TrialState.PRUNED
        return Verdict(PRUNED, "its setting was behind") if is_pruned else None

    def on_done(self, trial: Trial) -> None:
        """A setting that diverges counts as the worst, so that the sampler moves away from it."""
        with self._lock:
            for number in self._numbers[trial.name]:
                runs = self._trials[number]
                is_done = all(x.is_done(self.is_pruning) for x in runs)
                if not is_done or self._state(number) != TrialState.RUNNING:
                    continue
                outcomes = [*map(Outcome.of, runs)]
                statuses = {x.status for x in outcomes}
                if FAILED in statuses:
                    self._study.tell(number, -self._monitor.sign * math.inf)
                elif PRUNED in statuses:
                    self._study.tell(number, state=TrialState.PRUNED)
                else:
                    self._study.tell(number, statistics.fmean(x.score for x in outcomes))

    def _open(self, data_digest: str) -> None:
        """Changing a fixed flag, or a TPE range, starts a new Optuna study in the same journal."""
        stored = self._planner.directory.path / _JOURNAL
        path = Path(self._scratch.name, _JOURNAL) if self._scratch else stored
        if stored.exists():  # A kill may have cut the last line, and the file may have a hard link.
            content = stored.read_bytes()
            write_together({path: content[: content.rfind(b"\n") + 1]})
        fixed = sweepable(self._planner.fixed) | {"dataset": data_digest}
        axes = _distributions(self._axes) if self._is_tpe else without_repeats(self._axes.by_name)
        key = fixed, self._monitor.name, {k: self._is_tpe and repr(x) for k, x in axes.items()}
        digest = hashlib.sha256(_to_json(key).encode()).hexdigest()[:12]
        silence_optuna()
        self._storage = JournalStorage(JournalFileBackend(str(path), _NoLock(str(path))))
        self._study = optuna.create_study(
            storage=self._storage,
            study_name=f"{self._space.search}-{digest}",
            direction="maximize" if self._monitor.sign > 0 else "minimize",
            pruner=optuna.pruners.SuccessiveHalvingPruner(_RUNGS[0], _FACTOR),
            load_if_exists=True,
        )
        self._study_id = self._storage.get_study_id_from_name(self._study.study_name)

    def _register(self, planned: list[Trial], numbers: dict[str, int]) -> None:
        """Gives each planned setting an Optuna trial, unless `numbers` already has one for it."""
        for trial in planned:
            setting = without_repeats(trial.varied)
            if (key := _to_json(setting)) not in numbers:
                numbers[key] = len(self._study.get_trials(deepcopy=False))
                self._study.add_trial(_running_trial(self._axes, setting))
            self._add(numbers[key], trial)

    def _plan(self, number: int, setting: Settings, say: Callable[[str], None]) -> list[Trial]:
        points = [{k: (setting | x)[k] for k in self._axes.by_name} for x in self._axes.repeats]
        try:
            trials = self._planner.plan(points)
        except RunError as error:
            say(f"The proposal {setting} cannot run: {error}")
            self._study.tell(number, state=TrialState.FAIL, skip_if_finished=True)
            return []
        self.proposed += [trial for trial in trials if trial.name not in self._numbers]
        for trial in trials:
            self._add(number, trial)
        return trials

    def _add(self, number: int, trial: Trial) -> None:
        with self._lock:
            self._trials.setdefault(number, []).append(trial)
            self._numbers[trial.name].append(number)

    def _rungs(self, trial: Trial) -> dict[int, int]:
        """Returns the rungs by their steps. A run of very few steps may have fewer rungs."""
        total = trial.run.program.total_steps
        rungs = {total * rung // 100: rung for rung in _RUNGS}
        return {step: rung for step, rung in rungs.items() if 0 < step < total}

    def _number(self, trial: Trial) -> int:
        """Returns the number of its Optuna trial: the first, if several gave the same run."""
        return self._numbers[trial.name][0]

    def _id(self, number: int) -> int:
        return self._storage.get_trial_id_from_study_id_trial_number(self._study_id, number)

    def _state(self, number: int) -> TrialState:
        return self._storage.get_trial(self._id(number)).state


class _NoLock(JournalFileOpenLock):
    """Replaces Optuna's lock file, which a kill would leave behind. The sweep has its own lock."""

    def acquire(self) -> bool:
        return True

    def release(self) -> None:
        pass


def silence_optuna() -> None:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    warnings.filterwarnings("ignore", category=optuna.exceptions.ExperimentalWarning)


def _note_on_tpe(draws: int) -> str:
    if draws <= _RANDOM_PROPOSALS:
        return (
            f"TPE cannot search with --draws={draws}, since its first {_RANDOM_PROPOSALS} settings "
            f"are random: give --draws={3 * _RANDOM_PROPOSALS} or more"
        )
    return (
        f"TPE draws {_RANDOM_PROPOSALS} settings at random. Each further one waits until half of "
        "those before it have ended"
    )


def _distributions(axes: Axes) -> dict[str, BaseDistribution]:
    result: dict[str, BaseDistribution] = {
        name: CategoricalDistribution([*map(str, values)])
        for name, values in without_repeats(axes.grids).items()
    }
    for name, (low, high, log) in axes.ranges.items():
        kind = IntDistribution if isinstance(low, int) else FloatDistribution
        result[name] = kind(low, high, log=log)
    return result


def _running_trial(axes: Axes, setting: Settings) -> optuna.trial.FrozenTrial:
    """Returns a trial with the setting's values as its parameters, which a dashboard shows."""
    params = {name: str(x) if name in axes.grids else x for name, x in setting.items()}
    return optuna.trial.create_trial(
        state=TrialState.RUNNING,
        params=params,
        distributions={name: x for name, x in _distributions(axes).items() if name in params},
        user_attrs={"setting": setting},
    )


def _setting(axes: Axes, params: Settings) -> Settings:
    grids = without_repeats(axes.grids)
    chosen = {name: {str(x): x for x in values}[params[name]] for name, values in grids.items()}
    return chosen | {name: bounds.rounded(params[name]) for name, bounds in axes.ranges.items()}


def _check_within(axes: Axes, setting: Settings) -> None:
    """Refuses a value outside the grid: a journal from someone else could name code to import."""
    for name, values in without_repeats(axes.grids).items():
        if setting.get(name) not in values:
            raise RunError(
                f"{_JOURNAL} holds a {name} that is not in the grid: {setting.get(name)!r}"
            )


def _to_json(value: object) -> str:
    return json.dumps(value, sort_keys=True)
