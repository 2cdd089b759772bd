"""A sweep's outcome: a row for each trial, and a ranking over seeds that ignores the test set."""

import dataclasses
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from caps_jax.models import saved
from caps_jax.support.errors import RunError
from caps_jax.sweeps.space import REPEATS, without_repeats
from caps_jax.sweeps.trials import FAILED, FINISHED, PRUNED, Trial, status_of
from caps_jax.training.identity import Settings
from caps_jax.training.log import Log
from caps_jax.training.selection import Monitor

_ACCURACY = Monitor("accuracy")


@dataclasses.dataclass(frozen=True)
class Outcome:
    """Where a trial stands.

    Attributes:
        scores: Its result.json, or else its last validation, and the `steps` until then.
        curve: Steps, each with the score that ranks it.
        reason: Why it was given up.
    """

    name: str
    varied: Settings
    status: str
    scores: dict[str, Any]
    curve: list[tuple[int, float]]
    monitor: Monitor = _ACCURACY
    reason: str | None = None

    @classmethod
    def of(cls, trial: Trial) -> "Outcome":
        outcome = cls.read(trial.run.folder.path, trial.varied, trial.run.program.monitor)
        if outcome.status == FINISHED and outcome.monitor.column not in outcome.scores:
            raise RunError(
                f"{trial.run.folder} lacks its {outcome.monitor.column}: remove that trial's "
                "result.json, and it is scored again"
            )
        return outcome

    @classmethod
    def read(cls, path: Path, varied: Settings, monitor: Monitor) -> "Outcome":
        """A result of release 0.1 has its validation scores only in the log."""
        (status, reason), result = status_of(path), saved.read_result(path) or {}
        lines = [line for line in Log(path).read() if monitor.column in line]
        last = next((x for x in lines[::-1] if x["step"] == result.get("steps", x["step"])), None)
        scores = (last | {"steps": last["step"]} if last and status != FAILED else {}) | result
        scores = {name: x for name, x in scores.items() if x is not None}
        curve = {line["step"]: line[monitor.column] for line in lines}
        if monitor.column in scores:
            curve[scores.get("best_step", scores["steps"])] = scores[monitor.column]
        return cls(path.name, varied, status, scores, sorted(curve.items()), monitor, reason)

    @property
    def score(self) -> float:
        return self.scores[self.monitor.column]

    @property
    def order(self) -> tuple[Any, ...]:
        """Sorts the finished first and the best first. Of others, those that came further lead."""
        if self.monitor.column not in self.scores:
            return 2, self.name
        steps = 0 if self.status == FINISHED else self.scores["steps"]
        merit = self.monitor.sign * self.score, -self.scores["validation_loss"]
        return self.status != FINISHED, -steps, -merit[0], -merit[1], self.name


@dataclasses.dataclass(frozen=True)
class Rank:
    """The trials that differ only in their seed or their fold."""

    settings: Settings
    outcomes: list[Outcome]

    @property
    def scores(self) -> list[float]:
        return [x.score for x in self.outcomes if x.status == FINISHED]

    def count(self, status: str) -> int:
        return sum(x.status == status for x in self.outcomes)

    @property
    def order(self) -> tuple[Any, ...]:
        """A mean that leaves out seeds would flatter, so those come after the complete ones."""
        merit = self.outcomes[0].monitor.sign * statistics.fmean(self.scores or [0])
        is_partial = len(self.scores) < len(self.outcomes)
        return not self.scores, is_partial, -merit, min(x.order for x in self.outcomes)


def ranking(outcomes: list[Outcome]) -> list[Rank]:
    """The best first."""
    ranks: dict[tuple[Any, ...], Rank] = {}
    for outcome in outcomes:
        settings = without_repeats(outcome.varied)
        ranks.setdefault(tuple(settings.values()), Rank(settings, [])).outcomes.append(outcome)
    return sorted(ranks.values(), key=lambda rank: rank.order)


def table(ranks: list[Rank]) -> list[list[str]]:
    """The ranking, below a row of headings. The spread is the standard deviation over its runs."""
    monitor = ranks[0].outcomes[0].monitor
    varied = [f"{name}s" for name in REPEATS if name in ranks[0].outcomes[0].varied]
    unit = "runs" if len(varied) > 1 else (*varied, "seeds")[0]
    lost = [FAILED, *[PRUNED] * any(rank.count(PRUNED) for rank in ranks)]
    rows = [[*ranks[0].settings, monitor.column.replace("_", " "), "spread", unit, *lost]]
    for rank in ranks:
        scores = rank.scores
        mean = monitor.in_words(statistics.fmean(scores)) if scores else "-"
        spread = monitor.in_words(statistics.stdev(scores)) if len(scores) > 1 else "-"
        counts = len(scores), *map(rank.count, lost)
        rows.append([*map(str, [*rank.settings.values(), mean, spread, *counts])])
    return rows


def as_text(ranks: Sequence[Rank]) -> str:
    """The table, with each rank's folders after its row."""
    rows = table([*ranks])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    folders = ["folders", *(" ".join(x.name for x in rank.outcomes) for rank in ranks)]
    lines = ("  ".join(map(str.rjust, row, widths)) for row in rows)
    return "\n".join(f"{line}  {names}" for line, names in zip(lines, folders, strict=True))
