"""From --grid and --range to each trial's settings."""

import csv
import dataclasses
import itertools
import math
import random
from typing import Any

from absl import flags

from caps_jax.extensions.names import ROLES
from caps_jax.extensions.options import like_default
from caps_jax.support.errors import RunError
from caps_jax.support.settings import NOT_NEGATIVE, POSITIVE, check, kind_of, setting, unknown
from caps_jax.training.config import FIELDS, Config
from caps_jax.training.options import Offer, offered

MAX_TRIALS = 10_000

Offers = dict[str, Offer]

# The settings that a result depends on.
_SWEEPABLE = (
    *("dataset", "image_size", "validation_size", "label", "pixel_range", "model", "match"),
    *(name for name, field in FIELDS.items() if "part" in field.metadata),
)
_PARSERS: dict[type, Any] = {
    bool: flags.BooleanParser(),
    int: flags.IntegerParser(),
    float: flags.FloatParser(),
    str: flags.ArgumentParser(),
}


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
    draws: int = setting(8, "How many values each --range is drawn for.", POSITIVE)
    draw_seed: int = setting(0, "Seeds the values of --range.", NOT_NEGATIVE)

    def __post_init__(self) -> None:
        check(self)

    def trials(self, fixed: dict[str, Any]) -> list[dict[str, Any]]:
        """Every point of the grid, with every draw. More draws or values only add trials."""
        grids, ranges = ([_named(text) for text in texts] for texts in (self.grid, self.range))
        names = [name for name, _ in grids + ranges]
        if not names:
            raise RunError("give a --grid=NAME=A,B or a --range=NAME=LOW:HIGH")
        parts = ((name, x) for name, text in grids if name in ROLES for x in _cells(name, text))
        options = offered([*fixed.items(), *parts])
        for name in names:
            if name not in (known := [*_SWEEPABLE, *options]):
                raise unknown(name, known, "setting that a result depends on")
            if names.count(name) > 1 or name in fixed:
                raise RunError(f"{name} is set twice: keep one flag, grid or range for it")
        values = [[_parse(name, x, options) for x in _cells(name, text)] for name, text in grids]
        draws = self.draws if ranges else 1
        if (count := math.prod(map(len, values)) * draws) > MAX_TRIALS:
            raise RunError(f"that makes {count:,} trials, and {MAX_TRIALS:,} are the limit")
        ends = {name: _ends(name, text, options) for name, text in ranges}
        for name, (low, high, _) in ends.items():
            for end in (low, high):
                Config.of(fixed | {name: end})
        drawn = [[self._draw(name, *x, n) for name, x in ends.items()] for n in range(draws)]
        rows = ((*point, *draw) for draw in drawn for point in itertools.product(*values))
        return [dict(zip(names, row, strict=True)) for row in dict.fromkeys(rows)]

    def _draw(self, name: str, low: Any, high: Any, log: bool, n: int) -> float:
        """Floats have four digits, so that the table's value gives the very same run."""
        whole = isinstance(low, int)
        share, top = random.Random(f"{self.draw_seed} {name} {n}").random(), high + whole
        value = low * (top / low) ** share if log else low + share * (top - low)
        return min(max(math.floor(value) if whole else float(f"{value:.4g}"), low), high)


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


def _ends(name: str, text: str, options: Offers) -> tuple[Any, Any, bool]:
    parts, log = text.removesuffix(":log").split(":"), text.endswith(":log")
    ends: list[Any] = [_parse(name, end, options) for end in parts] if len(parts) == 2 else [None]
    if not {*map(type, ends)} <= {int, float}:
        raise RunError(f"a range is LOW:HIGH or LOW:HIGH:log of a number, got {name}={text}")
    low, high = ends if type(ends[0]) is type(ends[1]) else map(float, ends)
    if not low < high or (log and low <= 0):
        raise RunError(f"the range of {name} must rise, and with :log be above 0, got {text}")
    return low, high, log
