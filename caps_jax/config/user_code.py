"""Finds a user's own code by its name, MODULE:NAME, and hashes its source.

For code in a file, the hash covers that file and the user's files that it imports. For code in a
notebook or in the running script, it covers the bytecode and the globals that it reads. For an
object that is passed to `fit`, it also covers the object's state.
"""

import dis
import functools
import hashlib
import importlib
import inspect
import pickle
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
import optax

from caps_jax.models.backbones.hub import is_pretrained
from caps_jax.support.errors import RunError
from caps_jax.support.settings import Constraint, is_plain

# The settings that may name a user's code.
NETWORK_ROLES, TRAINING_ROLES = ("model", "stem", "routing"), ("loss", "optimizer", "augment")
ROLES = NETWORK_ROLES + TRAINING_ROLES

_OPTAX = "optax:"  # Its optimisers are known by their names alone, so runs outlive its upgrades.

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
    if getattr(optax, named.__qualname__, None) is target:
        return _OPTAX + named.__qualname__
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
    if name.startswith(_OPTAX):
        return "optax"
    home = sys.modules.get(name.partition(":")[0])
    parts = [_source(home)] if home and _file_of(home) else []
    # An object that a file makes follows from that file. Any other must be told by its state.
    parts += _hash_inputs([thing, home], {}, with_state=name in _registered or not parts)
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:16]


def import_roots(name: str) -> set[str]:
    """Returns the user's files and top-level packages that the named code needs."""
    seen: dict[int, Any] = {}
    list(_hash_inputs([find(name), sys.modules.get(name.partition(":")[0])], seen, False))
    modules = (x for x in seen.values() if inspect.ismodule(x) and _is_users(x))
    tops = (sys.modules[module.__name__.partition(".")[0]] for module in modules)
    return {str(path) for top in tops for path in getattr(top, "__path__", None) or [top.__file__]}


def _hash_inputs(thing: Any, seen: dict[int, Any], with_state: bool) -> Iterator[bytes]:
    if is_plain(thing):
        yield repr(thing).encode()
    elif isinstance(thing, bytes | np.ndarray | np.generic):
        yield thing if isinstance(thing, bytes) else thing.tobytes()
    elif isinstance(thing, jax.Array):
        yield np.asarray(thing).tobytes() if thing.dtype.name[:3] != "key" else repr(thing).encode()
    elif isinstance(thing, dict | list | tuple):
        for item in [*thing.keys(), *thing.values()] if isinstance(thing, dict) else thing:
            yield from _hash_inputs(item, seen, with_state)
    elif isinstance(thing, set | frozenset):
        yield repr(sorted(map(repr, thing))).encode()
    elif id(thing) not in seen:
        seen[id(thing)] = thing  # Keeping it alive keeps its id from being used again.
        yield from _hash_inputs(_dependencies(thing, with_state), seen, with_state)


def _dependencies(thing: Any, with_state: bool) -> list[Any]:
    """Returns the things that decide how an object behaves."""
    if isinstance(thing, types.ModuleType):
        return _of_module(thing)
    if isinstance(thing, functools.partial):
        return [thing.func, thing.args, thing.keywords]
    if isinstance(thing, types.CodeType):
        return [thing.co_code.hex(), thing.co_names, thing.co_consts]
    if isinstance(thing, property):
        return [thing.fget]
    if isinstance(thing, types.MethodType) and with_state:
        return [thing.__func__, thing.__self__]
    is_closure = isinstance(thing, types.FunctionType) and "<locals>" in thing.__code__.co_qualname
    held = inspect.getclosurevars(thing).nonlocals if isinstance(thing, types.FunctionType) else {}
    if hasattr(thing, "__wrapped__"):  # under jit or another decorator
        is_users = is_closure and with_state and not _is_library(thing.__code__.co_filename)
        return [thing.__wrapped__, *([thing.__code__, held] if is_users else [])]
    home = sys.modules.get(getattr(thing, "__module__", None) or "")
    interactive = not (home and _file_of(home))
    if isinstance(thing, types.FunctionType) and (interactive or _is_users(home)):
        named = {x: thing.__globals__[x] for x in _names(thing.__code__) if x in thing.__globals__}
        own = [thing.__code__, named] if interactive else [home, thing.__code__.co_firstlineno]
        return [*own, thing.__defaults__, thing.__kwdefaults__, held]
    if isinstance(thing, type) and _is_made_at_run_time(thing, with_state):
        members = {k: x for k, x in vars(thing).items() if k[0] != "_" or inspect.isfunction(x)}
        return [thing.__bases__, members]
    name = [home, getattr(thing, "__qualname__", type(thing).__name__)]
    if not with_state or isinstance(thing, type) or inspect.isroutine(thing):
        return [*name, *([held] if is_closure and with_state else [])]
    return [*name, type(thing), _state(thing)]


def _is_made_at_run_time(cls: type, with_state: bool) -> bool:
    home = sys.modules.get(cls.__module__)
    is_in_script = getattr(home, "__name__", "__main__") == "__main__"
    return is_in_script or (with_state and "<locals>" in cls.__qualname__)


def _state(instance: Any) -> Any:
    """Returns what pickle would save of an object."""
    try:
        reduced = instance.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
    except TypeError as error:
        raise RunError(
            f"your code holds a {type(instance).__name__}, whose state cannot be read, so its run "
            "could not be told from another: make that inside the call, or put the code in a file"
        ) from error
    return (
        reduced
        if isinstance(reduced, str)
        else [list(x) if isinstance(x, Iterator) else x for x in reduced[1:]]
    )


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
    return bool(file and not _is_library(file))


def _is_library(file: str | Path) -> bool:
    return any(map(Path(file).is_relative_to, _LIBRARIES))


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
