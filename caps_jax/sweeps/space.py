"""From --grid and --range to each trial's settings."""

import csv
import dataclasses
import itertools
import math
import random
from typing import Any, NamedTuple

from absl import flags

from caps_jax.data.source import Reading
from caps_jax.extensions.names import ROLES
from caps_jax.support.errors import RunError
from caps_jax.support.options import like_default
from caps_jax.support.settings import (
    NOT_NEGATIVE,
    POSITIVE,
    check,
    kind_of,
    one_of,
    setting,
    unknown,
)
from caps_jax.training.config import FIELDS, Config
from caps_jax.training.identity import Settings
from caps_jax.training.options import Offer, offered

MAX_TRIALS = 10_000

REPEATS = ("seed", "fold")  # Trials that differ only in these have the same setting.

Offers = dict[str, Offer]

# The settings that a result depends on.
_SWEEPABLE = (
    *("dataset", "image_size", "validation_size", "model", "match"),
    *(name for name in Reading.settings() if name != "exclude"),
    *(name for name, field in FIELDS.items() if "part" in field.metadata),
)
_PARSERS: dict[type, Any] = {
    bool: flags.BooleanParser(),
    int: flags.IntegerParser(),
    float: flags.FloatParser(),
    str: flags.ArgumentParser(),
}


def without_repeats(settings: Settings) -> Settings:
    return {name: x for name, x in settings.items() if name not in REPEATS}


def sweepable(given: Settings) -> Settings:
    """Those of the flags that a result depends on."""
    return {name: x for name, x in given.items() if name in _SWEEPABLE or name not in FIELDS}


class Range(NamedTuple):
    low: Any
    high: Any
    log: bool

    def at(self, share: float) -> float:
        """The value that lies this far from one end to the other."""
        low, top = self.low, self.high + isinstance(self.low, int)
        return self.rounded(low * (top / low) ** share if self.log else low + share * (top - low))

    def rounded(self, value: float) -> float:
        """Floats have four digits, so that the table's value gives the very same run."""
        value = math.floor(value) if isinstance(self.low, int) else float(f"{value:.4g}")
        return min(max(value, self.low), self.high)


class Axes(NamedTuple):
    grids: dict[str, list[Any]]
    ranges: dict[str, Range]

    @property
    def by_name(self) -> dict[str, Any]:
        return self.grids | self.ranges

    @property
    def repeats(self) -> list[Settings]:
        """The seeds and folds with which each setting is run."""
        grids = {name: values for name, values in self.grids.items() if name in REPEATS}
        return [dict(zip(grids, x, strict=True)) for x in itertools.product(*grids.values())]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Space:
    """Trials"""

    grid: tuple[str, ...] = setting(
        (), "NAME=A,B,...: a trial for each of these values.", repeated=True, common=True
    )
    range: tuple[str, ...] = setting(
        (),
        "NAME=LOW:HIGH or NAME=LOW:HIGH:log: random values between them.",
        repeated=True,
        common=True,
    )
    draws: int = setting(8, "How often the ranges are drawn from, or TPE proposes.", POSITIVE)
    draw_seed: int = setting(0, "Seeds the values of --range.", NOT_NEGATIVE)
    search: str = setting(
        "random",
        "With tpe, Optuna proposes values from the ranges and grids, by the scores so far.",
        one_of("random", "tpe"),
        common=True,
    )
    prune: bool = setting(False, "Lets Optuna stop the trials that are behind.", common=True)

    def __post_init__(self) -> None:
        check(self)

    def axes(self, fixed: Settings) -> Axes:
        grids, ranges = ([_named(text) for text in texts] for texts in (self.grid, self.range))
        names = [name for name, _ in grids + ranges]
        if (folds := Config.of(fixed).folds) and "fold" not in (*names, *fixed):
            grids.append(("fold", ",".join(map(str, range(folds)))))
            names.append("fold")
        if not names:
            raise RunError("give a --grid=NAME=A,B, a --range=NAME=LOW:HIGH or --folds")
        parts = ((name, x) for name, text in grids if name in ROLES for x in _cells(name, text))
        options = offered([*fixed.items(), *parts])
        for name in names:
            if name not in (known := [*_SWEEPABLE, *options]):
                raise unknown(name, known, "setting that a result depends on")
            if names.count(name) > 1 or name in fixed:
                raise RunError(f"{name} is set twice: keep one flag, grid or range for it")
        axes = Axes(
            {
                name: [*dict.fromkeys(_parse(name, x, options) for x in _cells(name, text))]
                for name, text in grids
            },
            {name: _ends(name, text, options) for name, text in ranges},
        )
        for name, (low, high, _) in axes.ranges.items():
            for end in (low, high):
                Config.of(fixed | {name: end})
        return axes

    def trials(self, fixed: Settings) -> list[Settings]:
        """Every point of the grid, with every draw. More draws or values only add trials.

        Under TPE they are not run, but checked: they have each value of a grid, and each end.
        """
        grids, ranges = axes = self.axes(fixed)
        if self.search == "tpe":
            if ranges.keys() & {*REPEATS} or not without_repeats(axes.by_name):
                raise RunError(
                    "TPE does not search for a seed: give seeds as a --grid, beside more"
                )
            _check_count(self.draws * len(axes.repeats))
            each = grids | {name: [x.low, x.high] for name, x in ranges.items()}
            middle = {k: x[0] for k, x in grids.items()} | {k: x.at(0.5) for k, x in ranges.items()}
            return [middle | {name: x} for name, values in each.items() for x in values]
        draws = self.draws if ranges else 1
        _check_count(math.prod(map(len, grids.values())) * draws)
        drawn = [[x.at(self._share(name, n)) for name, x in ranges.items()] for n in range(draws)]
        rows = ((*point, *draw) for draw in drawn for point in itertools.product(*grids.values()))
        return [dict(zip(axes.by_name, row, strict=True)) for row in dict.fromkeys(rows)]

    def _share(self, name: str, draw: int) -> float:
        return random.Random(f"{self.draw_seed} {name} {draw}").random()


def _check_count(count: int) -> None:
    if count > MAX_TRIALS:
        raise RunError(f"that makes {count:,} trials, and {MAX_TRIALS:,} are the limit")


def _named(text: str) -> tuple[str, str]:
    name, _, values = (part.strip() for part in text.partition("="))
    return name, values


def _cells(name: str, text: str) -> list[str]:
    """A value with a comma of its own stands in double quotes."""
    cells = [cell.strip() for row in csv.reader([text], skipinitialspace=True) for cell in row]
    if not cells or not all(cells):
        raise RunError(f"the grid of {name} lacks a value: write --grid={name}=A,B")
    return cells


def _parse(name: str, text: str, options: Offers) -> Any:
    if name in options:
        return like_default(name, text, options[name].default)
    kind = kind_of(Config, name)
    try:
        return _PARSERS[kind].parse(text)
    except ValueError:
        raise RunError(f"{name} takes values of type {kind.__name__}, got {text!r}") from None


def _ends(name: str, text: str, options: Offers) -> Range:
    parts, log = text.removesuffix(":log").split(":"), text.endswith(":log")
    ends: list[Any] = [_parse(name, end, options) for end in parts] if len(parts) == 2 else [None]
    if not {*map(type, ends)} <= {int, float}:
        raise RunError(f"a range is LOW:HIGH or LOW:HIGH:log of a number, got {name}={text}")
    low, high = ends if type(ends[0]) is type(ends[1]) else map(float, ends)
    if not low < high or (log and low <= 0):
        raise RunError(f"the range of {name} must rise, and with :log be above 0, got {text}")
    return Range(low, high, log)
