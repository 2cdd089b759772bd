"""Settings as the fields of frozen dataclasses. Flags, sweeps and help pages follow from them."""

import dataclasses
import difflib
import math
import re
import typing
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

from caps_jax.support.errors import RunError

Settings = TypeVar("Settings")


@dataclasses.dataclass(frozen=True)
class Constraint:
    """A condition on a setting, worded to follow "must be"."""

    wording: str
    holds: Callable[[Any], bool]


def is_address(text: str) -> bool:
    """Whether it has a scheme, as gs://bucket has."""
    return bool(re.match(r"[A-Za-z][A-Za-z0-9+.-]*://", text))


def one_of(*choices: str) -> Constraint:
    return Constraint(f"one of {', '.join(choices)}", lambda x: x in choices)


def ending_in(suffix: str) -> Constraint:
    return Constraint(
        f"a file name that ends in {suffix}", lambda x: Path(x).suffix.lower() == suffix
    )


POSITIVE = Constraint("above 0", lambda x: 0 < x < math.inf)
NOT_NEGATIVE = Constraint("0 or more", lambda x: 0 <= x < math.inf)
FRACTION = Constraint("from 0 to 1", lambda x: 0 <= x <= 1)
PATH = Constraint("a local path", lambda x: bool(x) and not is_address(x))
PLACE = Constraint(
    "a path, gs://BUCKET/FOLDER or s3://BUCKET/FOLDER",
    lambda x: PATH.holds(x) or bool(re.fullmatch(r"(gs|s3):/(/(?!\.\.?(/|$))[^/]+)+/*", x)),
)
ITERATIONS = Constraint("above 0 and at most 1,000", lambda x: 0 < x <= 1000)


def setting(default: Any, doc: str, rule: Constraint | None = None, **more: Any) -> Any:
    """A field of a settings dataclass. `more` goes into its metadata.

    A `required` one must be given, and a `repeated` one may be given often. A `positional` one
    takes the arguments that are no flags. --help lists a `common` one first, and shows no default
    that `varies`.
    """
    return dataclasses.field(default=default, metadata={"doc": doc, "rule": rule, **more})


def check(settings: Any) -> None:
    """Raises RunError for the first setting that breaks its rule."""
    for field in dataclasses.fields(settings):
        value, rule = getattr(settings, field.name), field.metadata.get("rule")
        if value is None and field.metadata.get("required"):
            raise RunError(f"give --{field.name}. {field.metadata['doc']}")
        if rule and value is not None and not rule.holds(value):
            raise RunError(f"--{field.name} must be {rule.wording}, got {value!r}")


def kind_of(cls: Any, name: str) -> type:
    """A setting's type: int, for int | None."""
    hint = typing.get_type_hints(cls)[name]
    return (*typing.get_args(hint), hint)[0]


def take(cls: type[Settings], given: dict[str, Any]) -> tuple[Settings, dict[str, Any]]:
    """The given flags that belong to `cls`, as one of it, and the others."""
    names = {field.name for field in dataclasses.fields(typing.cast(Any, cls))}
    others = {name: value for name, value in given.items() if name not in names}
    return cls(**{name: given[name] for name in names & given.keys()}), others


def unknown(name: str, known: Iterable[str], what: str = "setting") -> RunError:
    near = difflib.get_close_matches(name, list(known), 1)
    hint = f"did you mean {near[0]}?" if near else "--help lists the settings"
    return RunError(f"{name!r} is no {what}: {hint}")
