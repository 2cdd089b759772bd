"""The text of --help: the common flags first, and then the others by topic."""

import dataclasses
import inspect
import textwrap
from collections.abc import Sequence
from typing import Any, NamedTuple

from caps_jax.support.settings import PATH, kind_of

_COMMON, _WIDTH = "Common", 100


class Flag(NamedTuple):
    """`default` is None if none applies to every run. `kind` is tuple for a repeated one."""

    name: str
    kind: type
    default: Any
    doc: str
    topic: str


def flags_of(cls: Any) -> list[Flag]:
    """A flag's topic is the docstring of the class that declares it."""
    found = []
    for field in dataclasses.fields(cls):
        if (about := field.metadata) and not about.get("positional"):
            owner = next(x for x in cls.__mro__ if field.name in inspect.get_annotations(x))
            topic = owner.__doc__ if "(" not in owner.__doc__ else "Flags"
            kind = tuple if about.get("repeated") else kind_of(cls, field.name)
            doc = about["doc"] + (
                f" Must be {about['rule'].wording}." if about["rule"] not in (None, PATH) else ""
            )
            default = None if about.get("varies") else field.default
            found.append(
                Flag(field.name, kind, default, doc, _COMMON if about.get("common") else topic)
            )
    return found


def text(about: str, flags: Sequence[Flag]) -> str:
    lines, topics = [about.strip()], dict.fromkeys(flag.topic for flag in flags)
    for topic in sorted(topics, key=lambda topic: topic != _COMMON):
        lines += ["", f"{topic}:"]
        for flag in (x for x in flags if x.topic == topic):
            name = f"--[no]{flag.name}" if flag.kind is bool else f"--{flag.name}"
            default = "" if flag.default in (None, ()) else f" Default: {flag.default}."
            often = " May be given often." * (flag.kind is tuple)
            wrapper = textwrap.TextWrapper(
                _WIDTH, f"  {name:24} ", " " * 27, break_on_hyphens=False
            )
            lines += wrapper.wrap(flag.doc + often + default)
    return "\n".join(lines)
