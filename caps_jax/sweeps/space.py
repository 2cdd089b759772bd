"""Declares a sweep's flags, and turns --grid and --range into each trial's settings."""

import csv
import dataclasses
import io
import itertools
import math
import random
from typing import Any, NamedTuple

import jax
from absl import flags

from caps_jax.config.parts import option_flags
from caps_jax.config.recipes import Option
from caps_jax.config.settings import (
    DATA,
    FIELDS,
    NETWORK,
    SELECTION,
    TRAINING,
    Config,
    ModelSettings,
)
from caps_jax.config.user_code import ROLES
from caps_jax.support.errors import RunError
from caps_jax.support.settings import (
    NOT_NEGATIVE,
    POSITIVE,
    Checked,
    Constraint,
    Settings,
    between,
    names_of,
    one_of,
    parse_option,
    setting,
    type_of,
    unknown_setting,
)
from caps_jax.training import hosts

MAX_TRIALS = 10_000

REPEATS = ("seed", "fold")  # Trials that differ only in these have the same setting.

# The settings that a result depends on.
_SWEEPABLE = [
    name
    for name in (*DATA, *names_of(ModelSettings), *NETWORK, *TRAINING)
    if name not in ("exclude", *SELECTION)
]
_PARSERS: dict[type, Any] = {
    bool: flags.BooleanParser(),
    int: flags.IntegerParser(),
    float: flags.FloatParser(),
    str: flags.ArgumentParser(),
}


def without_repeats(settings: Settings) -> Settings:
    return {name: x for name, x in settings.items() if name not in REPEATS}


def label_of(settings: Settings) -> str:
    """Names a trial or a setting by its values, such as "routing_iters=3 seed=0"."""
    return " ".join(f"{name}={shown(x)}" for name, x in settings.items())


def shown(value: object) -> str:
    """Returns a setting's value as text. Code in a script or a notebook needs no module's name."""
    return str(value).removeprefix("__main__:").replace(".<given>", "")


def sweepable(given: Settings) -> Settings:
    """Returns the flags that a result depends on."""
    return {name: x for name, x in given.items() if name in _SWEEPABLE or name not in FIELDS}


class Range(NamedTuple):
    low: Any
    high: Any
    log: bool

    def at(self, fraction: float) -> float:
        """Returns the value that lies this fraction of the way from `low` to `high`."""
        low = self.low
        top = self.high + 1 if isinstance(low, int) else self.high  # An integer is rounded down.
        value = low * (top / low) ** fraction if self.log else low + fraction * (top - low)
        return self.rounded(value)

    def rounded(self, value: float) -> float:
        """Rounds floats to four digits, so that the value in the table reproduces the run."""
        value = math.floor(value) if isinstance(self.low, int) else float(f"{value:.4g}")
        return min(max(value, self.low), self.high)


class Axes(NamedTuple):
    """The settings that a sweep varies, with their values or their bounds."""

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
class Space(Checked):
    """The settings that say which trials a sweep has."""

    topic = "Trials"

    grid: tuple[str, ...] = setting(
        (),
        "NAME=A,B,... gives a trial for each of these values of a setting.",
        repeated=True,
        common=True,
    )
    range: tuple[str, ...] = setting(
        (),
        "NAME=LOW:HIGH or NAME=LOW:HIGH:log gives trials with random values between the two.",
        repeated=True,
        common=True,
    )
    draws: int = setting(
        8, "The number of random draws, or of settings that TPE proposes.", POSITIVE
    )
    draw_seed: int = setting(0, "The seed of the random draws.", NOT_NEGATIVE)
    search: str = setting(
        "random",
        "How values are chosen. With tpe, Optuna proposes them from the ranges and the grids, "
        "guided by the scores so far.",
        one_of("random", "tpe"),
        common=True,
    )
    prune: bool = setting(
        False, "Stops trials early if their validation score is behind the others'.", common=True
    )
    compare: str | None = setting(
        None,
        "A grid's flag whose values are methods, such as routing. Each is tuned over the other "
        "flags, and compared at its best with the first, which is the baseline.",
        common=True,
    )
    confirm: int | None = setting(
        None,
        "Afterwards, trains the best setting and the runner-up, or each method's best, with this "
        "many new seeds, and compares them on the test split.",
        between(2, 100),
        common=True,
    )

    def axes(self, fixed: Settings) -> Axes:
        """Parses and checks the grids and the ranges. `fixed` holds the other flags."""
        grids = [_split_name(text) for text in self.grid]
        ranges = [_split_name(text) for text in self.range]
        names = [name for name, _ in grids + ranges]
        folds = Config.of(fixed).folds
        if folds and "fold" not in names and "fold" not in fixed:
            grids.append(("fold", ",".join(map(str, range(folds)))))
            names.append("fold")
        if not names:
            raise RunError("give a --grid=NAME=A,B, a --range=NAME=LOW:HIGH or --folds")
        parts = list(fixed.items())  # A user's code may be named by a flag or in a grid.
        for name, text in grids:
            if name in ROLES:
                parts += [(name, value) for value in _split_values(name, text)]
        options = option_flags(parts)
        known = [*_SWEEPABLE, *options]
        for name in names:
            if name not in known:
                raise unknown_setting(name, known, "setting that a result depends on")
            if names.count(name) > 1 or name in fixed:
                raise RunError(f"{name} is set twice: keep one flag, grid or range for it")
        values = {name: _parse_grid(name, text, options) for name, text in grids}
        axes = Axes(values, {name: _parse_range(name, text, options) for name, text in ranges})
        if self.compare and len(without_repeats(axes.grids).get(self.compare, ())) < 2:
            raise RunError(
                f"--compare={self.compare} needs a grid of two or more methods, with the baseline "
                "first, as in --compare=routing --grid=routing=dynamic,uniform"
            )
        for name, bounds in axes.ranges.items():
            for end in (bounds.low, bounds.high):
                Config.of(fixed | {name: end})  # This checks the value.
        return axes

    def methods(self, axes: Axes) -> list[Settings]:
        """Returns the flag of each method, the baseline's first. Without --compare there is one."""
        return [{self.compare: x} for x in axes.grids[self.compare]] if self.compare else [{}]

    def trials(self, fixed: Settings) -> list[Settings]:
        """Returns every point of the grid with every draw. More draws or values only add trials."""
        axes = self.axes(fixed)
        if self.search == "tpe":
            return self._points_to_check(axes)
        grids, ranges = axes
        draws = self.draws if ranges else 1
        _check_count(math.prod(map(len, grids.values())) * draws)
        drawn = [[x.at(self._uniform(name, n)) for name, x in ranges.items()] for n in range(draws)]
        rows = ((*point, *draw) for draw in drawn for point in itertools.product(*grids.values()))
        return [dict(zip(axes.by_name, row, strict=True)) for row in dict.fromkeys(rows)]

    def _points_to_check(self, axes: Axes) -> list[Settings]:
        """Returns points that cover each grid value and bound. TPE plans them, but runs others."""
        grids, ranges = axes
        methods = self.methods(axes)
        searched = axes.by_name.keys() - {*REPEATS, self.compare}
        if not searched or any(name in REPEATS for name in ranges):
            raise RunError(
                "TPE searches neither for a seed nor for a method: give those as a --grid, "
                "beside a further grid or range"
            )
        _check_count(self.draws * len(axes.repeats) * len(methods))
        extremes = grids | {name: [x.low, x.high] for name, x in ranges.items()}
        middle = {k: x[0] for k, x in grids.items()} | {k: x.at(0.5) for k, x in ranges.items()}
        points = [middle | {name: x} for name, values in extremes.items() for x in values]
        return [point | method for method in methods for point in points]

    def _uniform(self, name: str, draw: int) -> float:
        """Returns a number in 0..1 that does not depend on the other ranges or draws."""
        return random.Random(f"{self.draw_seed} {name} {draw}").random()


def _check_count(count: int) -> None:
    if count > MAX_TRIALS:
        raise RunError(f"that makes {count:,} trials, and {MAX_TRIALS:,} are the limit")


def _split_name(text: str) -> tuple[str, str]:
    name, _, values = (part.strip() for part in text.partition("="))
    return name, values


def grid_flag(name: str, values: list[Any]) -> str:
    """Returns the value of --grid that gives these values."""
    text = io.StringIO()
    csv.writer(text, lineterminator="").writerow(map(str, values))
    return f"{name}={text.getvalue()}"


def _split_values(name: str, text: str) -> list[str]:
    """Splits a grid's values at commas. A value that holds a comma is in double quotes."""
    cells = [cell.strip() for row in csv.reader([text], skipinitialspace=True) for cell in row]
    if not cells or not all(cells):
        raise RunError(f"the grid of {name} lacks a value: write --grid={name}=A,B")
    return cells


def _parse(name: str, text: str, options: dict[str, Option]) -> Any:
    if name in options:
        return parse_option(name, text, options[name].default)
    kind = type_of(Config, name)
    try:
        return _PARSERS[kind].parse(text)
    except ValueError:
        raise RunError(f"{name} takes values of type {kind.__name__}, got {text!r}") from None


def _parse_grid(name: str, text: str, options: dict[str, Option]) -> list[Any]:
    return list(dict.fromkeys(_parse(name, cell, options) for cell in _split_values(name, text)))


def _parse_range(name: str, text: str, options: dict[str, Option]) -> Range:
    log = text.endswith(":log")
    parts = text.removesuffix(":log").split(":")
    ends = [_parse(name, end, options) for end in parts] if len(parts) == 2 else []
    if not ends or any(type(end) not in (int, float) for end in ends):
        raise RunError(f"a range is LOW:HIGH or LOW:HIGH:log of a number, got {name}={text}")
    low, high = ends if type(ends[0]) is type(ends[1]) else map(float, ends)
    if not low < high or (log and low <= 0):
        raise RunError(f"the range of {name} must rise, and with :log be above 0, got {text}")
    return Range(low, high, log)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Machines(Checked):
    topic = "Trials"

    ray: str | None = setting(
        None,
        "Runs the trials on the Ray cluster at this address. With auto, that is the cluster which "
        "this machine belongs to.",
        Constraint("auto or HOST:PORT", lambda x: x == "auto" or hosts.ADDRESS.holds(x)),
    )

    def choose_platform(self) -> None:
        """With Ray, this process leaves the chips to the trials. JAX must not have started."""
        if self.ray:
            jax.config.update("jax_platforms", "cpu")
