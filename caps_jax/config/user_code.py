"""Finds a user's own code by its name, MODULE:NAME, and hashes its source.

The source cannot show everything that code does, so a run's identity also holds a hash of its
traced steps (training/own_code.py).
"""

import ast
import contextlib
import functools
import hashlib
import importlib
import importlib.util
import inspect
import io
import re
import site
import sys
import sysconfig
import tokenize
import types
import weakref
from collections.abc import Collection, Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

import optax

from caps_jax.models.backbones.hub import is_pretrained
from caps_jax.support.errors import RunError
from caps_jax.support.settings import Constraint

# The settings that may name a user's code.
NETWORK_ROLES = ("model", "stem", "routing")
TRAINING_ROLES = ("loss", "optimizer", "augment")
ROLES = NETWORK_ROLES + TRAINING_ROLES

OPTAX = "optax:"  # Its optimisers are known by their names alone, so runs outlive its upgrades.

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


def register(target: Any, taken: Collection[str] = ()) -> str:
    """Returns the name under which `find` gives this function or class from now on.

    Lambdas and partials share their names, so one that is `taken` gets a number.
    """
    named = _definition(target)
    if getattr(optax, named.__qualname__, None) is target:
        return OPTAX + named.__qualname__
    base = f"{named.__module__}:{named.__qualname__}" + ("" if named is target else ".<given>")
    name, number = base, 1
    while name in taken and find(name) is not target:
        number += 1
        name = f"{base}.<{number}>"
    _registered.pop(name, None)
    if _attribute(sys.modules.get(named.__module__), name) is not target:
        _registered[name] = target
    return name


def is_given(name: str) -> bool:
    """Returns whether the name stands for a registered object, which no import gives."""
    return name in _registered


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
    """Returns what the NAME of MODULE:NAME stands for in a module, or None."""
    found = module
    for part in name.partition(":")[2].split("."):
        found = getattr(found, part, None)
    return found


def _definition(target: Any) -> Any:
    """Returns the function or the class that a callable is made of."""
    while isinstance(target, functools.partial):
        target = target.func
    return target if hasattr(target, "__qualname__") else type(target)


def is_in_file(name: str) -> bool:
    """Returns whether the name and a file define the code, as no notebook or script does."""
    find(name)
    return not is_given(name) and file_of(sys.modules[name.partition(":")[0]]) is not None


def source_digest(name: str) -> str:
    """Returns a hash of the named code's files, or of its bytecode if it has no file."""
    if name.startswith(OPTAX):
        return "optax"
    parts = sorted(file_digests(name).values()) or [*_bytecode(_definition(find(name)))]
    return _digest("\0".join(parts))


def file_digests(name: str) -> dict[str, str]:
    """Returns a hash of the named code's file, and of each of the user's files that it imports.

    Comments and blank lines do not count. The keys are paths such as "lib/helper.py".
    """
    digests = {}
    for spec, text in _files(name):
        suffix = "/__init__.py" if spec.submodule_search_locations else ".py"
        digests[spec.name.replace(".", "/") + suffix] = _digest(_without_comments(text))
    return digests


def import_roots(name: str) -> set[str]:
    """Returns the user's files and top-level packages that the named code needs."""
    roots: set[str] = set()
    for spec, _ in _files(name):
        if not is_library(str(spec.origin)):
            for top in _specs(spec.name.partition(".")[0]):
                roots.update(top.submodule_search_locations or [str(top.origin)])
    return roots


def file_of(module: types.ModuleType) -> Path | None:
    """Returns a module's file. A script has none, since no other process can import it."""
    name = getattr(module, "__file__", None)
    is_importable = name and module.__name__ != "__main__" and Path(name).is_file()
    return Path(str(name)) if is_importable else None


def is_library(file: str | Path) -> bool:
    return any(Path(file).is_relative_to(folder) for folder in _LIBRARIES)


def source_of(module: types.ModuleType) -> bytes:
    """Returns a module's source. Raises RunError if the file is no longer the code that runs."""
    source = Path(str(module.__file__)).read_bytes().replace(b"\r\n", b"\n")
    spec, before = _as_imported.get(module, (None, source))
    if spec is module.__spec__ and before != source:
        raise RunError(
            f"{module.__file__} has changed since it was imported: reload it, or restart"
        )
    _as_imported[module] = module.__spec__, source
    return source


def _files(name: str) -> Iterator[tuple[ModuleSpec, str]]:
    """Yields the spec and the text of each file that the named code needs. It imports none."""
    find(name)
    home = sys.modules.get(name.partition(":")[0])
    if name.startswith(OPTAX) or not (home and home.__spec__ and file_of(home)):
        return
    waiting, seen = [home.__spec__, *_specs(home.__name__)], set()
    while waiting:
        spec = waiting.pop()
        if spec.name in seen or not str(spec.origin).endswith(".py"):
            continue
        seen.add(spec.name)
        module = sys.modules.get(spec.name)
        source = source_of(module) if module else Path(str(spec.origin)).read_bytes()
        text = importlib.util.decode_source(source)
        yield spec, text
        waiting += [x for imported in _imports(text, spec.parent) for x in _specs(imported)]


def _imports(text: str, package: str | None) -> Iterator[str]:
    """Yields each name that a source imports anywhere, and that may be a module."""
    with contextlib.suppress(SyntaxError):  # Python reports that, if the file is ever imported.
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and (package or not node.level):
                relative = "." * node.level + (node.module or "")
                module = importlib.util.resolve_name(relative, package)
                yield from (f"{module}.{alias.name}" for alias in node.names)


def _specs(module: str) -> Iterator[ModuleSpec]:
    """Yields the specs of the user's packages and module along a dotted name."""
    top, *parts = module.split(".")
    spec = sys.modules[top].__spec__ if sys.modules.get(top) else importlib.util.find_spec(top)
    while spec and _is_users(spec):
        yield spec
        if not parts or not spec.submodule_search_locations:
            return
        spec = PathFinder.find_spec(f"{spec.name}.{parts.pop(0)}", spec.submodule_search_locations)


def _is_users(spec: ModuleSpec) -> bool:
    places = [spec.origin] if spec.has_location else spec.submodule_search_locations or []
    return any(not is_library(str(place)) for place in places)


def _without_comments(text: str) -> str:
    lines = text.split("\n")
    with contextlib.suppress(SyntaxError, tokenize.TokenError):
        for token in tokenize.generate_tokens(io.StringIO(text).readline):
            if token.type == tokenize.COMMENT:
                row, column = token.start
                lines[row - 1] = lines[row - 1][:column]
    return "\n".join(line.rstrip() for line in lines if line.strip())


def _bytecode(definition: Any) -> Iterator[str]:
    """Yields the instructions and the constants of a function, or of a class's own methods."""
    if isinstance(definition, types.CodeType):
        yield definition.co_code.hex() + repr(definition.co_names)
        parts = list(definition.co_consts)
    elif inspect.isclass(definition):
        parts = [x for x in vars(definition).values() if inspect.isfunction(x)]
    elif isinstance(definition, int | float | str):
        yield repr(definition)
        return
    else:
        function = inspect.unwrap(definition)
        parts = [function.__code__] if inspect.isfunction(function) else []
    for part in parts:
        yield from _bytecode(part)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]
