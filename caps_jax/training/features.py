"""Computes a frozen stem's features once, for all the runs in a process that share them."""

import functools
import math
import threading
import weakref
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from caps_jax.data.augmentation.augment import Augmentation
from caps_jax.data.dataset import Dataset, Split
from caps_jax.runs.checkpoints import checksum
from caps_jax.support.console import progress_bar
from caps_jax.support.memory import host_bytes, in_words
from caps_jax.tasks.task import Task
from caps_jax.training import hosts
from caps_jax.training.step import Learner, State

_BATCH_SIZE = 16
_SHARE_OF_MEMORY = 1 / 3

_tables: weakref.WeakValueDictionary[Any, np.ndarray] = weakref.WeakValueDictionary()
_computing = threading.Lock()


class _TableRows:
    """Some rows of a shared table, which are copied only when they are indexed."""

    def __init__(self, table: np.ndarray, rows: np.ndarray) -> None:
        self._table, self._rows = table, rows

    def __getitem__(self, index: Any) -> np.ndarray:
        return self._table[self._rows[index]]


def can_precompute(model: Any, task: Task, dataset: Dataset) -> tuple[bool, str]:
    """Returns whether the steps can start from a frozen stem's features, and a line on why."""
    count = sum(split.size for split in dataset.splits.values())
    needed = 4 * count * math.prod(model.feature_shape)
    reasons = []
    if "augment" in task.own or task.augmentation != Augmentation(fill=task.augmentation.fill):
        reasons.append("the images are augmented")
    if getattr(model, "decoder", None) is not None:
        reasons.append("the decoder needs the images")
    if needed > _SHARE_OF_MEMORY * host_bytes():
        reasons.append(f"its features would take {in_words(needed)}")
    if reasons:
        return False, f"The frozen stem runs in every step, as {' and '.join(reasons)}"
    return True, f"The stem is frozen, and its features take {in_words(needed)}"


def precompute(learner: Learner, state: State, dataset: Dataset, device: Any) -> dict[str, Split]:
    """Returns the splits with each image's features in its place.

    `learner` takes images, and `state` holds the stem's weights.
    """
    # The table has a row for each distinct image, so that runs with other splits can share it.
    fingerprints = np.concatenate(list(dataset.fingerprints.values()))
    known, firsts = np.unique(fingerprints, return_index=True)
    config = learner.config
    scale = (dataset.scale.low, dataset.scale.high) if config.scale_input else None
    arithmetic = config.dtype, config.precision, config.standardize, scale
    key = checksum(state.variables), known.tobytes(), dataset.image_shape, arithmetic
    with _computing:
        table = _tables.get(key)
        if table is None:
            images = [x for split in dataset.splits.values() for x in split.images]
            weights = jax.device_put(state._replace(optimizer=None), device)
            stem = functools.partial(jax.jit(learner.features), weights)
            table = _tables[key] = _computed(stem, [images[n] for n in firsts])
    rows: dict[str, Any] = {
        name: _TableRows(table, known.searchsorted(x)) for name, x in dataset.fingerprints.items()
    }
    return {name: Split(rows[name], split.labels) for name, split in dataset.splits.items()}


def _computed(stem: Callable[[np.ndarray], Any], images: list[np.ndarray]) -> np.ndarray:
    shape = _BATCH_SIZE, *images[0].shape
    feature_shape = jax.eval_shape(stem, np.zeros(shape, np.uint8)).shape[1:]
    table = np.empty((len(images), *feature_shape), np.float32)
    hidden = not hosts.is_primary()
    with progress_bar(len(images), desc="Computing features", delay=3, disable=hidden) as bar:
        for start in range(0, len(images), _BATCH_SIZE):
            some = images[start : start + _BATCH_SIZE]
            padded = np.resize(some, shape)  # A short last batch would be compiled again.
            table[start : start + len(some)] = np.asarray(stem(padded))[: len(some)]
            bar.update(len(some))
    return table
