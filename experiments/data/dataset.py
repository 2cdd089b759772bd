"""The one form that every data source takes, and the batches drawn from it."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np


class Split(NamedTuple):
    """uint8 images `[N, H, W, C]` and their class numbers `[N]`."""

    images: np.ndarray
    labels: np.ndarray

    @property
    def size(self) -> int:
        return len(self.labels)

    def take(self, index: slice | np.ndarray) -> "Split":
        return Split(self.images[index], self.labels[index])


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Only `validation` may guide a choice. `test` is scored once, when training has ended."""

    name: str
    class_names: tuple[str, ...]
    train: Split
    validation: Split
    test: Split

    @property
    def image_shape(self) -> tuple[int, ...]:
        return self.train.images.shape[1:]


def training_batches(split: Split, batch_size: int, seed: int, first_step: int) -> Iterator[Split]:
    """Batches from shuffled epochs laid end to end, so that no example is ever dropped.

    A batch depends on the seed and the step alone, which is what makes resuming exact.
    """

    @functools.lru_cache(maxsize=1)
    def order(epoch: int) -> np.ndarray:
        return np.random.default_rng([seed, epoch]).permutation(split.size)

    start = first_step * batch_size
    while True:
        epochs, places = np.divmod(np.arange(start, start + batch_size), split.size)
        indices = [order(int(epoch))[places[epochs == epoch]] for epoch in np.unique(epochs)]
        yield split.take(np.concatenate(indices))
        start += batch_size
