import hashlib
import struct

import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from caps_jax.data.augmentation.augment import Augmentation
from caps_jax.data.dataset import Batches, Split, fingerprints
from caps_jax.data.splits import holding_out as splits
from caps_jax.training.devices import DeviceGroup
from tests import shapes, tiny


def test_mnist_is_whole_and_its_splits_do_not_overlap():
    data = tiny.mnist()
    assert (data.train.size, data.validation.size, data.test.size) == (55_000, 5_000, 10_000)
    order = np.argsort([*data.names["train"], *data.names["validation"]])
    images, labels = (
        np.concatenate(x)[order] for x in zip(data.train, data.validation, strict=True)
    )
    pixels = images.tobytes()
    idx_file = struct.pack(">4I", 0x803, 60_000, 28, 28) + pixels
    assert hashlib.md5(idx_file).hexdigest() == "6bbc9ace898e44ae57da46a324031adb"
    assert labels[:5].tolist() == [5, 0, 4, 1, 9]
    assert data.test.labels[:5].tolist() == [7, 2, 1, 0, 4]


@given(st.integers(1, 30), st.integers(1, 30), st.integers(0, 2**32 - 1))
def test_each_epoch_has_every_example_once_and_resumes(size, batch_size, seed):
    split = Split(np.arange(size) + 100, np.arange(size))
    batches = [*map(Split, *Batches(split, batch_size, seed).after(0, size + 1))]
    images, labels = map(np.concatenate, zip(*batches[:size], strict=True))
    assert_array_equal(images, labels + 100)
    assert (np.sort(labels.reshape(batch_size, size)) == np.arange(size)).all()
    assert_array_equal(Batches(split, batch_size, seed).after(size, 1).take(0), batches[size])


def test_the_order_changes_with_the_epoch_and_the_seed():
    split = Split(np.arange(50), np.arange(50))
    orders = [
        Batches(split, 50, seed).after(step, 1).labels[0] for seed, step in [(0, 0), (0, 1), (1, 0)]
    ]
    assert len(set(map(tuple, orders))) == 3


def test_all_25_shifts_occur_and_fill_with_zeros():
    image = np.arange(1, 37, dtype=np.uint8).reshape(6, 6, 1)
    keys = jax.random.split(jax.random.key(0), 500)
    shifted = np.uint8(np.rint(255 * jax.vmap(Augmentation(max_shift=2), (0, None))(keys, image)))
    padded = np.pad(image, [(2, 2), (2, 2), (0, 0)])
    expected = {padded[i : i + 6, j : j + 6].tobytes() for i, j in np.ndindex(5, 5)}
    assert {x.tobytes() for x in shifted} == expected


def test_crops_come_from_everywhere_and_are_mirrored_half_the_time():
    image = np.arange(16, dtype=np.uint8).reshape(4, 4, 1)
    keys = jax.random.split(jax.random.key(0), 200)
    crops = np.rint(255 * jax.vmap(Augmentation(crop=3, flip=True), (0, None))(keys, image))
    corners = {tuple(crop[0, ::2, 0]) for crop in np.asarray(crops)}
    assert corners == {pair for n in (0, 1, 4, 5) for pair in [(n, n + 2), (n + 2, n)]}


def test_brightness_and_contrast_span_their_ranges():
    image, keys = np.uint8([[[100], [150]]]), jax.random.split(jax.random.key(0), 500)
    pairs = 255 * jax.vmap(Augmentation(brightness=0.2, contrast=0.5), (0, None))(keys, image)
    means, gaps = pairs.mean((1, 2, 3)), pairs[:, 0, 1, 0] - pairs[:, 0, 0, 0]
    spans = [means.min(), means.max(), gaps.min(), gaps.max()]
    np.testing.assert_allclose(spans, [74, 176, 25, 75], atol=1)


def warped_positions(**settings):
    """Where each pixel of 300 warped images came from, from the centre: `[300, 2, 21, 21]`."""
    ramps = np.indices((21, 21), np.float32).transpose(1, 2, 0) - 10
    keys = jax.random.split(jax.random.key(0), 300)
    warp = jax.jit(jax.vmap(Augmentation(**settings), (0, None)))
    return np.asarray(warp(keys, ramps)).transpose(0, 3, 1, 2)


def test_turns_span_their_range_and_keep_distances():
    rows, columns = warped_positions(max_turn=30.0)[:, :, 10, 15].T
    degrees = np.degrees(np.arctan2(rows, columns))
    np.testing.assert_allclose([degrees.min(), degrees.max()], [-30, 30], atol=1)
    np.testing.assert_allclose(np.hypot(rows, columns), 5, rtol=1e-5)


def test_height_and_width_stretch_apart():
    factors = 5 / warped_positions(max_stretch=0.2)[:, :, 15, 15]
    np.testing.assert_allclose([factors.min(0), factors.max(0)], [[0.8] * 2, [1.2] * 2], atol=0.01)
    assert abs(np.corrcoef(factors.T)[0, 1]) < 0.2


def test_bends_are_smooth_and_of_the_size_asked_for():
    bends = (warped_positions(elastic=1.5) - (np.indices((21, 21)) - 10))[..., 6:15, 6:15]
    assert 1.1 < bends.std() < 1.6
    assert 0.05 < np.diff(bends).std() / bends.std() < 0.4


def test_a_warp_uncovers_what_fill_says():
    image, key = np.full((8, 8, 1), 255, np.uint8), jax.random.key(0)
    zeros, edge = (Augmentation(max_turn=45.0, fill=x)(key, image) for x in ("zeros", "edge"))
    assert zeros.min() < 0.9
    np.testing.assert_allclose(edge, 1, rtol=1e-6)


def test_images_keep_their_labels_when_shuffled_resumed_sharded_and_augmented():
    split, keys = Split(*shapes.coloured()), jax.random.split(jax.random.key(0), (4, 5))
    augment = Augmentation(
        crop=8, max_shift=3, fill="edge", flip=True, brightness=0.1, contrast=0.2
    )
    on_devices = jax.pmap(jax.vmap(augment))
    batches = DeviceGroup(jax.devices()).by_device(Batches(split, 20, seed=1).after(7, 4))
    for images, labels in zip(*(x.swapaxes(0, 1) for x in batches), strict=True):
        assert_array_equal(shapes.class_by_colour(on_devices(keys, images)), labels)


@given(st.lists(st.integers(1, 60), min_size=2, max_size=6), st.floats(0.05, 0.5))
def test_a_held_out_split_has_each_class_in_proportion(counts, share):
    labels = np.random.default_rng(0).permutation(np.repeat(range(len(counts)), counts))
    order = splits.held_out_order(labels, np.arange(len(labels)))
    assert sorted(order) == list(range(len(labels)))
    held = np.bincount(labels[order[: int(share * len(labels))]], minlength=len(counts))
    # Some one share gives every class's count, to the nearest whole example.
    assert ((held - 0.5) / counts).max() <= ((held + 0.5) / counts).min()


def test_copies_of_an_image_stay_in_one_split():
    images, labels = (np.concatenate([x, x]) for x in shapes.coloured())
    held = splits.held_out_order(labels, splits.first_copies(fingerprints(images)))[:12]
    assert sorted(held) == sorted((held + 36) % 72)
