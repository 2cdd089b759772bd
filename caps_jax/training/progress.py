"""Progress bars, on stderr."""

import collections
import statistics
import sys
import time

from tqdm import tqdm

from caps_jax.support import console
from caps_jax.training import hosts
from caps_jax.training.selection import Scores

_STEPS_AVERAGED = 20
_FORMATS = {"loss": ".4f", "accuracy": ".1%"}
_SECONDS_BETWEEN_UPDATES = 0.1


class Bar:
    """Shows how far some work has come, a few words, and the time left."""

    def __init__(self, done: float, total: float, counter: str) -> None:
        in_notebook = "ipykernel" in sys.modules
        self._bar = tqdm(
            initial=done,
            total=total,
            bar_format="{percentage:3.0f}%|{bar}| " + counter + "{desc}, {remaining} left",
            file=sys.stdout if in_notebook else console.Stderr(),  # A notebook shows stderr in red.
            mininterval=0.2
            if in_notebook or console.Stderr().isatty()
            else 10,  # A log file keeps every update.
            miniters=0,
            smoothing=0.05,
            disable=not hosts.leads(),
        )

    def show(self, done: float, words: str) -> None:
        self._bar.set_description_str(words, refresh=False)
        self._bar.update(done - self._bar.n)

    def say(self, line: str) -> None:
        if not self._bar.disable:
            with self._bar.get_lock():
                self._bar.clear()
                console.say(line)
                self._bar.refresh()

    def close(self) -> None:
        self._bar.close()


class Progress(Bar):
    """The overseer of a lone run. It shows recent loss and accuracy, and the speed."""

    judged_steps: tuple[int, ...] = ()

    def __init__(self, step: int, total_steps: int) -> None:
        super().__init__(step, total_steps, "{n_fmt}/{total_fmt}")
        self._recent: collections.deque[Scores] = collections.deque(maxlen=_STEPS_AVERAGED)
        self._total, self._shown_at = total_steps, 0.0

    def advance(self, step: int, metrics: list[Scores], images_per_second: float) -> None:
        self._recent.extend(metrics)
        if time.monotonic() > self._shown_at + _SECONDS_BETWEEN_UPDATES or step == self._total:
            self._shown_at, names = time.monotonic(), [x for x in _FORMATS if x in metrics[0]]
            means = {name: statistics.fmean(x[name] for x in self._recent) for name in names}
            words = "".join(f", {name} {x:{_FORMATS[name]}}" for name, x in means.items())
            self.show(step, f"{words}, {images_per_second:,.0f} images/s")

    def prunes(self, step: int, scores: Scores) -> bool:
        return False
