"""Keyword options: those with a plain default can be set by a flag, swept and saved."""

import ast
import contextlib
import inspect
from collections.abc import Callable
from typing import Any

from caps_jax.support.errors import RunError

Options = dict[str, Any]


def is_plain(value: object) -> bool:
    """Whether a flag can spell it, and JSON hold it."""
    if isinstance(value, tuple | list):
        return all(map(is_plain, value))
    return value is None or isinstance(value, bool | int | float | str)


def keywords_of(function: Callable[..., Any]) -> Options:
    """Every argument with its default. A class's `**options` stands for those of its base."""
    found: Options = {}
    bases: Any = getattr(function, "__mro__", ())
    for each in [base.__init__ for base in bases if "__init__" in vars(base)] or [function]:
        arguments = [*inspect.signature(each).parameters.values()][bool(bases) :]
        named = (x for x in arguments if x.kind not in (x.VAR_KEYWORD, x.VAR_POSITIONAL))
        found = {x.name: x.default for x in named} | found
        if not arguments or arguments[-1].kind != inspect.Parameter.VAR_KEYWORD:
            break
    return found


def options_of(function: Callable[..., Any], *supplied: str) -> Options:
    """Its plain defaults, but for the arguments that its caller supplies."""
    keywords = keywords_of(function).items()
    return {name: frozen(x) for name, x in keywords if is_plain(x) and name not in supplied}


def frozen(value: Any) -> Any:
    """The value with tuples for lists, so that it can be hashed."""
    return tuple(map(frozen, value)) if isinstance(value, tuple | list) else value


def like_default(name: str, value: Any, default: Any) -> Any:
    """A value, or a flag's text, as the kind of thing that the default is."""
    given = value
    if isinstance(value, str) and not isinstance(default, str):
        with contextlib.suppress(ValueError, SyntaxError):
            value = ast.literal_eval({"true": "True", "false": "False"}.get(value, value))
    if isinstance(default, tuple) and not isinstance(value, tuple | list | str):
        value = (value,)
    value = frozen(value)
    if not is_plain(value) or (default is not None and _kind(value) != _kind(default)):
        raise RunError(f"--{name} must be like its default {default!r}, got {given!r}")
    return float(value) if isinstance(default, float) else value


def _kind(value: Any) -> type:
    """An option with a default of 1 may well take 0.5."""
    return next((kind for kind in (bool, str, tuple, type(None)) if isinstance(value, kind)), float)
