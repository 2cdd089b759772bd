"""Writes a run's folder while the run trains: its lock, its records, its log and checkpoints."""

import contextlib
import functools
import importlib.metadata
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from caps_jax.kernels.sources import package_digest
from caps_jax.runs import checkpoints, directories, migration, records
from caps_jax.runs.checkpoints import Checkpoint
from caps_jax.runs.description import Description, differences, read_description
from caps_jax.runs.directories import RunDir
from caps_jax.runs.outputs import recognises
from caps_jax.runs.records import BEST_PREFIX, CHECKPOINTS, LOCK, UNFINISHED_CHECKPOINT
from caps_jax.support.errors import FolderInUse, RunError
from caps_jax.support.version import __version__
from caps_jax.support.writing import TEMPORARY_PREFIX, write_json, write_text


class RunFolder:
    """A folder that is new or empty, or that holds the described run."""

    def __init__(self, directory: RunDir, description: Description) -> None:
        self.directory, self.path, self._description = directory, directory.path, description
        self._saved_best_step: int | None = None
        self._found: list[int] = []  # The steps of the checkpoints that were there on resuming.

    def __str__(self) -> str:
        return self.directory.address

    def check_contents(self) -> None:
        """Raises RunError, having changed nothing, if the folder holds anything but this run."""
        cure = "choose another --workdir"
        if not self.path.exists():
            return
        if not self.path.is_dir():
            raise RunError(f"{self.path} is not a folder: {cure}")
        # origin.json is written first, so a process that was killed may have left only that.
        # Another program may have a file of that name too.
        names, origin = self.directory.contents(), self.path / records.ORIGIN
        is_empty = not names or (names == {origin.name} and recognises(records.read_record, origin))
        if not is_empty and not (self.path / records.CONFIG).exists():
            raise RunError(f"{self} is not empty and holds no run: {cure}")
        records.check_no_links(self.path)
        if is_empty:
            return
        if changes := differences(read_description(self.path), self._description):
            if changes.keys() & {"steps", "epochs"} and not self._description.init_digest:
                cure += f", and to train this run further add --continue_from={self}"
            changed = "; ".join(changes.values())
            raise RunError(f"{self} holds a run with other settings ({changed}): {cure}")

    @contextlib.contextmanager
    def claimed(self, data_location: str | None) -> Iterator[None]:
        """Locks the folder and, if it is new, writes origin.json and config.json."""
        with locked(self.path):
            self.check_contents()
            self.directory.take_over()
            if not (self.path / records.CONFIG).exists():
                origin = {"data": {"dataset": data_location}, "versions": current_versions()}
                write_json(self.path / records.ORIGIN, origin)
                write_json(self.path / records.CONFIG, self._description.to_json())
            yield

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Turns a failure to write into the RunError that ends the run."""
        try:
            yield
        except OSError as error:
            steps = records.checkpoint_steps(self.path)
            kept = f"The checkpoint of step {steps[-1]} is kept. " if steps else ""
            raise RunError(
                f"cannot write to {self.path}: {error.strerror or error}. {kept}"
                "Once that is put right, the same command resumes"
            ) from error

    def has_begun(self) -> bool:
        """Returns whether there should be a checkpoint. The first is saved before any log."""
        has_log = (self.path / records.LOG).exists()
        return has_log or self.has_ended() or bool(records.checkpoint_steps(self.path))

    def has_ended(self) -> bool:
        return read_result(self.path) is not None

    def remove_verdicts(self) -> None:
        """Removes the records of why a sweep once gave the run up."""
        for name in (records.FAILURE, records.PRUNED):
            (self.path / name).unlink(missing_ok=True)

    def append_log(self, lines: list[dict[str, Any]]) -> None:
        with (self.path / records.LOG).open("a", encoding="utf-8") as file:
            file.write("".join(json.dumps(x) + "\n" for x in lines))

    def rewind_log(self, step: int) -> None:
        """Drops the lines after a step. A run that continues another starts with that one's log.

        The log is written as a new file, so that no append can reach a hard link to the old one.
        """
        log, earlier = self.path / records.LOG, self._description.training["continue_from"]
        source = directories.readable(earlier) if earlier and not log.exists() else self.path
        lines = [x for x in records.read_log(source) if x["step"] <= step]
        if lines or log.exists():
            write_text(log, "".join(json.dumps(x) + "\n" for x in lines))

    def restore(self, like: dict[str, Any]) -> Checkpoint:
        """Returns the newest checkpoint. `like` has examples of its trees."""
        checkpoint = checkpoints.restore_newest(self.path, like)
        self._saved_best_step = checkpoint.best.step if checkpoint.best else None
        return checkpoint

    def save(self, checkpoint: Checkpoint, keep_newest: int, keep_every: int | None) -> None:
        """Saves a checkpoint, and removes those that are no longer to be kept."""
        folder, best = self.path / CHECKPOINTS, checkpoint.best
        notes: dict[str, Any] = {"training_seconds": checkpoint.seconds}
        try:
            if best:
                notes["best"] = {"step": best.step, "scores": best.scores, "misses": best.misses}
            if best and best.step != self._saved_best_step:
                name = f"{BEST_PREFIX}{best.step}"
                shutil.rmtree(folder / name, ignore_errors=True)  # A killed process may leave one.
                checkpoints.save(self.path, name, {}, model=best.model)
                self._saved_best_step = best.step
            # With this note, a process that resumes can finish a removal that was cut short.
            notes["replaces"] = self._outdated(checkpoint.step, keep_newest, keep_every)
            checkpoints.save(self.path, checkpoint.step, notes, **checkpoint.trees)
        except BaseException:
            self._remove([])
            raise
        self._remove(notes["replaces"])

    def tidy(self) -> None:
        """Removes what a process that was killed in a save has left behind."""
        notes, _ = checkpoints.restore(self.path)
        names = {x.name for x in (self.path / CHECKPOINTS).iterdir()}
        self._remove(sorted(names.intersection(notes.get("replaces", ()))))
        self._found = records.checkpoint_steps(self.path)

    def _remove(self, names: list[str]) -> None:
        """Removes these checkpoints and all unfinished ones. None is ever left in part."""
        folder = self.path / CHECKPOINTS
        for name in names:
            (folder / name).rename(folder / f"{name}{UNFINISHED_CHECKPOINT}-old")
        for unfinished in folder.glob(f"*{UNFINISHED_CHECKPOINT}*"):
            shutil.rmtree(unfinished, ignore_errors=True)

    def _outdated(self, new_step: int, keep_newest: int, keep_every: int | None) -> list[str]:
        """Returns the checkpoints to remove. Each that stays keeps the best model of its time.

        Those that an earlier command has kept for good also stay, whatever its flags were.
        """
        steps = [*records.checkpoint_steps(self.path), new_step]
        old = [x for x in steps[:-keep_newest] if not keep_every or x % keep_every]
        old = [x for x in old if x not in self._found[:-keep_newest]]
        folders = (self.path / CHECKPOINTS).glob(f"{BEST_PREFIX}*")
        names = (folder.name.removeprefix(BEST_PREFIX) for folder in folders)
        bests = {int(name) for name in names if name.isdecimal()}
        needed = {max((x for x in bests if x <= step), default=None) for step in {*steps} - {*old}}
        unneeded = bests - needed - {self._saved_best_step}
        return [*map(str, old), *(f"{BEST_PREFIX}{step}" for step in unneeded)]


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Makes the folder if need be, and keeps other processes out of it."""
    path = folder / LOCK
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if path.exists() and path.stat().st_nlink > 1:
            path.unlink()  # Locking would empty the file under its other name too.
        lock = filelock.FileLock(path).acquire(blocking=False)
    except filelock.Timeout:
        raise FolderInUse(
            f"{folder} is in use by another process. If none is running, remove {path}"
        ) from None
    except OSError as error:
        raise RunError(
            f"cannot claim {folder} ({error.strerror or error}): choose another --workdir, or "
            "copy the folder to one that can be written and locked"
        ) from error
    with lock:
        for unfinished in folder.glob(f"{TEMPORARY_PREFIX}*"):
            unfinished.unlink()
        yield


def read_result(run: Path) -> dict[str, Any] | None:
    """Returns the contents of result.json, or None if the run has yet to be scored."""
    result = records.read_record(run / records.RESULT)
    if result is None or "test_loss" not in result:
        return None
    if "run" in result and result["run"] != run_digest(run):
        cure = "remove it, and the same command scores this run"
        raise RunError(f"{run / records.RESULT} is another run's: {cure}")
    return migration.upgrade_result(result, run)


def run_digest(run: Path) -> str:
    """Returns a hash of a run's config.json, which its result.json holds as "run"."""
    return records.digest(json.dumps(records.read_record(run / records.CONFIG), sort_keys=True))


@functools.cache
def current_versions() -> dict[str, str]:
    """Returns the versions of the running code. "sources" changes with any edit to the package."""
    others = {name: importlib.metadata.version(name) for name in ("jax", "flax", "optax")}
    return {"caps_jax": __version__, "sources": package_digest(), **others}
