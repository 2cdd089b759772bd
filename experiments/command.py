"""Turns dataclasses of settings into absl flags and --help, and runs a command's `main`.

A command imports the code that does its work inside `main`, so that --help and a mistyped flag do
not wait for Orbax, Optuna and Matplotlib.
"""

import atexit
import contextlib
import dataclasses
import gc
import inspect
import io
import re
import sys
import textwrap
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from absl import app, flags, logging

from caps_jax.config.parts import option_flags
from caps_jax.config.recipes import Option
from caps_jax.config.user_code import ROLES
from caps_jax.support import console, memory, signals
from caps_jax.support.errors import RunError, explained
from caps_jax.support.settings import PATH, type_of

_COMMON_TOPIC, _HELP_WIDTH = "Common", 100
Settings = TypeVar("Settings")

_OBJECTS_BETWEEN_COLLECTIONS = 50_000  # Importing and tracing make many, and few are garbage.
_HELP_FLAGS = {"--help", "-help", "-h", "-?", "--helpshort"}
_DEFINE: dict[type, Callable[..., object]] = {
    bool: flags.DEFINE_bool,
    int: flags.DEFINE_integer,
    float: flags.DEFINE_float,
    str: flags.DEFINE_string,
    tuple: flags.DEFINE_multi_string,
}


class Flag(NamedTuple):
    """A command-line flag. `kind` is tuple if it repeats."""

    name: str
    kind: type
    default: Any
    doc: str
    topic: str

    @property
    def spelling(self) -> str:
        return f"--[no]{self.name}" if self.kind is bool else f"--{self.name}"

    @property
    def help(self) -> str:
        repeats = " It may be given several times." if self.kind is tuple else ""
        default = "" if self.default in (None, ()) else f" Default: {self.default}."
        return self.doc + repeats + default


def flags_of(cls: Any) -> list[Flag]:
    """Returns a flag for each setting, under the `topic` of the class that declares it."""
    result = []
    for field in dataclasses.fields(cls):
        metadata = field.metadata
        if not metadata or metadata.get("positional"):
            continue
        owner = next(x for x in cls.__mro__ if field.name in inspect.get_annotations(x))
        topic = _COMMON_TOPIC if metadata.get("common") else getattr(owner, "topic", "Flags")
        kind = tuple if metadata.get("repeated") else type_of(cls, field.name)
        doc, default = metadata["doc"], field.default
        if metadata.get("varies") and default is None:
            doc += " The data or the model may set it by default."
        elif metadata.get("varies"):
            default = f"{default}, unless the data or the model has another"
        if metadata["rule"] not in (None, PATH):
            doc += f" Must be {metadata['rule'].wording}."
        result.append(Flag(field.name, kind, default, doc, topic))
    return result


def by_topic(all_flags: Sequence[Flag]) -> dict[str, list[Flag]]:
    """Groups the flags by their topics, with the common ones first."""
    topics = sorted(dict.fromkeys(x.topic for x in all_flags), key=lambda x: x != _COMMON_TOPIC)
    return {topic: [x for x in all_flags if x.topic == topic] for topic in topics}


def _help_text(description: str, all_flags: Sequence[Flag]) -> str:
    lines = [description.strip()]
    for topic, group in by_topic(all_flags).items():
        lines += ["", f"{topic}:"]
        for flag in group:
            indents = f"  {flag.spelling:24} ", " " * 27
            lines += textwrap.TextWrapper(_HELP_WIDTH, *indents, break_on_hyphens=False).wrap(
                flag.help
            )
    return "\n".join(lines)


def run(cls: type[Settings], main: Callable[[Settings], object]) -> None:
    """Parses the command line into `cls`, calls `main`, and exits."""
    run_on_flags([cls], lambda given: main(cls(**given)))


def run_on_flags(
    classes: Sequence[Any],
    main: Callable[[dict[str, Any]], object],
    only: Sequence[str] = (),
    options: bool = False,
    set_up_jax: Callable[[dict[str, Any]], object] = lambda _: None,
) -> None:
    """Calls `main` with only the settings that were given, so that it can choose the others.

    The first of the classes that declares a setting gives its flag.
    If `only` names any settings, the others get no flag. With `options`, the keyword options of
    a run's parts, such as its routing or its loss, are flags too. Finding those imports the user's
    code, which may start JAX, so `set_up_jax` is first called with the other settings.
    """
    memory.keep_freed_blocks()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)  # Python would otherwise search all objects again as it exits.
    fields = [field for cls in classes for field in dataclasses.fields(cls)]
    positional = [field.name for field in fields if field.metadata.get("positional")]
    by_name: dict[str, Flag] = {}
    for flag in (flag for cls in classes for flag in flags_of(cls)):
        by_name.setdefault(flag.name, flag)
    defined = [flag for flag in by_name.values() if not only or flag.name in only]
    with _exit_on_user_error(), signals.raising_stops():
        arguments = _with_flag_files(sys.argv[1:])
        wants_help = bool(_HELP_FLAGS.intersection(arguments))
        if not wants_help:
            set_up_jax(_peek(defined, arguments))
        if options:
            found = _option_flags(arguments, {*flags.FLAGS, *(field.name for field in fields)})
            defined += [flag for flag in found if not only or flag.name in only]
    if wants_help:
        console.say(_help_text(sys.modules["__main__"].__doc__ or "", defined))
        sys.exit()
    for flag in defined:
        _DEFINE[flag.kind](flag.name, None, flag.doc, module_name=sys.argv[0])

    def start(argv: list[str]) -> None:
        if argv[1:] and not positional:
            raise RunError(f"unexpected argument {argv[1]!r}: flags are written --name=value")
        if not flags.FLAGS["verbosity"].present:
            logging.set_verbosity(logging.WARNING)  # Orbax has dozens of INFO lines for each save.
            # It also logs a traceback in each of its threads, for an error that it then raises.
            logging.get_absl_handler().addFilter(lambda x: "orbax" not in Path(x.pathname).parts)
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        main(_given(defined, flags.FLAGS) | dict.fromkeys(positional, tuple(argv[1:])))

    with _exit_on_user_error(), signals.raising_stops():
        app.run(start, [sys.argv[0], *arguments], flags_parser=flags.FLAGS)


def _with_flag_files(arguments: list[str]) -> list[str]:
    """Replaces each --flagfile by its lines. absl takes a byte-order mark for part of the first."""
    result = []
    for argument in flags.FLAGS.read_flags_from_files(arguments):
        line = argument.removeprefix("\ufeff").strip()
        if not argument.startswith("\ufeff"):
            result.append(argument)
        elif line and not line.startswith(("#", "//")):
            result += _with_flag_files([line])
    return result


def _peek(known: Sequence[Flag], arguments: list[str]) -> dict[str, Any]:
    """Returns the values of the known flags among the arguments, and passes over all others."""
    values = flags.FlagValues()
    for flag in known:
        _DEFINE[flag.kind](flag.name, None, flag.doc, flag_values=values)
    values([sys.argv[0], *arguments], known_only=True)
    return _given(known, values)


def _given(known: Sequence[Flag], values: flags.FlagValues) -> dict[str, Any]:
    given = {flag.name: values[flag.name].value for flag in known if values[flag.name].present}
    return {name: tuple(x) if isinstance(x, list) else x for name, x in given.items()}


def _option_flags(arguments: list[str], taken: set[str]) -> list[Flag]:
    """Returns flags for the options of a run's parts. It imports any named user code."""
    matches = re.findall(rf"(?<!\w)({'|'.join(ROLES)})\s*[=\n]([^\n]*)", "\n".join(arguments))
    parts = [(role, name) for role, text in matches for name in re.findall(r"[^\s,\"]+", text)]
    options = option_flags(part for part in parts if re.fullmatch(r"[\w.]+:[\w.]+", part[1]))
    if clashes := sorted(taken & options.keys()):
        raise RunError(f"the option {clashes[0]} is a flag of this command's: rename it")
    return flags_of_options(options)


def flags_of_options(options: dict[str, Option]) -> list[Flag]:
    topic = "Options of a model, a routing or your own code"
    return [
        Flag(name, bool if isinstance(default, bool) else str, default, doc, topic)
        for name, (default, doc) in options.items()
    ]


@contextlib.contextmanager
def _exit_on_user_error() -> Iterator[None]:
    """Exits with a one-line message on any error that the user can fix."""
    try:
        yield
    except BaseException as error:
        is_flag_error = isinstance(error, flags.Error)
        known = RunError(f"{error} (--help lists the flags)") if is_flag_error else explained(error)
        if not known:
            raise
        console.complain(str(known))
        sys.exit(known.exit_code)
