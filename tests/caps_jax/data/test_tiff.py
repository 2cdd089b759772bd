"""A TIFF file gives its own values however it is stored, and a place without one stays out."""

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal

from caps_jax.data.decoding.images import Decoding, read_header
from caps_jax.data.decoding.mask_values import Mask
from caps_jax.data.load import load
from caps_jax.data.settings import Reading
from caps_jax.support.errors import RunError

VALUES = np.random.default_rng(0).integers(1, 100, (40, 18, 20))
GDAL_NODATA = 42113


@pytest.mark.parametrize("dtype", ["i1", "u2", "i2", "u4", "i4", "i8", "f2", "f4", "f8"])
@pytest.mark.parametrize("byteorder", "<>")
@pytest.mark.parametrize("compression", [None, "lzw", "zlib"])
def test_one_band_of_any_type(dtype, byteorder, compression, tmp_path):
    values = (VALUES[0] - 50 * ("u" not in dtype)).astype(dtype)
    tifffile.imwrite(
        path := tmp_path / "a.tif", values, byteorder=byteorder, compression=compression
    )
    assert_array_equal(Decoding().raw(path)[..., 0], values)
    assert read_header(path).size == values.shape


def test_white_as_0_turns_an_image_over_and_leaves_a_mask_alone(tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", np.uint16(VALUES[0]), photometric="miniswhite")
    assert_array_equal(Decoding().raw(path)[..., 0], 65535 - VALUES[0])
    for dtype in (bool, np.int8):
        tifffile.imwrite(path, (VALUES[0] > 80).astype(dtype), photometric="miniswhite")
        assert_array_equal(Mask.read(path).values > 0, VALUES[0] > 80)


def test_a_header_that_cannot_be_read_is_an_error(tmp_path):
    (path := tmp_path / "a.tif").write_bytes(b"II*\0" + bytes(range(60)))
    with pytest.raises(ValueError, match=r"a\.tif cannot be read"):
        read_header(path)


def with_tag(path, values, is_gap):
    tags = [(GDAL_NODATA, "s", 0, "-9999", True)]
    tifffile.imwrite(path, np.where(is_gap, -9999, values), extratags=tags)


def with_mask(path, values, is_gap):
    with tifffile.TiffWriter(path) as file:
        file.write(np.where(is_gap, -9999, values), metadata=None)
        file.write(~is_gap, photometric="mask", subfiletype=4, metadata=None)


def with_nan(path, values, is_gap):
    tifffile.imwrite(path, np.where(is_gap, np.nan, values))


def undeclared(path, values, is_gap):
    tifffile.imwrite(path, np.where(is_gap, -9999, values))


def write(root, save):
    """Seven files of ten lack their top rows."""
    is_gap = (np.arange(40) % 10 < 7)[:, None, None] & (np.indices(VALUES.shape)[1] < 5)
    for n, values in enumerate(np.float32(VALUES) + 0.5):
        (folder := root / "ab"[n % 2]).mkdir(exist_ok=True)
        save(folder / f"{n}.tif", values, is_gap[n])
    return np.where(is_gap, 0, (VALUES - 1) / 98)


@pytest.mark.parametrize("save", [with_tag, with_mask, with_nan, undeclared])
def test_every_mark_for_no_value_means_the_same(save, tmp_path):
    expected = write(tmp_path, save)
    data = load(str(tmp_path), reading=Reading(nodata=-9999 if save is undeclared else None))
    rows = [int(name[2:-4]) for name in data.names["train"]]
    assert data.decoding.pixel_range == (1.5, 99.5)
    assert_allclose(data.train.images[..., 0], expected[rows], atol=1e-6)


def test_an_undeclared_mark_is_refused_with_its_flag(tmp_path):
    write(tmp_path, undeclared)
    with pytest.raises(RunError, match="give --nodata=-9999") as refusal:
        load(str(tmp_path))
    assert str(refusal.value).count("--nodata") == 1
