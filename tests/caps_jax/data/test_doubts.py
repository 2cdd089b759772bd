"""Data that could mean two things stops a new run, with a cure that then works."""

import itertools
import struct
import zlib

import numpy as np
import pytest
import tifffile
from PIL import Image

from caps_jax import TrainedModel
from caps_jax.data.load import load
from caps_jax.data.settings import Reading
from caps_jax.data.sources.arrays import InMemory
from caps_jax.support.errors import RunError
from tests import shapes

IMAGES, LABELS = shapes.coloured()
BANDS = np.random.default_rng(0).integers(1, 255, (12, 16, 6), np.uint8)
LITERAL = Reading(layout="literal")


@pytest.fixture
def root(tmp_path):
    return shapes.write_folders(tmp_path, IMAGES, LABELS)


@pytest.mark.parametrize(
    ("mask", "pattern"),
    [("002.jpg", "*.jpg"), ("002_mask.png", "*_mask.png"), ("masks/002.png", "masks")],
)
def test_a_mask_beside_its_image(mask, pattern, root):
    clean = load(str(root))
    assert clean.notes == ()
    (root / "green" / mask).parent.mkdir(exist_ok=True)
    Image.new("RGB", (16, 12), "white").save(root / "green" / mask)
    with pytest.raises(RunError, match=f"green/{mask}.*--exclude.*--layout=literal"):
        load(str(root))
    assert sum(x.size for x in load(str(root), reading=LITERAL).splits.values()) == 37
    without = load(str(root), reading=Reading(exclude=(pattern, "*.gif")))
    shapes.assert_same_data(without, clean)
    assert without.notes[-1] == "Without effect, as nothing matches it: --exclude=*.gif"


@pytest.mark.parametrize("names", [("Cat", "cat", "dog"), ("big cat", "big_cat", "dog")])
def test_two_spellings_of_a_class(names, tmp_path):
    source = str(shapes.write_folders(tmp_path, IMAGES, LABELS, names))
    for each in source, InMemory.of(IMAGES, np.array(names)[LABELS]):
        with pytest.raises(RunError, match=f"two spellings of a class, '{names[0]}' and"):
            load(each)
    assert load(source, reading=LITERAL).class_names == names


@pytest.mark.parametrize("names", [("A", "a", "b"), ("A", "A+", "A-"), ("-1", "1", "1.5")])
def test_names_that_are_alike_but_distinct(names):
    assert load(InMemory.of(IMAGES, np.array(names)[LABELS])).class_names == names


def test_a_row_without_a_class_among_one_hot_rows(tmp_path):
    one_hot, path = np.eye(3)[LABELS], str(tmp_path / "a.npz")
    one_hot[7] = 0
    np.savez(path, x=IMAGES, y=one_hot, x_holdout=IMAGES)
    with pytest.raises(RunError, match=r"one-hot but for row 7: .*--multi_label"):
        load(path)
    data = load(path, reading=Reading(multi_label=True))
    assert data.multi_label and "class_names: x_holdout" in data.notes[0]


def write_deep_png(path, pixels):
    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels)
    header = struct.pack(">IIBBBBB", *pixels.shape[1::-1], 16, 2, 0, 0, 0)
    parts = chunk(b"IHDR", header), chunk(b"IDAT", zlib.compress(rows)), chunk(b"IEND", b"")
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(parts))


def tiff(pixels, photometric="rgb", **options):
    return lambda path: tifffile.imwrite(path, pixels, photometric=photometric, **options)


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (tiff(BANDS[..., :4]), "has 4 bands"),
        (tiff(BANDS[..., :4], extrasamples=[0]), "has 4 bands"),
        (tiff(BANDS[..., :2], "minisblack", planarconfig="contig"), "has 2 bands"),
        (tiff(BANDS, "minisblack", planarconfig="contig"), "has 6 bands"),
        (tiff(BANDS, "minisblack", planarconfig="contig", bigtiff=True), "has 6 bands"),
        (tiff(BANDS.transpose(2, 0, 1), "minisblack", planarconfig="separate"), "has 6 bands"),
        (lambda x: write_deep_png(x, np.uint16(BANDS[..., :3]) * 8), "bands that fill only"),
        (tiff(BANDS.transpose(2, 0, 1), "minisblack"), "has 6 pages, and volumes are not taken"),
    ],
)
def test_no_band_no_depth_and_no_page_is_dropped(write, cause, root):
    for name in (
        "odd",
        "odd1",
        "odd2",
        "odd3",
        "odd4",
    ):  # One dim file alone could be a dark photo.
        write(root / f"green/{name}.tif")
    with pytest.raises(RunError, match=f"odd.tif .*{cause}"):
        load(str(root))
    with pytest.raises(ValueError, match=cause.removesuffix(" bands")):
        TrainedModel(None, "ab", image_shape=(12, 16, 3)).prepare(root / "green/odd.tif")


def test_a_model_of_8_bits_refuses_dim_colour_of_16(tmp_path):
    tiff(np.uint16(BANDS[..., :3]) * 8)(tmp_path / "dim.tif")
    with pytest.raises(ValueError, match="fill only a part of their 16 bits"):
        TrainedModel(None, "ab", image_shape=(12, 16, 3)).prepare(tmp_path / "dim.tif")


def test_plain_pictures_in_such_files_are_read(root):
    clean = load(str(root))
    paths = sorted(root.glob("green/*"))[:3]
    first, second, third = (np.asarray(Image.open(x)) for x in paths)
    tiff(np.uint16(first) * 257)(paths[0])
    tiff(np.dstack([second, np.full((12, 16), 255, "u1")]))(paths[1])
    preview = Image.fromarray(third[::2, ::2])
    Image.fromarray(third).save(paths[2], "TIFF", append_images=[preview])
    shapes.assert_same_data(load(str(root)), clean)


@pytest.mark.parametrize(
    ("shape", "cause"),
    [
        ((1, 1460), "1x1460 are not plainly pictures"),
        ((32, 500), "32x500 are not plainly pictures"),
        ((8, 12, 12), r"looks like \[N, C, H, W\]"),
        ((6, 32, 32), r"looks like \[N, C, H, W\]"),
        ((4, 8, 8, 1), "volumes are not taken"),
    ],
)
def test_arrays_that_are_no_pictures_are_not_resized(shape, cause):
    source = InMemory.of(np.random.default_rng(0).random((36, *shape)), LABELS)
    with pytest.raises(RunError, match=cause):
        load(source)
    if shape == (32, 500):
        assert load(source, image_size=500).image_shape == (32, 500, 1)


def test_resizing_is_said():
    data = load(InMemory.of(*shapes.coloured(36, (64, 128))))
    assert data.notes == ("The images are resized from 64x128 to 32x64",)


def test_amounts_and_volumes_are_refused_by_name(tmp_path):
    with pytest.raises(RunError, match="regression is not taken"):
        load(InMemory.of(IMAGES, np.linspace(0, 1, 36)))
    for name in ("a/1.nii.gz", "b/2.nii", "images/1.nii", "masks/1.nii"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_bytes(bytes(400))
    (tmp_path / "a.csv").write_text("path,label\n" + "a/1.nii.gz,a\nb/2.nii,b\nmasks/1.nii,b")
    for source, masks in (
        (".", False),
        (".", True),
        ("a", False),
        ("b/2.nii", False),
        ("a.csv", False),
    ):
        with pytest.raises(RunError, match="is a volume, and volumes are not taken"):
            load(str(tmp_path / source), reading=Reading(masks=masks), validation_size=0)


def test_pictures_of_12_and_of_16_bits_together_are_refused(tmp_path):
    grey = np.random.default_rng(0).integers(256, size=(36, 12, 16), dtype=np.uint16)
    deep = grey * np.where(np.arange(36) < 12, 16, 257).astype(np.uint16)[:, None, None]
    with pytest.raises(RunError, match="33% of them stay below"):
        load(str(shapes.write_folders(tmp_path, deep, LABELS)))


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["1", "01", "2"], "two spellings"),
        (["['a']", "['b']", "\"['a', 'b']\""], "a list of labels"),
        (["a", "b", ""] * 11 + ["a", "b", "a|b"], r"no label in line .*--multi_label"),
        (
            [" ".join(x) for n in (2, 3) for x in itertools.combinations("abcde", n)],
            "several labels",
        ),
    ],
)
def test_labels_in_a_listing_that_may_mean_something_else(labels, message, root):
    files = sorted(path.relative_to(root) for path in root.rglob("*.png"))
    rows = (f"{path},{label}" for path, label in zip(files, itertools.cycle(labels)))
    (root / "a.csv").write_text("\n".join(["path,label", *rows]))
    with pytest.raises(RunError, match=message):
        load(str(root / "a.csv"))


@pytest.mark.parametrize(("missing", "text"), [(np.nan, "nan"), (None, "nan"), ("<NA>", "<NA>")])
def test_a_missing_label_or_group_among_text(missing, text):
    reason = f"'{text}', which seems to mean that it is missing"
    with pytest.raises(RunError, match=f"the label {reason}"):
        load(InMemory.of(IMAGES, np.array(["a", "b", missing], object)[LABELS]))
    groups = [f"p{n // 2}" for n in range(len(LABELS) - 1)]
    with pytest.raises(RunError, match=f"the group {reason}"):
        load(InMemory.of(IMAGES, LABELS, [*groups, missing]))


def test_numbers_in_an_array_of_objects_are_numbers():
    labels = np.array([2, 10, 11])[LABELS]
    as_objects = load(InMemory.of(IMAGES.astype(object), labels.astype(object)))
    assert as_objects.class_names == ("2", "10", "11")
    assert as_objects.digest == load(InMemory.of(IMAGES.astype(int), labels)).digest


def test_a_list_of_masked_series_keeps_its_masks():
    values = np.random.default_rng(0).normal(size=(len(LABELS), 20))
    masked = np.ma.masked_array(values, np.broadcast_to(np.arange(20) >= 15, values.shape))
    series = Reading(input="series")
    expected = load(InMemory.of(masked.filled(np.nan), LABELS), reading=series)
    assert load(InMemory.of(list(masked), LABELS), reading=series).digest == expected.digest


@pytest.mark.parametrize("values", [(254, 255), (255, 65535), (1, 127)])
def test_two_values_that_never_meet_in_a_mask(values):
    images, masks = shapes.blobs()
    source = InMemory.of(images, np.int32(masks) * np.resize(values, len(masks))[:, None, None])
    with pytest.raises(RunError, match=r"perhaps for one class.*--mask_threshold=0.*=literal"):
        load(source, reading=Reading(masks=True))
    assert len(load(source, reading=Reading(masks=True, mask_threshold=0)).class_names) == 2
    assert len(load(source, reading=Reading(masks=True, layout="literal")).class_names) == 3


def test_a_mask_in_the_alpha_alone(tmp_path):
    images, masks = shapes.blobs()

    def in_alpha(mask):
        return Image.fromarray(np.dstack([0 * mask, 255 * mask]))

    shapes.write_pairs(tmp_path, images, masks, in_alpha)
    data = load(str(tmp_path), reading=Reading(masks=True))
    assert sum(np.sum([*x.labels]) for x in data.splits.values()) == masks.sum()


def test_a_folder_with_several_masks_for_each_image_may_be_the_masks(tmp_path):
    images, masks = shapes.blobs()
    shapes.write_pairs(tmp_path, images, masks)
    (tmp_path / "manual").mkdir()
    for (n, mask), who in itertools.product(enumerate(masks), ("1stHO", "2ndHO")):
        Image.fromarray(mask).save(tmp_path / f"manual/{n:03}_{who}.png")
    with pytest.raises(RunError, match="could be in manual or masks"):
        load(str(tmp_path), reading=Reading(masks=True))
