"""One run while it is open: its settings, its folder, and its last checkpoint."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from caps_jax.config.settings import Config
from caps_jax.data.dataset import Split
from caps_jax.data.load import address
from caps_jax.data.splits import record as split_record
from caps_jax.data.splits.holding_out import in_proportion
from caps_jax.runs import checkpoints, records
from caps_jax.runs.checkpoints import Checkpoint
from caps_jax.runs.description import Description, identity_key
from caps_jax.runs.directories import RunDir
from caps_jax.runs.folder import RunFolder
from caps_jax.support.errors import RunError
from caps_jax.support.settings import values_of
from caps_jax.support.writing import write_json, write_together
from caps_jax.training import features, health, hosts, predecessor
from caps_jax.training.parallel import Evaluation, Steps
from caps_jax.training.program import Program
from caps_jax.training.step import State, from_trees, to_trees, with_model

# The settings that decide at which steps the hosts wait for each other.
_TIMING = ("probe_every", "checkpoint_every", "keep_every", "eval_every", "steps_per_call")


class Diverged(RunError):
    """A loss or a weight is not finite."""


class Run:
    """A run and its folder. Nothing is written until it is `opened`.

    Attributes:
        last: Its last checkpoint, on the host, once it is open.
        writer: The thread that writes to the folder, so that no device waits for the disk.
        last_validation: What `evaluate` gave at the last validation in this process.
    """

    last: Checkpoint
    _last_write: Future[None]
    _last_save: Future[None]

    def __init__(
        self,
        config: Config,
        description: Description,
        program: Program,
        directory: RunDir,
        devices: Sequence[Any] = (),
    ) -> None:
        self.config, self.description = config, description
        self.program, self.dataset = program, program.dataset
        self.folder = RunFolder(directory, description)
        self.devices = list(devices) or program.devices
        self.hyper = program.hyperparameters(config)
        self.last_validation: Evaluation | None = None

    def check(self) -> None:
        """Refuses a folder that holds anything else, and hosts that would take different steps."""
        steps = identity_key(self.description), values_of(self.config, _TIMING)
        hosts.check_same(steps, "their settings or data")
        hosts.run_on_primary_and_broadcast(self.folder.check_contents)

    @property
    def steps(self) -> Steps:
        return self.program.steps_on(self.devices)

    @property
    def step(self) -> int:
        return self.last.step

    @property
    def last_state(self) -> State:
        return from_trees(self.last.trees, self.program.shapes)

    @property
    def tested_state(self) -> State:
        """The last state or, if the run keeps its best model, that state with the best in it."""
        best = self.last.best
        return with_model(self.last_state, best.model) if best else self.last_state

    def saved_state(self, step: int | None = None) -> State:
        """Reads the state at a step from the folder. By default it is the newest."""
        _, trees = checkpoints.restore(self.folder.path, step, **to_trees(self.program.shapes))
        return from_trees(trees, self.program.shapes)

    @functools.cached_property
    def inputs(self) -> dict[str, Split]:
        """The splits as the steps take them: images, or a frozen stem's features."""
        if not self.program.on_features:
            return self.dataset.splits
        learner, device = self.program.image_learner, self.steps.group.local_device
        splits = features.precompute(learner, self.tested_state, self.dataset, device)
        self.program.features = splits
        return splits

    @property
    def is_saving(self) -> bool:
        return not self._last_save.done()

    @contextlib.contextmanager
    def opened(self, lacks_files: Callable[[], object] = lambda: False) -> Iterator[None]:
        """Restores the newest checkpoint, or saves the first.

        A finished run is only read, unless it `lacks_files`.
        """
        with contextlib.ExitStack() as claims, ThreadPoolExecutor(1, "writer") as self.writer:
            self._last_write = self._last_save = self.writer.submit(lambda: None)
            self.last = hosts.run_on_primary_and_broadcast(lambda: self._open(claims, lacks_files))
            yield
            self.wait()

    def warm_up(self) -> None:
        """Compiles the evaluation and the probe now, so that no training step waits for them."""
        state, size = self.tested_state, self.program.probe_size
        self.steps.evaluate(state, self.hyper, self.inputs["test"].take(slice(1)))
        if size:
            images = self.inputs["train"].images[np.zeros(size, int)]
            health.summarize(self.steps.trace(state, self.hyper, images))

    def write(self, job: Callable[..., object], *args: Any) -> None:
        """Queues a job that writes to the folder, behind all earlier ones.

        Once a job has failed, later ones are skipped, and `write` and `wait` raise its error.
        """
        before = self._last_write
        if before.done():
            before.result()

        def run_job() -> None:
            before.result()
            with self.folder.writing():
                job(*args)

        self._last_write = self.writer.submit(run_job)

    def save(self, checkpoint: Checkpoint) -> None:
        """Queues a save. It first waits for the one before, so that copies do not pile up."""
        self.last = checkpoint
        if hosts.is_primary():
            self._last_save.result()
            self.write(self._save, checkpoint)
            self._last_save = self._last_write

    def wait(self) -> None:
        """Returns when all queued writes are done, or raises why one failed."""
        # Asking in the thread also waits for what was submitted to it directly.
        outcome = self.writer.submit(self._last_write.result)
        hosts.run_on_primary_and_broadcast(outcome.result)

    def write_split_files(self) -> None:
        files = self.program.split_files
        write_together({self.folder.path / name: content for name, content in files.items()})

    def give_up(self, file_name: str, record: dict[str, Any]) -> None:
        """Records why a sweep takes the run no further. Call it outside `opened`, after a pull."""
        with self.folder.writing(), self.folder.claimed(address(self.config.dataset)):
            self.folder.remove_verdicts()
            write_json(self.folder.path / file_name, record)
            self.folder.directory.push()

    def scored_rows(self, split: str) -> np.ndarray | slice:
        return in_proportion(self.dataset.splits[split].labels, self.config.eval_limit)

    def scored(self, split: str) -> Split:
        """Returns the validation or test `inputs`, within --eval_limit."""
        return self.inputs[split].take(self.scored_rows(split))

    def evaluate(
        self,
        state: State,
        split: str,
        subset: np.ndarray | slice = slice(None),
        dealt: list[Split] | None = None,
    ) -> Evaluation:
        """Scores a `subset` of a split's scored rows. `dealt` is as in `Steps.evaluate`."""
        masks = self.dataset.own_masks.get(split)
        masks = None if masks is None else masks[self.scored_rows(split)][subset]
        return self.steps.evaluate(state, self.hyper, self.scored(split).take(subset), masks, dealt)

    def check_finite(self, value: float, what: str, step: int) -> None:
        if not math.isfinite(value):
            self.wait()
            raise self._diverged(what, step)

    def _diverged(self, what: str, step: int) -> Diverged:
        steps = records.checkpoint_steps(self.folder.path) if hosts.is_primary() else []
        kept = f"; the checkpoint of step {steps[-1]} is kept" if steps else ""
        return Diverged(f"{what} is not finite at step {step}{kept}: try a lower --learning_rate")

    def _open(self, claims: contextlib.ExitStack, lacks_files: Callable[[], object]) -> Checkpoint:
        folder, first = self.folder, None
        folder.directory.pull()
        if not folder.has_begun():  # This may be refused, so it comes before anything is written.
            first = predecessor.first_checkpoint(self.config, self.program)
        with folder.writing():
            has_ended = folder.has_ended()
            if not has_ended or lacks_files():
                claims.enter_context(folder.claimed(address(self.config.dataset)))
            if first and not folder.has_begun():
                self.write(self.write_split_files)
                self.save(first)
            else:
                self.last = folder.restore(to_trees(self.program.shapes))
                split_record.check(folder.path)
                if not has_ended:
                    self.write(folder.tidy)
            if not has_ended:
                self.write(folder.remove_verdicts)
                self.write(folder.rewind_log, self.step)
        return self.last

    def _save(self, checkpoint: Checkpoint) -> None:
        # A module's other variables, and an optimiser's state, may be infinite by design.
        params = from_trees(checkpoint.trees, self.program.shapes).params
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(params)):
            raise self._diverged("a weight", checkpoint.step)
        self.folder.save(checkpoint, self.config.keep_checkpoints, self.config.keep_every)
        self.folder.directory.push()
