"""Masks give the same classes however they are stored, or else a message."""

import itertools
import re
import shutil

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageFilter
from scipy.ndimage import binary_erosion

from caps_jax.data.augmentation.augment import Augmentation
from caps_jax.data.decoding import mask_values
from caps_jax.data.decoding.mask_values import Mask, Scheme
from caps_jax.data.load import load, load_whole
from caps_jax.data.settings import Reading
from caps_jax.data.sources import source
from caps_jax.data.sources.arrays import InMemory
from caps_jax.support.errors import RunError
from tests import shapes

IMAGES, MASKS = shapes.blobs()
THREE = shapes.blobs(classes=3)[1]
COLOURS = np.uint8([(0, 0, 0), (0, 128, 0), (128, 0, 0)])


def read(path, **settings):
    return load(str(path), reading=Reading(masks=True, **settings))


def labels_of(path, **settings):
    return load_whole(str(path), 16, Reading(masks=True, **settings)).train.labels


def with_palette(indices, colours):
    picture = Image.fromarray(np.uint8(indices))
    picture.putpalette(np.uint8(colours).tobytes())
    return picture


def in_turn(*ways):
    each = itertools.cycle(ways)
    return lambda x: next(each)(x)


def renumbered_palette(colours):
    """As a tool that shrinks each file leaves them."""
    last = len(colours) - 1
    return in_turn(
        lambda x: with_palette(x, colours), lambda x: with_palette(last - x, colours[::-1])
    )


TWO_CLASSES = {
    "0 and 1": (Image.fromarray, ("0", "1")),
    "0 and 255": (lambda x: Image.fromarray(255 * x), ("0", "255")),
    "one bit": (lambda x: Image.fromarray(x > 0), ("0", "255")),
    "16 bits": (lambda x: Image.fromarray(65535 * np.uint16(x)), ("0", "65535")),
    "RGB": (lambda x: Image.fromarray(255 * x).convert("RGB"), ("0", "255")),
    "painted": (lambda x: Image.fromarray(np.dstack([0 * x + 255] * 3 + [255 * x])), ("0", "255")),
    "mixed": (in_turn(Image.fromarray, lambda x: Image.fromarray(255 * x)), ("0", "255")),
    "white first": (lambda x: with_palette(1 - x, [255] * 3 + [0] * 3), ("0", "255")),
    "shrunk": (renumbered_palette(np.array([[0] * 3, [255] * 3])), ("0", "255")),
}
THREE_CLASSES = {
    "numbers": (Image.fromarray, ("0", "1", "2")),
    "greys": (lambda x: Image.fromarray(100 * x), ("0", "100", "200")),
    "palette": (lambda x: with_palette(x, COLOURS), ("0 #000000", "1 #008000", "2 #800000")),
    "black palette": (lambda x: with_palette(x, 0 * COLOURS), ("0", "1", "2")),
    "colours": (lambda x: Image.fromarray(COLOURS[x]), ("#000000", "#008000", "#800000")),
    "shrunk colours": (renumbered_palette(COLOURS), ("#000000", "#008000", "#800000")),
}


@pytest.mark.parametrize("way", TWO_CLASSES | THREE_CLASSES)
def test_each_way_to_store_them(way, tmp_path):
    masks, (as_picture, names) = (
        MASKS if way in TWO_CLASSES else THREE,
        (TWO_CLASSES | THREE_CLASSES)[way],
    )
    shapes.write_pairs(tmp_path, IMAGES, masks, as_picture)
    assert_array_equal(labels_of(tmp_path), masks)
    assert read(tmp_path).class_names == names
    shapes.write_pairs(tmp_path, IMAGES, masks, lambda x: mask_values.as_picture(x, names))
    assert_array_equal(labels_of(tmp_path), masks)
    assert read(tmp_path).class_names == names


@given(st.sets(st.integers(0, 65535), min_size=2, max_size=20))
def test_any_numbers_are_classes_in_their_order(values):
    mask = Mask(np.array([sorted(values)]))
    scheme = Scheme.of({"mask": mask.summary()}, Reading())
    assert_array_equal(scheme.labels(mask), [range(len(values))])
    assert_array_equal(mask_values.as_picture(scheme.labels(mask), scheme.names), mask.values)


def test_every_source_gives_the_same_data(tmp_path):
    clean = read(shapes.write_pairs(tmp_path / "clean", IMAGES, MASKS))
    assert [x.size for x in clean.splits.values()] == [15, 2, 3]
    assert clean.class_counts.tolist() == [15 * (192 - 16), 15 * 16]
    named = shapes.write_pairs(tmp_path / "named", IMAGES, MASKS, name="{:03}_mask.tif")
    (named / "masks/Thumbs.db").touch()
    rows = "".join(f"images\\{n:03}.png; {n:03}_mask\r\n" for n in range(20)[::-1])
    (named / "list.csv").write_text(f"Path;Mask\r\n{rows}", "utf-8-sig")
    np.savez(tmp_path / "all.npz", images=IMAGES, masks=MASKS[..., None])
    for each in (named, named / "list.csv", tmp_path / "all.npz"):
        shapes.assert_same_data(read(each), clean)
    in_memory = load(InMemory.of(IMAGES, MASKS), reading=Reading(masks=True))
    shapes.assert_same_data(in_memory, clean)


@pytest.mark.parametrize("layout", ["{split}/{role}", "{role}/{split}"])
def test_the_datas_own_splits(layout, tmp_path):
    for split, rows in {"train": slice(14), "val": slice(14, 20), "test": slice(2)}.items():
        pairs = shapes.write_pairs(tmp_path / "pairs", IMAGES[rows], MASKS[rows])
        for role in ("images", "masks")[: 1 if split == "test" else 2]:
            shutil.copytree(pairs / role, tmp_path / "data" / layout.format(split=split, role=role))
        shutil.rmtree(pairs)
    data = read(tmp_path / "data")
    assert_array_equal(data.test.labels, MASKS[14:])
    assert "they have no masks: the 2 test images" in data.notes[0]


def test_a_folder_of_images_is_a_group(tmp_path):
    shapes.write_pairs(tmp_path, IMAGES, MASKS)
    for path in [*tmp_path.glob("*/*.png")]:
        (folder := path.parent / f"patient {int(path.stem) // 2}").mkdir(exist_ok=True)
        path.rename(folder / f"{int(path.stem) % 2}.png")
    groups = [{*x} for x in read(tmp_path).groups.values()]
    assert sum(map(len, groups)) == len(set().union(*groups)) == 10


def test_a_mask_is_stretched_with_its_image(tmp_path):
    large = [x.repeat(3, 1).repeat(2, 2) for x in (IMAGES, THREE)]
    shapes.write_pairs(tmp_path, *large)
    for each in (str(tmp_path), InMemory.of(*large)):
        assert_array_equal(load_whole(each, (12, 16, 3), Reading(masks=True)).train.labels, THREE)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x: x.unlink(), "masks/ has no mask for 1 of the images: images/003.png"),
        (lambda x: Image.new("L", (12, 16)).save(x), "003.png is 12x16, and its image is 16x12"),
        (lambda x: x.write_bytes(b"no"), "003.png is not an image"),
        (lambda x: shutil.copy(x, x.with_suffix(".tif")), "masks/003.png and masks/003.tif"),
        (lambda x: Image.fromarray(IMAGES[3]).save(x), "no classes: masks/003.png"),
        (lambda x: Image.fromarray(255 * MASKS[3]).save(x, "JPEG"), "--mask_threshold=127"),
        (lambda x: Image.fromarray(COLOURS[MASKS[3]]).save(x), "and masks/003.png has colours"),
        (lambda x: Image.fromarray(np.int32(MASKS[3]) - 1).save(x, "TIFF"), "--ignore_value=-1"),
        (lambda x: shutil.rmtree(x.parent), "images has no masks/"),
        (
            lambda x: [Image.new("L", (16, 12)).save(y) for y in x.parent.iterdir()],
            "only the value 0",
        ),
    ],
)
def test_a_fault_is_named(spoil, message, tmp_path):
    spoil(shapes.write_pairs(tmp_path, IMAGES, MASKS) / "masks/003.png")
    with pytest.raises(RunError, match=message):
        read(tmp_path)


def test_a_folder_that_is_not_read_is_named(tmp_path):
    shapes.write_pairs(tmp_path / "test", IMAGES[:2], MASKS[:2])
    assert read(shapes.write_pairs(tmp_path, IMAGES, MASKS)).notes[0].endswith("layout: test")


def test_without_the_task_there_is_a_hint(tmp_path):
    with pytest.raises(RunError, match="--task=segmentation"):
        load(str(shapes.write_pairs(tmp_path, IMAGES, MASKS)))


def test_a_row_without_a_mask_is_named(tmp_path):
    shapes.write_pairs(tmp_path, IMAGES, MASKS)
    (tmp_path / "list.csv").write_text("path,mask\nimages/000.png,masks/000.png\nimages/001.png,\n")
    with pytest.raises(RunError, match="no mask in line 3"):
        read(tmp_path / "list.csv")


def test_a_threshold_and_a_value_to_ignore(tmp_path):
    soft = shapes.write_pairs(tmp_path / "a", IMAGES, 255 * MASKS, name="{:03}.jpg")
    assert_array_equal(labels_of(soft, mask_threshold=127), MASKS)
    void = shapes.write_pairs(tmp_path / "b", IMAGES, np.uint8([0, 1, 255])[THREE])
    with pytest.raises(RunError, match="give --ignore_value=255, or --ignore_value=-1"):
        read(void)
    assert read(void, ignore_value=-1).class_names == ("0", "1", "255")
    assert read(void, ignore_value=255).class_names == ("0", "1")
    assert_array_equal(labels_of(void, ignore_value=255), np.uint8([0, 1, 255])[THREE])


def test_other_data_takes_a_runs_numbers_by_colour():
    def order(*names, known=("0 #000000", "1 #008000", "2 #800000")):
        return mask_values.renumbered(names, known)[[*range(len(names)), 255]].tolist()

    assert order("0", "2") == order("#000000", "#800000") == [0, 2, 255]
    assert order("0 #000000", "1 #800000", "2 #008000") == [0, 2, 1, 255]
    assert order("0", "1", known=("0", "255")) == [0, 1, 255]
    assert order("0", "255", known=("255", "0")) == [1, 0, 255]
    for unknown in ("7", "1 #0000ff"):
        with pytest.raises(RunError, match=f"and not {unknown}"):
            order("0", unknown)


@pytest.mark.parametrize(
    ("as_picture", "value"),
    [
        (lambda x: Image.fromarray(2 - x), "2"),
        (lambda x: Image.fromarray(np.uint8([(255, 255, 255), (200, 0, 0)])[x]), "white"),
    ],
)
def test_a_background_that_is_not_plain_needs_a_flag(as_picture, value, tmp_path):
    shapes.write_pairs(tmp_path, IMAGES, MASKS, as_picture)
    with pytest.raises(RunError, match=r"no plain background.*has 92%.*--background=none"):
        read(tmp_path)
    assert_array_equal(labels_of(tmp_path, background=value), MASKS)
    assert {*read(tmp_path, background="none").class_names} == {
        *read(tmp_path, background=value).class_names
    }
    with pytest.raises(RunError, match="--background must be none or one of"):
        read(tmp_path, background="7")


@pytest.mark.parametrize("colour", [(255, 255, 255), (200, 0, 0)])
@pytest.mark.parametrize("smoothing", ["halved", "blurred"])
def test_soft_edges_are_no_classes(smoothing, colour, tmp_path):
    def smoothed(x):
        picture = Image.fromarray(x[..., None] * np.uint8(colour))
        if smoothing == "blurred":
            return picture.filter(ImageFilter.BoxBlur(0.3))
        return Image.fromarray(np.roll(picture.resize((32, 24), 0), (1, 1), (0, 1))).reduce(2)

    shapes.write_pairs(tmp_path, IMAGES, MASKS, smoothed)
    with pytest.raises(RunError, match=r"soft edges.*--mask_threshold"):
        read(tmp_path)
    assert read(tmp_path, mask_threshold=100).class_names == ("0", "255")


def test_a_thin_class_between_two_others_is_a_class(tmp_path):
    outlined = MASKS + np.array([binary_erosion(x) for x in MASKS])
    assert read(shapes.write_pairs(tmp_path, IMAGES, outlined)).class_names == ("0", "1", "2")


def test_numbered_objects_are_no_classes(tmp_path):
    numbered = np.zeros_like(MASKS)
    for n, mask in enumerate(numbered):
        mask[0, : 2 + n % 9] = 1 + np.arange(2 + n % 9)
    with pytest.raises(RunError, match="as if to number objects"):
        read(shapes.write_pairs(tmp_path, IMAGES, numbered))
    assert_array_equal(labels_of(tmp_path, mask_threshold=0), numbered > 0)


@pytest.mark.parametrize("further", ["003_mask_1.png", "003_2.png", "003 (2).png", "003b.png"])
def test_a_second_mask_is_not_dropped(further, tmp_path):
    shapes.write_pairs(tmp_path, IMAGES, MASKS, name="{:03}_mask.png")
    (tmp_path / "images/004.png").unlink()
    assert "no image has its name: masks/004_mask.png" in read(tmp_path).notes[0]
    Image.fromarray(MASKS[0]).save(tmp_path / "masks" / further)
    with pytest.raises(RunError, match=f"several masks, and masks/{re.escape(further)}"):
        read(tmp_path)


@pytest.mark.parametrize(("void", "value"), [(2, 255), (2, 2), (255, 255)])
def test_the_value_to_ignore_in_a_palette_is_its_index_or_its_grey(void, value, tmp_path):
    palette = np.zeros((256, 3))
    palette[[1, 2, 255]] = (255, 0, 0), (255, 255, 255), (224, 224, 192)
    indices = np.uint8([0, 1, void])[THREE]
    shapes.write_pairs(tmp_path, IMAGES, indices, lambda x: with_palette(x, palette))
    assert_array_equal(labels_of(tmp_path, ignore_value=value), np.uint8([0, 1, 255])[THREE])


def write_named(root, folders, rows=range(20)):
    """`folders` has each file's name, with a place for its number, and the arrays."""
    for name, arrays in folders.items():
        for n in rows:
            (path := root / name.format(n)).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(arrays[n]).save(path)


def test_a_field_of_view_is_not_taken_for_the_masks(tmp_path):
    """The folders and the names are those of DRIVE."""
    view = np.pad(np.full((20, 4, 4), 255, np.uint8), [(0, 0), (4, 4), (6, 6)])
    for split, word, rows in (
        ("training", "training", range(16)),
        ("testing", "test", range(16, 20)),
    ):
        names = f"images/{{}}_{word}.tif", "1st_manual/{}_manual1.gif", f"mask/{{}}_{word}_mask.gif"
        arrays = dict(zip(names, (IMAGES, 255 * MASKS, view), strict=True))
        write_named(tmp_path / split, arrays, rows)
    with pytest.raises(RunError, match=r"could be in 1st_manual or mask.*--mask_folder=1st_manual"):
        read(tmp_path)
    assert_array_equal(read(tmp_path, mask_folder="1st_manual").test.labels, MASKS[16:])
    assert_array_equal(read(tmp_path, mask_folder="mask").test.labels, view[16:] // 255)
    with pytest.raises(RunError, match="have no absent/ beside them"):
        read(tmp_path, mask_folder="absent")


@pytest.mark.parametrize("name", ["trainannot", "annot", "trainannot/"])
def test_a_folder_of_masks_beside_each_split(name, tmp_path):
    """The folders are those of CamVid."""
    for split, rows in {"train": range(12), "val": range(12, 16), "test": range(16, 20)}.items():
        write_named(tmp_path, {split + "/{}.png": IMAGES, split + "annot/{}.png": MASKS}, rows)
    with pytest.raises(RunError, match="--mask_folder=trainannot"):
        read(tmp_path)
    data = read(tmp_path, mask_folder=name)
    assert_array_equal([data.validation.labels, data.test.labels], [MASKS[12:16], MASKS[16:]])


def test_large_images_are_quiet_and_are_counted_against_the_memory(tmp_path, monkeypatch, recwarn):
    shapes.write_pairs(tmp_path, IMAGES, MASKS)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    read(tmp_path)
    assert not recwarn
    monkeypatch.setattr(source, "host_bytes", lambda: 12 * 16 * 24)
    with pytest.raises(RunError, match="decoding the largest image and its mask takes"):
        read(tmp_path)


def test_an_image_and_its_mask_move_together():
    augment = Augmentation(crop=8, max_shift=3, max_turn=40, max_stretch=0.2, elastic=1, flip=True)
    keys, masks = jax.random.split(jax.random.key(0), 20), MASKS[..., None]
    moved = jax.jit(jax.vmap(augment.moved))(keys, np.float32(masks))
    assert_allclose(jax.jit(jax.vmap(augment))(keys, 255 * masks), moved, atol=1e-6)
    assert 0 < moved.mean() < 0.3
