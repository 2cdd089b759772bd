"""Records a trace of a few steps, for XProf or Perfetto."""

import contextlib
from typing import Any

import jax

from caps_jax.training import hosts
from caps_jax.training.run import Run

_WARM_UP = 5  # steps


class Profiler:
    def __init__(self, run: Run, steps_left: int) -> None:
        count = run.config.profile_steps if hosts.leads() else 0
        first = 1 + max(0, min(_WARM_UP, steps_left - count))
        self._steps, self._folder = range(first, first + count), run.folder.path / "tensorboard"
        self._trace = contextlib.ExitStack()

    def step(self, local_step: int) -> contextlib.AbstractContextManager[Any]:
        if local_step not in self._steps:
            self.close()
        elif local_step == self._steps.start:
            self._trace.enter_context(jax.profiler.trace(self._folder))
        return jax.profiler.StepTraceAnnotation("train", step_num=local_step)

    def close(self) -> None:
        self._trace.close()
