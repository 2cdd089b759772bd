"""The progress bar, and the clock behind images a second."""

import collections
import contextlib
import statistics
import sys
import time
from collections.abc import Iterator

from tqdm import tqdm

from caps_jax.support import console

_STEPS_AVERAGED = 20
_FORMATS = {"loss": ".4f", "accuracy": ".1%"}


class Progress:
    """Shows recent loss and accuracy, speed and time left, on stderr."""

    def __init__(self, step: int, total_steps: int, images_in_step: int, shown: bool) -> None:
        self._images_in_step, self._images = images_in_step, 0
        self._start, self._paused_at = time.perf_counter(), 0.0
        self._recent: collections.deque[list[dict[str, float]]] = collections.deque(
            maxlen=_STEPS_AVERAGED
        )
        in_notebook = "ipykernel" in sys.modules
        self._bar = tqdm(
            initial=step,
            total=total_steps,
            bar_format="{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt}{desc}, {remaining} left",
            file=sys.stdout if in_notebook else console.Stderr(),  # A notebook shows stderr in red.
            mininterval=0.2
            if in_notebook or console.Stderr().isatty()
            else 10,  # A log file keeps every update.
            smoothing=0.05,
            disable=not shown,
        )

    @property
    def seconds(self) -> float:
        """Time spent on training steps."""
        return (self._paused_at or time.perf_counter()) - self._start

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self._paused_at = time.perf_counter()
        yield
        self._start += time.perf_counter() - self._paused_at
        self._paused_at = 0.0

    def advance(self, of_each_run: list[dict[str, float]]) -> None:
        self._images += self._images_in_step
        self._recent.append(of_each_run)
        if recent := [metrics for step in self._recent for metrics in step]:
            shown = (x for x in _FORMATS if x in recent[0])
            means = (f", {x} {statistics.fmean(m[x] for m in recent):{_FORMATS[x]}}" for x in shown)
            text = f"{''.join(means)}, {self._images / self.seconds:,.0f} images/s"
            self._bar.set_description_str(text, refresh=False)
        self._bar.update()

    def say(self, line: str) -> None:
        if not self._bar.disable:
            self._bar.clear()
            console.say(line)
            self._bar.refresh()

    def close(self) -> None:
        self._bar.close()
