"""The run folder: claiming it, and what is written there. docs/runs.md has the format."""

import contextlib
import shutil
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
from flax import nnx

from caps_jax.models import checkpoints, saved
from caps_jax.storage.places import Place
from caps_jax.support.errors import RunError
from caps_jax.support.writing import check_no_links, write_json
from caps_jax.training import locks, versions
from caps_jax.training.identity import differences, differing
from caps_jax.training.log import Log
from caps_jax.training.selection import Best
from caps_jax.training.step import State


class Checkpoint(NamedTuple):
    """All that a run goes on from. `seconds` is the time that its steps have taken."""

    state: State
    seconds: float = 0.0
    best: Best | None = None


class RunFolder:
    """A folder that is new, empty, or holds the described run."""

    def __init__(self, place: Place, description: saved.Description) -> None:
        self.place, self.path, self.log = place, place.path, Log(place.path)
        self._description = description
        self._saved_best: int | None = None

    def __str__(self) -> str:
        return self.place.address

    @contextlib.contextmanager
    def claimed(self, origin: dict[str, Any]) -> Iterator[None]:
        with locks.locked(self.path):
            self.check_owner()
            self.place.take_over()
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

    def save(self, checkpoint: Checkpoint, keep: int, every: int | None) -> None:
        """Saves a checkpoint, and keeps the newest, the multiples of `every`, and their bests."""
        state, seconds, best = checkpoint
        folder, description = self.path / saved.CHECKPOINTS, self._description
        notes = {"training_seconds": seconds} | ({"best": best.as_json()} if best else {})
        try:
            if best and best.step != self._saved_best:
                name = f"{saved.BEST}{best.step}"
                shutil.rmtree(folder / name, ignore_errors=True)  # from a killed process
                checkpoints.save(self.path, name, description, {}, model=best.model)
                self._saved_best = best.step
            checkpoints.save(self.path, int(state.step), description, notes, **_trees(state))
            for name in self._outdated(keep, every):
                (folder / name).rename(folder / f"{name}{saved.UNFINISHED}-old")
        finally:
            for unfinished in folder.glob(f"*{saved.UNFINISHED}*"):
                shutil.rmtree(unfinished, ignore_errors=True)

    def _outdated(self, keep: int, every: int | None) -> list[str]:
        """A run can go on from any kept checkpoint, and then needs the best of that time."""
        steps = saved.checkpoint_steps(self.path)
        old = [x for x in steps[:-keep] if not every or x % every]
        folders = (self.path / saved.CHECKPOINTS).glob(f"{saved.BEST}*")
        bests = {int(n) for x in folders if (n := x.name.removeprefix(saved.BEST)).isdecimal()}
        needed = {max((x for x in bests if x <= step), default=None) for step in {*steps} - {*old}}
        return [*map(str, old), *(f"{saved.BEST}{x}" for x in bests - needed - {self._saved_best})]

    def restore(self, like: State, step: int | None = None) -> Checkpoint:
        """A checkpoint, on the host. By default it is the newest, with any best model."""
        best, examples = None, _trees(like)
        try:
            notes, trees = checkpoints.restore(self.path, self._description, step, **examples)
            if step is None and (noted := notes.get("best")):
                name, model = f"{saved.BEST}{noted['step']}", examples["model"]
                found = checkpoints.restore(self.path, self._description, name, model=model)[1]
                best = Best(**noted, **jax.device_get(found))
                self._saved_best = best.step
        except (FileNotFoundError, ValueError) as error:
            raise RunError(f"cannot open the run: {error}") from error
        trees = jax.device_get(trees)
        optimizer = jax.tree.map_with_path(
            lambda path, _: trees["optimizer"][_name(path)], like.optimizer
        )
        state = like._replace(step=trees["optimizer"]["step"], optimizer=optimizer)
        return Checkpoint(with_model(state, trees["model"]), notes["training_seconds"], best)

    def result(self) -> dict[str, Any] | None:
        return saved.read_result(self.path)

    def write(self, name: str, record: dict[str, Any]) -> None:
        """Writes result.json, or why a sweep gave the run up."""
        with self.writing():
            write_json(self.path / name, record)

    def check_owner(self) -> None:
        """Raises RunError, having touched nothing, if the folder holds anything else.

        If it holds this run under other names or idle settings, those are taken over.
        """
        cure = "choose another --workdir"
        if not self.path.exists():
            return
        if not self.path.is_dir():
            raise RunError(f"{self.path} is not a folder: {cure}")
        if (self.path / saved.CONFIG_FILE).exists() or self.place.contents() <= {saved.ORIGIN_FILE}:
            check_no_links(self.path)
        begun = saved.read_record(self.path / saved.ORIGIN_FILE, "edition")
        if self.place.contents() <= ({saved.ORIGIN_FILE} if begun else set()):
            return
        try:
            theirs = saved.read_description(self.path)
        except FileNotFoundError:
            raise RunError(f"{self} is not empty and holds no run: {cure}") from None
        except ValueError as error:
            raise RunError(f"{error}; {cure}") from error
        if changes := "; ".join(differences(theirs, self._description)):
            if {"steps", "epochs"} & differing(theirs, self._description):
                cure += f", and to train this run further add --continue_from={self}"
            raise RunError(f"{self} holds a run with other settings ({changes}): {cure}")
        self._description = theirs


def model_of(state: State) -> dict[Any, Any]:
    """The weights and statistics, as a checkpoint holds them."""
    return nnx.to_pure_dict(nnx.merge_state(state.params, state.variables))


def with_model(state: State, model: dict[Any, Any]) -> State:
    merged = jax.tree.map(lambda x: x, nnx.merge_state(state.params, state.variables))  # a copy
    nnx.replace_by_pure_dict(merged, model)
    params, variables = nnx.split_state(merged, nnx.Param, ...)
    return state._replace(params=params, variables=variables)


def _name(path: Any) -> str:
    """Such as "mu.conv.kernel": a name that does not depend on Flax's or optax's classes."""
    return jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value")


def _trees(state: State) -> dict[str, Any]:
    optimizer = {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(state.optimizer)}
    return {"model": model_of(state), "optimizer": optimizer | {"step": state.step}}
