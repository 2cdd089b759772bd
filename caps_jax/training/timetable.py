"""Knows after which steps a run pauses, and how many steps a call to the devices should take."""

import itertools
import math

from caps_jax.config.settings import Config

_STEPS_BETWEEN_VALIDATIONS = 200  # By default it is rounded up to whole epochs.
_CURVE_POINTS, _STEPS_BETWEEN_POINTS = 10, 10
_CALL_IN_STEPS = 4  # A call takes the host about as long as so many steps of a small network.
_PAUSES_PLANNED = 100


class Timetable:
    """The steps after which a run is validated, probed or saved.

    Attributes:
        curve_steps: Steps after which a sweep's trial scores a sample of the validation split.
    """

    def __init__(self, config: Config, train_size: int, is_trial: bool = False) -> None:
        self.total_steps = config.total_steps(train_size)
        self.probe_every = config.probe_every or max(50, self.total_steps // 100)
        self.save_every = [x for x in (config.checkpoint_every, config.keep_every) if x]
        has_curve = is_trial and not config.eval_every
        points = min(_CURVE_POINTS, self.total_steps // _STEPS_BETWEEN_POINTS) if has_curve else 0
        self.curve_steps = tuple(self.total_steps * n // points for n in range(1, points))
        # Validations are counted in examples, since epochs end within steps.
        self._batch_size = config.batch_size
        epochs = math.ceil(_STEPS_BETWEEN_VALIDATIONS * config.batch_size / train_size)
        self._validate_every = epochs * train_size
        if config.eval_every:
            self._validate_every = config.eval_every * config.batch_size

    def next_validation(self, step: int) -> int:
        validations = step * self._batch_size // self._validate_every
        examples = (validations + 1) * self._validate_every
        return min(math.ceil(examples / self._batch_size), self.total_steps)

    def next_pause(self, step: int) -> int:
        periodic = [step - step % x + x for x in (self.probe_every, *self.save_every)]
        curve = [x for x in self.curve_steps if x > step]
        return min(self.next_validation(step), *periodic, *curve)

    def steps_per_call(self, most: int) -> int:
        """Returns the length of a call that wastes the least time.

        A call has a fixed length, so the steps beyond a pause are computed and thrown away.
        """
        pauses = [0]
        while pauses[-1] < self.total_steps and len(pauses) <= _PAUSES_PLANNED:
            pauses.append(self.next_pause(pauses[-1]))
        gaps = [end - start for start, end in itertools.pairwise(pauses)]

        def time_in_steps(length: int) -> int:
            return sum(math.ceil(gap / length) for gap in gaps) * (length + _CALL_IN_STEPS)

        return min(range(1, most + 1), key=time_in_steps)
