"""Ordinary data needs no flag, and data that would be misread is refused."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from caps_jax.data.decoding.images import Decoding
from caps_jax.data.load import load
from caps_jax.data.settings import Reading
from caps_jax.data.sources.arrays import InMemory
from caps_jax.support.errors import RunError
from tests import shapes

IMAGES, LABELS = shapes.coloured()
GREY = np.random.default_rng(0).integers(256, size=(36, 8, 8))
PICTURES, MASKS = shapes.blobs(20, (16, 16))


def as_array(root, names):
    return InMemory.of(IMAGES, np.array(names)[LABELS])


def as_listing(root, names):
    shapes.write_folders(root, IMAGES, 0 * LABELS, ["all"])
    rows = [f"all/{n:03}.png,{names[label]}" for n, label in enumerate(LABELS)]
    (root / "a.csv").write_text("\n".join(["path,label", *rows]))
    return str(root / "a.csv")


def as_folders(root, names):
    return str(shapes.write_folders(root, IMAGES, LABELS, names))


@pytest.mark.parametrize("save", [as_array, as_listing, as_folders])
@pytest.mark.parametrize(
    "names", [("Ca", "K", "Na"), ("black & white", "colour", "white"), ("+", "-", "x")]
)
def test_ordinary_labels(save, names, tmp_path):
    assert load(save(tmp_path, names)).class_names == names


@pytest.mark.parametrize("save", [as_array, as_listing, as_folders])
@pytest.mark.parametrize(
    "names", [("-1", "0", "1"), ("-100", "0", "1"), ("-", "a", "b"), ("NA", "a", "b")]
)
def test_a_mark_for_no_label_is_refused_in_every_source(save, names, tmp_path):
    with pytest.raises(RunError, match=f"the label '{names[0]}', which seems to mean"):
        load(save(tmp_path, names))


@pytest.mark.parametrize(
    "images",
    [GREY // 15.0, GREY / 1.0, GREY / 127.5 - 1, np.uint8(GREY > 127), GREY * 1e-8],
    ids=["0..16", "0..255", "-1..1", "0 and 1", "tiny"],
)
def test_arrays_on_ordinary_scales(images):
    data = load(InMemory.of(images, LABELS))
    found, given = data.train.images.ravel(), images[data.names["train"]].ravel()
    assert np.corrcoef(found, given)[0, 1] == pytest.approx(1)


def test_a_test_split_may_have_another_type(tmp_path):
    arrays = {"x_train": IMAGES[:30], "y_train": LABELS[:30], "y_test": LABELS[30:]}
    np.savez(path := tmp_path / "a.npz", **arrays, x_test=np.float32(IMAGES[30:]))
    assert_array_equal(load(str(path)).test.images, IMAGES[30:], strict=True)


@pytest.mark.parametrize("channels", [1, 3])
def test_bright_objects_are_told_from_a_second_scale(channels):
    images = np.random.default_rng(0).integers(100, 220, (36, 16, 16, channels), np.uint16)
    images[::2, :4, :4] *= 20
    assert load(InMemory.of(images, LABELS)).train.size
    images[::2, 4:] *= 20
    with pytest.raises(RunError, match="may be on another scale"):
        load(InMemory.of(images, LABELS))


def test_a_mark_among_heights_is_refused():
    with pytest.raises(RunError, match="--nodata=-9999"):
        load(InMemory.of(np.where(GREY < 9, -9999, 12.0 * GREY), LABELS))


@pytest.mark.parametrize(("size", "expected"), [((32, 160), (29, 143)), ((32, 640), (14, 286))])
def test_a_long_image_keeps_the_area_of_a_square_one(size, expected, tmp_path):
    images, labels = shapes.coloured(shape=size)
    for source in (InMemory.of(images, labels), shapes.write_folders(tmp_path, images, labels)):
        source = source if isinstance(source, str) else str(source)
        assert load(source).image_shape == (*expected, 3)


@pytest.mark.parametrize("shade", [0, 255])
def test_a_shape_on_transparency_is_seen(shade, tmp_path):
    pixels = np.dstack([np.full((16, 16, 3), shade, np.uint8), 255 * MASKS[0]])
    Image.fromarray(pixels).save(tmp_path / "a.png")
    seen = Decoding().read(tmp_path / "a.png")[..., 0]
    assert_array_equal(seen, np.where(MASKS[0], shade, 255 - shade))


def test_an_animation_is_refused(tmp_path):
    root = shapes.write_folders(tmp_path, IMAGES, LABELS)
    first, *others = map(Image.fromarray, IMAGES[:3])
    first.save(root / "green/film.gif", save_all=True, append_images=others)
    with pytest.raises(RunError, match=r"film\.gif is an animation"):
        load(str(root))


def load_masks(root, masks):
    return load(str(shapes.write_pairs(root, PICTURES, masks)), reading=Reading(masks=True))


def test_masks_that_are_mostly_object(tmp_path):
    data = load_masks(tmp_path, 255 - 255 * MASKS)
    assert data.class_names == ("0", "255")
    assert_allclose(np.mean([*data.train.labels]), 1 - 1 / 16)


def test_some_inverted_masks_are_refused(tmp_path):
    masks = 255 * np.concatenate([1 - MASKS[:6], MASKS[6:]])
    with pytest.raises(RunError, match=r"000\.png.* seem to be inverted"):
        load_masks(tmp_path, masks)


def test_masks_that_were_resized_smoothly_are_refused(tmp_path):
    small = shapes.blobs(20, (7, 7))[1] * 4
    masks = [Image.fromarray(x).resize((16, 16), Image.Resampling.BILINEAR) for x in small]
    with pytest.raises(RunError, match="soft edges"):
        load_masks(tmp_path, np.array(masks))
