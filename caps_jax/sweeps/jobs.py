"""Runs one trial on one device, in the sweep's own process or in one of Ray's."""

import traceback
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from caps_jax.config.settings import Config
from caps_jax.runs.description import Description
from caps_jax.support.errors import FolderInUse, explained, one_line
from caps_jax.sweeps.trials import FAILED, PRUNED, REASON_FILES
from caps_jax.tasks.task import Scores
from caps_jax.training.loop import take_steps
from caps_jax.training.results import finish
from caps_jax.training.run import Diverged, Run
from caps_jax.training.tracker import Callback


class Verdict(NamedTuple):
    """Why a trial is given up. `traceback` is that of the error, if there was one."""

    status: str
    reason: str
    traceback: str | None = None

    @classmethod
    def of(cls, error: BaseException) -> "Verdict":
        reason = str(explained(error) or one_line(error))
        return cls(FAILED, reason, "".join(traceback.format_exception(error)))

    def record(self, run: Run) -> None:
        details = {"traceback": self.traceback} if self.traceback else {}
        run.give_up(REASON_FILES[self.status], {"reason": self.reason} | details)


class Job(NamedTuple):
    """A trial, in a form that can be sent to another process.

    Attributes:
        pruning_steps: The steps at which it is validated, and may be pruned.
        verdict: Why it is to be given up without being run, if it is.
        is_followed: Whether the supervisor wants each line of its log.
    """

    name: str
    config: Config
    description: Description
    pruning_steps: tuple[int, ...]
    verdict: Verdict | None
    is_followed: bool = False


class Supervisor(Protocol):
    """The part of the sweep's `Queue` that a running trial uses."""

    stops: list[int]

    def should_prune(self, name: str, step: int, score: float) -> bool: ...
    def log(self, name: str, step: int, metrics: dict[str, Any]) -> None: ...
    def set_fraction(self, name: str, fraction: float) -> None: ...
    def say(self, line: str, name: str | None = None) -> None: ...
    def say_once(self, *lines: str) -> None: ...


def run_job(
    job: Job,
    run: Run,
    supervisor: Supervisor,
    free_device: Callable[[], None] = lambda: None,
) -> None:
    """Takes a trial to its end, unless the sweep stops. Its folder then says how it ended.

    An error in the trial is recorded there. One that prevents even that is raised.

    Args:
        free_device: Called as soon as only files are left to write.
    """
    directory, verdict = run.folder.directory, job.verdict
    if verdict:
        free_device()
        directory.pull()
    else:
        try:
            verdict = _train(job, run, supervisor, free_device)
        except FolderInUse:
            raise
        except Diverged as error:
            verdict = Verdict(FAILED, str(error))
        except (Exception, SystemExit) as error:
            verdict = Verdict.of(error)
            directory.pull()
        free_device()
    if verdict:
        verdict.record(run)
    directory.release()


def _train(
    job: Job, run: Run, supervisor: Supervisor, free_device: Callable[[], None]
) -> Verdict | None:
    with run.opened():
        if run.folder.has_ended():  # Its node was lost just after it had written the result.
            return None
        if run.step < run.program.total_steps:
            run.program.compile(run.devices, supervisor.say_once)
        run.warm_up()
        if take_steps(run, _TrialCallback(job, run, supervisor), supervisor.stops).is_pruned:
            free_device()
            return Verdict(PRUNED, f"it was behind at step {run.step:,}")
        if not supervisor.stops:
            finish(run, is_trial=True, free_devices=free_device)
    return None


class _TrialCallback(Callback):
    def __init__(self, job: Job, run: Run, supervisor: Supervisor) -> None:
        self._name, self._program, self._supervisor = job.name, run.program, supervisor
        self.pruning_steps, self._is_followed = job.pruning_steps, job.is_followed

    def on_steps(self, step: int, metrics: list[Scores], images_per_second: float) -> None:
        self._supervisor.set_fraction(self._name, step / self._program.total_steps)

    def on_log(self, step: int, record: dict[str, Any]) -> None:
        if self._is_followed:
            self._supervisor.log(self._name, step, record)

    def say(self, line: str) -> None:
        self._supervisor.say(line, self._name)

    def should_prune(self, step: int, scores: Scores) -> bool:
        return self._supervisor.should_prune(self._name, step, scores[self._program.monitor.name])
