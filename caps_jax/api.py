"""Training, sweeping and evaluating from Python. The commands do the same from flags."""

import contextlib
import dataclasses
import numbers
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from caps_jax.config import user_code
from caps_jax.config.parts import option_flags
from caps_jax.config.settings import FIELDS, Config
from caps_jax.data.sources.arrays import InMemory
from caps_jax.runs import directories
from caps_jax.serving.evaluation import evaluate_run
from caps_jax.serving.model import TrainedModel, load
from caps_jax.serving.settings import EvaluateSettings
from caps_jax.support.errors import RunError
from caps_jax.support.settings import Settings, names_of, type_of, unknown_setting
from caps_jax.sweeps.queue import TrialLogger
from caps_jax.sweeps.space import Machines, Space, grid_flag
from caps_jax.training import hosts
from caps_jax.training.loop import train
from caps_jax.training.planning import plan_run
from caps_jax.training.tracker import Logger

if TYPE_CHECKING:
    from caps_jax.sweeps.sweep import FinishedSweep

_CLUSTER = set(names_of(hosts.Cluster))
_FOR_EVALUATION = set(names_of(EvaluateSettings)) - {"workdir", "dataset", "json"}
_FOR_SWEEPS = set(names_of(Space, Machines, hosts.Cluster)) - {"grid", "range"}
_DECLARING: tuple[Any, ...] = Config, Space, Machines, hosts.Cluster
_KINDS = {bool: bool, int: numbers.Integral, float: numbers.Real, str: str}


@dataclasses.dataclass(frozen=True)
class FinishedRun:
    """What `fit` returns: the run's folder, the contents of its result.json, and its model.

    The `path` of a folder in a bucket is its address.
    """

    path: Path | str
    result: dict[str, Any]
    model: TrainedModel = dataclasses.field(repr=False)


def fit(dataset: Any = None, *, callback: Logger | None = None, **settings: Any) -> FinishedRun:
    """Trains a network, as `experiments.train` does. The same call resumes or recalls the run.

    Args:
        dataset: What --dataset takes, or images `[N, H, W]` or `[N, H, W, C]` with their labels
            and perhaps their groups, as a tuple. With `input="series"` they are `[N, L]` or
            `[N, L, C]`. If `continue_from` or `workdir` names a saved
            run, it is by default that run's.
        callback: It is called as `callback(step, metrics)` with each new line of metrics.jsonl.
        **settings: The command's flags. `routing`, `stem`, `model`, `loss`, `optimizer` and
            `augment` also take your function or class itself, whose options are then settings too.

    Returns:
        The run, with `path`, `result` and `model`.

    Raises:
        ValueError: The data or a setting cannot be used, or the run diverged.
        KeyboardInterrupt: It was stopped, and has saved.
    """
    _check_callback(callback, "the step and the metrics")
    names: list[str] = []
    settings = {name: _named(name, value, names) for name, value in settings.items()}
    flags = _as_flags(settings, [*FIELDS, *_CLUSTER, *option_flags(settings.items())])
    if dataset is not None:
        flags["dataset"] = _as_source(dataset)
    cluster = hosts.connected(flags) if _CLUSTER & flags.keys() else contextlib.nullcontext(flags)
    with _stops_as_interrupts(), cluster as flags:
        plan = plan_run(flags)
        result = train(plan, callback)
    path = directories.as_given(str(plan.config.workdir))
    model = load(path, implementation=plan.config.implementation, trust_code=True)
    return FinishedRun(path, result, model)


def sweep(
    dataset: Any = None,
    *,
    grid: Mapping[str, Iterable[Any]] | None = None,
    ranges: Mapping[str, str] | None = None,
    callback: TrialLogger | None = None,
    **settings: Any,
) -> "FinishedSweep":
    """Trains many runs and compares them, as `experiments.sweep` does. The same call resumes.

    Args:
        dataset: As in `fit`. By default it is MNIST.
        grid: The values of each setting to vary. Where `fit` takes your function or class itself,
            so does a grid.
        ranges: For each setting to draw at random, "LOW:HIGH" or "LOW:HIGH:log".
        callback: It is called as `callback(trial, step, metrics)` with each new line of a trial's
            metrics.jsonl. `trial` is a dict of that trial's values of the grid and the ranges.
        **settings: The command's other flags, such as `compare`, `confirm` and `workdir`.

    Returns:
        The sweep, with its `path`, its `conclusion`, and comparison.csv's rows as `comparison`.

    Raises:
        ValueError: The data or a setting cannot be used, or a trial failed with an error.
        KeyboardInterrupt: It was stopped, and has saved.
    """
    from caps_jax.sweeps import sweep as sweeps  # It brings Optuna, which `fit` does without.

    _check_callback(callback, "a trial's settings, the step and the metrics")
    if "range" in settings:
        raise RunError('give ranges={NAME: "LOW:HIGH"} in place of range')
    names: list[str] = []
    settings = {name: _named(name, value, names) for name, value in settings.items()}
    grids = {name: _grid_values(name, values, names) for name, values in (grid or {}).items()}
    parts = [*settings.items(), *((name, x) for name, values in grids.items() for x in values)]
    flags = _as_flags(settings, [*FIELDS, *_FOR_SWEEPS, *option_flags(parts)])
    flags["grid"] = tuple(grid_flag(name, values) for name, values in grids.items())
    flags["range"] = tuple(f"{name}={text}" for name, text in (ranges or {}).items())
    if dataset is not None:
        flags["dataset"] = _as_source(dataset)
    with _stops_as_interrupts():
        return sweeps.sweep(flags, callback)


def evaluate(path: str | os.PathLike[str], dataset: Any = None, **settings: Any) -> dict[str, Any]:
    """Scores a saved run, and writes nothing.

    Args:
        path: The run's folder.
        dataset: As in `fit`; by default the run's own. Of that, and of data with a test split, the
            test images are scored. Of any other, all are. Classes are matched by name.
        **settings: The flags of `experiments.evaluate`: any of `split`, `checkpoint`,
            `routing_iters`, `eval_limit`, `batch_size`, `implementation`, `trust_code`, and those
            that say how data is read. The run's own `eval_limit` does not apply.

    Returns:
        The scores, under result.json's names, such as `test_accuracy`.

    Raises:
        FileNotFoundError, ValueError: The run or the data cannot be used.
    """
    flags = _as_flags(settings, _FOR_EVALUATION) | {"workdir": os.fspath(path)}
    return evaluate_run(flags if dataset is None else flags | {"dataset": _as_source(dataset)})


def _check_callback(callback: object, arguments: str) -> None:
    if callback is not None and not callable(callback):
        raise RunError(f"callback must be a function of {arguments}, got {callback!r}")


def _named(setting: str, value: Any, taken: list[str]) -> Any:
    """Returns the MODULE:NAME of a user's function or class, and any other value as it is.

    `taken` collects the names of one call, so that two lambdas get different ones.
    """
    if setting == "optimizer" and hasattr(value, "update"):
        raise RunError(
            "optimizer must be a function of the learning rate: give optax.radam, and not "
            "optax.radam(0.001), and set learning_rate"
        )
    if setting not in user_code.ROLES or not callable(value):
        return value
    name = user_code.register(value, taken)
    taken.append(name)
    return name


def _grid_values(name: str, values: Any, taken: list[str]) -> list[Any]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise RunError(f"the grid of {name} must be a list of values, got {values!r}")
    return [_typed(name, _named(name, value, taken)) for value in values]


def _as_source(dataset: Any) -> str:
    if isinstance(dataset, str | os.PathLike):
        return os.fspath(dataset)
    if not isinstance(dataset, tuple | list) or len(dataset) not in (2, 3):
        raise RunError(f"dataset must be a path, a name or (images, labels), got {type(dataset)}")
    return InMemory.of(*dataset)


def _as_flags(settings: Settings, known: Any) -> Settings:
    """Returns the settings as a command line would give them, without those that are None."""
    if strange := [name for name in settings if name not in known]:
        raise unknown_setting(strange[0], known)
    return {name: _typed(name, x) for name, x in settings.items() if x is not None}


def _typed(name: str, value: Any) -> Any:
    """Checks a value against its setting's type. An option of a part is checked later."""
    value = value.item() if isinstance(value, np.generic) else value
    owner = next((cls for cls in _DECLARING if name in names_of(cls)), None)
    if owner is None:
        return value
    traits = owner.__dataclass_fields__[name].metadata
    if traits.get("repeated"):
        return (value,) if isinstance(value, str) else tuple(value)
    kind = type_of(owner, name)
    if kind is str and isinstance(value, tuple | list):
        value = ",".join("x".join(map(str, np.ravel(x))) for x in value)
    if traits.get("numeric") and isinstance(value, int):
        value = str(value)
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(value, _KINDS[kind]) or isinstance(value, bool) != (kind is bool):
        raise RunError(f"{name} must be of type {kind.__name__}, got {value!r}")
    return kind(value)


@contextlib.contextmanager
def _stops_as_interrupts() -> Iterator[None]:
    """Raises a stop as KeyboardInterrupt, so that a loop which catches failed runs ends too."""
    try:
        yield
    except RunError as error:
        if error.is_stop:
            raise KeyboardInterrupt(str(error)) from None
        raise
