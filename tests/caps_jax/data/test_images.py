import struct

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from numpy.testing import assert_allclose, assert_array_equal
from PIL import ExifTags, Image

from caps_jax import TrainedModel
from caps_jax.data.decoding import images
from caps_jax.data.decoding.pixels import to_uint8

RGB = np.random.default_rng(0).integers(0, 256, (6, 9, 3), np.uint8)
GREY = RGB[..., :1].repeat(3, 2)


def with_palette(pixels):
    """Pillow's `quantize` may merge colours, even where the palette has room for them all."""
    colours, indices = np.unique(pixels.reshape(-1, 3), axis=0, return_inverse=True)
    image = Image.fromarray(np.uint8(indices).reshape(pixels.shape[:2]))
    image.putpalette(colours.tobytes())
    return image


@pytest.mark.parametrize(
    ("name", "image", "expected"),
    [
        *((f"a.{x}", Image.fromarray(RGB), RGB) for x in ("png", "bmp", "webp", "TIFF")),
        ("grey.png", Image.fromarray(GREY[..., 0]), GREY),
        ("grey with alpha.png", Image.fromarray(GREY).convert("LA"), GREY),
        ("palette.png", with_palette(RGB), RGB),
        ("rgba.png", Image.fromarray(RGB).convert("RGBA"), RGB),
        ("clear.png", Image.new("RGBA", (9, 6)), np.full_like(RGB, 255)),
        ("cmyk.tif", Image.fromarray(RGB).convert("CMYK"), RGB),
        ("16.png", Image.fromarray(GREY[..., 0] * np.uint16(257)), GREY),
        ("16.tif", Image.fromarray((GREY[..., 0] * np.uint16(257)).astype(">u2")), GREY),
    ],
)
def test_every_way_of_saving_gives_the_same_pixels(name, image, expected, tmp_path):
    image.save(tmp_path / name, lossless=True)
    assert_array_equal(images.Decoding().read(tmp_path / name), expected, strict=True)


@pytest.mark.parametrize("mode", ["RGB", "CMYK"])
@pytest.mark.parametrize(("orientation", "turns"), [(1, 0), (3, 2), (6, 1), (8, 3)])
def test_a_photo_is_turned_upright(mode, orientation, turns, tmp_path):
    upright = np.uint8(np.dstack([*8 * np.indices((16, 24)), np.full((16, 24), 99)]))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    stored = Image.fromarray(np.rot90(upright, turns)).convert(mode)
    stored.save(tmp_path / "a.JPG", quality=98, subsampling=0, exif=exif)
    assert_allclose(np.int32(images.Decoding().read(tmp_path / "a.JPG")), upright, atol=4)


def test_unreadable_files_are_named(tmp_path, monkeypatch):
    Image.fromarray(RGB).save(tmp_path / "whole.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "whole.png").read_bytes()[:90])
    (tmp_path / "text.jpg").write_text("<html>404</html>")
    Image.fromarray(np.float32(RGB[..., 0]) + 0.5).save(tmp_path / "floats.tif")
    Image.new("1", (200, 200)).save(tmp_path / "huge.png")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    for name in ("cut.png", "text.jpg", "floats.tif", "huge.png", "absent.png"):
        with pytest.raises(ValueError, match=name):
            images.Decoding().read(tmp_path / name)


@given(arrays(np.uint8, array_shapes()), st.sampled_from(["f2", "f4", "f8", "i8", ">u2"]))
def test_floats_and_wide_integers_give_the_same_bytes(pixels, dtype):
    stored = (pixels / 255 if "f" in dtype else pixels).astype(dtype)
    assert_array_equal(to_uint8(stored, None, 255), pixels, strict=True)


@pytest.mark.parametrize(
    ("value", "named"),
    [(np.inf, "finite"), (254.5, "254"), (-0.5, "-0.5"), (256, "256"), ("a", "U1")],
)
def test_pixels_out_of_range_are_refused(value, named):
    with pytest.raises(ValueError, match=named):
        images.Decoding().scaled(np.array([[value]]), 255)


def test_resizing_is_pillows_and_grey_survives_colour():
    expected = Image.fromarray(RGB).resize((4, 5), Image.Resampling.BICUBIC)
    assert_array_equal(images.conform(RGB, (5, 4, 3)), expected)
    assert_array_equal(images.conform(GREY, (6, 9, 1)), GREY[..., :1])
    assert_array_equal(images.conform(GREY[..., :1], (6, 9, 3)), GREY)
    with pytest.raises(ValueError, match="takes 2 channels"):
        images.conform(RGB, (6, 9, 2))


@pytest.mark.parametrize("mode", ["L", "P", "RGB", "RGBA", "CMYK", "I;16"])
@pytest.mark.parametrize("compression", [None, "tiff_lzw"])
@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, 1), (8, 3)])
def test_a_tiff_is_turned_upright(mode, compression, orientation, turns, tmp_path):
    grey = np.rot90(GREY[..., 0], turns)
    stored = Image.fromarray(grey * np.uint16(257) if mode == "I;16" else grey).convert(mode)
    tags = {ExifTags.Base.Orientation: orientation}
    stored.save(tmp_path / "a.tif", tiffinfo=tags, compression=compression)
    assert_array_equal(images.Decoding().read(tmp_path / "a.tif"), GREY)
    assert images.read_header(tmp_path / "a.tif").size == GREY.shape[:2]


def test_a_tag_of_the_wrong_type_does_not_matter(tmp_path):
    turned, resolution = struct.pack("<HHII", 274, 3, 1, 6), struct.pack("<HHI4s", 282, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + turned + resolution + bytes(4)
    Image.fromarray(RGB).save(tmp_path / "a.jpg", exif=exif)
    assert images.Decoding().read(tmp_path / "a.jpg").shape == (9, 6, 3)


def model(**options):
    return TrainedModel(
        lambda x, _: x, "ab", image_shape=RGB.shape, decoding=images.Decoding(**options)
    )


def test_a_trained_model_takes_an_image_that_leaves_0_to_1_by_a_little():
    adversarial = np.float32(RGB > 127) * 1.6 - 0.3
    (trained := model()).network.image_shape = RGB.shape
    assert np.array_equal(trained(adversarial), adversarial)


@pytest.mark.parametrize("scaled", [np.float32(RGB), RGB / 128 - 1, RGB * np.nan])
def test_a_trained_model_refuses_floats_outside_0_to_1(scaled):
    for x in (scaled, jnp.asarray(scaled)):
        with pytest.raises(ValueError, match=r"floats in 0\.\.1"):
            jax.jit(lambda x=x: model()(x))()


@pytest.mark.parametrize(
    ("pixel_range", "stored", "message"),
    [
        (None, np.uint16(GREY[..., 0]), "left blank"),
        ((0, 4095), np.uint16(GREY[..., 0]) * 257, "cut off"),
    ],
)
def test_an_image_on_another_scale_warns(pixel_range, stored, message, tmp_path):
    Image.fromarray(stored).save(tmp_path / "a.tif")
    with pytest.warns(UserWarning, match=message):
        model(pixel_range=pixel_range).prepare(tmp_path / "a.tif")


def test_an_image_in_0_to_1_is_noticed_by_a_model_of_raw_values():
    with pytest.warns(UserWarning, match="left blank"):
        model(pixel_range=(0, 4095)).prepare(GREY / 255)
