"""Decides which trial a free device takes. It is in the first process, and any thread may ask."""

import math
import threading
from typing import NamedTuple

from caps_jax.storage.places import Place
from caps_jax.support.errors import RunError
from caps_jax.sweeps.search import Search
from caps_jax.sweeps.timesheet import Timesheet
from caps_jax.sweeps.trials import FINISHED, PRUNED, VERDICTS, Trial, status_of
from caps_jax.training.config import Config
from caps_jax.training.identity import training_key
from caps_jax.training.planning import saved_runs
from caps_jax.training.progress import Bar


class Job(NamedTuple):
    """A trial, as any host can run it.

    Attributes:
        judged_steps: After these, its validation score may have it pruned.
        trained_in: A finished trial that differs only in how it is scored.
        verdict: A status and its reason, if it is given up without being run.
    """

    name: str
    config: Config
    edition: int
    judged_steps: tuple[int, ...]
    trained_in: str | None
    verdict: tuple[str, str] | None


class Queue:
    """The trials that wait, those that run, and what their hosts have reported.

    Attributes:
        trials: All of the sweep's, by name, with those that a search has added.
        reason: Why the sweep stops early, if it does.
    """

    def __init__(self, place: Place, trials: list[Trial], search: Search, hosts: int) -> None:
        self.trials: dict[str, Trial] = {}
        self.reason: RunError | None = None
        self.timesheet = Timesheet()
        self._search, self._lock = search, threading.RLock()
        self._waiting: dict[str, Trial] = {}
        self._keys: dict[str, str] = {}  # Trials with the same key have the same training.
        self._training: dict[str, str] = {}  # the trial that runs it now, by key
        self._given_up: dict[str, tuple[str, str]] = {}
        finished = (x for x in saved_runs(place.path) if status_of(x.path)[0] == FINISHED)
        self._trained = {training_key(x.description): x.path.name for x in finished}
        self._last_programs: dict[int, object] = {}
        self._shares: dict[int, dict[str, float] | None] = {host: {} for host in range(hosts)}
        self._running: set[str] = set()
        self._add(trials)
        self._bar = Bar(self._progress(), self._total(), "{n:.1f}/{total_fmt} trials")

    def take(self, device: int) -> Job | bool:
        """The next job. Without one, whether it is worth asking again."""
        with self._lock:
            while not self.reason:
                free = [
                    x for x in self._waiting.values() if self._keys[x.name] not in self._training
                ]
                if free:
                    return self._start(min(free, key=lambda x: self._priority(x, device)), device)
                if (proposed := self._search.propose(self.say)) is None:
                    return bool(self._waiting)
                self._add(proposed)
            return False

    def prunes(self, name: str, step: int, score: float) -> bool:
        return self._search.prunes(self.trials[name], step, score)

    def done(self, name: str) -> None:
        """The trial's files are written: it has ended, or has saved for a stop."""
        self.trials[name].run.folder.place.peek()
        with self._lock:
            self._running.remove(name)
            if self._training.get(self._keys[name]) == name:
                del self._training[self._keys[name]]
            self._note(self.trials[name])
        status, reason = status_of(self.trials[name].run.folder.path)
        if self.trials[name].is_done(self._search.is_pruning):
            self.say(f"{name} {'was ' * (status == PRUNED)}{status}" + f": {reason}" * bool(reason))

    def poll(self, host: int, shares: dict[str, float] | None) -> tuple[bool, bool]:
        """Takes how far a host's trials have come, or None once it has no more to do.

        Returns whether to stop, and whether all hosts are done.
        """
        self._shares[host] = shares
        if host == 0:
            self._bar.show(self._progress(), f", {len(self._running)} running")
        if is_over := all(x is None for x in self._shares.values()):
            self._bar.show(self._progress(), "")
        return self.reason is not None, is_over

    def stop(self, reason: RunError) -> None:
        self.reason = self.reason or reason

    def begin(self, device: int, activity: str) -> None:
        self.timesheet.begin(device, activity)

    def count(self, steps: int, seconds: float) -> None:
        self.timesheet.count(steps, seconds)

    def say(self, line: str) -> None:
        self._bar.say(line)

    def close(self) -> None:
        self._bar.close()

    def _add(self, trials: list[Trial]) -> None:
        for trial in trials:
            if self.trials.setdefault(trial.name, trial) is trial:
                self._keys[trial.name] = training_key(trial.run.description)
                if not trial.is_done(self._search.is_pruning):
                    self._waiting[trial.name] = trial
        for trial in trials:
            self._note(trial)

    def _note(self, trial: Trial) -> None:
        if trial.name not in self._running and trial.is_done(self._search.is_pruning):
            status, reason = status_of(trial.run.folder.path)
            if status in VERDICTS:
                self._given_up[self._keys[trial.name]] = status, f"as {trial.name}, {reason}"
            else:
                self._trained[self._keys[trial.name]] = trial.name
            self._search.settle(trial)

    def _priority(self, trial: Trial, device: int) -> tuple[float, ...]:
        """The longest first leaves the shortest tail. A device has compiled its last program."""
        program = trial.run.program
        images = program.total_steps * program.config.batch_size
        return self._search.turn(trial), -images, program is not self._last_programs.get(device)

    def _start(self, trial: Trial, device: int) -> Job:
        name, run, key = trial.name, trial.run, self._keys[trial.name]
        del self._waiting[name]
        self._running.add(name)
        self._last_programs[device] = run.program
        verdict = None
        if key not in self._trained:
            self._training[key] = name
            verdict = self._given_up.get(key) or self._search.verdict(trial)
        judged = self._search.judged_steps(trial)
        return Job(name, run.config, run.dataset.edition, judged, self._trained.get(key), verdict)

    def _progress(self) -> float:
        shares = {k: x for each in [*self._shares.values()] for k, x in (each or {}).items()}
        running = [shares.get(name, 0) for name in [*self._running]]
        return len(self.trials) - len(self._waiting) - len(running) + math.fsum(running)

    def _total(self) -> int:
        return len(self.trials) + self._search.trials_to_come
