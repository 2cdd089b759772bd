"""Records a trace of a few steps, for XProf or Perfetto."""

import contextlib
import threading
from typing import Any

import jax

from caps_jax.training import hosts
from caps_jax.training.run import Run

_WARM_UP = 5  # steps
_recording = threading.Lock()


class Profiler:
    """A process can record one trace at a time, so of a sweep's trials the first to ask has it."""

    def __init__(self, run: Run) -> None:
        count = run.config.profile_steps if hosts.leads() else 0
        first = run.step + max(0, min(_WARM_UP, run.program.total_steps - run.step - count))
        self._steps, self._folder = range(first, first + count), run.folder.path / "tensorboard"
        self._trace, self._is_on = contextlib.ExitStack(), False

    def steps(self, done: int, count: int) -> contextlib.AbstractContextManager[Any]:
        """Goes around the call that takes so many more steps."""
        if not max(done, self._steps.start) < min(done + count, self._steps.stop):
            self.close()
        elif not self._is_on and _recording.acquire(blocking=False):
            self._is_on = True
            self._trace.callback(_recording.release)
            self._trace.enter_context(jax.profiler.trace(self._folder))
        return jax.profiler.StepTraceAnnotation("train", step_num=done + 1)

    def close(self) -> None:
        self._trace.close()
