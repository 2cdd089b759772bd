"""Turns a frozen dataclass of settings into absl flags, and a function of it into a command."""

import contextlib
import dataclasses
import io
import re
import sys
import typing
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from absl import app, flags, logging

from caps_jax.extensions.names import ROLES
from caps_jax.support import console, memory, signals
from caps_jax.support.errors import RunError, explained
from caps_jax.training.options import offered
from experiments import usage

Settings = TypeVar("Settings")

_HELP = {"--help", "-help", "-h", "-?", "--helpshort"}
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
    classes: Sequence[Any],
    main: Callable[[dict[str, Any]], object],
    only: Sequence[str] = (),
    options: bool = False,
) -> None:
    """Calls `main` with only the settings that were given, so that it can choose the others.

    If `only` names any settings, the others get no flag. With `options`, the keyword options of
    models, stems and routings are flags too.
    """
    memory.keep_freed_blocks()
    fields = [field for cls in classes for field in dataclasses.fields(cls)]
    positional = [field.name for field in fields if field.metadata.get("positional")]
    named = [flag for cls in classes for flag in usage.flags_of(cls)]
    with _explaining():
        arguments = flags.FLAGS.read_flags_from_files(sys.argv[1:])
        named += (
            _option_flags(arguments, {*flags.FLAGS, *(x.name for x in named)}) if options else []
        )
    named = [flag for flag in named if not only or flag.name in only]
    if _HELP.intersection(arguments):
        console.say(usage.text(sys.modules["__main__"].__doc__ or "", named))
        sys.exit()
    for flag in named:
        _DEFINE[flag.kind](flag.name, None, flag.doc, module_name=sys.argv[0])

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
        with _explaining(), signals.raising_stops():
            main(given | dict.fromkeys(positional, tuple(argv[1:])))

    app.run(start, flags_parser=_parse)


def _option_flags(arguments: list[str], taken: set[str]) -> list[usage.Flag]:
    """Imports the user's parts that the command line names, also in a --grid."""
    found = re.findall(rf"(?<!\w)({'|'.join(ROLES)})\s*[=\n]([^\n]*)", "\n".join(arguments))
    parts = [(role, name) for role, text in found for name in re.findall(r"[^\s,\"]+", text)]
    offers = offered(part for part in parts if re.fullmatch(r"[\w.]+:[\w.]+", part[1]))
    if clashes := sorted(taken & offers.keys()):
        raise RunError(f"the option {clashes[0]} is a flag of this command's: rename it")
    topic = "Options of a model, stem or routing"
    return [
        usage.Flag(name, bool if isinstance(default, bool) else str, default, doc, topic)
        for name, (default, doc) in offers.items()
    ]


def _parse(argv: list[str]) -> list[str]:
    with _explaining():
        return flags.FLAGS(argv)


@contextlib.contextmanager
def _explaining() -> Iterator[None]:
    """Ends the command with one line, for any failure that is no bug."""
    try:
        yield
    except flags.Error as error:
        _exit(f"{error} (--help lists the flags)")
    except BaseException as error:
        if known := explained(error):
            _exit(str(known), known.exit_code)
        raise


def _exit(message: str, code: int = 1) -> typing.NoReturn:
    console.complain(message)
    sys.exit(code)
