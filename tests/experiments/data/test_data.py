import hashlib
import itertools
import struct

import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from experiments.data.augment import random_shift
from experiments.data.dataset import Split, training_batches
from tests import tiny


def test_mnist_is_whole_and_its_splits_do_not_overlap():
    data = tiny.mnist()
    assert (data.train.size, data.validation.size, data.test.size) == (55_000, 5_000, 10_000)
    pixels = data.train.images.tobytes() + data.validation.images.tobytes()
    idx_file = struct.pack(">4I", 0x803, 60_000, 28, 28) + pixels
    assert hashlib.md5(idx_file).hexdigest() == "6bbc9ace898e44ae57da46a324031adb"
    assert data.train.labels[:5].tolist() == [5, 0, 4, 1, 9]
    assert data.test.labels[:5].tolist() == [7, 2, 1, 0, 4]


@given(st.integers(1, 30), st.integers(1, 30), st.integers(0, 2**32 - 1))
def test_each_epoch_has_every_example_once_and_resumes(size, batch_size, seed):
    split = Split(np.arange(size) + 100, np.arange(size))
    batches = list(itertools.islice(training_batches(split, batch_size, seed, 0), size + 1))
    images, labels = map(np.concatenate, zip(*batches[:size], strict=True))
    assert_array_equal(images, labels + 100)
    assert (np.sort(labels.reshape(batch_size, size)) == np.arange(size)).all()
    assert_array_equal(next(training_batches(split, batch_size, seed, size)), batches[size])


def test_the_order_changes_with_the_epoch_and_the_seed():
    split = Split(np.arange(50), np.arange(50))
    orders = [next(training_batches(split, 50, *at)).labels for at in [(0, 0), (0, 1), (1, 0)]]
    assert len(set(map(tuple, orders))) == 3


def test_all_25_shifts_occur_and_fill_with_zeros():
    image = np.arange(1, 37, dtype=np.uint8).reshape(6, 6, 1)
    keys = jax.random.split(jax.random.key(0), 500)
    shifted = np.asarray(jax.vmap(lambda key: random_shift(key, image, 2))(keys))
    padded = np.pad(image, [(2, 2), (2, 2), (0, 0)])
    expected = {padded[i : i + 6, j : j + 6].tobytes() for i, j in np.ndindex(5, 5)}
    assert {x.tobytes() for x in shifted} == expected
