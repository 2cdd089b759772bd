import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from caps_jax.data.load import load
from caps_jax.support.errors import RunError
from tests import shapes

COLOUR, Y = shapes.coloured()
X = COLOUR[..., 0]


@pytest.fixture
def npz(tmp_path):
    def save_and_load(**contents):
        np.savez_compressed(tmp_path / "data.npz", **contents)
        return load(str(tmp_path / "data.npz"))

    return save_and_load


@pytest.mark.parametrize(
    "contents",
    [
        {"images": X[..., None], "labels": Y[:, None], "instance": Y},
        {"X": X / 255, "y": Y.astype(float)},
        {"x_train": np.float32(X / 255), "y_train": np.eye(3)[Y]},
        {"train_images": np.asfortranarray(X), "train_labels": Y.astype(str)},
        {"data": X.astype(int), "targets": Y.astype("S1")},
        {"images": X[..., None].repeat(3, 3), "labels": Y, "class_names": [b"0", b"1", b"2"]},
    ],
)
def test_every_way_of_saving_gives_the_same_data(contents, npz):
    shapes.assert_same_data(npz(**contents), npz(images=X, labels=Y))


@pytest.mark.parametrize(("gzipped", "suffix"), [(True, ".gz"), (False, ""), (False, ".gz")])
def test_idx_files_are_the_same_as_keras_arrays(gzipped, suffix, npz, tmp_path):
    files = {"train-images-idx3": X[:30], "train-labels.idx1": Y[:30]}
    files |= {"t10k-images-idx3": X[30:], "t10k-labels-idx1": Y[30:]}
    for name, array in files.items():
        shapes.write_idx(tmp_path / f"idx/{name}-ubyte{suffix}", array, gzipped)
    data = load(str(tmp_path / "idx"))
    shapes.assert_same_data(data, npz(x_train=X[:30], y_train=Y[:30], x_test=X[30:], y_test=Y[30:]))
    assert_array_equal(data.test.images[..., 0], X[30:])
    path = tmp_path / f"idx/t10k-images-idx3-ubyte{suffix}"
    for damaged in (path.read_bytes()[:-40], b"<html>", b"\0\0\x08\x03"):
        path.write_bytes(damaged)
        with pytest.raises(RunError, match=r"t10k-images.* cannot be used"):
            load(str(path.parent))


def test_labels_may_count_from_one_or_be_multi_hot(npz):
    assert npz(images=X, labels=Y + 1).class_names == ("1", "2", "3")
    several = np.eye(3, dtype=bool)[Y] | (np.arange(36) % 4 == 0)[:, None]
    data = npz(images=X, labels=several, class_names=["a", "b", "c"])
    assert data.multi_label
    assert_array_equal(data.test.labels, several[data.names["test"]])


@pytest.mark.parametrize(
    ("contents", "names"),
    [
        ({"labels": np.array([-2, -1, 1])[Y]}, ("-2", "-1", "1")),
        ({"labels": Y - 1, "class_names": list("abc")}, tuple("abc")),
        ({"labels": np.array([-5, 5, 10**12])[Y]}, ("-5", "5", "1000000000000")),
        ({"labels": 2 * Y}, ("0", "2", "4")),
        ({"labels": Y + 1, "class_names": list("abc")}, tuple("abc")),
        ({"labels": 2 * Y, "class_names": list("abcdef")}, tuple("ace")),
        ({"labels": np.eye(5)[2 * Y]}, ("0", "2", "4")),
        ({"labels": np.column_stack([Y, *[np.arange(36)] * 7])}, ("0", "1", "2")),
    ],
)
def test_labels_need_not_count_from_0(contents, names, npz):
    data = npz(images=X, **contents)
    assert (data.class_names, data.digest) == (names, npz(images=X, labels=Y).digest)


def spoilt(array, value):
    copy = array.astype(type(value))
    copy.flat[-1] = value
    return copy


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ({"images": spoilt(X / 255, np.inf)}, "must be finite"),
        ({"images": X.reshape(36, -1)}, "reshape"),
        ({"images": COLOUR.transpose(0, 3, 1, 2)}, "transpose"),
        ({"images": np.zeros((36, 5, 5, 513))}, "512 channels"),
        ({"images": X[:0], "labels": Y[:0]}, r"is \(0, 12, 16\)"),
        ({"images": X[:2], "labels": Y[:2]}, "too few"),
        ({"labels": spoilt(Y, -1)}, "the label '-1'"),
        ({"labels": spoilt(Y, 7), "class_names": list("abcdefg")}, "the label 7"),
        ({"labels": spoilt(Y, 0.5)}, "the label 0.5"),
        ({"labels": spoilt(Y, np.nan)}, "the label nan"),
        ({"labels": Y + 1, "class_names": list("abcd")}, "could count from 0 or from 1"),
        ({"class_names": list("abcd"), "x_test": X + 1, "y_test": Y + 1}, "no training image of"),
        ({"labels": 0 * Y}, "2 to 1,000 classes"),
        ({"labels": Y[1:]}, r"is \(35,\)"),
        ({"labels": np.full((36, 3), 0.3)}, "a 0 or a 1"),
        ({"labels": Y.astype(object)}, "pickled"),
        ({"class_names": ["a", "b", "a"]}, "share the name a"),
        ({"x": X}, "could both be"),
        ({"x_test": X}, "no test labels"),
        ({"x_test": X, "y_test": Y + 1}, "the label 3"),
    ],
)
def test_bad_arrays_are_named(contents, message, npz):
    with pytest.raises(RunError, match=message):
        npz(**{"images": X, "labels": Y} | contents)


def test_unknown_keys_and_other_files(npz, tmp_path):
    with pytest.raises(RunError, match="has the keys arr_0, arr_1"):
        npz(arr_0=X, arr_1=Y)
    (tmp_path / "data.npz").write_text("text")
    with pytest.raises(RunError, match="cannot be used"):
        load(str(tmp_path / "data.npz"))


@pytest.mark.slow
def test_arrays_that_are_read_in_several_chunks(npz, tmp_path):
    images = np.random.default_rng(0).integers(256, size=(2500, 64, 64), dtype=np.uint8)
    labels, floats = np.arange(2500) % 3, np.float32(images / 255)
    shapes.write_idx(tmp_path / "idx/train-images-idx3-ubyte", images)
    shapes.write_idx(tmp_path / "idx/train-labels-idx1-ubyte", labels)
    data = load(str(tmp_path / "idx"))
    for name, split in data.splits.items():
        assert_array_equal(split.images[..., 0], images[data.names[name]])
        assert_array_equal(split.labels, labels[data.names[name]])
    for saved in (images, floats, np.asfortranarray(images)):
        shapes.assert_same_data(npz(images=saved, labels=labels), data)
    with pytest.raises(RunError, match="must be finite"):
        npz(images=spoilt(floats, np.float32("inf")), labels=labels)
    images[1:] //= 128  # Only the first chunk shows that 1 is not white.
    assert npz(images=images, labels=labels).image_shape == (64, 64, 1)


def test_pictures_that_are_saved_as_floats_are_never_in_memory_as_such(tmp_path):
    images = np.random.default_rng(0).integers(256, size=(16_000, 64, 64), dtype="u1") / np.float32(
        255
    )
    np.savez(tmp_path / "data.npz", images=images, labels=np.arange(16_000) % 2)
    tracemalloc.start()
    load(str(tmp_path / "data.npz"))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert images.size < peak < 1.6 * images.size
