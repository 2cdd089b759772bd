"""TFDS's own downloading, preparing and reading, against a server on this machine."""

import functools
import http.server
import importlib.util
import io
import itertools
import threading

import numpy as np
import pytest
import tensorflow_datasets as tfds
from numpy.testing import assert_array_equal
from PIL import Image

from caps_jax.data.load import load
from caps_jax.data.settings import Reading
from caps_jax.support.errors import RunError
from caps_jax.training.planning import plan_run
from experiments.studies.viewpoint import read_views
from tests import shapes

IMAGES, LABELS = shapes.coloured()
HAS_TENSORFLOW = importlib.util.find_spec("tensorflow") is not None


class Colours(tfds.core.GeneratorBasedBuilder):
    VERSION, URL = tfds.core.Version("1.0.0"), None

    def _info(self):
        label = tfds.features.ClassLabel(names=list(shapes.COLOURS))
        features = tfds.features.FeaturesDict({"photo": tfds.features.Image(), "kind": label})
        return tfds.core.DatasetInfo(
            builder=self, features=features, supervised_keys=("photo", "kind")
        )

    def _split_generators(self, downloads):
        with np.load(downloads.download(f"{self.URL}colours.npz")) as arrays:
            images, labels = arrays["images"], arrays["labels"]
        train, test = zip(images, labels, strict=True), [(images[0], -1)]
        return {"train": self._generate_examples(train), "test": self._generate_examples(test)}

    def _generate_examples(self, pairs):
        for n, (image, label) in enumerate(pairs):
            yield n, {"photo": Image.fromarray(image), "kind": label}


@pytest.fixture
def url(tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


def test_download_prepare_and_read_again_offline(url, tmp_path, monkeypatch):
    monkeypatch.setattr(Colours, "URL", url)
    with pytest.raises(RunError, match="could not be downloaded: check the network"):
        load("tfds:colours")
    np.savez(tmp_path / "colours.npz", images=IMAGES, labels=LABELS)
    data = load("tfds:colours")
    assert data.class_names == tuple(shapes.COLOURS)
    assert data.notes == ("Left out, as it has no labels: TFDS's test split",)
    splits = data.splits.values()
    assert {x.tobytes() for split in splits for x in split.images} == {x.tobytes() for x in IMAGES}
    assert_array_equal(shapes.class_by_colour(data.train.images), data.train.labels)
    (tmp_path / "colours.npz").unlink()
    shapes.assert_same_data(load("tfds:colours"), data)


def test_a_stock_set_is_prepared_or_tensorflow_is_named(url, tmp_path, monkeypatch):
    from tensorflow_datasets.image_classification import mnist

    images = np.random.default_rng(0).integers(0, 256, (30, 28, 28), np.uint8)
    for prefix, pixels in (("train", 255 - images), ("t10k", images)):
        shapes.write_idx(tmp_path / f"{prefix}-images-idx3-ubyte.gz", pixels, gzipped=True)
        shapes.write_idx(tmp_path / f"{prefix}-labels-idx1-ubyte.gz", np.arange(30) % 10, True)
    monkeypatch.setattr(mnist.FashionMNIST, "URL", url)
    monkeypatch.setattr(mnist, "_TRAIN_EXAMPLES", 30)
    monkeypatch.setattr(mnist, "_TEST_EXAMPLES", 30)
    if not HAS_TENSORFLOW:
        with pytest.raises(RunError, match="pip install tensorflow-cpu"):
            load("tfds:fashion_mnist")
        return
    data = load("tfds:fashion_mnist")
    assert data.class_names[9] == "Ankle boot"
    rows = {image.tobytes(): n for n, image in enumerate(images)}
    assert [rows[x.tobytes()] % 10 for x in data.test.images] == data.test.labels.tolist()
    assert data.test.size == 30


def test_a_tensorflow_that_does_not_import_is_answered_with_one_that_does(url, monkeypatch):
    def splits(self, dl_manager):
        raise ImportError("Error importing tensorflow: AttributeError()")

    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda x, *more: x == "tensorflow" or find_spec(x, *more)
    )
    monkeypatch.setattr(Colours, "_split_generators", splits)
    with pytest.raises(RunError, match=r'pip install tensorflow-cpu "numpy<2\.6"'):
        load("tfds:colours")


def test_smallnorb_is_a_stereo_pair_with_the_papers_preprocessing(url, monkeypatch):
    def examples():
        for n in range(20):
            left, right = (Image.new("L", (96, 96), shade + n) for shade in (10, 100))
            pose = dict.fromkeys(("label_elevation", "label_azimuth", "label_lighting"), 0)
            pair = {"image": left, "image2": right, "label_category": n % 5, "instance": 0}
            yield n, pair | pose

    def splits(self, dl_manager):
        return {"train": examples(), "test": examples()}

    monkeypatch.setattr(tfds.builder_cls("smallnorb"), "_split_generators", splits)
    config, data, description, *_ = plan_run({"dataset": "tfds:smallnorb", "keep_copies": True})
    assert (data.image_shape, description.network.image_shape) == ((48, 48, 2), (32, 32, 2))
    assert (config.stem, config.standardize, data.class_names[2]) == ("paper", True, "airplanes")
    left, right = data.test.images[:, 0, 0].T
    assert_array_equal(right, left + 90)
    assert_array_equal(data.test.labels, left % 5)


def test_smallnorbs_viewpoints_are_the_papers(url, monkeypatch):
    def examples(toys):
        views = [(n, 0) for n in range(18)] + [(0, n) for n in range(1, 9)]
        for n, (label, toy, view) in enumerate(itertools.product(range(5), toys, views)):
            pair = {
                x: Image.new("L", (96, 96), y)
                for x, y in zip(("image", "image2"), view, strict=True)
            }
            pose = {"label_azimuth": view[0], "label_elevation": view[1], "label_lighting": 0}
            yield n, pair | pose | {"label_category": label, "instance": toy}

    splits = {"train": examples((4, 6)), "test": examples((0,))}
    monkeypatch.setattr(
        tfds.builder_cls("smallnorb"), "_split_generators", lambda self, dl_manager: splits
    )
    views = read_views("tfds:smallnorb", 48)
    for channel, angle, codes in (
        (0, "azimuth", {15, 16, 17, 0, 1, 2}),
        (1, "elevation", {0, 1, 2}),
    ):
        data, novel = views.by(angle)
        assert [set(x.images[:, 0, 0, channel]) for x in data.splits.values()] == [codes] * 3
        assert data.test.size + novel.size == 5 * 26


def encoded(image, kind="PNG"):
    image.save(file := io.BytesIO(), kind)
    return io.BytesIO(file.getvalue())


def test_every_mode_is_converted_and_the_label_can_be_chosen(url, monkeypatch):
    def examples():
        for n in range(24):
            image = Image.new("RGB", (128, 128), (10 * n, 50, 0))
            file = [(image.quantize(),), (image.convert("RGBA"),), (image.convert("CMYK"), "JPEG")]
            labels = {"angle_label": n % 2, "object_id": n % 3, "angle": 0}
            yield n, {"image": encoded(*file[n % 3])} | labels

    builder = tfds.builder_cls("coil100")
    monkeypatch.setattr(builder, "_split_generators", lambda *_, **__: {"train": examples()})
    data = load("tfds:coil100")
    assert (len(data.class_names), data.image_shape[2]) == (3, 3)
    assert data.notes[0] == "The label is object_id. --label chooses another: angle_label"
    assert_array_equal(np.rint(data.train.images[:, 0, 0, 0] / 10) % 3, data.train.labels)
    assert abs(data.train.images[..., 1] - 50.0).max() <= 2
    assert len(load("tfds:coil100", reading=Reading(label="angle_label")).class_names) == 2
    with pytest.raises(RunError, match="give --label=angle_label or object_id"):
        load("tfds:coil100", reading=Reading(label="angle"))


def test_emnists_letters_are_upright_and_26(url, monkeypatch):
    images = np.random.default_rng(0).integers(0, 256, (52, 28, 28), np.uint8)

    def examples():
        for n, image in enumerate(images):
            yield n, {"image": Image.fromarray(image.T), "label": n % 26 + 1}

    splits = {"train": examples(), "test": examples()}
    monkeypatch.setattr(tfds.builder_cls("emnist"), "_split_generators", lambda *_, **__: splits)
    data = load("tfds:emnist/letters", validation_size=0, reading=Reading(keep_copies=True))
    assert data.class_names == tuple(map(str, range(1, 27)))
    assert {x.tobytes() for x in data.test.images} == {x.tobytes() for x in images}


@pytest.mark.parametrize(
    ("name", "message"), [("no_such_set", "has no data set"), ("squad", "no set of images")]
)
def test_other_names_are_refused_before_any_download(name, message, url):
    with pytest.raises(RunError, match=message):
        load(f"tfds:{name}")
