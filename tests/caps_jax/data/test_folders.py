import shutil
import unicodedata

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

from caps_jax.data.load import load
from caps_jax.data.settings import Reading
from caps_jax.data.sources import source
from caps_jax.support.errors import RunError
from tests import shapes

IMAGES, LABELS = shapes.coloured()


@pytest.fixture
def root(tmp_path):
    return shapes.write_folders(tmp_path / "photos", IMAGES, LABELS)


def test_names_labels_and_images_stay_together(root):
    data = load(str(root))
    assert data.class_names == tuple(shapes.COLOURS)
    assert [split.size for split in data.splits.values()] == [26, 4, 6]
    for name, split in data.splits.items():
        assert_array_equal(shapes.class_by_colour(split.images), split.labels)
        assert_array_equal(split.images, IMAGES[[int(x[-7:-4]) for x in data.names[name]]])


def test_a_messy_folder_is_the_same_as_a_clean_one(root, tmp_path):
    clean = load(str(root))
    for n, path in enumerate(sorted(root.glob("*/*.png"))):
        with Image.open(path) as image:
            copy = image.convert(["RGB", "RGBA"][n % 2])
        path.unlink()
        copy.save(path.with_suffix([".PNG", ".webp", ".bmp", ".tiff"][n % 4]), lossless=True)
    for junk in (".DS_Store", "._000.png", "Thumbs.db", ".ipynb_checkpoints/0.png", "notes.txt"):
        for folder in (root, root / "green", root / "__MACOSX"):
            (folder / junk).parent.mkdir(parents=True, exist_ok=True)
            (folder / junk).write_text("junk")
    (root / "café").rename(root / unicodedata.normalize("NFD", "café"))
    (root / "blue sky").rename(tmp_path / "elsewhere")
    (root / "blue sky").mkdir()
    (root / "blue sky/link").symlink_to(tmp_path / "elsewhere")
    (root / "green/loop").symlink_to(root / "green")
    messy = load(str(root))
    shapes.assert_same_data(messy, clean)
    assert messy.notes == ("Left out, as no image in a class folder: green/notes.txt, notes.txt",)


def test_given_splits_are_kept_and_missing_ones_made(tmp_path):
    shapes.write_folders(tmp_path / "Training", IMAGES[:30], LABELS[:30])
    shapes.write_folders(tmp_path / "val", IMAGES[31::3], LABELS[31::3])
    data = load(str(tmp_path))
    assert (data.held_out, data.test.labels.tolist()) == (("validation",), [1, 1])
    shapes.write_folders(tmp_path / "test", IMAGES[32:33], LABELS[32:33])
    with pytest.raises(RunError, match="has a validation split"):
        load(str(tmp_path), validation_size=3)
    shapes.write_folders(tmp_path / "test", IMAGES[:2], [0, 1], ["other", "green"])
    with pytest.raises(RunError, match="training lacks: other"):
        load(str(tmp_path))


def test_a_class_may_be_named_train(tmp_path):
    shapes.write_folders(tmp_path, IMAGES, LABELS, ("bus", "test", "train"))
    assert load(str(tmp_path)).class_names == ("bus", "test", "train")


def test_the_shape_follows_the_data(tmp_path):
    """There are so many files that they are read in parts, and only the last part has colour."""
    sizes = [(100, 200)] * 9 + [(300, 20), (7, 7), (90, 90)]
    grey = [np.full((*size, 3), 20 * n, np.uint8) for n, size in enumerate(sizes)]
    shapes.write_folders(tmp_path, grey * 50, np.tile(LABELS[:12], 50))
    assert load(str(tmp_path)).image_shape == (32, 64, 1)
    for n in range(50):
        Image.fromarray(IMAGES[2]).save(tmp_path / f"green/z{n}.png")
    data = load(str(tmp_path), image_size=10, reading=Reading(keep_copies=True))
    assert data.image_shape == (5, 10, 3)
    corners = np.concatenate([split.images[:, 0, 0] for split in data.splits.values()])
    assert sorted(a for a, b, c in corners if a == b == c) == sorted([*range(0, 240, 20)] * 50)


def test_faults_are_named(root):
    shutil.copy(root / "green/002.png", root / "café/twin.png")
    assert "café/twin.png and green/002.png" in " ".join(load(str(root)).notes)
    for name in ("café/a.jpg", "green/b.heic"):
        (root / name).write_bytes(b"")
    with pytest.raises(RunError, match=r"2 of the files: .*a\.jpg.*b\.heic"):
        load(str(root))
    (root / "hollow").mkdir()
    with pytest.raises(RunError, match=r"no images in the class folder .*hollow"):
        load(str(root))
    with pytest.raises(RunError, match="has no class folders"):
        load(str(root / "green"))
    with pytest.raises(RunError, match="does not exist"):
        load(str(root / "absent"))


def test_limits_come_before_reading(root, monkeypatch):
    whole = (root / "green/002.png").read_bytes()
    (root / "green/broken.png").write_bytes(whole[:90])
    monkeypatch.setattr(source, "host_bytes", lambda: 37 * 12 * 16 * 3 * 2 - 1)
    with pytest.raises(RunError, match="lower --image_size"):
        load(str(root))
    monkeypatch.setattr(source, "MAX_EXAMPLES", 20)
    with pytest.raises(RunError, match="over 20 examples"):
        load(str(root))
