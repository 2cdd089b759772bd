"""The images that the studies make."""

import jax
import numpy as np
import pytest
import scipy.io
from numpy.testing import assert_allclose, assert_array_equal

from caps_jax.data.augmentation import warps
from caps_jax.support.errors import RunError
from experiments.studies import digits, parts


@pytest.fixture(scope="module")
def centred():
    return digits.mnist("digits", 0, 200, digits.AFFNIST_MARGIN).test


def ink(images):
    return images.sum((1, 2, 3), dtype=float)


def test_a_turn_is_anticlockwise_and_a_shear_runs_along_the_rows(centred):
    images = centred.images[:3]
    assert_array_equal(warps.warp(images, warps.linear_map(90)), np.rot90(images, 1, (1, 2)))
    assert_allclose(warps.linear_map(shear=0.5, stretch=2) @ np.array([4.0, 0]), [8, 4])


def test_no_ink_leaves_the_canvas(centred):
    shifted, warped = digits.shifted(centred, 6), digits.affnist_style(centred)
    assert_array_equal(ink(shifted.images), ink(centred.images))
    assert np.mean((shifted.images == centred.images).all((1, 2, 3))) < 0.05
    areas = ink(warped.images) / ink(centred.images)
    assert 0.8**2 - 0.02 < areas.min() < 0.8 and 1.2 < areas.max() < 1.2**2 + 0.02
    frame = np.pad(np.zeros((38, 38, 1)), [(1, 1), (1, 1), (0, 0)], constant_values=1)
    assert 0 < ink(warped.images * frame).max() < 0.02 * ink(warped.images).mean()


def test_affnist_files(centred, tmp_path):
    for n in range(2):
        images, labels = centred.take(slice(5 * n, 5 * n + 5))
        struct = {"image": images.reshape(5, 1600).T, "label_int": labels[None].astype(np.uint8)}
        scipy.io.savemat(tmp_path / f"{n}.mat", {"affNISTdata": struct})
    (tmp_path / "._0.mat").write_bytes(b"a resource fork")
    jax.tree.map(assert_array_equal, digits.read_affnist(tmp_path), centred.take(slice(10)))
    scipy.io.savemat(tmp_path / "2.mat", {"other": 1})
    with pytest.raises(RunError, match=r"2\.mat is no file of affNIST"):
        digits.read_affnist(tmp_path)


def test_a_pair_is_two_whole_digits_of_its_own_split_and_of_two_classes():
    data, single = digits.multimnist(100, 200, partners=2)
    assert (data.image_shape, data.test.size) == ((36, 36, 1), 400)
    assert (data.test.labels.sum(1) == 2).all() and (data.train.labels.sum(1) == 1).all()
    assert not np.array_equal(*np.split(data.test.images, 2))
    pairs, parts, classes = digits.fixed_pairs(single)
    assert_array_equal(pairs.images, data.test.images[:200])
    assert_array_equal(pairs.images, parts.sum(1).clip(0, 255))
    known = set(zip(ink(single.images), single.labels.argmax(1), strict=True))
    assert set(zip(ink(parts[:, 1]), classes[:, 1].argmax(1), strict=True)) <= known
    assert_array_equal(ink(parts[:, 0]), ink(single.images))
    tops = [x.any((2, 3)).argmax(1) for x in (parts[:, 0], single.images)]
    assert set(tops[0] - tops[1]) == set(range(-4, 5))


def test_shuffling_keeps_the_parts_and_moves_every_one():
    bags = [sorted(part for part, _ in layout) for layout in parts.OBJECTS.values()]
    assert len(set(map(tuple, bags))) == len(bags)
    assert parts.shuffles(("eye", "eye", "nose", "mouth")) == [
        ("mouth", "nose", "eye", "eye"),
        ("nose", "mouth", "eye", "eye"),
    ]
    intact, shuffled = (parts.draw_objects(100, 0, x) for x in (False, True))
    assert np.bincount(intact.labels).tolist() == [20] * 5
    assert_allclose(np.mean(ink(shuffled.images) / ink(intact.images)), 1, atol=0.01)
    assert (ink(abs(np.int32(shuffled.images) - intact.images)) > 0.4 * ink(intact.images)).all()
