"""Compares each setting with the best, and says in words what the comparison shows."""

import collections
import math
import statistics
from typing import NamedTuple

from caps_jax.config.settings import DATA
from caps_jax.support.errors import some_of
from caps_jax.support.intervals import Interval, t_interval
from caps_jax.sweeps.results import Rank
from caps_jax.sweeps.trials import FINISHED
from caps_jax.tasks.task import Monitor

_NAMED = 4  # The most settings that a sentence lists.
# The settings that decide which examples are scored.
_CHOOSING_EXAMPLES = {*DATA, "eval_limit"} - {"image_size", "pixel_range", "keep_copies"}


class Row(NamedTuple):
    """One setting's scores, beside those of the best setting.

    Attributes:
        scores: Those of its finished runs.
        differences: Its score less the best setting's, for each seed or fold that both have.
    """

    rank: Rank
    scores: list[float]
    differences: list[float]

    @property
    def mean(self) -> float | None:
        return statistics.fmean(self.scores) if self.scores else None

    @property
    def difference(self) -> float | None:
        return statistics.fmean(self.differences) if self.differences else None

    @property
    def interval(self) -> Interval | None:
        """Scores move in steps, so a few differences can be equal by chance. They get none."""
        interval = t_interval(self.differences)
        is_point = interval and math.isclose(*interval, rel_tol=1e-6) and any(self.differences)
        return None if is_point else interval

    @property
    def differs(self) -> bool:
        """Whether it can be told apart from the best setting."""
        return bool(self.interval and not self.interval[0] <= 0 <= self.interval[1])


class Comparison(NamedTuple):
    """The settings of a sweep, with the one that was best in validation first.

    Attributes:
        split: "validation" or "test".
        unit: What the scores are paired by: "seed" or "fold".
    """

    rows: list[Row]
    monitor: Monitor
    split: str
    unit: str

    @classmethod
    def of(cls, ranks: list[Rank], split: str = "validation") -> "Comparison":
        """The seeds of one fold share its images, so they count as one score: their mean."""
        first = ranks[0].outcomes[0]
        unit = "fold" if split == "validation" and _has_folds(ranks) else "seed"
        column, paired, rows = f"{split}_{first.monitor.name}", [], []
        for rank in ranks:
            by_unit = collections.defaultdict(list)
            for outcome in rank.outcomes:
                if outcome.status == FINISHED and column in outcome.scores:
                    by_unit[outcome.varied.get(unit)].append(outcome.scores[column])
            paired.append({key: statistics.fmean(x) for key, x in by_unit.items()})
            differences = [x - paired[0][key] for key, x in paired[-1].items() if key in paired[0]]
            rows.append(Row(rank, [x for scores in by_unit.values() for x in scores], differences))
        return cls(rows, first.monitor, split, unit)

    @property
    def score_name(self) -> str:
        return f"{self.split} {self.monitor.name}"

    @property
    def missing_runs(self) -> int:
        return sum(len(row.rank.outcomes) - len(row.scores) for row in self.rows if row.scores)

    def conclusion(self) -> str:
        """Returns one sentence on what can be said of the settings."""
        best, *others = self.rows
        if best.mean is None:
            return f"No trial of {best.rank.label} has finished."
        count, score = len(best.differences), self.monitor.in_words(best.mean)
        if count < 2:
            claim = "which setting is better" if others else "how much it varies"
            return (
                f"With one {self.unit}, {best.rank.label} has a {self.score_name} of {score}, "
                f"but nothing can be said of {claim}."
            )
        units = f"{count} {'new ' if self.split == 'test' else ''}{self.unit}s"
        if missing := self.missing_runs:
            units += f", and without {missing} unfinished {'runs' if missing > 1 else 'run'}"
        start = f"Over {units}, {best.rank.label} has a mean {self.score_name} of {score}"
        others = [row for row in others if row.scores]
        for name in _CHOOSING_EXAMPLES & best.rank.settings.keys():
            if any(row.rank.settings[name] != best.rank.settings[name] for row in others):
                return f"{start}, but the settings are scored on different data, so none can win."
        if len(others) == 1:
            return f"{start}{self._against(others[0])}."
        if others:
            return f"{start}; by the 95% intervals, {self._against_several(others)}."
        deviation = self.monitor.difference_in_words(statistics.stdev(best.scores))
        return f"{start}, with a standard deviation of {deviation}{self._points}."

    @property
    def _points(self) -> str:
        return " points" if self.monitor.sign > 0 else ""

    def _lead(self, difference: float) -> float:
        """Returns by how much the first setting is better than one with this difference."""
        return 0 - self.monitor.sign * difference

    def _against(self, other: Row) -> str:
        words, score = self.monitor.difference_in_words, statistics.fmean(other.scores)
        text = f" and {other.rank.label} has {self.monitor.in_words(score)}"
        if other.interval is None or other.difference is None:
            return f"{text}, but it takes more {self.unit}s to compare them"
        lead, (low, high) = self._lead(other.difference), sorted(map(self._lead, other.interval))
        text += (
            f": a lead of {words(lead)}{self._points} (95% interval {words(low)} to {words(high)})"
        )
        if not other.differs:
            return f"{text}, so the two cannot be told apart"
        return f"{text}, so {(self.rows[0] if lead > 0 else other).rank.label} is better"

    def _against_several(self, others: list[Row]) -> str:
        claims = collections.defaultdict(list)
        for row in others:
            if not row.interval:
                claim = f"it takes more {self.unit}s to compare it with"
            elif not row.differs:
                claim = "it cannot be told apart from"
            elif self._lead(sum(row.differences)) > 0:
                claim = "it is better than"
            else:
                claim = "it is behind the finished runs of"
            claims[claim].append(f"({row.rank.label})")
        return ", and ".join(f"{claim} {some_of(x, _NAMED)}" for claim, x in claims.items())


def _has_folds(ranks: list[Rank]) -> bool:
    return len({x.varied.get("fold") for rank in ranks for x in rank.outcomes}) > 1
