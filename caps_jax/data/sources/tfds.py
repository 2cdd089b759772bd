"""Reads any image-and-label set of tensorflow-datasets, whose files are in $TFDS_DATA_DIR."""

import dataclasses
import importlib.util
import io
import os
import urllib.error
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from etils import epy
from PIL import Image

from caps_jax.data.dataset import fingerprints
from caps_jax.data.decoding import images
from caps_jax.data.settings import Reading
from caps_jax.data.sources import source
from caps_jax.data.sources.arrays import reading_errors
from caps_jax.data.sources.idx import TURNED_UPRIGHT
from caps_jax.data.sources.source import Chunk, Part, Source
from caps_jax.support.errors import RunError, one_line

with epy.lazy_imports():  # They take half a second, which runs on other data need not spend.
    import requests
    import tensorflow_datasets as tfds

_TENSORFLOW = 'tensorflow-cpu "numpy<2.6"'  # TensorFlow 2.22.1 fails to import on NumPy 2.6.
_LABELS = {"coil100": "object_id"}  # The default label of TFDS's coil100 is the angle.


@dataclasses.dataclass(frozen=True)
class _Decoder:
    """Decodes a record's images. A stereo pair, as in smallNORB, becomes two channels.

    Attributes:
        encoded: Whether records hold the files' bytes, since TFDS's decoding ignores image modes.
    """

    name: str
    features: dict[str, Any]
    encoded: bool
    transposed: bool

    def raw(self, record: dict[str, Any]) -> np.ndarray:
        with reading_errors(f"an image of {self.name}"):
            pixels = np.dstack([self._decode(record[k], x) for k, x in self.features.items()])
        return pixels.swapaxes(0, 1) if self.transposed else pixels

    def part(self, records: Sequence[Any], label_key: str) -> Part:
        def read(decoding: images.Decoding, _size: object) -> Iterator[Chunk]:
            for record in records:
                if record[label_key] < 0:
                    raise RunError(f"{self.name} has examples without a label among those with one")
                with reading_errors(f"an image of {self.name}"):
                    scaled = decoding.scaled(self.raw(record), 255)[None]
                yield Chunk(scaled, np.array([record[label_key]], np.int32), fingerprints(scaled))

        def raw(_decoding: images.Decoding) -> Iterable[np.ndarray]:
            are_pictures = all(np.dtype(x.np_dtype) == np.uint8 for x in self.features.values())
            return () if are_pictures else (self.raw(record)[None] for record in records)

        source.check_count(len(records))
        return Part(names=np.arange(len(records)), read=read, raw=raw)

    def _decode(self, value: Any, feature: Any) -> np.ndarray:
        if not self.encoded:
            return value
        pixels = images.Decoding(reads_gaps=False).decode(
            Image.open(io.BytesIO(value), formats=images.FORMATS)
        )
        is_grey = feature.shape[-1] == 1 or pixels.dtype != np.uint8
        return images.conform(pixels, (*pixels.shape[:2], 1 if is_grey else 3))


def read_tfds(name: str, reading: Reading) -> Source:
    try:
        builder = tfds.builder(name, data_dir=os.environ.get("TFDS_DATA_DIR"))
    except tfds.core.registered.DatasetNotFoundError:
        raise RunError(f"tensorflow-datasets has no data set {name!r}") from None
    except Exception as error:  # Each builder runs code of its own.
        raise RunError(_failure_message(name, error)) from error
    features, label_key, notes = _features(name, builder.info, reading)
    # TFDS packs float32 pixels into RGBA.
    encoded = not any(np.dtype(x.np_dtype) == np.float32 for x in features.values())
    decoder = _Decoder(f"tfds:{name}", features, encoded, transposed=builder.name == "emnist")
    skipped = {key: tfds.decode.SkipDecoding() for key in features} if encoded else None
    if not builder.is_prepared():
        _prepare(name, builder)
    try:
        split_names = {source.split_named(split): split for split in builder.info.splits}
        records = {
            k: builder.as_data_source(x, decoders=skipped) for k, x in split_names.items() if k
        }
    except NotImplementedError:
        raise RunError(
            f"{builder.data_dir} is in a format that only TensorFlow reads: "
            "set TFDS_DATA_DIR to another folder, and it is prepared again there"
        ) from None
    if "train" not in records:
        raise RunError(f"tfds:{name} has no train split, only {', '.join(builder.info.splits)}")

    # A competition's test split has the label -1 throughout.
    unlabelled = [split for split, x in records.items() if split != "train" and x[0][label_key] < 0]
    parts = {k: decoder.part(x, label_key) for k, x in records.items() if k not in unlabelled}
    train = records["train"]
    rows = source.sample(range(len(train)))
    shape = source.typical_shape([decoder.raw(train[n]).shape for n in rows])
    notes += [f"Left out, as it has no labels: TFDS's {split} split" for split in unlabelled]
    if decoder.transposed:
        notes.append(TURNED_UPRIGHT)
    class_names = tuple(builder.info.features[label_key].names)
    return Source(class_names=class_names, parts=parts, shape=shape, notes=notes)


def read_features(name: str, split: str, keys: Sequence[str]) -> np.ndarray:
    """Returns numeric features `[N, len(keys)]` of a prepared split, in the order of its images."""
    builder = tfds.builder(name, data_dir=os.environ.get("TFDS_DATA_DIR"))
    return np.array([[record[key] for key in keys] for record in builder.as_data_source(split)])


def _features(name: str, info: Any, reading: Reading) -> tuple[dict[str, Any], str, list[str]]:
    """Returns the image features by key, the label's key, and a note if there are other labels."""
    image, default = map(str, (info.supervised_keys or ("image", "label"))[:2])
    features = dict(info.features.items())
    labels = [key for key, x in features.items() if isinstance(x, tfds.features.ClassLabel)]
    if not labels or not isinstance(features.get(image), tfds.features.Image):
        raise RunError(
            f"tfds:{name} is no set of images with a label: it has {', '.join(features)}"
        )
    label = reading.label or _LABELS.get(info.name, default)
    if label not in labels:
        raise RunError(f"tfds:{name} has no label {label}: give --label={' or '.join(labels)}")
    others = ", ".join(key for key in labels if key != label)
    notes = [f"The label is {label}. --label chooses another: {others}"] if others else []
    return {key: features[key] for key in (image, f"{image}2") if key in features}, label, notes


def _prepare(name: str, builder: Any) -> None:
    """Downloads a data set, and stores it as array_record, which can be read without TensorFlow."""
    from_origin = tfds.download.DownloadConfig(try_download_gcs=False)
    try:
        builder.download_and_prepare(download_config=from_origin, file_format="array_record")
    except Exception as error:
        raise RunError(_failure_message(name, error)) from error


def _failure_message(name: str, error: Exception) -> str:
    offline = requests.RequestException, urllib.error.URLError, tfds.download.DownloadError
    if isinstance(error, offline):
        return (
            f"tfds:{name} could not be downloaded: check the network, or copy a prepared folder "
            f"from another machine and set TFDS_DATA_DIR ({one_line(error)})"
        )
    if not importlib.util.find_spec("tensorflow") or "importing tensorflow" in str(error):
        return (
            f"preparing tfds:{name} failed, and most data sets need TensorFlow for it, once: "
            f"pip install {_TENSORFLOW} ({one_line(error)})"
        )
    return f"preparing tfds:{name} failed: {one_line(error)}"
