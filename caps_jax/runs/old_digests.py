"""The digest of a user's code that formats 1 and 2 hold, so that their runs can still be resumed.

For code in a file, it covers that file and some of the user's files that it imports. For code in a
notebook, it covers the bytecode and the globals that it reads. It can miss an edit, and it must
never change.
"""

import dis
import functools
import hashlib
import inspect
import pickle
import sys
import types
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from caps_jax.config import user_code
from caps_jax.runs.description import Description
from caps_jax.support.settings import is_plain


def is_unchanged(description: Description, name: str) -> bool:
    """Returns whether the source of a run's MODULE:NAME is what it was, in a run of any format."""
    digest_of = user_code.source_digest if description.own_code else old_digest
    return digest_of(name) == description.sources.get(name)


def old_digest(name: str) -> str:
    """Returns what releases 0.2 and 0.3 would have stored for the code of this name."""
    thing = user_code.find(name)
    if name.startswith(user_code.OPTAX):
        return "optax"
    home = sys.modules.get(name.partition(":")[0])
    parts = [user_code.source_of(home)] if home and user_code.file_of(home) else []
    parts += _hash_inputs([thing, home], {}, with_state=user_code.is_given(name) or not parts)
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:16]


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
        is_users = (
            is_closure and with_state and not user_code.is_library(thing.__code__.co_filename)
        )
        return [thing.__wrapped__, *([thing.__code__, held] if is_users else [])]
    home = sys.modules.get(getattr(thing, "__module__", None) or "")
    interactive = not (home and user_code.file_of(home))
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
    except TypeError:  # Those releases refused such code, so no run has it.
        return None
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
    return [
        user_code.source_of(module).hex(),
        constants,
        sorted({*others}, key=lambda x: x.__name__),
    ]


def _names(code: types.CodeType) -> list[str]:
    """Returns the globals that code reads. Its `co_names` also has those of attributes."""
    loads = "LOAD_GLOBAL", "LOAD_NAME"
    read = {x.argval for x in dis.get_instructions(code) if x.opname in loads}
    inner = (x for x in code.co_consts if isinstance(x, types.CodeType))
    return sorted(read.union(*map(_names, inner)))


def _is_users(module: types.ModuleType | None) -> bool:
    file = module and user_code.file_of(module)
    return bool(file and not user_code.is_library(file))
