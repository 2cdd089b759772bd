"""Turns a frozen dataclass of settings into absl flags, and a function of it into a command."""

import dataclasses
import io
import sys
import typing
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from absl import app, flags, logging

from caps_jax.support import console, memory, signals
from caps_jax.support.errors import explained
from caps_jax.support.settings import kind_of

Settings = TypeVar("Settings")

_DEFINE: dict[type, Callable[..., object]] = {
    bool: flags.DEFINE_bool,
    int: flags.DEFINE_integer,
    float: flags.DEFINE_float,
    str: flags.DEFINE_string,
    tuple: flags.DEFINE_multi_string,
}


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
