"""Compares settings with the best, or methods with their baseline, and says what that shows."""

import collections
import dataclasses
import functools
import math
import statistics
from typing import NamedTuple

import numpy as np

from caps_jax.config.settings import DATA
from caps_jax.support.errors import some_of
from caps_jax.support.intervals import Interval
from caps_jax.sweeps import uncertainty
from caps_jax.sweeps.results import Outcome, Rank
from caps_jax.sweeps.space import label_of
from caps_jax.sweeps.trials import FINISHED
from caps_jax.tasks.task import Monitor

_NAMED = 4  # The most settings that a sentence lists.
# The settings that decide which examples are scored.
_CHOOSING_EXAMPLES = {*DATA, "eval_limit"}.difference(
    ("image_size", "pixel_range", "keep_copies", "nodata", "check_scale")
)


class Row(NamedTuple):
    """One setting's scores, beside those of the first row.

    Attributes:
        scores: Those of its finished runs.
        differences: Its score less the first row's, for each seed or fold that both have.
        interval: The interval on their mean (see uncertainty.py), if there is one.
    """

    rank: Rank
    scores: list[float]
    differences: list[float]
    interval: Interval | None

    @property
    def mean(self) -> float | None:
        return statistics.fmean(self.scores) if self.scores else None

    @property
    def spread(self) -> float | None:
        return statistics.stdev(self.scores) if len(self.scores) > 1 else None

    @property
    def difference(self) -> float | None:
        return statistics.fmean(self.differences) if self.differences else None

    @property
    def differs(self) -> bool:
        """Whether it can be told apart from the first row."""
        return bool(self.interval and not self.interval[0] <= 0 <= self.interval[1])


@dataclasses.dataclass(frozen=True)
class Comparison:
    """Some settings. The first is the one that was best in validation, or the baseline's best.

    Attributes:
        split: "validation" or "test".
        unit: What the scores are paired by: "seed" or "fold".
        method: The flag of --compare, if each row is one of its values at its best setting.
        comparisons: The number of comparisons that the intervals are widened for.
    """

    ranks: list[Rank]
    split: str
    unit: str
    method: str | None
    comparisons: int

    @classmethod
    def of(cls, ranks: list[Rank], method: str | None = None, tried: int = 0) -> "Comparison":
        """Compares validation scores. The ranks were picked by those, from `tried` settings.

        So any pair of the settings could have been the one that is claimed.
        """
        pairs = math.comb(max(tried, len(ranks)), 2)
        folds = {x.varied.get("fold") for rank in ranks for x in rank.outcomes}
        unit = "fold" if len(folds) > 1 else "seed"
        return cls(ranks, "validation", unit, method, comparisons=max(1, pairs))

    @classmethod
    def on_test(cls, ranks: list[Rank], method: str | None = None) -> "Comparison":
        """Compares test scores of new seeds, which have picked nothing."""
        return cls(ranks, "test", "seed", method, comparisons=max(1, len(ranks) - 1))

    @functools.cached_property
    def rows(self) -> list[Row]:
        return [self._row(rank) for rank in self.ranks]

    @property
    def monitor(self) -> Monitor:
        return self.ranks[0].outcomes[0].monitor

    @property
    def outcomes(self) -> list[Outcome]:
        return [outcome for rank in self.ranks for outcome in rank.outcomes]

    @functools.cached_property
    def flag_names(self) -> list[str]:
        """The flags that act on any row, with that of the methods first."""
        names = dict.fromkeys(name for rank in self.ranks for name in rank.settings)
        return sorted(names, key=lambda name: name != self.method)

    @property
    def score_name(self) -> str:
        return f"{self.split} {self.monitor.name}"

    def name_of(self, row: Row) -> str:
        """Names a row by its method, or else by all of its setting."""
        if self.method:
            return label_of({self.method: row.rank.settings[self.method]})
        return row.rank.label

    def conclusion(self) -> str:
        """Returns one sentence on what can be said of the rows."""
        first, *others = self.rows
        name = self.name_of(first)
        if first.mean is None:
            return f"No trial of {name} has finished."
        count, score = len(first.differences), self.monitor.in_words(first.mean)
        if count < 2:
            claim = "which setting is better" if others else "how much it varies"
            return (
                f"With one {self.unit}, {name} has a {self.score_name} of {score}, but nothing "
                f"can be said of {claim}."
            )
        units = f"{count} {'new ' if self.split == 'test' else ''}{self.unit}s"
        missing = sum(len(row.rank.outcomes) - len(row.scores) for row in self.rows if row.scores)
        if missing:
            units += f", and without {missing} unfinished {'runs' if missing > 1 else 'run'}"
        subject = f"the baseline {name}" if self.method else name
        start = f"Over {units}, {subject} has a mean {self.score_name} of {score}"
        others = [row for row in others if row.scores]
        if not all(_share_examples(row.rank, first.rank) for row in others):
            return f"{start}, but the settings are scored on different data, so none can win."
        if not others:
            spread = self.monitor.difference_in_words(first.spread or 0)
            return f"{start}, with a standard deviation of {spread}{self._points}."
        if self.method:
            return "; ".join([start, *map(self._against_baseline, others)]) + "."
        if len(others) == 1:
            return f"{start}{self._against(others[0])}."
        return f"{start}; by the 95% intervals, {self._against_several(others)}."

    def _row(self, rank: Rank) -> Row:
        column = f"{self.split}_{self.monitor.name}"

        def finished(rank: Rank) -> dict[object, list[Outcome]]:
            by_unit = collections.defaultdict(list)
            for outcome in rank.outcomes:
                if outcome.status == FINISHED and column in outcome.scores:
                    by_unit[outcome.varied.get(self.unit)].append(outcome)
            return by_unit

        def score(outcomes: list[Outcome]) -> float:
            """The seeds of one fold share its examples, so they count as one score."""
            return statistics.fmean(x.scores[column] for x in outcomes)

        own, first = finished(rank), finished(self.ranks[0])
        pairs = [(own[key], first[key]) for key in own if key in first]
        differences = [score(ours) - score(theirs) for ours, theirs in pairs]
        replicates, interval = _paired_replicates(pairs, self.split, self.unit), None
        if replicates and _share_examples(rank, self.ranks[0]):
            interval = uncertainty.interval(differences, replicates, self.comparisons)
        if interval and self.monitor.is_fraction:
            interval = max(interval[0], -1), min(interval[1], 1)
            interval = None if interval == (-1, 1) else interval  # That would say nothing.
        scores = [x.scores[column] for outcomes in own.values() for x in outcomes]
        return Row(rank, scores, differences, interval)

    @property
    def _points(self) -> str:
        return " points" if self.monitor.is_fraction else ""

    def _lead(self, difference: float) -> float:
        """Returns by how much the first row is better than one with this difference."""
        return 0 - self.monitor.sign * difference  # A bare minus would print a tie as -0.

    def _in_words(self, value: float, ends: Interval) -> str:
        words = self.monitor.difference_in_words
        low, high = map(words, sorted(ends))
        return f"{words(value)}{self._points} (95% interval {low} to {high})"

    def _shortage(self, row: Row) -> str:
        """Says what a row without an interval needs more of."""
        return f"{self.unit}s" if len(row.differences) < 2 else f"{self.unit}s, examples or groups"

    def _against(self, other: Row) -> str:
        text = f" and {other.rank.label} has {self.monitor.in_words(other.mean or 0)}"
        if other.interval is None or other.difference is None:
            return f"{text}, but it takes more {self._shortage(other)} to compare them"
        lead, (low, high) = self._lead(other.difference), other.interval
        text += f": a lead of {self._in_words(lead, (self._lead(low), self._lead(high)))}"
        if not other.differs:
            return f"{text}, so the two cannot be told apart"
        return f"{text}, so {(self.rows[0] if lead > 0 else other).rank.label} is better"

    def _against_baseline(self, row: Row) -> str:
        name = self.name_of(row)
        if row.interval is None or row.difference is None:
            return f"it takes more {self._shortage(row)} to compare {name} with it"
        verdict = "cannot be told apart from it"
        if row.differs:
            verdict = "is worse" if self._lead(row.difference) > 0 else "is better"
        difference = self._in_words(row.difference, row.interval)
        return f"{name} {verdict}, at a difference of {difference}"

    def _against_several(self, others: list[Row]) -> str:
        claims = collections.defaultdict(list)
        for row in others:
            if not row.interval:
                claim = f"it takes more {self._shortage(row)} to compare it with"
            elif not row.differs:
                claim = "it cannot be told apart from"
            elif self._lead(sum(row.differences)) > 0:
                claim = "it is better than"
            else:
                claim = "it is behind the finished runs of"
            claims[claim].append(f"({row.rank.label})")
        return ", and ".join(f"{claim} {some_of(x, _NAMED)}" for claim, x in claims.items())


def best_of_each_method(ranks: list[Rank], method: str, values: list[object]) -> list[Rank]:
    """Returns each method's best setting, in the order of `values`. `ranks` has the best first."""
    best = {rank.settings[method]: rank for rank in reversed(ranks)}
    return [best[value] for value in values if value in best]


def _share_examples(rank: Rank, other: Rank) -> bool:
    return all(rank.settings.get(name) == other.settings.get(name) for name in _CHOOSING_EXAMPLES)


def _paired_replicates(
    pairs: list[tuple[list[Outcome], list[Outcome]]], split: str, unit: str
) -> list[np.ndarray]:
    """Returns the `replicates` of `uncertainty.interval`, or none if any run lacks its own."""
    differences = []
    for our_runs, their_runs in pairs:
        ours = [x.replicates.get(split, ()) for x in our_runs]
        theirs = [x.replicates.get(split, ()) for x in their_runs]
        block_counts = {len(x) for x in ours + theirs}
        if len(block_counts) > 1 or 0 in block_counts:
            return []
        differences.append(np.mean(ours, 0) - np.mean(theirs, 0))
    if unit == "fold":
        return [x[None] for x in differences]
    return [np.array(differences)] if differences else []
