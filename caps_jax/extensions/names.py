"""MODULE:NAME, which stands for a user's own routing, stem or model."""

import functools
import importlib
import re
import sys
from typing import Any

from caps_jax.support.errors import RunError
from caps_jax.support.settings import Constraint

ROLES = ("model", "stem", "routing")
HUB = "hf:"  # begins the name of a pretrained stem

_given: dict[str, Any] = {}  # The objects that `fit` was handed, which no import may reach.


def is_own(name: object) -> bool:
    return isinstance(name, str) and ":" in name and not is_pretrained(name)


def is_pretrained(name: object) -> bool:
    return isinstance(name, str) and name.startswith(HUB)


def one_of_or_own(*choices: str) -> Constraint:
    def holds(name: str) -> bool:
        return name in choices or bool(re.fullmatch(r"[\w.]+:[\w.<>]+", name))

    return Constraint(f"one of {', '.join(choices)}, or MODULE:NAME as in my_file:my_idea", holds)


def name_for(thing: Any) -> str:
    """The name under which `find` gives this function or class from now on."""
    named = thing
    while isinstance(named, functools.partial):
        named = named.func
    named = named if hasattr(named, "__qualname__") else type(named)
    name = f"{named.__module__}:{named.__qualname__}" + ".<given>" * (named is not thing)
    _given.pop(name, None)
    if _imported(name, may_import=False) is not thing:
        _given[name] = thing
    return name


def find(name: str) -> Any:
    """Imports the module, which runs its code."""
    found = _given.get(name) or _imported(name)
    if not callable(found):
        raise RunError(name.replace(":", " has no function or class "))
    return found


def _imported(name: str, may_import: bool = True) -> Any:
    module, _, path = name.partition(":")
    try:
        importlib.invalidate_caches()
        root = importlib.import_module(module) if may_import else sys.modules.get(module)
    except ModuleNotFoundError as error:
        raise RunError(
            f"cannot import {name}: {error}. Run from the folder that holds it, or set PYTHONPATH"
        ) from error
    return functools.reduce(lambda x, part: getattr(x, part, None), path.split("."), root)
