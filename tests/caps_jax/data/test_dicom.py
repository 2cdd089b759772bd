"""Each DICOM file reaches the network on its own declared scale."""

import collections
import shutil
from pathlib import Path

import numpy as np
import pydicom
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pydicom.data import get_testdata_file

from caps_jax import TrainedModel
from caps_jax.data.decoding import dicom
from caps_jax.data.decoding.images import Decoding
from caps_jax.data.load import load, load_whole
from caps_jax.data.settings import Reading
from caps_jax.support.errors import RunError
from tests import shapes
from tests.shapes import write_dicom

IMAGES, LABELS = shapes.coloured(36)
NAMES = list(shapes.COLOURS)
SHADES = np.random.default_rng(0).random((40, 12, 12))
RAMP = np.uint16([[0, 500, 1000]])


def item(**tags):
    (found := pydicom.Dataset()).update(tags)
    return [found]


def window(top):
    return {"WindowCenter": (top + 1) / 2, "WindowWidth": top + 1}


def radiographs(root, kinds):
    """Each kind is the highest value, the polarity, the bits and further tags."""
    for n, shades in enumerate(SHADES):
        top, kind, bits, tags = kinds[n // 2 % len(kinds)]
        stored = np.rint(top * (1 - shades if kind == "MONOCHROME1" else shades))
        write_dicom(root / f"{n % 2}/{n:02}.dcm", np.uint16(stored), kind, bits, **tags)
    return str(root)


TABLE = item(LUTDescriptor=[1001, 0, 12])
TABLE[0].add_new("LUTData", "US", np.rint(np.linspace(0, 4095, 1001)).astype(int).tolist())


@pytest.mark.parametrize(
    "kinds",
    [
        [(2**n - 1, "MONOCHROME2", n, {}) for n in (10, 12, 16)],
        [(2**n - 1, "MONOCHROME2", 16, window(2**n - 1)) for n in (10, 12, 16)],
        [(4095, f"MONOCHROME{n}", 12, {}) for n in (1, 2)],
        [(4095, f"MONOCHROME{n}", 16, window(4095)) for n in (1, 2)],
        [(1000, "MONOCHROME1", 16, {"VOILUTSequence": TABLE}), (4095, "MONOCHROME2", 12, {})],
        [(4095, "MONOCHROME2", 16, {})],
    ],
    ids=["depths", "windows", "polarities", "polarities in windows", "table", "narrow"],
)
def test_radiographs_of_any_depth_and_polarity_are_alike(kinds, tmp_path):
    data = load(radiographs(tmp_path, kinds))
    model = TrainedModel(None, "ab", image_shape=(12, 12, 1), decoding=data.decoding)
    for name, image in zip(data.names["train"], data.train.images, strict=True):
        assert_allclose(image[..., 0], SHADES[int(Path(name).stem)], atol=2e-3)
        assert_array_equal(model.prepare(tmp_path / name), image)


def test_files_whose_scales_differ_without_saying_so_are_refused(tmp_path):
    source = radiographs(tmp_path, [(4095, f"MONOCHROME{n}", 16, {}) for n in (1, 2)])
    with pytest.raises(RunError, match=r"may be on another scale.*--nocheck_scale"):
        load(source)


def test_a_given_pixel_range_is_in_the_files_units(tmp_path):
    source = radiographs(tmp_path, [(4095, "MONOCHROME2", 12, window(100))])
    data = load(source, reading=Reading(pixel_range="0:8190"))
    assert (data.train.images.max(), data.decoding.dicom_scaled) == (
        pytest.approx(0.5, 1e-3),
        False,
    )


RESCALE = item(PixelValueTransformationSequence=item(RescaleSlope=1, RescaleIntercept=-1024))


@pytest.mark.parametrize(
    ("stored", "tags"),
    [
        (RAMP, window(10)),
        (4095 - RAMP, {"kind": "MONOCHROME1"}),
        (np.int16([[-24, 226, 476]]), {"RescaleSlope": 2, "RescaleIntercept": 48}),
        (RAMP + 1024, {"SharedFunctionalGroupsSequence": RESCALE}),
        (RAMP + 1024, {"PerFrameFunctionalGroupsSequence": RESCALE}),
    ],
)
def test_ct_keeps_its_units(stored, tags, tmp_path):
    path = write_dicom(tmp_path / "scan.DCM", stored, Modality="CT", **tags)
    assert Decoding(pixel_range=(0, 1000)).read(path)[0, :, 0].tolist() == [0, 128, 255]


@pytest.mark.parametrize(("padding", "tag"), [(-32768, -32768), (-2000, 63536), (32767, 32767)])
def test_padding_is_no_data(padding, tag, tmp_path):
    for n, shades in enumerate(SHADES):
        stored = np.int16(np.rint(2000 * shades - 1000))
        stored[:3] = padding
        tags = pydicom.dcmread(write_dicom(tmp_path / f"{n % 2}/{n}.dcm", stored, bits=16))
        tags.add_new("PixelPaddingValue", "US" if tag > 32767 else "SS", tag)
        tags.Modality = "CT"
        tags.save_as(tags.filename)
    assert_allclose(load(str(tmp_path)).decoding.pixel_range, (-1000, 1000), atol=5)


@pytest.mark.parametrize("name", ["{:03}.dcm", "IM{:06}", "1.2.840.113619.{:03}"])
def test_files_are_known_by_their_content_and_decoded_once(name, tmp_path, monkeypatch):
    for n, shades in enumerate(SHADES):
        write_dicom(tmp_path / str(n % 2) / name.format(n), np.uint16(4095 * shades))
    shutil.copy(get_testdata_file("DICOMDIR", download=False), tmp_path / "0")
    decoded, decode = collections.Counter(), dicom.decode
    monkeypatch.setattr(dicom, "decode", lambda x, y: decoded.update([x]) or decode(x, y))
    assert sum(x.size for x in load(str(tmp_path)).splits.values()) == 40
    assert [*decoded.values()] == [1] * 40


@pytest.mark.parametrize(
    ("compressed", "plain"),
    [
        ("MR_small_jpeg_ls_lossless.dcm", "MR_small.dcm"),
        ("MR_small_jp2klossless.dcm", "MR_small.dcm"),
        ("MR_small_RLE.dcm", "MR_small.dcm"),
        ("SC_rgb_jpeg_gdcm.dcm", "SC_rgb_rle.dcm"),  # lossless JPEG
    ],
)
def test_the_common_codecs(compressed, plain):
    """These files come with pydicom."""
    paths = (get_testdata_file(name, download=False) for name in (compressed, plain))
    assert_array_equal(*map(Decoding().read, paths))


def test_colour_files_and_the_originals_of_pictures(tmp_path):
    for n, (image, label) in enumerate(zip(IMAGES, LABELS, strict=True)):
        write_dicom(tmp_path / NAMES[label] / f"{n:03}.dcm", image, "RGB", 8)
    expected = IMAGES[LABELS.argsort(stable=True)]
    assert_array_equal(load_whole(str(tmp_path), 16).train.images, expected)
    shapes.write_folders(tmp_path, IMAGES[:9], LABELS[:9])
    with pytest.raises(RunError, match="both pictures and DICOM files"):
        load(str(tmp_path))
    shapes.write_folders(tmp_path, IMAGES, LABELS)
    assert sum(x.size for x in load(str(tmp_path)).splits.values()) == 36


def test_a_damaged_file_and_a_volume_are_named(tmp_path):
    source = radiographs(tmp_path, [(4095, "MONOCHROME2", 12, {})])
    (tmp_path / "0/cut.dcm").write_bytes(b"no scan")
    with pytest.raises(RunError, match=r"cut\.dcm cannot be read"):
        load(source)
    write_dicom(tmp_path / "0/cut.dcm", np.uint16(4095 * SHADES[:5]))
    with pytest.raises(RunError, match=r"cut\.dcm has 5 frames, and volumes are not taken"):
        load(source)


def test_a_long_table_of_8_bits_gives_its_values(tmp_path):
    table = np.uint8(np.arange(4096) // 16)
    sequence = item(LUTDescriptor=[4096, 0, 8])
    sequence[0].add_new("LUTData", "US", table.tolist())
    path = write_dicom(
        tmp_path / "a.dcm", np.uint16([[0, 300, 2000, 4095]]), VOILUTSequence=sequence
    )
    assert Decoding().read(path)[0, :, 0].tolist() == [0, 18, 125, 255]


def test_pet_files_in_different_units_are_refused(tmp_path):
    for n, shades in enumerate(SHADES):
        units = "BQML" if n % 3 else "CNTS"
        path = tmp_path / f"{'ab'[n % 2]}/{n}.dcm"
        write_dicom(path, np.uint16(4095 * shades), Modality="PT", Units=units)
    with pytest.raises(RunError, match=r"BQML.*CNTS|CNTS.*BQML"):
        load(str(tmp_path))
