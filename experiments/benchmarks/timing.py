"""Times contenders in turn, so that a change in the machine's load falls on all of them."""

import dataclasses
import math
import time
from collections.abc import Callable
from typing import Any

import jax

_SAMPLE_SECONDS = 0.1  # Shorter calls are timed in runs of about this length.


@dataclasses.dataclass(frozen=True)
class Contender:
    """`run` is compiled already. It may return before its work is done, but `wait` does not."""

    run: Callable[[], Any]
    wait: Callable[[Any], object] = jax.block_until_ready
    scratch_bytes: int | None = None


def race(contenders: list[Contender], rounds: int) -> list[list[float]]:
    """Each contender's seconds a call, in each round. A first round sets the length of a run."""
    calls = [math.ceil(_SAMPLE_SECONDS / _seconds_a_call(c, 1)) for c in contenders]
    samples: list[list[float]] = [[] for _ in contenders]
    for _ in range(rounds):
        for contender, count, seconds in zip(contenders, calls, samples, strict=True):
            if count > 1:
                _seconds_a_call(contender, 1)  # The one before has emptied the caches.
            seconds.append(_seconds_a_call(contender, count))
    return samples


def _seconds_a_call(contender: Contender, calls: int) -> float:
    start = time.perf_counter()
    for left in reversed(range(calls)):
        result = contender.run()
        # An accelerator works through a queue. On a CPU a queue only piles up results in memory.
        if not left or jax.default_backend() == "cpu":
            contender.wait(result)
        del result
    return (time.perf_counter() - start) / calls
