"""Reads each trial's outcome, and ranks the settings by their mean validation score."""

import dataclasses
import statistics
from pathlib import Path
from typing import Any

import numpy as np

from caps_jax.runs import records
from caps_jax.runs.folder import read_result
from caps_jax.support.settings import Settings
from caps_jax.sweeps.space import label_of, without_repeats
from caps_jax.sweeps.trials import FAILED, FINISHED, Trial, status_of
from caps_jax.tasks.task import Monitor


@dataclasses.dataclass(frozen=True)
class Outcome:
    """A trial's status and scores, as its folder has them.

    Attributes:
        scores: Its result.json or, if it is pruned or unfinished, its last validation and `steps`.
        curve: Pairs of a step and the monitored validation score at that step.
        reason: Why it failed or was pruned.
        replicates: By split, the monitored score without each block of the examples.
        step_seconds: The time of one training step, if it has finished.
    """

    name: str
    varied: Settings
    status: str
    scores: dict[str, Any]
    curve: list[tuple[int, float]]
    monitor: Monitor
    reason: str | None = None
    replicates: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    step_seconds: float | None = None

    @classmethod
    def of(cls, trial: Trial) -> "Outcome":
        path, monitor = trial.run.folder.path, trial.run.program.monitor
        outcome = cls.read(path, trial.varied, monitor)
        # Beside the name of the score that they are of, the record has each split's replicates.
        record = records.read_record(path / records.JACKKNIFE) or {"monitor": None}
        is_current = record.pop("monitor") == monitor.name
        rate = outcome.scores.get("images_per_second")
        return dataclasses.replace(
            outcome,
            replicates={split: np.array(x, float) for split, x in record.items() if is_current},
            step_seconds=trial.run.config.batch_size / rate if rate else None,
        )

    @classmethod
    def read(cls, path: Path, varied: Settings, monitor: Monitor) -> "Outcome":
        status, reason = status_of(path)
        scores = read_result(path) or {}
        log = records.read_log(path)
        lines = [line for line in log if monitor.column in line]
        if lines and status not in (FINISHED, FAILED):
            scores = lines[-1] | {"steps": lines[-1]["step"]}
        scores = {name: x for name, x in scores.items() if x is not None}
        curve = {line["step"]: line[monitor.column] for line in lines}
        if monitor.column in scores:
            curve[scores.get("best_step", scores["steps"])] = scores[monitor.column]
        samples = {x["step"]: x[monitor.sample_column] for x in log if monitor.sample_column in x}
        points = sorted((samples or curve).items())
        return cls(path.name, varied, status, scores, curve=points, monitor=monitor, reason=reason)

    @property
    def has_score(self) -> bool:
        return self.monitor.column in self.scores

    @property
    def score(self) -> float:
        return self.scores[self.monitor.column]

    @property
    def order(self) -> tuple[Any, ...]:
        """A sort key: finished trials first, the best first. Others go by their steps."""
        if not self.has_score:
            return 2, self.name
        steps = 0 if self.status == FINISHED else self.scores["steps"]
        cost = -self.monitor.sign * self.score
        return self.status != FINISHED, -steps, cost, self.scores["validation_loss"], self.name


@dataclasses.dataclass(frozen=True)
class Rank:
    """A row of the ranking: the trials that differ only in their seed or their fold.

    Its `settings` have only the flags that act on it.
    """

    settings: Settings
    outcomes: list[Outcome]

    @property
    def scores(self) -> list[float]:
        return [x.score for x in self.outcomes if x.status == FINISHED and x.has_score]

    @property
    def label(self) -> str:
        return label_of(self.settings) or "the setting"

    @property
    def parameters(self) -> int | None:
        counts = [x.scores["parameters"] for x in self.outcomes if x.scores.get("parameters")]
        return counts[0] if counts else None

    @property
    def step_seconds(self) -> float | None:
        """The median over its runs."""
        seconds = [x.step_seconds for x in self.outcomes if x.step_seconds]
        return statistics.median(seconds) if seconds else None

    def count(self, status: str) -> int:
        return sum(x.status == status for x in self.outcomes)

    @property
    def order(self) -> tuple[Any, ...]:
        """A sort key. A mean without some of its seeds would flatter, so such ranks come later."""
        merit = self.outcomes[0].monitor.sign * statistics.fmean(self.scores or [0])
        is_partial = len(self.scores) < len(self.outcomes)
        return not self.scores, is_partial, -merit, min(x.order for x in self.outcomes)


def ranking(outcomes: list[Outcome]) -> list[Rank]:
    """Groups the outcomes by their settings, the best first."""
    return sorted(by_setting(outcomes), key=lambda rank: rank.order)


def by_setting(outcomes: list[Outcome]) -> list[Rank]:
    ranks: dict[tuple[Any, ...], Rank] = {}
    for outcome in outcomes:
        settings = without_repeats(outcome.varied)
        ranks.setdefault(tuple(settings.items()), Rank(settings, [])).outcomes.append(outcome)
    return [*ranks.values()]
