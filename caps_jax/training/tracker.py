"""Does all that happens to a run between steps: logging, validating, probing and saving."""

import collections
import math
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from caps_jax.data.dataset import Split
from caps_jax.data.splits.holding_out import in_proportion
from caps_jax.runs.checkpoints import Best, Checkpoint
from caps_jax.runs.tensorboard import EventFile
from caps_jax.support import console
from caps_jax.support.errors import RunError
from caps_jax.tasks.task import Scores
from caps_jax.training import health, hosts
from caps_jax.training.optimizers import warmup_steps
from caps_jax.training.run import Run
from caps_jax.training.step import State, model_of, to_trees

CURVE_EXAMPLES = 1000

Logger = Callable[[int, dict[str, Any]], object]  # A user's function of a step and its metrics.
_Line = tuple[int, dict[str, Any]]  # A step, and what is logged for it.

_STEPS_AVERAGED = 20  # in the progress bar
_FORMATS = {"loss": ".4f", "accuracy": ".1%"}
_SECONDS_BETWEEN_UPDATES = 0.1


class Callback:
    """Receives a run's progress. A progress bar and a sweep each have a subclass.

    Attributes:
        pruning_steps: Further steps after which the run is validated, and `should_prune` is asked.
    """

    pruning_steps: tuple[int, ...] = ()

    def on_steps(self, step: int, metrics: list[Scores], images_per_second: float) -> None:
        """Receives the metrics of each new step up to `step`."""

    def on_log(self, step: int, record: dict[str, Any]) -> None:
        """Receives each new line of metrics.jsonl, in the primary process."""

    def say(self, line: str) -> None:
        console.say(line)

    def should_prune(self, step: int, scores: Scores) -> bool:
        return False


class Tracker:
    """Follows an open run, and knows what is due after each step.

    Attributes:
        seconds: The time spent on training steps, by this process and any before it.
        is_pruned: Whether the callback has stopped the run.
    """

    def __init__(self, run: Run, callback: Callback) -> None:
        self.run, self.callback = run, callback
        self.total_steps = run.program.total_steps
        self.is_pruned = False
        self.seconds, self._best = run.last.seconds, run.last.best
        self._dealt_validation: list[Split] | None = None
        if run.steps.feeding.held:
            self._dealt_validation = list(run.steps.deal(run.scored("validation")))
        if self._best:  # Its saved scores may be from other settings, as after --continue_from.
            scores = run.evaluate(run.tested_state, "validation").scores
            self._best = self._best._replace(scores=scores)
        config, train = run.config, run.dataset.train
        self._first_step, self._earlier_seconds = run.step, self.seconds
        self._timetable = run.program.timetable
        self._saved_at = time.monotonic()
        self._probed = np.linspace(0, train.size - 1, run.program.probe_size, dtype=int)
        frequencies = run.program.task.class_frequencies(run.dataset)
        warmup = warmup_steps(config, self.total_steps)
        self._plateaus = health.Plateaus(config, frequencies, warmup)
        self._events: EventFile | None = None

    def close(self) -> None:
        self._dealt_validation = None
        # Unlike a job of `run.write`, this one runs even after a write has failed.
        self.run.writer.submit(lambda: self._events.close() if self._events else None)

    def has_ended(self, step: int) -> bool:
        patience = self.run.config.patience
        is_out_of_patience = bool(patience and self._best and self._best.misses >= patience)
        return step >= self.total_steps or self.is_pruned or is_out_of_patience

    def next_due(self, step: int) -> int:
        """Returns the next step after which `after_step` has work, apart from a timed save."""
        further = [x for x in self.callback.pruning_steps if x > step]
        return min([self._timetable.next_pause(step), *further])

    @property
    def is_time_to_save(self) -> bool:
        late = time.monotonic() > self._saved_at + self.run.config.checkpoint_seconds
        return late and not self.run.is_saving

    def record(self, last: int, each: list[Scores]) -> None:
        """Logs and checks the metrics of consecutive steps, which end with step `last`."""
        lines: list[_Line] = []
        for step, metrics in enumerate(each, last - len(each) + 1):
            if not math.isfinite(metrics["loss"]):
                self._log_all(lines)
                self.run.check_finite(metrics["loss"], "the loss", step)
            if step % self.run.config.log_every == 0 or step == self.total_steps:
                lines.append((step, metrics))
            warning = self._plateaus.observe(step, metrics)
            if warning:
                self.callback.say(f"Step {step:,}: {warning}")
                lines.append((step, {"warning": warning}))
        self._log_all(lines)
        images = (last - self._first_step) * self.run.config.batch_size
        self.callback.on_steps(last, each, images / (self.seconds - self._earlier_seconds))

    def after_step(self, step: int, state: State, should_save: bool) -> None:
        """Does what is due after a step. Every earlier step must have been recorded."""
        run, timetable = self.run, self._timetable
        is_regular = timetable.next_validation(step - 1) == step
        if (is_regular or step in self.callback.pruning_steps) and run.dataset.validation.size:
            scores = self._validate(step, state)
            if is_regular and run.config.keeps_best:
                self._update_best(step, state, scores)
            if step in self.callback.pruning_steps:
                self.is_pruned = self.callback.should_prune(step, scores)
        # A curve would jump if its last point were on more examples than the others.
        if step in timetable.curve_steps or (timetable.curve_steps and step == self.total_steps):
            self._validate_sample(step, state)
        is_probe_due = is_regular or step % timetable.probe_every == 0
        if is_probe_due and len(self._probed) and hosts.is_primary():
            trace = run.steps.trace(state, run.hyper, run.inputs["train"].images[self._probed])
            self._log(step, health.diagnostics(trace))
        is_save_due = any(step % x == 0 for x in timetable.save_every)
        if should_save or is_save_due or self.has_ended(step):
            run.save(Checkpoint(_on_host(to_trees(state)), self.seconds, self._best))
            self._saved_at = time.monotonic()

    def _validate(self, step: int, state: State) -> Scores:
        run, monitor = self.run, self.run.program.monitor
        run.last_validation = run.evaluate(state, "validation", dealt=self._dealt_validation)
        scores = run.last_validation.scores
        run.check_finite(scores["loss"], "the validation loss", step)
        self._log(step, {f"validation_{name}": value for name, value in scores.items()})
        if monitor.name not in scores:
            raise RunError(f"--monitor: these validation images give no {monitor.name}")
        words = f"loss {scores['loss']:.4f}"
        if monitor.name != "loss":
            words = f"{monitor.name} {monitor.in_words(scores[monitor.name])} and {words}"
        self.callback.say(f"Step {step:,}: validation {words}")
        return scores

    def _validate_sample(self, step: int, state: State) -> None:
        rows = in_proportion(self.run.scored("validation").labels, CURVE_EXAMPLES)
        scores = self.run.evaluate(state, "validation", rows).scores
        monitor = self.run.program.monitor
        if math.isfinite(scores.get(monitor.name, math.nan)):
            self._log(step, {monitor.sample_column: scores[monitor.name]})

    def _update_best(self, step: int, state: State, scores: Scores) -> None:
        best, merit = self._best, self.run.program.monitor.merit
        if best and merit(scores) <= merit(best.scores):
            self._best = best._replace(misses=best.misses + 1)
        else:
            self._best = Best(step, scores, _on_host(model_of(state)))

    def _log(self, step: int, record: dict[str, Any]) -> None:
        self._log_all([(step, record)])

    def _log_all(self, lines: list[_Line]) -> None:
        if lines and hosts.is_primary():
            self.run.write(self._write, lines)
            for step, record in lines:
                self.callback.on_log(step, record.copy())

    def _write(self, lines: list[_Line]) -> None:
        self._events = self._events or EventFile(self.run.folder.path, self._first_step)
        self.run.folder.append_log([{"step": step} | record for step, record in lines])
        for step, record in lines:
            self._events.write(step, record)


def _on_host(tree: Any) -> Any:
    """Returns a copy, since the next step reuses the device's buffers."""
    return jax.tree.map(np.array, jax.copy_to_host_async(tree))


class Bar:
    """Shows how far some work has come, a few words, and the time left."""

    def __init__(self, done: float, total: float, counter: str, is_shown: bool = True) -> None:
        layout = "{percentage:3.0f}%|{bar}| " + counter + "{desc}, {remaining} left"
        options = {"miniters": 0, "smoothing": 0.05, "disable": not is_shown}
        self._bar = console.progress_bar(total, initial=done, bar_format=layout, **options)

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


class Progress(Bar, Callback):
    """The progress bar of a single run, with its recent loss and accuracy, and its speed."""

    def __init__(self, step: int, total_steps: int, logger: Logger | None = None) -> None:
        super().__init__(step, total_steps, "{n_fmt}/{total_fmt}", hosts.is_primary())
        self._logger = logger
        self._recent: collections.deque[Scores] = collections.deque(maxlen=_STEPS_AVERAGED)
        self._total, self._shown_at = total_steps, 0.0

    def on_steps(self, step: int, metrics: list[Scores], images_per_second: float) -> None:
        self._recent.extend(metrics)
        if time.monotonic() > self._shown_at + _SECONDS_BETWEEN_UPDATES or step == self._total:
            self._shown_at = time.monotonic()
            names = [name for name in _FORMATS if name in metrics[0]]
            means = {name: statistics.fmean(x[name] for x in self._recent) for name in names}
            words = "".join(f", {name} {x:{_FORMATS[name]}}" for name, x in means.items())
            self.show(step, f"{words}, {images_per_second:,.0f} images/s")

    def on_log(self, step: int, record: dict[str, Any]) -> None:
        if self._logger:
            self._logger(step, record)
