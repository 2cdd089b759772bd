"""Data that can be trained on, but not without a word."""

import numpy as np
import pytest
from PIL import Image

from caps_jax.data.load import load
from caps_jax.data.source import Reading
from tests import shapes

IMAGES, LABELS = shapes.coloured()


@pytest.fixture
def root(tmp_path):
    return shapes.write_folders(tmp_path, IMAGES, LABELS)


def notes(path):
    return "\n".join(load(str(path)).notes)


@pytest.mark.parametrize(
    ("mask", "pattern"),
    [("002.jpg", "*.jpg"), ("002_mask.png", "*_mask.png"), ("masks/002.png", "masks")],
)
def test_masks_are_named_and_can_be_left_out(mask, pattern, root):
    clean = load(str(root))
    assert clean.notes == ()
    (root / "green" / mask).parent.mkdir(exist_ok=True)
    Image.new("RGB", (16, 12), "white").save(root / "green" / mask)
    assert f"green/{mask}" in notes(root)
    without = load(str(root), reading=Reading(exclude=(pattern, "*.gif")))
    shapes.assert_same_data(without, clean)
    assert without.notes[-1] == "Without effect, as nothing matches it: --exclude=*.gif"


def test_a_tiff_with_pages(root):
    first, second = map(Image.fromarray, shapes.coloured(2, seed=1)[0])
    first.save(root / "green/stack.tif", append_images=[second])
    assert notes(root) == "Only the first page or frame is read of green/stack.tif"


def test_classes_that_differ_in_case(tmp_path):
    shapes.write_folders(tmp_path, IMAGES, LABELS, ("Cat", "cat", "dog"))
    assert "'Cat' and 'cat'" in notes(tmp_path)


def test_unused_keys_and_a_row_without_a_class(tmp_path):
    one_hot = np.eye(3)[LABELS]
    one_hot[7] = 0
    np.savez(tmp_path / "a.npz", x=IMAGES, y=one_hot, x_holdout=IMAGES)
    assert "class_names: x_holdout" in notes(tmp_path / "a.npz")
    assert "is not one-hot in row 7." in notes(tmp_path / "a.npz")


def test_nearly_black_images(tmp_path):
    assert "pixel is 15 of 255" in notes(shapes.write_folders(tmp_path, IMAGES // 16, LABELS))


def test_copies_of_training_images_are_counted(tmp_path):
    shapes.write_folders(tmp_path / "train", IMAGES[:24], LABELS[:24])
    shapes.write_folders(tmp_path / "val", IMAGES[30:], LABELS[30:])
    shapes.write_folders(tmp_path / "test", IMAGES[20:30], LABELS[20:30])
    assert notes(tmp_path).startswith("4 of the 10 test images are copies of training images")
