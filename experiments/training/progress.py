"""The progress bar, and the clock behind images a second."""

import collections
import contextlib
import statistics
import sys
import time
from collections.abc import Iterator

from tqdm import tqdm

_STEPS_AVERAGED = 20


class Progress:
    """Shows recent loss and accuracy, speed and time left, on stderr."""

    def __init__(self, step: int, total_steps: int, batch_size: int, seconds: float) -> None:
        """`seconds` is the time that the steps before `step` took."""
        self._batch_size = batch_size
        self._start = time.perf_counter() - seconds
        self._recent: collections.deque[dict[str, float]] = collections.deque(
            maxlen=_STEPS_AVERAGED
        )
        self._bar = tqdm(
            initial=step,
            total=total_steps,
            bar_format="{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt}{desc}, {remaining} left",
            mininterval=0.2 if sys.stderr.isatty() else 10,  # A log file keeps every update.
            smoothing=0.05,
        )

    @property
    def seconds(self) -> float:
        """Time spent on training steps."""
        return time.perf_counter() - self._start

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        before = time.perf_counter()
        yield
        self._start += time.perf_counter() - before

    def advance(self, metrics: dict[str, float]) -> None:
        self._recent.append(metrics)
        loss, accuracy = (
            statistics.fmean(m[k] for m in self._recent) for k in ("loss", "accuracy")
        )
        speed = (self._bar.n + 1) * self._batch_size / self.seconds
        text = f", loss {loss:.4f}, accuracy {accuracy:.1%}, {speed:,.0f} images/s"
        self._bar.set_description_str(text, refresh=False)
        self._bar.update()

    def say(self, line: str) -> None:
        self._bar.write(line)

    def close(self) -> None:
        self._bar.close()
