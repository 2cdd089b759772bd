"""Turns a frozen dataclass of settings into absl flags, and a function of it into a command."""

import dataclasses
import io
import math
import sys
import typing
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from absl import app, flags, logging

from experiments import console, memory, signals
from experiments.errors import RunError, explained

Settings = TypeVar("Settings")

_DEFINE: dict[type, Callable[..., object]] = {
    bool: flags.DEFINE_bool,
    int: flags.DEFINE_integer,
    float: flags.DEFINE_float,
    str: flags.DEFINE_string,
    tuple: flags.DEFINE_multi_string,
}


@dataclasses.dataclass(frozen=True)
class Rule:
    """A condition on a setting, worded to follow "must be"."""

    wording: str
    holds: Callable[[Any], bool]


def one_of(*choices: str) -> Rule:
    return Rule(f"one of {', '.join(choices)}", lambda x: x in choices)


def ending_in(suffix: str) -> Rule:
    return Rule(f"a file name that ends in {suffix}", lambda x: Path(x).suffix.lower() == suffix)


POSITIVE = Rule("above 0", lambda x: 0 < x < math.inf)
NOT_NEGATIVE = Rule("0 or more", lambda x: 0 <= x < math.inf)
FRACTION = Rule("from 0 to 1", lambda x: 0 <= x <= 1)
PATH = Rule("a path", bool)
ITERATIONS = Rule("above 0 and at most 1,000", lambda x: 0 < x <= 1000)


def setting(default: Any, doc: str, rule: Rule | None = None, **more: Any) -> Any:
    """A field of a settings dataclass. `more` goes into its metadata.

    A `required` one must be given, and a `repeated` one may be given often. A `positional` one
    takes the arguments that are no flags.
    """
    return dataclasses.field(default=default, metadata={"doc": doc, "rule": rule, **more})


def check(settings: Any) -> None:
    """Raises RunError for the first setting that breaks its rule."""
    for field in dataclasses.fields(settings):
        value, rule = getattr(settings, field.name), field.metadata["rule"]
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


def run(cls: type[Settings], main: Callable[[Settings], object]) -> None:
    """Parses the command line into `cls`, calls `main`, and exits."""
    run_on_flags([cls], lambda given: main(cls(**given)))


def run_on_flags(
    classes: Sequence[Any], main: Callable[[dict[str, Any]], object], only: Sequence[str] = ()
) -> None:
    """As `run`, but `main` gets only the settings that were given, and chooses the others.

    If `only` names any settings, the others get no flag.
    """
    memory.keep_freed_blocks()
    owners = {field: cls for cls in classes for field in dataclasses.fields(cls)}
    fields = [field for field in owners if not only or field.name in only]
    positional = [field.name for field in fields if field.metadata.get("positional")]
    named = [field for field in fields if field.name not in positional]
    for field in named:
        kind = tuple if field.metadata.get("repeated") else kind_of(owners[field], field.name)
        rule = field.metadata["rule"]
        doc = field.metadata["doc"] + (f" Must be {rule.wording}." if rule else "")
        _DEFINE[kind](field.name, field.default, doc, module_name=sys.argv[0])

    def start(argv: list[str]) -> None:
        if argv[1:] and not positional:
            _exit(f"unexpected argument {argv[1]!r}: flags are written --name=value")
        if not flags.FLAGS["verbosity"].present:
            logging.set_verbosity(logging.WARNING)  # Orbax has dozens of INFO lines for each save.
            # It also logs a traceback in each of its threads, for an error that it then raises.
            logging.get_absl_handler().addFilter(lambda x: "orbax" not in Path(x.pathname).parts)
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        values = {x.name: flags.FLAGS[x.name].value for x in named if flags.FLAGS[x.name].present}
        given = {name: tuple(x) if isinstance(x, list) else x for name, x in values.items()}
        try:
            with signals.raising_stops():
                main(given | dict.fromkeys(positional, tuple(argv[1:])))
        except BaseException as error:
            if known := explained(error):
                _exit(str(known), known.exit_code)
            raise

    app.run(start, flags_parser=_parse)


def _parse(argv: list[str]) -> list[str]:
    try:
        return flags.FLAGS(argv)
    except flags.Error as error:
        _exit(f"{error} (--help lists the flags)")


def _exit(message: str, code: int = 1) -> typing.NoReturn:
    console.complain(message)
    sys.exit(code)
