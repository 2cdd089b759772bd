"""Times contenders in turn, so that a change in the machine's load falls on all of them."""

import dataclasses
import math
import time
from collections.abc import Callable
from typing import Any

import jax

_SAMPLE_SECONDS = 0.1  # Shorter calls are timed in runs of about this length.
_FAR_BEHIND = 4


@dataclasses.dataclass(frozen=True)
class Contender:
    """`run` is compiled already. It may return before its work is done, but `wait` does not.

    One that `may_drop_out` is timed only once, if it takes long and is far behind.
    """

    run: Callable[[], Any]
    wait: Callable[[Any], object] = jax.block_until_ready
    scratch_bytes: int | None = None
    may_drop_out: bool = False


def race(contenders: list[Contender], rounds: int) -> list[list[float]]:
    """Each contender's seconds a call, in each round. A first round sets the length of a run."""
    trials = [_seconds_a_call(contender, 1) for contender in contenders]
    droppable = [
        t for contender, t in zip(contenders, trials, strict=True) if contender.may_drop_out
    ]
    limit = _FAR_BEHIND * max(_SAMPLE_SECONDS, min(droppable, default=0))
    samples: list[list[float]] = [[] for _ in contenders]
    for _ in range(rounds):
        for contender, trial, seconds in zip(contenders, trials, samples, strict=True):
            count = math.ceil(_SAMPLE_SECONDS / trial)
            if contender.may_drop_out and trial > limit:
                seconds[:] = [trial]
                continue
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
