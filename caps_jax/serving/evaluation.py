"""Scores a saved run again: on its own test or validation images, or on other data."""

import dataclasses
import functools
import warnings
from typing import Any

import jax
import numpy as np

from caps_jax.data.dataset import Dataset, Split, fingerprints
from caps_jax.data.earlier import Earlier
from caps_jax.data.load import load_as_run
from caps_jax.data.mask_values import renumbered
from caps_jax.data.splits import in_proportion
from caps_jax.data.splitting import pooled
from caps_jax.models import saved
from caps_jax.models.trained import load_with
from caps_jax.reports.score_tables import score_lines
from caps_jax.serving.settings import SavedRun
from caps_jax.storage import places
from caps_jax.support.console import say
from caps_jax.support.errors import RunError, some_of
from caps_jax.support.settings import ending_in, one_of, setting
from caps_jax.support.writing import writable, write_json
from caps_jax.tasks.task import Classes
from caps_jax.training import continuing
from caps_jax.training.config import FIELDS, Config
from caps_jax.training.hyperparameters import Hyperparameters
from caps_jax.training.identity import Settings
from caps_jax.training.parallel import Steps
from caps_jax.training.results import scores_on
from caps_jax.training.step import Learner

_UNCOUNTED = (
    "A run of release 0.1 keeps no record of its training images, so any among these are not "
    "counted, and would flatter the scores"
)
_UNIGNORED = (
    "The run left out the value {0} in its masks, and in these it counts as a class: if it marks "
    "pixels without a label here too, give --ignore_value={0}"
)


def _as_in_training(name: str, doc: str = "") -> Any:
    """A setting of the run's, which an evaluation can change."""
    about = FIELDS[name].metadata
    return setting(None, doc or about["doc"], about["rule"], repeated=about.get("repeated"))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Evaluation(SavedRun):
    """Scoring"""

    split: str = setting(
        "test", "The images to score. Choose nothing by test.", one_of("test", "validation")
    )
    json: str | None = setting(None, "A file for the scores.", ending_in(".json"))
    dataset: str | None = _as_in_training("dataset", "Other labelled images than the run's.")
    eval_limit: int | None = _as_in_training(
        "eval_limit", "Caps the examples. By default all count."
    )
    batch_size: int | None = _as_in_training("batch_size")
    implementation: str | None = _as_in_training("implementation")
    exclude: tuple[str, ...] | None = _as_in_training("exclude")
    layout: str | None = _as_in_training("layout")
    label: str | None = _as_in_training("label")
    pixel_range: str | None = _as_in_training("pixel_range")
    path_column: str | None = _as_in_training("path_column")
    label_column: str | None = _as_in_training("label_column")
    label_separator: str | None = _as_in_training("label_separator")
    mask_column: str | None = _as_in_training("mask_column")
    mask_threshold: float | None = _as_in_training("mask_threshold")
    ignore_value: int | None = _as_in_training("ignore_value")
    group_column: str | None = _as_in_training("group_column")
    split_column: str | None = _as_in_training("split_column")


def report(given: Settings) -> None:
    """Prints the scores, and writes them to --json."""
    asked = Evaluation(**given)
    path = writable(asked.json) if asked.json else None
    if path and path.name in saved.RECORDS and path.with_name(saved.CONFIG_FILE).exists():
        raise RunError(f"{path} is one of a run's own files: give --json another name")
    try:
        scores = evaluate_run(given)
    except ValueError as error:
        raise RunError(str(error)) from error
    numbers = {name: x for name, x in scores.items() if isinstance(x, int | float)}
    say(*(f"{name:40}{x:{',' if isinstance(x, int) else '.4f'}}" for name, x in numbers.items()))
    say(*score_lines(scores, asked.split))
    if path:
        write_json(path, scores)


def evaluate_run(given: Settings) -> dict[str, Any]:
    asked = Evaluation(**given)
    opens = {field.name for field in dataclasses.fields(SavedRun)}
    changed = {name: x for name, x in given.items() if name in FIELDS and name not in opens}
    path, split, iters = places.readable(str(asked.workdir)), asked.split, asked.routing_iters
    model = load_with(
        path, iters, asked.trust_code, asked.checkpoint, implementation=asked.implementation
    )
    earlier = Earlier.of(path, description := saved.read_description(path))
    trained = continuing.settings_of(description) | {"eval_limit": None}
    trained |= {"eval_routing_iters": None} if iters else {}
    its_data = continuing.data_of(path, description)
    own = {} if "dataset" in changed else its_data
    if own and not own["dataset"]:
        raise RunError(f"{asked.workdir} does not know where its data is: give it as dataset")
    config = Config.of(trained | own | changed)
    if config.ignore_value is None and (ignored := its_data.get("ignore_value")) is not None:
        warnings.warn(_UNIGNORED.format(ignored), stacklevel=3)

    whole = load_as_run(config.dataset, earlier, config.reading(saved.read_edition(path)))
    images, groups = _images(whole, earlier, split)
    trained_on = earlier.fingerprints.get("train")
    if trained_on is None:  # A run of release 0.1 knows only the digest of all its data.
        again = earlier.dataset(whole)
        is_own, trained_on = bool(again), again.fingerprints["train"] if again else None
    else:
        is_own = earlier.is_split(images.images, split)
    if own and not is_own:
        raise RunError(
            f"{config.dataset} has changed since {asked.workdir} was trained: give it as dataset"
        )
    if trained_on is None:
        warnings.warn(_UNCOUNTED, stacklevel=3)
    rows = in_proportion(images.labels, config.eval_limit)
    images, groups = images.take(rows), None if groups is None else groups[rows]

    learner = Learner.of(model.network, config, 1, classes=Classes(model.class_names))
    state = learner.weights_of(model.network)
    hyper = Hyperparameters.of(config, model.image_shape)
    evaluate = functools.partial(Steps(learner, jax.local_devices()).evaluate, state, hyper)
    copied = np.isin(fingerprints(images.images), [] if trained_on is None else trained_on)
    return scores_on(split, evaluate, learner.task, images, copied, groups)[0]


def _images(whole: Dataset, earlier: Earlier, split: str) -> tuple[Split, np.ndarray | None]:
    """The source's split, or the one that the run held out of it, or else for a test all of it.

    Any groups come with it.
    """
    part, rows = split, np.arange(whole.splits[split].size)
    if not len(rows) and (held := earlier.rows(whole, split)) is not None:
        part, rows = "train", held
    if not len(rows) and split == "test":
        part, rows = "train", np.arange((whole := pooled(whole)).train.size)
    if not len(rows):
        raise RunError(f"neither {whole.name} nor the run has a {split} split of these images")
    found, groups = whole.splits[part].take(rows), whole.groups.get(part)
    labels = _relabelled(found.labels, whole.class_names, earlier.description)
    return found._replace(labels=labels), None if groups is None else groups[rows]


def _relabelled(labels: np.ndarray, names: tuple[str, ...], run: saved.Description) -> np.ndarray:
    """The labels in the run's order of classes. Numbers that are no names count from 0."""
    if labels.ndim == 3:
        return renumbered(labels, names, run.class_names)
    place = {name: n for n, name in enumerate(run.class_names)}
    if not any(name.isdecimal() for name in place):
        place |= {str(n): n for n in range(len(run.class_names))}
    if strange := [name for name in names if name not in place]:
        raise RunError(f"the run knows {some_of(run.class_names)}, and not {some_of(strange)}")
    if labels.ndim == 2 and not run.multi_label:
        raise RunError("these images have several classes each, and the run gives only one")
    order = np.array([place[name] for name in names], np.int32)
    if not run.multi_label:
        return order[labels]
    rows = labels if labels.ndim == 2 else np.eye(len(names), dtype=np.uint8)[labels]
    return rows @ np.eye(len(run.class_names), dtype=np.uint8)[order]
