"""Images of over 8 bits, stray colour, and files that would be misread."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import ExifTags, Image, JpegImagePlugin, TiffImagePlugin

from caps_jax.data.decoding.images import Decoding
from caps_jax.data.load import load
from caps_jax.data.settings import Reading
from caps_jax.training.planning import plan_run
from tests import shapes

LABELS = np.arange(120) % 3
GREY = np.random.default_rng(0).integers(0, 256, (120, 10, 12), np.uint8)
RGB = GREY[..., None].repeat(3, 3)


def write(root, images, suffix=".png", **options):
    for n, image in enumerate(images):
        (folder := root / "abc"[n % 3]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{n:03}{suffix}", **options)
    return str(root)


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return load(write(tmp_path_factory.mktemp("clean"), GREY))


@pytest.mark.parametrize(
    ("images", "suffix", "pixel_range"),
    [
        (np.uint16(GREY) * 16, ".png", (0, 4080)),
        (np.uint16(GREY) * 4 + 32000, ".tif", (32000, 33020)),
        (np.uint16(GREY) * 257, ".png", None),
        (np.uint16(GREY) * 257, ".pgm", None),
        (np.uint16(GREY) * 16, ".pgm", (0, 4080)),
        (np.int32(GREY) * 1000 - 5, ".tif", (-5, 254995)),
        (np.float32(GREY) * 8 - 1024, ".tif", (-1024, 1016)),
    ],
)
def test_deep_files_are_as_good_as_8_bits(images, suffix, pixel_range, clean, tmp_path):
    data = load(write(tmp_path, images, suffix))
    shapes.assert_same_shades(data, clean)
    assert data.decoding.pixel_range == pixel_range


def test_deep_files_are_decoded_once(tmp_path, monkeypatch):
    decoded, raw = [], Decoding.raw
    monkeypatch.setattr(Decoding, "raw", lambda x, *args: decoded.append(args[0]) or raw(x, *args))
    assert load(write(tmp_path, np.uint16(GREY) * 16)).decoding.pixel_range
    assert len(decoded) == len(GREY)


def test_a_signed_16_bit_tiff(clean, tmp_path):
    signed = (np.int16(GREY) * 8 - 1024).view(np.uint16)
    data = load(write(tmp_path, signed, ".tif", tiffinfo={TiffImagePlugin.SAMPLEFORMAT: 2}))
    shapes.assert_same_shades(data, clean)
    assert data.decoding.pixel_range == (-1024, 1016)


def test_deep_arrays_and_the_flag(tmp_path):
    def read(images, **reading):
        np.savez(tmp_path / "a.npz", images=images, labels=LABELS)
        return load(str(tmp_path / "a.npz"), reading=Reading(**reading))

    shapes.assert_same_shades(read(np.int16(GREY) * 8 - 1024), read(GREY))
    shapes.assert_same_shades(read(np.float32(GREY), pixel_range="0:255"), read(GREY))
    window = read(np.uint16(GREY) + 1000, pixel_range="1100:1151")
    shapes.assert_same_shades(window, read((GREY.clip(100, 151) - 100) * 5))
    assert "Without effect" in read(GREY, pixel_range="0:9").notes[0]


@pytest.mark.parametrize("where", [np.s_[:, 3, 4], np.s_[7]], ids=["hot pixel", "one image"])
def test_outliers_cost_one_bit_at_most(where, tmp_path):
    images = np.uint16(GREY) * 16
    images[where] = 65535
    low, high = load(write(tmp_path, images)).decoding.pixel_range
    assert (low, 4080 <= high <= 8160) == (0, True)


def test_the_test_images_have_no_say_in_the_range(tmp_path):
    write(tmp_path / "train", np.uint16(GREY) * 16)
    write(tmp_path / "test", np.uint16(GREY[:6]) * 200)
    data = load(str(tmp_path), reading=Reading(check_scale=False))
    assert data.decoding.pixel_range == (0, 4080)


def test_one_coloured_pixel_leaves_the_data_grey(tmp_path):
    images = RGB.copy()
    images[4, 0, 0] = 255, 0, 0
    config, data, *_ = plan_run({"dataset": write(tmp_path, images)})
    assert (config.flip, config.share_weights, data.image_shape[2]) == (False, False, 1)
    assert data.notes == ("The images are read as grey, though some colour is in 1: b/004.png",)


def test_a_mark_that_tells_the_classes_apart_is_kept(tmp_path):
    images = RGB.copy()
    images[1::3, 0, 0] = 90, 0, 0
    config, data, *_ = plan_run({"dataset": write(tmp_path, images)})
    assert (config.flip, data.image_shape[2]) == (False, 3)


def test_emnist_is_turned_upright(tmp_path):
    for prefix, images in (("plain/", GREY), ("emnist/emnist-letters-", GREY.swapaxes(1, 2))):
        shapes.write_idx(tmp_path / f"{prefix}train-images-idx3-ubyte", images[:, :10, :10])
        shapes.write_idx(tmp_path / f"{prefix}train-labels-idx1-ubyte", LABELS)
    shapes.assert_same_data(load(str(tmp_path / "emnist")), load(str(tmp_path / "plain")))


def test_a_large_jpeg_is_decoded_at_a_reduced_size(tmp_path, monkeypatch):
    ramps = np.uint8(np.dstack([*np.indices((1200, 1600)) // 8, np.full((1200, 1600), 99)]))
    turned = Image.Exif()
    turned[ExifTags.Base.Orientation] = 6
    root = write(tmp_path, [ramps + n for n in range(6)], ".jpg", exif=turned)
    whole, sizes = load(root, image_size=32, decoding=Decoding(jpeg_draft=False)), set()
    decode = JpegImagePlugin.JpegImageFile.load
    monkeypatch.setattr(
        JpegImagePlugin.JpegImageFile, "load", lambda x: sizes.add(x.size) or decode(x)
    )
    data = load(root, image_size=32)
    assert (sizes, data.image_shape) == ({(200, 150)}, (32, 24, 3))
    assert_allclose(np.int32(data.train.images), whole.train.images, atol=2)
    assert_array_equal(data.train.labels, whole.train.labels)
