"""Scores a saved run on its own test images, or on other data."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

import jax
import numpy as np

from caps_jax.data.dataset import Dataset, Split, fingerprints
from caps_jax.data.earlier import Earlier
from caps_jax.data.load import load_whole
from caps_jax.data.splits import in_proportion
from caps_jax.models import saved
from caps_jax.models.trained import load_with
from caps_jax.support.errors import RunError, some_of
from caps_jax.training.config import FIELDS, Config, model_settings
from caps_jax.training.hyperparameters import Hyperparameters
from caps_jax.training.identity import Settings
from caps_jax.training.parallel import Steps
from caps_jax.training.results import scores_on_test
from caps_jax.training.step import Learner


def evaluate_run(path: Path, given: Settings) -> dict[str, Any]:
    asked = Config.of(given)
    iters = given.get("routing_iters")
    model = load_with(path, iters, asked.trust_code, implementation=asked.implementation)
    earlier = Earlier.of(path, description := saved.read_description(path))
    trained = {name: x for name, x in description.training.items() if name in FIELDS}
    trained |= {"eval_routing_iters": None} if iters else {}
    data = {} if "dataset" in given else _own_data(path, description)
    config = Config.of(model_settings(description) | trained | data | given)

    reading = config.reading(saved.read_edition(path))
    reading = dataclasses.replace(reading, pixel_range=reading.pixel_range or model.pixel_range)
    test = _test_images(load_whole(config.dataset, model.image_shape, reading, True), earlier)
    is_own = earlier.is_test_split(test.images)
    if data and earlier.fingerprints and not is_own:
        raise RunError(f"{config.dataset} has changed since {path} was trained: give it as dataset")
    test = test.take(
        in_proportion(test.labels, config.eval_limit if data or is_own else asked.eval_limit)
    )

    learner = Learner.of(model.network, config, total_steps=1)
    state, hyper = (
        learner.initial_state(model.network),
        Hyperparameters.of(config, model.image_shape),
    )
    evaluate = functools.partial(Steps(learner, jax.local_devices()).evaluate, state, hyper)
    copied = np.isin(fingerprints(test.images), earlier.fingerprints.get("train", []))
    return scores_on_test(evaluate, learner.task.scores, test, copied)[0]


def _own_data(path: Path, description: saved.Description) -> Settings:
    """The flags that read it. A run of release 0.1 has only its name."""
    name = description.training["dataset"]
    named = {"dataset": name if name == "mnist" or name.startswith("tfds:") else None}
    data = (saved.read_record(path / saved.ORIGIN_FILE, "data") or {"data": named})["data"]
    if data["dataset"] is None:
        raise RunError(f"{path} does not know where its data is: give it as dataset")
    return data


def _test_images(whole: Dataset, earlier: Earlier) -> Split:
    """The source's test split, or the one that the run held out of it, or else all of it."""
    if whole.test.size:
        test = whole.test
    elif (rows := earlier.test_rows(whole)) is not None:
        test = whole.train.take(rows)
    else:
        test = Split(*map(np.concatenate, zip(whole.train, whole.validation, strict=True)))
    return test._replace(labels=_relabelled(test.labels, whole.class_names, earlier.description))


def _relabelled(labels: np.ndarray, names: tuple[str, ...], run: saved.Description) -> np.ndarray:
    """The labels in the run's order of classes. Numbers that are no names count from 0."""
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
