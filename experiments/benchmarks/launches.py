"""Counts the work in a program that XLA has compiled for a GPU. These are counts, not times."""

import math
import re
from typing import NamedTuple

_LAUNCHED = ("fusion", "custom-call", "copy")
_COMPUTATION = re.compile(r"^(ENTRY )?%([\w.-]+) .*?\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%([\w.-]+) = (.*?) ([a-z-]+)\((.*)$", re.MULTILINE)
_ARRAY = re.compile(r"\b[a-z]+(\d+)\[([\d,]*)\]")


class Work(NamedTuple):
    """Kernel launches, and the bytes of their whole operands and results."""

    launches: int
    traffic: int


def work_of(text: str) -> Work:
    """The work in `compiled.as_text()`. A loop's body counts once for each trip."""
    found = _COMPUTATION.findall(text)
    bodies = {name: _INSTRUCTION.findall(body) for _, name, body in found}

    def count(computation: str) -> Work:
        sizes, launches, traffic = {}, 0, 0
        for name, shape, operation, rest in bodies[computation]:
            sizes[name] = _bytes(shape)
            if operation in _LAUNCHED:
                operands = re.findall(r"%([\w.-]+)", rest.partition(")")[0])
                launches, traffic = (
                    launches + 1,
                    traffic + sum(map(sizes.__getitem__, [name, *operands])),
                )
            elif operation in ("while", "call"):
                inner = count(re.findall(r"(?:body|to_apply)=%([\w.-]+)", rest)[0])
                trips = _trips(rest) if operation == "while" else 1
                launches, traffic = (
                    launches + trips * inner.launches,
                    traffic + trips * inner.traffic,
                )
        return Work(launches, traffic)

    return count(next(name for entry, name, _ in found if entry))


def _trips(attributes: str) -> int:
    return int(re.findall(r'"known_trip_count":\{"n":"(\d+)"', attributes)[0])


def _bytes(shape: str) -> int:
    arrays = _ARRAY.findall(shape)
    return sum(
        int(bits) // 8 * math.prod(map(int, re.findall(r"\d+", sides))) for bits, sides in arrays
    )
