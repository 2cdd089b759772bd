"""Images of many bands, or of many bits, keep them."""

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import caps_jax
from caps_jax.data.decoding.images import Decoding
from caps_jax.data.load import load
from caps_jax.data.settings import Reading
from caps_jax.data.sources.arrays import InMemory
from caps_jax.training.planning import plan_run

RNG = np.random.default_rng(0)
LABELS = np.arange(40) % 2
WRITERS = {
    "interleaved": lambda path, x: tifffile.imwrite(
        path, x, photometric="minisblack", planarconfig="contig"
    ),
    "planar": lambda path, x: tifffile.imwrite(
        path,
        np.moveaxis(x, 2, 0),
        photometric="minisblack",
        planarconfig="separate",
        compression="zlib",
    ),
    "as an array": tifffile.imwrite,
    "imagej": lambda path, x: tifffile.imwrite(
        path, np.moveaxis(x, 2, 0), imagej=True, metadata={"axes": "CYX"}
    ),
}


def bands(count, dtype, side=(9, 10)):
    """Each band spans its own range, and only the last tells the classes apart."""
    x = RNG.random((40, *side, count)) / 2
    x[..., -1] += LABELS[:, None, None] / 2
    top = 120 if dtype == "u1" else 30_000
    return ((x + np.linspace(1, 0, count)) * np.geomspace(top, 100, count)).astype(dtype)


def write(folder, images, writer=WRITERS["interleaved"], suffix="tif"):
    for n, (x, y) in enumerate(zip(images, LABELS, strict=True)):
        (folder / str(y)).mkdir(exist_ok=True)
        writer(folder / f"{y}/{n:02}.{suffix}", x)
    return str(folder)


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize(
    ("count", "dtype"), [(2, "u2"), (3, "f4"), (4, "u1"), (4, "u2"), (6, "f4")]
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_tiff_gives_all_its_bands_each_on_its_own_scale(tmp_path, writer, count, dtype):
    x = bands(count, dtype)
    data = load(write(tmp_path, x, WRITERS[writer]))
    low, high = x.min((0, 1, 2)), x.max((0, 1, 2))
    rows = [int(name[2:4]) for name in data.names["test"]]
    assert data.train.images.dtype == np.float32
    assert_allclose(data.test.images, (x[rows] - low) / (high - low), atol=1e-6)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_bands_are_turned_as_pictures_are(tmp_path, orientation):
    x, tag = bands(5, "u1")[0], [(274, "H", 1, orientation)]
    tifffile.imwrite(
        tmp_path / "a.tif", x, photometric="minisblack", planarconfig="contig", extratags=tag
    )
    tifffile.imwrite(tmp_path / "b.tif", x[..., 0], extratags=tag)
    found, expected = (Decoding().raw(tmp_path / name)[..., 0] for name in ("a.tif", "b.tif"))
    assert_array_equal(found, expected)


def test_a_scan_of_16_bits_keeps_every_level(tmp_path):
    x = RNG.integers(1000, 5000, (40, 9, 10)).astype("u2")
    data = load(write(tmp_path, x, lambda path, x: Image.fromarray(x).save(path), "png"))
    (low, high), rows = data.decoding.pixel_range, [int(n[2:4]) for n in data.names["test"]]
    assert_array_equal(np.rint(low + (high - low) * data.test.images[..., 0]), x[rows])


def test_pictures_of_8_bits_stay_so_whatever_type_holds_them():
    x = RNG.integers(256, size=(40, 9, 10, 3)).astype("u1")
    each = [load(InMemory.of(y, LABELS)) for y in (x, x.astype(int), x / 255, np.float32(x) / 255)]
    assert {(data.train.images.dtype.name, data.digest) for data in each} == {
        ("uint8", each[0].digest)
    }


def test_an_array_may_have_512_channels_and_gets_no_augmentation_of_colour():
    assert load(InMemory.of(bands(512, "f4", (3, 3)), LABELS)).image_shape == (3, 3, 512)
    config = plan_run({"dataset": InMemory.of(bands(3, "f4"), LABELS), "workdir": "unused"}).config
    assert (config.brightness, config.contrast, config.flip) == (0, 0, False)
    assert config.share_weights


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((4, 4, 513), "512 channels are the limit"),
        ((6, 32, 32), r"transpose\(0, 2, 3, 1\)"),
        ((200, 9, 9), r"transpose\(0, 2, 3, 1\)"),
        ((20, 20, 20), "volumes are not taken"),
        ((3, 3, 3, 1), "volumes are not taken"),
    ],
)
def test_arrays_that_are_no_bands_are_refused(shape, message):
    with pytest.raises(ValueError, match=message):
        load(InMemory.of(np.zeros((40, *shape), "f4"), LABELS))


def test_a_cube_is_taken_as_bands_on_request():
    cubes = InMemory.of(bands(20, "f4", (20, 20)), LABELS)
    assert load(cubes, reading=Reading(layout="literal")).image_shape == (20, 20, 20)


def test_files_with_other_bands_are_named(tmp_path):
    folder = write(tmp_path, bands(6, "u2"))
    WRITERS["interleaved"](tmp_path / "0/odd.tif", bands(5, "u2")[0])
    with pytest.raises(ValueError, match=r"0/odd\.tif has 5 bands"):
        load(folder)


@pytest.mark.slow
def test_a_run_learns_from_its_last_band_and_predicts_from_files_and_arrays(tmp_path):
    (tmp_path / "data").mkdir()
    x = bands(6, "u2")
    folder = write(tmp_path / "data", x)
    sizes = {"conv_features": 8, "primary_types": 2, "decoder_hidden": "4", "batch_size": 8}
    run = caps_jax.fit(folder, steps=60, workdir=tmp_path / "run", **sizes)
    assert run.result["test_accuracy"] == caps_jax.evaluate(run.path)["test_accuracy"] == 1
    assert (run.path / "report.html").exists()
    from_file, from_array = (run.model.predict(y) for y in (f"{folder}/1/01.tif", x[1]))
    assert from_file.labels == ["1"]
    assert_array_equal(from_file.lengths, from_array.lengths)
    with pytest.raises(ValueError, match="takes 6 channels, and this has 5"):
        run.model.predict(x[:2, ..., :5])


@pytest.mark.parametrize("mark", [-9999, -3.4e38])
def test_a_mark_for_no_data_does_not_flatten_the_bands(tmp_path, mark):
    x = 0.05 + RNG.random((40, 9, 10, 6), "f4") / 4
    x[:4, :4] = mark
    with pytest.raises(ValueError, match="give --nodata="):
        load(write(tmp_path, x))
    assert (
        load(str(tmp_path), reading=Reading(pixel_range="0:0.3")).train.images[..., 5].std() > 0.2
    )


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_fourth_band_that_is_mostly_zero_is_no_transparency(tmp_path):
    x = bands(4, "u1")
    x[:, 2:, :, 3] = 0
    assert load(write(tmp_path, x, tifffile.imwrite)).image_shape == (9, 10, 4)
    x[:, :2, :, 3] = 255
    data = load(write(tmp_path, x, tifffile.imwrite))
    assert data.image_shape == (9, 10, 3) and (data.train.images[:, 2:] == 255).all()


@pytest.mark.parametrize("together", [False, True])
def test_several_pages_of_bands_are_a_volume(tmp_path, together):
    def write_pages(path, x):
        with tifffile.TiffWriter(path) as file:
            for page in [np.stack([x, x])] if together else [x, x]:
                file.write(page, photometric="minisblack", planarconfig="contig")

    with pytest.raises(ValueError, match="volumes are not taken"):
        load(write(tmp_path, bands(6, "u2"), write_pages))


def test_masks_of_volumes_are_refused():
    volumes = np.zeros((40, 10, 32, 32), "u1")
    with pytest.raises(ValueError, match="volumes are not taken"):
        load(InMemory.of(volumes, volumes), reading=Reading(masks=True))


@pytest.mark.parametrize("dtype", ["u1", "u2"])
def test_an_image_below_the_range_is_noticed(dtype):
    images = bands(6, "u1").astype(dtype)
    assert Decoding(pixel_range=(500, 3000)).clips(images).all()
    assert not Decoding(pixel_range=(0, 300)).clips(images).any()
