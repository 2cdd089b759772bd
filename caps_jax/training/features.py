"""A frozen stem's features. They are computed once, for all runs of a process that share them."""

import functools
import math
import threading
import weakref
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from caps_jax.data.augment import Augmentation
from caps_jax.data.dataset import Dataset, Split
from caps_jax.extensions.names import is_pretrained
from caps_jax.models.checkpoints import checksum
from caps_jax.support import console
from caps_jax.support.memory import host_bytes, in_words
from caps_jax.training import hosts
from caps_jax.training.config import Config
from caps_jax.training.step import Learner, State

_BATCH_SIZE = 16
_SHARE_OF_MEMORY = 1 / 3

_tables: weakref.WeakValueDictionary[Any, np.ndarray] = weakref.WeakValueDictionary()
_computing = threading.Lock()


class Rows:
    """Some rows of a table. They are copied only when an array of them is needed."""

    def __init__(self, table: np.ndarray, rows: np.ndarray) -> None:
        self._table, self._rows = table, rows

    def __getitem__(self, index: Any) -> np.ndarray:
        return self._table[self._rows[index]]


def can_be_kept(model: Any, config: Config, dataset: Dataset) -> tuple[bool, list[str]]:
    """Whether the steps can start from features, and a line on why if the stem is frozen."""
    if not is_pretrained(config.part_named("stem")) or config.finetune:
        return False, []
    count = sum(split.size for split in dataset.splits.values())
    needed = 4 * count * math.prod(model.feature_shape)
    obstacles = {
        "the images are augmented": config.augmentation != Augmentation(fill=config.fill),
        "the decoder needs the images": getattr(model, "decoder", None) is not None,
        f"its features would take {in_words(needed)}": needed > _SHARE_OF_MEMORY * host_bytes(),
    }
    if reasons := [reason for reason, holds in obstacles.items() if holds]:
        return False, [f"The frozen stem runs in every step, as {' and '.join(reasons)}"]
    return True, [f"The stem is frozen, and its features take {in_words(needed)}"]


def of(learner: Learner, state: State, dataset: Dataset, device: Any) -> dict[str, Split]:
    """The splits, with each image's features in its place.

    Args:
        learner: Of the whole network, from images on.
        state: Has the stem's weights.
    """
    prints = np.concatenate([*dataset.fingerprints.values()])
    known, firsts = np.unique(prints, return_index=True)
    arithmetic = [getattr(learner.config, x) for x in ("dtype", "precision", "standardize")]
    key = checksum(state.variables), known.tobytes(), dataset.image_shape, *arithmetic
    with _computing:
        if (table := _tables.get(key)) is None:
            images = [x for split in dataset.splits.values() for x in split.images]
            weights = jax.device_put(state._replace(optimizer=None), device)
            stem = functools.partial(jax.jit(learner.features), weights)
            table = _tables[key] = _computed(stem, [images[n] for n in firsts])
    rows: dict[str, Any] = {
        name: Rows(table, known.searchsorted(x)) for name, x in dataset.fingerprints.items()
    }
    return {name: Split(rows[name], split.labels) for name, split in dataset.splits.items()}


def _computed(stem: Callable[[np.ndarray], Any], images: list[np.ndarray]) -> np.ndarray:
    shape = _BATCH_SIZE, *images[0].shape
    table = np.empty(
        (len(images), *jax.eval_shape(stem, np.zeros(shape, np.uint8)).shape[1:]), np.float32
    )
    shown: dict[str, Any] = {"file": console.Stderr(), "disable": not hosts.leads(), "delay": 3}
    every = 0.2 if console.Stderr().isatty() else 10
    with tqdm(desc="Computing features", total=len(images), mininterval=every, **shown) as bar:
        for start in range(0, len(images), _BATCH_SIZE):
            some = images[start : start + _BATCH_SIZE]
            table[start : start + len(some)] = np.asarray(stem(np.resize(some, shape)))[: len(some)]
            bar.update(len(some))
    return table
