"""Finds a user's own model, stem or routing by its name, MODULE:NAME, and hashes its source.

Code in a file counts with that whole file, and with the user's other files that it imports. Code in
a notebook or in the running script counts by itself, with what it names there.
"""

import dis
import functools
import hashlib
import importlib
import inspect
import re
import site
import sys
import sysconfig
import types
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from caps_jax.models.backbones.hub import is_pretrained
from caps_jax.support.errors import RunError
from caps_jax.support.settings import Constraint, is_plain

ROLES = ("model", "stem", "routing")  # The settings that may name a user's code.

_registered: dict[str, Any] = {}  # Objects that were passed to `fit`, and that no import gives.
_SITES = [*site.getsitepackages(), site.getusersitepackages(), str(Path(__file__).parents[1])]
_LIBRARIES = [*map(sysconfig.get_path, ("stdlib", "purelib", "platlib")), *_SITES]

# Each module's spec and source when it was first seen. A reload gives it a new spec.
_as_imported: weakref.WeakKeyDictionary[Any, tuple[Any, bytes]] = weakref.WeakKeyDictionary()


def is_user_code(name: object) -> bool:
    return isinstance(name, str) and ":" in name and not is_pretrained(name)


def one_of_or_user_code(*choices: str) -> Constraint:
    def holds(name: str) -> bool:
        return name in choices or bool(re.fullmatch(r"[\w.]+:[\w.<>]+", name))

    return Constraint(f"one of {', '.join(choices)}, or MODULE:NAME as in my_file:my_idea", holds)


def register(target: Any) -> str:
    """Returns the name under which `find` gives this function or class from now on."""
    named = target
    while isinstance(named, functools.partial):
        named = named.func
    named = named if hasattr(named, "__qualname__") else type(named)
    name = f"{named.__module__}:{named.__qualname__}" + ("" if named is target else ".<given>")
    _registered.pop(name, None)
    if _attribute(sys.modules.get(named.__module__), name) is not target:
        _registered[name] = target
    return name


def find(name: str) -> Any:
    """Returns the function or class. That imports its module, so the name must be trusted."""
    if name in _registered:
        return _registered[name]
    try:
        importlib.invalidate_caches()
        found = _attribute(importlib.import_module(name.partition(":")[0]), name)
    except ModuleNotFoundError as error:
        raise RunError(
            f"cannot import {name}: {error}. Run from the folder that holds it, or set PYTHONPATH"
        ) from error
    if not callable(found):
        raise RunError(name.replace(":", " has no function or class "))
    return found


def _attribute(module: Any, name: str) -> Any:
    path = name.partition(":")[2].split(".")
    return functools.reduce(lambda x, part: getattr(x, part, None), path, module)


def source_digest(name: str) -> str:
    """Returns a hash that changes when the named code does."""
    thing = find(name)
    home = sys.modules.get(name.partition(":")[0])
    parts = [_source(home)] if home and _file_of(home) else []
    parts += _parts([thing, home], set())
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:16]


def _parts(thing: Any, seen: set[int]) -> Iterator[bytes]:
    if is_plain(thing):
        yield repr(thing).encode()
    elif isinstance(thing, np.ndarray | np.generic):
        yield thing.tobytes()
    elif isinstance(thing, jax.Array):
        yield np.asarray(thing).tobytes() if thing.dtype.name[:3] != "key" else repr(thing).encode()
    elif isinstance(thing, dict | list | tuple):
        for item in [*thing.keys(), *thing.values()] if isinstance(thing, dict) else thing:
            yield from _parts(item, seen)
    elif isinstance(thing, set | frozenset):
        yield repr(sorted(map(repr, thing))).encode()
    elif id(thing) not in seen:
        seen.add(id(thing))
        yield from _parts(_within(thing), seen)


def _within(thing: Any) -> list[Any]:
    """Returns the things that decide how an object behaves."""
    if isinstance(thing, types.ModuleType):
        return _of_module(thing)
    if isinstance(thing, functools.partial):
        return [thing.func, thing.args, thing.keywords]
    if isinstance(thing, types.CodeType):
        return [thing.co_code.hex(), thing.co_names, thing.co_consts]
    if isinstance(thing, property):
        return [thing.fget]
    if hasattr(thing, "__wrapped__"):  # under jit or another decorator
        return [thing.__wrapped__]
    home = sys.modules.get(getattr(thing, "__module__", None) or "")
    interactive = not (home and _file_of(home))
    if isinstance(thing, types.FunctionType) and (interactive or _is_users(home)):
        held = inspect.getclosurevars(thing).nonlocals
        named = {x: thing.__globals__[x] for x in _names(thing.__code__) if x in thing.__globals__}
        own = [thing.__code__, named] if interactive else [home, thing.__code__.co_firstlineno]
        return [*own, thing.__defaults__, thing.__kwdefaults__, held]
    if isinstance(thing, type) and getattr(home, "__name__", "__main__") == "__main__":
        members = {k: x for k, x in vars(thing).items() if k[0] != "_" or inspect.isfunction(x)}
        return [thing.__bases__, members]
    return [home, getattr(thing, "__qualname__", type(thing).__name__)]


def _of_module(module: types.ModuleType) -> list[Any]:
    if not _is_users(module):
        return []
    used = (
        x if inspect.ismodule(x) else sys.modules.get(x.__module__)
        for x in [*vars(module).values()]
        if inspect.ismodule(x) or (callable(x) and hasattr(x, "__module__"))
    )
    constants = {k: x for k, x in vars(module).items() if k.isupper() and is_plain(x)}
    # A package gains its submodules as attributes in whatever order they are imported.
    others = [x for x in used if x and _is_users(x) and x.__package__ != module.__name__]
    return [_source(module).hex(), constants, sorted({*others}, key=lambda x: x.__name__)]


def _names(code: types.CodeType) -> list[str]:
    """Returns the globals that code reads. Its `co_names` also has those of attributes."""
    loads = "LOAD_GLOBAL", "LOAD_NAME"
    read = {x.argval for x in dis.get_instructions(code) if x.opname in loads}
    inner = (x for x in code.co_consts if isinstance(x, types.CodeType))
    return sorted(read.union(*map(_names, inner)))


def _file_of(module: types.ModuleType) -> Path | None:
    name = module.__name__ != "__main__" and getattr(module, "__file__", None)
    return Path(name) if name and Path(name).is_file() else None


def _is_users(module: types.ModuleType | None) -> bool:
    file = module and _file_of(module)
    return bool(file and not any(map(file.is_relative_to, _LIBRARIES)))


def _source(module: types.ModuleType) -> bytes:
    """Raises RunError if the file is no longer the code that runs."""
    source = Path(str(module.__file__)).read_bytes().replace(b"\r\n", b"\n")
    spec, before = _as_imported.get(module, (None, source))
    if spec is module.__spec__ and before != source:
        raise RunError(
            f"{module.__file__} has changed since it was imported: reload it, or restart"
        )
    _as_imported[module] = module.__spec__, source
    return source
