"""How a sweep's devices spent their time, by the first host's clock."""

import collections
import threading
import time
from typing import Any

COMPILING, BUSY, IDLE = "compiling", "busy", "idle"


class Timesheet:
    def __init__(self) -> None:
        self._start, self._lock = time.monotonic(), threading.Lock()
        self._now: dict[int, tuple[str, float]] = {}
        self._seconds: dict[str, float] = collections.defaultdict(float)
        self._steps = self._most_at_once = 0

    def begin(self, device: int, activity: str) -> None:
        with self._lock:
            before, since = self._now.get(device, (IDLE, self._start))
            self._now[device] = activity, time.monotonic()
            self._seconds[before] += self._now[device][1] - since
            at_once = sum(x != IDLE for x, _ in self._now.values())
            self._most_at_once = max(self._most_at_once, at_once)

    def count(self, steps: int, seconds: float) -> None:
        """Takes a trial's training steps, and the time that it spent on them alone."""
        with self._lock:
            self._steps += steps
            self._seconds["stepping"] += seconds

    def as_json(self) -> dict[str, Any]:
        """The shares are of all the devices' time."""
        seconds, devices = time.monotonic() - self._start, len(self._now)
        shares = {x: self._seconds[x] / seconds / devices for x in (BUSY, "stepping", COMPILING)}
        counts = {"most_at_once": self._most_at_once, "steps": self._steps}
        return {"devices": devices, "seconds": seconds} | counts | shares


def in_words(usage: dict[str, Any]) -> str:
    idle = max(0, 1 - usage[BUSY] - usage[COMPILING])
    return (
        f"Devices were busy for {usage[BUSY]:.0%} of {usage['seconds']:,.0f} s "
        f"({usage['stepping']:.0%} in {usage['steps']:,} training steps), compiled for "
        f"{usage[COMPILING]:.0%} and had no trial for {idle:.0%}. Up to {usage['most_at_once']} of "
        f"{usage['devices']} had one at once"
    )
