"""Decides which trial a free device takes. The queue is in the primary process."""

import math
import threading
from collections.abc import Callable
from typing import NamedTuple

from caps_jax.config.settings import Config
from caps_jax.runs.description import Description
from caps_jax.support.errors import RunError
from caps_jax.support.settings import Settings
from caps_jax.sweeps.trials import PRUNED, Trial, status_of
from caps_jax.training.tracker import Bar


class Search:
    """A strategy that may add trials and prune them. This base class does neither; `Study` does.

    Attributes:
        is_pruning: Whether the sweep prunes, so that a pruned trial counts as done.
        proposed: The trials that earlier runs of the same command proposed.
    """

    def __init__(self, is_pruning: bool = False) -> None:
        self.is_pruning = is_pruning
        self.proposed: list[Trial] = []

    @property
    def trials_to_come(self) -> int:
        return 0

    def propose(self, say: Callable[[str], None]) -> list[Trial] | None:
        """Returns the trials of one more setting, or None if there are no more."""
        return None

    def priority(self, trial: Trial) -> int:
        """Trials with a lower value start first."""
        return 0

    def pruning_steps(self, trial: Trial) -> tuple[int, ...]:
        return ()

    def should_prune(self, trial: Trial, step: int, score: float) -> bool:
        """Returns whether to prune a trial, given its score at one of its `pruning_steps`."""
        return False

    def verdict(self, trial: Trial) -> tuple[str, str] | None:
        """Returns a status and its reason if the trial need not be run, and otherwise None."""
        return None

    def on_done(self, trial: Trial) -> None:
        """Records the outcome of a trial that is done."""

    def save(self, at_once: bool = False) -> None:
        """Uploads the search's records, every few seconds or `at_once`."""


class Job(NamedTuple):
    """A trial, in a form that can be sent to any host.

    Attributes:
        pruning_steps: The steps at which it is validated, and may be pruned.
        verdict: A status and its reason, if the trial is to be given up without being run.
    """

    name: str
    varied: Settings
    config: Config
    description: Description
    pruning_steps: tuple[int, ...]
    verdict: tuple[str, str] | None


class Queue:
    """The trials that wait and those that run. Any thread may call its methods.

    Attributes:
        trials: All of the sweep's trials by name, with those that a search has added.
        stop_reason: Why the sweep stops early, if it does.
    """

    def __init__(self, trials: list[Trial], search: Search, num_hosts: int) -> None:
        self.trials: dict[str, Trial] = {}
        self.stop_reason: RunError | None = None
        self._search, self._lock = search, threading.RLock()
        self._waiting: dict[str, Trial] = {}
        self._running: set[str] = set()
        self._last_programs: dict[int, object] = {}  # By device.
        self._fractions: dict[int, dict[str, float] | None] = {n: {} for n in range(num_hosts)}
        self._add(trials)
        total = len(self.trials) + search.trials_to_come
        self._bar = Bar(self._progress(), total, "{n:.1f}/{total_fmt} trials")

    def take(self, device: int) -> Job | None:
        """Returns the device's next job, or None if there will be no more."""
        with self._lock:
            while not self.stop_reason:
                if self._waiting:
                    trial = min(self._waiting.values(), key=lambda x: self._priority(x, device))
                    return self._start(trial, device)
                if (proposed := self._search.propose(self.say)) is None:
                    break
                self._add(proposed)
            return None

    def should_prune(self, name: str, step: int, score: float) -> bool:
        return self._search.should_prune(self.trials[name], step, score)

    def done(self, name: str) -> None:
        """Records that a trial's files are written. It has ended, or has saved for a stop."""
        trial = self.trials[name]
        trial.run.folder.directory.fetch_metadata()
        with self._lock:
            self._running.remove(name)
            self._report_if_done(trial)
        if trial.is_done(self._search.is_pruning):
            status, reason = status_of(trial.run.folder.path)
            outcome = "was pruned" if status == PRUNED else status
            self.say(f"{name} {outcome}: {reason}" if reason else f"{name} {outcome}")

    def poll(self, host: int, fractions: dict[str, float] | None) -> tuple[bool, bool]:
        """Records the progress of a host's trials. `fractions` is None once the host is done.

        Returns whether to stop, and whether all hosts are done.
        """
        self._fractions[host] = fractions
        if host == 0:
            self._bar.show(self._progress(), f", {len(self._running)} running")
        if is_over := all(x is None for x in self._fractions.values()):
            self._bar.show(self._progress(), "")
        return self.stop_reason is not None, is_over

    def stop(self, reason: RunError) -> None:
        self.stop_reason = self.stop_reason or reason

    def say(self, line: str) -> None:
        self._bar.say(line)

    def close(self) -> None:
        self._bar.close()

    def _add(self, trials: list[Trial]) -> None:
        for trial in trials:
            is_new = self.trials.setdefault(trial.name, trial) is trial
            if is_new and not trial.is_done(self._search.is_pruning):
                self._waiting[trial.name] = trial
        for trial in trials:
            self._report_if_done(trial)

    def _report_if_done(self, trial: Trial) -> None:
        if trial.name not in self._running and trial.is_done(self._search.is_pruning):
            self._search.on_done(trial)

    def _priority(self, trial: Trial, device: int) -> tuple[float, ...]:
        """Long trials start first, so devices finish together. Ties favour compiled programs."""
        program = trial.run.program
        images = program.total_steps * program.config.batch_size
        return self._search.priority(trial), -images, program is not self._last_programs.get(device)

    def _start(self, trial: Trial, device: int) -> Job:
        name, run = trial.name, trial.run
        del self._waiting[name]
        self._running.add(name)
        self._last_programs[device] = run.program
        steps, verdict = self._search.pruning_steps(trial), self._search.verdict(trial)
        return Job(name, trial.varied, run.config, run.description, steps, verdict)

    def _progress(self) -> float:
        hosts = [*self._fractions.values()]
        fractions = {name: x for host in hosts for name, x in (host or {}).items()}
        running = [fractions.get(name, 0) for name in [*self._running]]
        return len(self.trials) - len(self._waiting) - len(running) + math.fsum(running)
