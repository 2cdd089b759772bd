"""What a folder's layout means."""

import json

import pytest

from caps_jax.data.load import load
from caps_jax.data.settings import Reading
from caps_jax.support.errors import RunError
from tests import shapes

IMAGES, LABELS = shapes.coloured()
CLASSES = tuple(shapes.COLOURS)


def write(root, *folders):
    """The first has 24 images in class folders, and each of the others 6."""
    for folder, rows in zip(folders, (slice(24), slice(24, 30), slice(30, 36)), strict=False):
        shapes.write_folders(root / folder, IMAGES[rows], LABELS[rows])
    return str(root)


@pytest.mark.parametrize(
    ("folders", "note"),
    [
        (("seg_train", "seg_test"), "Read as splits: "),
        (("seg_train/seg_train", "seg_test/seg_test"), "seg_train as train"),
        (("Training Set", "TestSet"), "TestSet as test"),
        (("archive/data/train", "archive/data/test"), "Read from archive/data"),
        (("train", "test", "sample"), "Left out, as no split: sample"),
        (("train", "test", "test_hard"), "Left out, as no split: test_hard"),
    ],
)
def test_downloads_are_the_same_as_plain_splits(folders, note, tmp_path):
    data = load(write(tmp_path / "download", *folders))
    shapes.assert_same_data(data, load(write(tmp_path / "plain", "train", "test")))
    assert note in " ".join(data.notes)


def test_splits_may_lie_within_the_classes(tmp_path):
    for split, rows in (("train", slice(24)), ("test", slice(24, 30))):
        names = [f"{name}/{split}" for name in CLASSES]
        shapes.write_folders(tmp_path / "inside", IMAGES[rows], LABELS[rows], names)
    plain = load(write(tmp_path / "plain", "train", "test"))
    shapes.assert_same_data(load(str(tmp_path / "inside")), plain)


@pytest.mark.parametrize("inner", ["test", "test/images", "test/test"])
def test_an_unlabelled_test_folder_is_left_out(inner, tmp_path):
    plain = load(write(tmp_path, "train"))
    shapes.write_folders(tmp_path, IMAGES[:3], [0] * 3, [inner])
    data = load(str(tmp_path))
    shapes.assert_same_data(data, plain)
    assert "Left out, as it has no folders of the classes: test" in data.notes


@pytest.mark.parametrize("outer", [("site A", "site B"), ("train/2019", "train/2020")])
def test_folders_that_share_their_subfolders_are_refused_with_the_cure(outer, tmp_path):
    with pytest.raises(RunError, match=r"each hold folders named blue sky.*--layout=literal"):
        load(write(tmp_path, *outer))
    assert len(load(str(tmp_path), reading=Reading(layout="literal")).class_names) == 2


def test_two_folders_for_one_split_are_refused(tmp_path):
    with pytest.raises(RunError, match="test_a and test_b could each be the test split"):
        load(write(tmp_path, "train", "test_a", "test_b"))
    assert load(str(tmp_path), reading=Reading(exclude=("test_b/",))).test.size == 6


@pytest.mark.parametrize(
    "names", [("a/images", "b/images", "c/images"), ("freight_train", "blood_test", "runs")]
)
def test_ordinary_classes_stay_classes(names, tmp_path):
    data = load(str(shapes.write_folders(tmp_path, IMAGES, LABELS, names)))
    assert data.class_names == tuple(sorted(name.split("/")[0] for name in names))


@pytest.mark.parametrize("run", ["runs/photos-0123", "out", "green/trial"])
def test_runs_within_the_data_are_no_part_of_it(run, tmp_path):
    before = load(write(tmp_path, "."))
    shapes.write_folders(tmp_path, IMAGES[:1], [0], [run])
    (tmp_path / run / "config.json").write_text(json.dumps({"format_version": 1}))
    shapes.assert_same_data(load(str(tmp_path)), before)
