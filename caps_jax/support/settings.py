"""Declares settings as fields of frozen dataclasses, and finds the options of a user's code.

Flags and --help are made from both. A class's `topic` is the heading under which --help lists the
settings that the class declares.
"""

import ast
import contextlib
import dataclasses
import difflib
import inspect
import math
import re
import typing
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

from caps_jax.support.errors import RunError

Settings = dict[str, Any]  # Values by the names of their settings.
Options = dict[str, Any]  # The keyword arguments of a run's part, such as its routing.

T = TypeVar("T")

_WHERE_SETTINGS_ARE = (
    "--help lists the settings. For an option of your own code, name that code too"
)


@dataclasses.dataclass(frozen=True)
class Constraint:
    """A condition on a setting's value. Its wording completes "must be"."""

    wording: str
    holds: Callable[[Any], bool]


def is_address(text: str) -> bool:
    """Returns whether the text starts with a scheme, as gs://bucket does."""
    return bool(re.match(r"[A-Za-z][A-Za-z0-9+.-]*://", text))


def one_of(*choices: str) -> Constraint:
    return Constraint(f"one of {', '.join(choices)}", lambda x: x in choices)


def between(low: int, high: int) -> Constraint:
    return Constraint(f"from {low:,} to {high:,}", lambda x: low <= x <= high)


def ending_in(suffix: str) -> Constraint:
    wording = f"a file name that ends in {suffix}"
    return Constraint(wording, lambda x: Path(x).suffix.lower() == suffix)


POSITIVE = Constraint("above 0", lambda x: 0 < x < math.inf)
NOT_NEGATIVE = Constraint("0 or more", lambda x: 0 <= x < math.inf)
FRACTION = between(0, 1)
BELOW_ONE = Constraint("at least 0 and below 1", lambda x: 0 <= x < 1)
PATH = Constraint("a local path", lambda x: bool(x) and not is_address(x))
PATH_OR_BUCKET = Constraint(
    "a path, gs://BUCKET/FOLDER or s3://BUCKET/FOLDER",
    lambda x: PATH.holds(x) or bool(re.fullmatch(r"(gs|s3):/(/(?!\.\.?(/|$))[^/]+)+/*", x)),
)
ITERATIONS = Constraint("above 0 and at most 1,000", lambda x: 0 < x <= 1000)


def setting(default: Any, doc: str, rule: Constraint | None = None, **traits: bool) -> Any:
    """Returns the dataclass field for a setting.

    Args:
        default: The value if no flag and no recipe gives one.
        doc: The text in --help.
        rule: What any value other than None must satisfy.
        **traits: A `required` setting must be given. A `repeated` one may be given several times.
            A `positional` one takes the arguments that are not flags. --help lists a `common` one
            first, and says that the default of one that `varies` follows the data or the model.
            A `numeric` one is text for which `fit` also takes a whole number.
    """
    return dataclasses.field(default=default, metadata={"doc": doc, "rule": rule, **traits})


@dataclasses.dataclass(frozen=True)
class Checked:
    """A dataclass of settings that raises RunError for the first one that breaks its rule."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value, rule = getattr(self, field.name), field.metadata.get("rule")
            if value is None and field.metadata.get("required"):
                raise RunError(f"give --{field.name}. {field.metadata['doc']}")
            if rule and value is not None and not rule.holds(value):
                raise RunError(f"--{field.name} must be {rule.wording}, got {value!r}")


def names_of(*classes: Any) -> tuple[str, ...]:
    """Returns the names of the settings that these dataclasses declare."""
    return tuple(field.name for cls in classes for field in dataclasses.fields(cls))


def values_of(settings: Any, names: Iterable[str]) -> Settings:
    return {name: getattr(settings, name) for name in names}


def type_of(cls: Any, name: str) -> type:
    """Returns a setting's type. That of `int | None` is int."""
    hint = typing.get_type_hints(cls)[name]
    return (*typing.get_args(hint), hint)[0]


def take(cls: type[T], flags: Settings) -> tuple[T, Settings]:
    """Returns a `cls` made from the flags that it declares, and the remaining flags."""
    names = names_of(cls)
    others = {name: value for name, value in flags.items() if name not in names}
    return cls(**{name: flags[name] for name in names if name in flags}), others


def as_arguments(flags: Settings) -> list[str]:
    """Returns the command-line arguments that give these values."""
    arguments = []
    for name, value in flags.items():
        if isinstance(value, bool):
            arguments.append(f"--{name}" if value else f"--no{name}")
        else:
            arguments += [f"--{name}={x}" for x in (value if name == "exclude" else [value])]
    return arguments


def unknown_setting(name: str, known: Iterable[str], what: str = "setting") -> RunError:
    """Returns the error for a misspelt name."""
    matches = difflib.get_close_matches(name, list(known), 1)
    hint = f"did you mean {matches[0]}?" if matches else _WHERE_SETTINGS_ARE
    return RunError(f"{name!r} is no {what}: {hint}")


def is_plain(value: object) -> bool:
    """Returns whether a flag can spell the value, and JSON can hold it."""
    if isinstance(value, tuple | list):
        return all(map(is_plain, value))
    return value is None or isinstance(value, bool | int | float | str)


def keywords_of(function: Callable[..., Any]) -> Options:
    """Returns every argument with its default. A class's `**options` stand for its base class's."""
    defaults: Options = {}
    bases: Any = getattr(function, "__mro__", ())
    for method in [base.__init__ for base in bases if "__init__" in vars(base)] or [function]:
        arguments = [*inspect.signature(method).parameters.values()][1 if bases else 0 :]
        named = (x for x in arguments if x.kind not in (x.VAR_KEYWORD, x.VAR_POSITIONAL))
        defaults = {x.name: x.default for x in named} | defaults
        if not arguments or arguments[-1].kind != inspect.Parameter.VAR_KEYWORD:
            break
    return defaults


def options_of(function: Callable[..., Any], *supplied: str) -> Options:
    """Returns the arguments that have a plain default, without those that the caller supplies."""
    keywords = keywords_of(function).items()
    return {name: frozen(x) for name, x in keywords if is_plain(x) and name not in supplied}


def frozen(value: Any) -> Any:
    """Returns the value with tuples in place of lists, so that it can be hashed.

    Every NaN becomes the same object, which a tuple or a dict then finds equal to itself.
    """
    if isinstance(value, float) and math.isnan(value):
        return math.nan
    return tuple(map(frozen, value)) if isinstance(value, tuple | list) else value


def parse_option(name: str, value: Any, default: Any) -> Any:
    """Converts a value, or a flag's text, to the type of the option's default."""
    given = value
    if isinstance(value, str) and not isinstance(default, str):
        with contextlib.suppress(ValueError, SyntaxError):
            value = ast.literal_eval({"true": "True", "false": "False"}.get(value, value))
    if isinstance(default, tuple) and not isinstance(value, tuple | list | str):
        value = (value,)
    value = frozen(value)
    if not is_plain(value) or (default is not None and _broad_type(value) != _broad_type(default)):
        raise RunError(f"--{name} must be like its default {default!r}, got {given!r}")
    return float(value) if isinstance(default, float) else value


def _broad_type(value: Any) -> type:
    """Returns the value's type, with ints as floats: an option that defaults to 1 may take 0.5."""
    return next((kind for kind in (bool, str, tuple, type(None)) if isinstance(value, kind)), float)
