"""Decides which trial a free device takes, and shows the sweep's progress."""

import math
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

from caps_jax.support.errors import RunError
from caps_jax.support.settings import Settings
from caps_jax.sweeps.jobs import Job, Verdict
from caps_jax.sweeps.trials import FAILED, PRUNED, UNFINISHED, Trial, status_of
from caps_jax.training.tracker import Bar

if TYPE_CHECKING:  # It brings Optuna, which `fit` does without.
    from caps_jax.sweeps.study import Study

# A user's function of a trial's varied settings, a step, and a new line of its log.
TrialLogger = Callable[[Settings, int, dict[str, Any]], object]


def is_done(trial: Trial, studies: Sequence["Study"]) -> bool:
    """Returns whether a trial need not run in the sweep that has these studies."""
    study = _study_of(trial, studies)
    return trial.is_done(is_pruned=study is not None and study.is_pruned(trial))


def _study_of(trial: Trial, studies: Sequence["Study"]) -> "Study | None":
    return next((study for study in studies if trial.is_of(study.method)), None)


class Queue:
    """The trials that wait and those that run. Any thread may call its methods.

    Any `studies` propose further trials, and prune them. They change only under the queue's lock.

    Attributes:
        trials: All of the sweep's trials by name, with those that a study has proposed.
        waiting: Those that no device has taken yet.
        stop_reason: Why the sweep stops early, if it does.
        stops: A list that is not empty from then on, which the training loop watches.
        errors: A line for each trial that has failed with an error, and did not just diverge.
    """

    def __init__(
        self, trials: list[Trial], studies: Sequence["Study"], logger: TrialLogger | None = None
    ) -> None:
        self._studies, self._logger = studies, logger
        self.trials: dict[str, Trial] = {}
        self.waiting: dict[str, Trial] = {}
        self.stop_reason: BaseException | None = None
        self.stops: list[int] = []
        self.errors: list[str] = []
        self._lock = threading.RLock()
        self._running: dict[str, Hashable] = {}  # The device that each trial has taken.
        self._fractions: dict[str, float] = {}
        self._last_programs: dict[Hashable, object] = {}  # By device.
        self._said: set[str] = set()
        self._add(trials + [trial for study in studies for trial in study.proposed])
        total = len(self.trials) + sum(study.trials_to_come for study in studies)
        self._bar = Bar(self._progress(), total, "{n:.1f}/{total_fmt} trials", self.has_more)

    @property
    def has_more(self) -> bool:
        """Whether `take` may give another job, now or later."""
        return not self.stops and bool(self.waiting or any(x.trials_to_come for x in self._studies))

    def take(self, device: Hashable) -> Job | None:
        """Returns the device's next job, or None if there is none for now.

        A proposal waits for the score of the device's last trial. So a search on one device does
        not depend on how fast files are written, or on whether it was stopped.
        """
        with self._lock:
            while not self.stops:
                if self.waiting:
                    trial = min(self.waiting.values(), key=lambda x: self._priority(x, device))
                    return self._start(trial, device)
                ready = [study for study in self._studies if study.can_propose(self._running)]
                if device in self._running.values() or not ready:
                    break
                self._add(min(ready, key=lambda study: study.drawn).propose(self.say))
            return None

    def put_back(self, name: str) -> None:
        """Lets another device take a trial whose own has gone."""
        with self._lock:
            del self._running[name]
            self.waiting[name] = self.trials[name]

    def done(self, name: str) -> None:
        """Records that a trial's files are written. It has ended, or has saved for a stop."""
        trial = self.trials[name]
        with self._lock:  # A study reads a setting's folders, and this may replace one.
            trial.run.folder.directory.fetch_metadata()
            status, reason = status_of(trial.run.folder.path)
            if status == UNFINISHED and not self.stops:
                raise RunError(f"{trial.run.folder} has no result yet: the same command resumes")
            del self._running[name]
            self._report_if_done(trial)
        if status != UNFINISHED:
            outcome = "was pruned" if status == PRUNED else status
            line = f"{trial.label} {outcome}" + (f": {reason}" if reason else "")
            self.say(line)
            if status == FAILED and not trial.is_done():
                self.errors.append(f"{line} (the traceback is in {trial.run.folder}/failure.json)")

    def should_prune(self, name: str, step: int, score: float) -> bool:
        """Returns whether to prune a trial, given its score at one of its `pruning_steps`."""
        with self._lock:
            trial = self.trials[name]
            study = _study_of(trial, self._studies)
            assert study, "only a trial with a study has pruning steps"
            study.report(trial, step, score)
            return study.is_pruned(trial)

    def log(self, name: str, step: int, metrics: dict[str, Any]) -> None:
        """Calls the user's logger, from one thread at a time. If that raises, the sweep stops."""
        if self._logger and not self.stops:
            try:
                with self._lock:
                    self._logger(self.trials[name].varied, step, metrics)
            except Exception as error:
                self.stop(error)

    def set_fraction(self, name: str, fraction: float) -> None:
        self._fractions[name] = fraction

    def say(self, line: str, name: str | None = None) -> None:
        """Prints a line, which may be about the trial of this name."""
        self._bar.say(f"{self.trials[name].label}: {line}" if name else line)

    def say_once(self, *lines: str) -> None:
        """Prints the lines that are new. The programs' summaries have most lines in common."""
        for line in lines:
            if line not in self._said:
                self._said.add(line)
                self.say(line)

    def show_progress(self) -> None:
        self._bar.show(self._progress(), f", {len(self._running)} running" if self._running else "")

    def stop(self, reason: BaseException) -> None:
        self.stop_reason = self.stop_reason or reason
        self.stops.append(0)

    def close(self) -> None:
        self.show_progress()
        self._bar.close()

    def _add(self, trials: list[Trial]) -> None:
        for trial in trials:
            self.trials.setdefault(trial.name, trial)
            is_new = self.trials[trial.name] is trial
            if is_new and not is_done(trial, self._studies):
                self.waiting[trial.name] = trial
        for trial in trials:
            self._report_if_done(trial)

    def _report_if_done(self, trial: Trial) -> None:
        study = _study_of(trial, self._studies)
        if study and trial.name not in self._running and trial.is_done():
            study.on_done(trial)

    def _priority(self, trial: Trial, device: Hashable) -> tuple[float, ...]:
        """Long trials start first, so devices finish together. Ties favour compiled programs."""
        program = trial.run.program
        images = program.total_steps * program.config.batch_size
        study = _study_of(trial, self._studies)
        can_wait = study is not None and study.can_wait(trial)
        return can_wait, -images, program is not self._last_programs.get(device)

    def _start(self, trial: Trial, device: Hashable) -> Job:
        name, run, study = trial.name, trial.run, _study_of(trial, self._studies)
        del self.waiting[name]
        self._running[name] = device
        self._last_programs[device] = run.program
        is_pruned = study and study.is_pruned(trial)
        return Job(
            name=name,
            config=run.config,
            description=run.description,
            pruning_steps=tuple(study.rungs(trial)) if study else (),
            verdict=Verdict(PRUNED, "its setting was behind") if is_pruned else None,
            is_followed=self._logger is not None,
        )

    def _progress(self) -> float:
        names = list(self._running)  # It is copied, since another thread may change it.
        running = [self._fractions.get(name, 0) for name in names]
        return len(self.trials) - len(self.waiting) - len(running) + math.fsum(running)
