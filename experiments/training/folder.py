"""The run folder: claiming it, and what is written there. docs/runs.md has the format."""

import contextlib
import dataclasses
import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import jax
from flax import nnx

from caps_jax.models import saved
from caps_jax.models.trained import name_of
from experiments.data.dataset import Dataset
from experiments.errors import RunError
from experiments.spreadsheet import open_csv, write_rows
from experiments.training.step import State

LOCK = ".lock"
_UNFINISHED = ".unfinished"  # A file has this name until it is whole.


def default_path(description: saved.Description) -> Path:
    """A folder that follows from the settings, so the same command finds it and no other does."""
    identity = json.dumps(dataclasses.asdict(description), sort_keys=True)
    digest = hashlib.sha256(identity.encode()).hexdigest()[:12]
    name = re.sub(r"\W+", "-", description.training["dataset"])[:50]
    return Path("runs", f"{name}-{digest}")


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Makes a folder, and keeps other processes out of it."""
    path.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(path / LOCK).acquire(blocking=False)
    except filelock.Timeout:
        raise RunError(f"{path} is in use by another process") from None
    with lock:
        yield


class RunFolder:
    """A folder that is new, empty, or holds the described run."""

    def __init__(self, path: Path, description: saved.Description) -> None:
        self.path = path
        self._description = description
        self._metrics = path / "metrics.jsonl"
        self._result = path / saved.RESULT_FILE
        self._failure = path / "failure.json"

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        with locked(self.path):
            self.check_owner()
            if not (self.path / saved.CONFIG_FILE).exists():
                self._write_json(saved.CONFIG_FILE, dataclasses.asdict(self._description))
            yield

    def has_begun(self) -> bool:
        """Whether there should be a checkpoint: the first is saved before any of these exist."""
        logged = self._metrics.exists() or self.has_ended()
        return logged or bool(saved.checkpoint_steps(self.path))

    def has_ended(self) -> bool:
        return self._result.exists()

    def write_split(self, dataset: Dataset) -> None:
        """Lists the examples that were held out from the source's training images."""
        with open_csv(self.path / "split.csv") as file:
            write_rows(file, [("split", "example", "label")])
            for split in dataset.made:
                pairs = zip(dataset.names[split], dataset.splits[split].labels, strict=True)
                write_rows(file, ((split, n, name_of(y, dataset.class_names)) for n, y in pairs))

    def save(self, state: State, notes: dict[str, Any], keep: int) -> None:
        """Saves a checkpoint, and only then removes all but the `keep` newest."""
        saved.save_checkpoint(self.path, int(state.step), self._description, notes, **_trees(state))
        for step in saved.checkpoint_steps(self.path)[:-keep]:
            shutil.rmtree(self.path / saved.CHECKPOINTS / str(step))
        for killed_save in self.path.glob(f"{saved.CHECKPOINTS}/*.orbax-checkpoint-tmp*"):
            shutil.rmtree(killed_save)

    def restore(self, like: State, step: int | None = None) -> tuple[State, dict[str, Any]]:
        """A checkpoint's state and notes, by default the newest's."""
        try:
            notes, trees = saved.restore_checkpoint(
                self.path, self._description, step, **_trees(like)
            )
        except (FileNotFoundError, ValueError) as error:
            raise RunError(f"cannot open the run: {error}") from error
        model = nnx.merge_state(like.params, like.variables)
        nnx.replace_by_pure_dict(model, trees["model"])
        params, variables = nnx.split_state(model, nnx.Param, ...)
        optimizer = jax.tree.map_with_path(
            lambda path, _: trees["optimizer"][_name(path)], like.optimizer
        )
        return State(trees["optimizer"]["step"], params, variables, optimizer), notes

    def log(self, record: dict[str, Any]) -> None:
        with self._metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")

    def read_log(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in self._metrics.read_bytes().splitlines()]

    def log_size(self) -> int:
        return self._metrics.stat().st_size if self._metrics.exists() else 0

    def cut_log(self, size: int) -> None:
        """Drops what was logged after a checkpoint, since those steps will be run again."""
        if self.log_size() > size:
            os.truncate(self._metrics, size)

    def result(self) -> dict[str, Any] | None:
        return saved.read_result(self.path)

    def write_result(self, result: dict[str, Any]) -> None:
        self._write_json(self._result.name, result)

    def failure(self) -> str | None:
        """Why a sweep gave this run up, if it did."""
        return json.loads(self._failure.read_bytes())["reason"] if self._failure.exists() else None

    def write_failure(self, reason: str) -> None:
        self._write_json(self._failure.name, {"reason": reason})

    def _write_json(self, name: str, value: dict[str, Any]) -> None:
        unfinished = self.path / _UNFINISHED
        unfinished.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")
        unfinished.replace(self.path / name)

    def check_owner(self) -> None:
        """Raises RunError, having touched nothing, if the folder holds anything else."""
        cure = "choose another --workdir"
        if not self.path.exists():
            return
        if not self.path.is_dir():
            raise RunError(f"{self.path} is not a folder: {cure}")
        if {path.name for path in self.path.iterdir()} <= {LOCK, _UNFINISHED}:
            return
        try:
            theirs = _settings(saved.read_description(self.path))
        except FileNotFoundError:
            raise RunError(f"{self.path} is not empty and holds no run: {cure}") from None
        except ValueError as error:
            raise RunError(f"{error}; {cure}") from error
        ours = _settings(self._description)
        changes = [
            "the images, labels or splits differ"
            if name == "data_digest"
            else f"{name} is {theirs.get(name, 'unset')}, not {ours.get(name, 'unset')}"
            for name in ours | theirs
            if theirs.get(name) != ours.get(name)
        ]
        if changes:
            changed = "; ".join(changes)
            raise RunError(f"{self.path} holds a run with other settings ({changed}): {cure}")


def _settings(description: saved.Description) -> dict[str, Any]:
    fields = dataclasses.asdict(description)
    return fields.pop("arguments") | fields.pop("training") | fields


def _name(path: Any) -> str:
    """Such as "mu.conv.kernel": a name that does not depend on Flax's or optax's classes."""
    return jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value")


def _trees(state: State) -> dict[str, Any]:
    optimizer = {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(state.optimizer)}
    return {
        "model": nnx.to_pure_dict(nnx.merge_state(state.params, state.variables)),
        "optimizer": optimizer | {"step": state.step},
    }
