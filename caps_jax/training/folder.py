"""The run folder: claiming it, and what is written there. docs/runs.md has the format."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from flax import nnx

from caps_jax.models import checkpoints, saved
from caps_jax.support.errors import RunError
from caps_jax.support.writing import write_json
from caps_jax.training import locks, versions
from caps_jax.training.identity import differences
from caps_jax.training.log import Log
from caps_jax.training.step import State


class RunFolder:
    """A folder that is new, empty, or holds the described run."""

    def __init__(self, path: Path, description: saved.Description) -> None:
        self.path, self.log = path, Log(path)
        self._description = description
        self._failure = path / "failure.json"

    @contextlib.contextmanager
    def claimed(self, origin: dict[str, Any]) -> Iterator[None]:
        with locks.locked(self.path):
            self.check_owner()
            if not (self.path / saved.CONFIG_FILE).exists():
                origin = origin | {"versions": versions.current()}
                write_json(self.path / saved.ORIGIN_FILE, origin)
                write_json(self.path / saved.CONFIG_FILE, self._description.as_json())
            yield

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Turns a failure to write into the line that ends the run."""
        try:
            yield
        except OSError as error:
            steps = saved.checkpoint_steps(self.path)
            kept = f"The checkpoint of step {steps[-1]} is kept. " if steps else ""
            raise RunError(
                f"cannot write to {self.path}: {error.strerror or error}. {kept}"
                "Once that is put right, the same command resumes"
            ) from error

    def has_begun(self) -> bool:
        """Whether there should be a checkpoint: the first is saved before any of these exist."""
        logged = self.log.path.exists() or self.has_ended()
        return logged or bool(saved.checkpoint_steps(self.path))

    def has_ended(self) -> bool:
        return self.result() is not None

    def save(self, state: State, notes: dict[str, Any], keep: int, every: int | None) -> None:
        """Saves a checkpoint, and then keeps the `keep` newest and the multiples of `every`."""
        folder = self.path / saved.CHECKPOINTS
        try:
            checkpoints.save(self.path, int(state.step), self._description, notes, **_trees(state))
            for step in saved.checkpoint_steps(self.path)[:-keep]:
                if not every or step % every:
                    (folder / str(step)).rename(folder / f"{step}{checkpoints.UNFINISHED}-old")
        finally:
            for unfinished in folder.glob(f"*{checkpoints.UNFINISHED}*"):
                shutil.rmtree(unfinished, ignore_errors=True)

    def restore(self, like: State, step: int | None = None) -> tuple[State, dict[str, Any]]:
        """A checkpoint's state and notes, by default the newest's."""
        try:
            notes, trees = checkpoints.restore(self.path, self._description, step, **_trees(like))
        except (FileNotFoundError, ValueError) as error:
            raise RunError(f"cannot open the run: {error}") from error
        model = nnx.merge_state(like.params, like.variables)
        nnx.replace_by_pure_dict(model, trees["model"])
        params, variables = nnx.split_state(model, nnx.Param, ...)
        optimizer = jax.tree.map_with_path(
            lambda path, _: trees["optimizer"][_name(path)], like.optimizer
        )
        return State(trees["optimizer"]["step"], params, variables, optimizer), notes

    def result(self) -> dict[str, Any] | None:
        return saved.read_result(self.path)

    def write_result(self, result: dict[str, Any]) -> None:
        with self.writing():
            write_json(self.path / saved.RESULT_FILE, result)

    def failure(self) -> str | None:
        """Why a sweep gave this run up, if it did."""
        return (saved.read_record(self._failure, "reason") or {}).get("reason")

    def write_failure(self, reason: str) -> None:
        with self.writing():
            write_json(self._failure, {"reason": reason})

    def check_owner(self) -> None:
        """Raises RunError, having touched nothing, if the folder holds anything else.

        If it holds this run under other names or idle settings, those are taken over.
        """
        cure = "choose another --workdir"
        if not self.path.exists():
            return
        if not self.path.is_dir():
            raise RunError(f"{self.path} is not a folder: {cure}")
        begun = saved.read_record(self.path / saved.ORIGIN_FILE, "edition")
        if locks.contents(self.path) <= ({saved.ORIGIN_FILE} if begun else set()):
            return
        try:
            theirs = saved.read_description(self.path)
        except FileNotFoundError:
            raise RunError(f"{self.path} is not empty and holds no run: {cure}") from None
        except ValueError as error:
            raise RunError(f"{error}; {cure}") from error
        if changes := "; ".join(differences(theirs, self._description)):
            raise RunError(f"{self.path} holds a run with other settings ({changes}): {cure}")
        self._description = theirs


def _name(path: Any) -> str:
    """Such as "mu.conv.kernel": a name that does not depend on Flax's or optax's classes."""
    return jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value")


def _trees(state: State) -> dict[str, Any]:
    optimizer = {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(state.optimizer)}
    return {
        "model": nnx.to_pure_dict(nnx.merge_state(state.params, state.variables)),
        "optimizer": optimizer | {"step": state.step},
    }
