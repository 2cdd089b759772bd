"""One run: its settings, its folder, and its state as last saved."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import jax
import numpy as np

from caps_jax.data import earlier
from caps_jax.data.dataset import Split
from caps_jax.data.load import address
from caps_jax.data.source import Reading
from caps_jax.data.splits import in_proportion
from caps_jax.models import saved
from caps_jax.storage.places import Place, at
from caps_jax.support.errors import RunError
from caps_jax.training import features, hosts, starts
from caps_jax.training.config import Config
from caps_jax.training.folder import Checkpoint, RunFolder, with_model
from caps_jax.training.hyperparameters import Hyperparameters
from caps_jax.training.identity import folder_name
from caps_jax.training.parallel import Steps
from caps_jax.training.planning import RUNS
from caps_jax.training.program import Program
from caps_jax.training.selection import Best, Scores
from caps_jax.training.step import State
from caps_jax.training.writer import Writer

# The settings that decide at which steps the hosts wait for each other.
_TIMING = ("probe_every", "checkpoint_every", "keep_every", "eval_every", "steps_per_call")


class Diverged(RunError):
    """A loss or a weight is not finite."""


class Run:
    """A run and its folder. It writes nothing until it is opened.

    Attributes:
        last: Its checkpoint as last saved, on the host, once it is open.
        trained_in: The folder of another run whose weights it takes, having no need to train.
    """

    last: Checkpoint

    def __init__(
        self,
        config: Config,
        program: Program,
        place: Place | None = None,
        devices: Sequence[Any] = (),
    ) -> None:
        self.config, self.program, self.dataset = config, program, program.dataset
        self.devices = list(devices) or program.devices
        self.hyper = Hyperparameters.of(config, self.dataset.image_shape)
        self.description = config.describe(self.dataset)
        if place is None:
            hosts.agreed((place := at(config.workdir or RUNS / folder_name(self.description))).peek)
        self.folder = RunFolder(place, self.description)
        self.trained_in: Path | None = None
        self.last_validation: Scores | None = None
        self._saving: Future[None] | None = None

    def check(self) -> None:
        """Refuses a folder that holds anything else, and hosts that would take other steps."""
        settings = (getattr(self.config, name) for name in _TIMING)
        hosts.check_same((self.description, *settings), "their settings or data")
        hosts.agreed(self.folder.check_owner)

    @property
    def steps(self) -> Steps:
        return self.program.steps_on(self.devices)

    @property
    def step(self) -> int:
        return int(self.last.state.step)

    @property
    def state(self) -> State:
        """The state that is tested: the last, or that with the best model in it."""
        state, _, best = self.last
        return with_model(state, best.model) if best else state

    @functools.cached_property
    def inputs(self) -> dict[str, Split]:
        """The splits as the steps take them: images, or a frozen stem's features."""
        if not self.program.on_features:
            return self.dataset.splits
        splits = features.of(self.program.whole, self.state, self.dataset, self.steps.here)
        self.program.features = splits  # So they stay in memory for the next trial.
        return splits

    @property
    def is_saving(self) -> bool:
        return self._saving is not None and not self._saving.done()

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Restores the newest checkpoint or saves the first. A finished run is only read."""
        with contextlib.ExitStack() as stack:
            claims = stack.enter_context(contextlib.ExitStack())
            self.writer = stack.enter_context(contextlib.closing(Writer()))
            leaves, seconds, best = hosts.agreed(lambda: self._open(claims))
            state = jax.tree.unflatten(jax.tree.structure(self.program.shapes), leaves)
            self.last = Checkpoint(state, seconds, best)
            yield
            self.wait()

    def warm_up(self) -> None:
        """Compiles the evaluation and the probe now, and not when they are first due."""
        test, size = self.inputs["test"], self.program.probe_size
        self.steps.evaluate(self.state, self.hyper, test.take(slice(1)))
        if size:
            self.steps.trace(
                self.state, self.hyper, self.inputs["train"].images[np.zeros(size, int)]
            )

    def save(self, checkpoint: Checkpoint) -> None:
        """Starts to save. It waits for the save before, so that copies do not pile up."""
        self.last = checkpoint
        if hosts.leads():
            if self._saving:
                self._saving.result()
            self._saving = self.writer.submit(self._save, checkpoint)

    def wait(self) -> None:
        """Returns when all that was to be written has been, or raises why it was not."""
        hosts.agreed(self.writer.wait)

    def give_up(self, name: str, record: dict[str, Any]) -> None:
        """Records why a sweep goes no further with it. It must be pulled, and not open."""
        with self.folder.writing(), self.folder.claimed(self._origin()):
            self.folder.write(name, record)
            self.folder.place.push()

    def scored_rows(self, split: str) -> np.ndarray | slice:
        return in_proportion(self.dataset.splits[split].labels, self.config.eval_limit)

    def scored(self, split: str) -> Split:
        """The validation or test `inputs`, within --eval_limit."""
        return self.inputs[split].take(self.scored_rows(split))

    def check_finite(self, value: float, what: str, step: int) -> None:
        if not math.isfinite(value):
            self.wait()
            raise self._diverged(what, step)

    def _diverged(self, what: str, step: int) -> Diverged:
        steps = saved.checkpoint_steps(self.folder.path) if hosts.leads() else []
        kept = f"; the checkpoint of step {steps[-1]} is kept" if steps else ""
        return Diverged(f"{what} is not finite at step {step}{kept}: try a lower --learning_rate")

    def _origin(self) -> dict[str, Any]:
        """The edition, and the flags with which the data can be read again."""
        data = {name: getattr(self.config, name) for name in Reading.settings()}
        del data["pixel_range"]  # config.json has the one that was used.
        return {
            "edition": self.dataset.edition,
            "data": {"dataset": address(self.config.dataset)} | data,
        }

    def _open(self, claims: contextlib.ExitStack) -> tuple[list[np.ndarray], float, Best | None]:
        folder, start = self.folder, None
        folder.place.pull()
        if not folder.has_begun():
            start = starts.first(self)  # It can be refused, so it comes before any writing.
        with folder.writing():
            if not (has_ended := folder.has_ended()):
                claims.enter_context(folder.claimed(self._origin()))
            if start and not folder.has_begun():
                self.writer.submit(self._write, earlier.remember, self.dataset, folder.path)
                self.save(start)
            else:
                self.last = folder.restore(self.program.shapes)
            if self.step < self.program.total_steps:  # It had begun by itself.
                self.trained_in = None
            if not has_ended:
                self.writer.submit(self._write, self._trim_log, self.step)
        return jax.tree.leaves(self.last.state), self.last.seconds, self.last.best

    def _trim_log(self, step: int) -> None:
        if not self.folder.log.path.exists() and (records := starts.earlier_log(self)):
            self.folder.log.begin_with(records)
        self.folder.log.cut(step)

    def _write(self, job: Callable[..., object], *arguments: Any) -> None:
        with self.folder.writing():
            job(*arguments)

    def _save(self, checkpoint: Checkpoint) -> None:
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(checkpoint.state)):
            raise self._diverged("a weight", int(checkpoint.state.step))
        with self.folder.writing():
            self.folder.save(checkpoint, self.config.keep_checkpoints, self.config.keep_every)
        self.folder.place.push()
