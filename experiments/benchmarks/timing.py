"""Times contenders in turn, so that a change in the machine's load falls on all of them."""

import dataclasses
import statistics
import time
from collections.abc import Callable


@dataclasses.dataclass(frozen=True)
class Contender:
    """`run` is compiled already, and returns once its work is done."""

    name: str
    run: Callable[[], object]
    scratch_bytes: int | None = None


@dataclasses.dataclass(frozen=True)
class Timing:
    name: str
    median_ms: float
    min_ms: float
    max_ms: float
    scratch_bytes: int | None


def race(contenders: list[Contender], rounds: int) -> list[Timing]:
    """One round that is not counted, then `rounds` that are."""
    times: list[list[float]] = [[] for _ in contenders]
    for _ in range(1 + rounds):
        for contender, ms in zip(contenders, times, strict=True):
            start = time.perf_counter()
            contender.run()
            ms.append(1e3 * (time.perf_counter() - start))
    return [
        Timing(c.name, statistics.median(ms), min(ms), max(ms), c.scratch_bytes)
        for c, (_, *ms) in zip(contenders, times, strict=True)
    ]


def table(timings: list[Timing], batch_size: int) -> str:
    """The first timing is the one that the others are compared with."""
    lines = [f"{'':26}{'median ms':>10}{'range':>14}{'examples/s':>12}{'time':>8}{'scratch':>12}"]
    for t in timings:
        scratch = "" if t.scratch_bytes is None else f"{t.scratch_bytes / 2**20:.1f} MiB"
        lines.append(
            f"{t.name:26}{t.median_ms:10.1f}{f'{t.min_ms:.0f}-{t.max_ms:.0f}':>14}"
            f"{1e3 * batch_size / t.median_ms:12,.0f}{t.median_ms / timings[0].median_ms:7.1f}x"
            f"{scratch:>12}"
        )
    return "\n".join(lines)
