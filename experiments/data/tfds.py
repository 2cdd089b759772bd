"""Any image-and-label set of tensorflow-datasets. It keeps its files under $TFDS_DATA_DIR."""

import functools
import importlib.util
import os
import urllib.error
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import requests
import tensorflow_datasets as tfds

from caps_jax.models.images import to_uint8
from experiments.data import source
from experiments.data.arrays import naming_faults
from experiments.data.dataset import Split
from experiments.data.source import Part, Source
from experiments.errors import RunError, one_line

_OFFLINE = (requests.RequestException, urllib.error.URLError, tfds.download.DownloadError)


def read_tfds(name: str) -> Source:
    try:
        builder = tfds.builder(name, data_dir=os.environ.get("TFDS_DATA_DIR"))
    except tfds.core.registered.DatasetNotFoundError:
        raise RunError(f"tensorflow-datasets has no data set {name!r}") from None
    except Exception as error:  # Each builder runs code of its own.
        raise RunError(_why_not(name, error)) from error
    image_keys, label_key = _keys(name, builder.info)
    if not builder.is_prepared():
        _prepare(name, builder)
    try:
        given = {source.split_named(split): split for split in builder.info.splits}
        records = {ours: builder.as_data_source(split) for ours, split in given.items() if ours}
    except NotImplementedError:
        raise RunError(
            f"{builder.data_dir} is in a format that only TensorFlow reads: "
            "set TFDS_DATA_DIR to another folder, and it is prepared again there"
        ) from None
    if "train" not in records:
        raise RunError(f"tfds:{name} has no train split, only {', '.join(builder.info.splits)}")

    # A competition's test split has the label -1 throughout.
    hidden = [split for split, x in records.items() if split != "train" and x[0][label_key] < 0]
    parts = {
        split: Part(source.rows(len(x)), functools.partial(_read, name, x, image_keys, label_key))
        for split, x in records.items()
        if split not in hidden
    }
    train = records["train"]
    shapes = [_pixels(name, train[n], image_keys).shape for n in source.sample(len(train))]
    notes = tuple(f"Left out, as it has no labels: TFDS's {split} split" for split in hidden)
    class_names = tuple(builder.info.features[label_key].names)
    return Source(class_names, parts, source.typical_shape(shapes), notes)


def read_features(name: str, split: str, keys: Sequence[str]) -> np.ndarray:
    """Numbers `[N, len(keys)]` of a prepared set's examples, in the order of their images."""
    builder = tfds.builder(name, data_dir=os.environ.get("TFDS_DATA_DIR"))
    return np.array([[record[key] for key in keys] for record in builder.as_data_source(split)])


def _keys(name: str, info: Any) -> tuple[list[str], str]:
    """A stereo pair, as in smallNORB, becomes two channels."""
    image, label = (info.supervised_keys or ("image", "label"))[:2]
    features = dict(info.features.items())
    if not (
        isinstance(features.get(str(image)), tfds.features.Image)
        and isinstance(features.get(str(label)), tfds.features.ClassLabel)
    ):
        raise RunError(
            f"tfds:{name} is no set of images with a label: it has {', '.join(features)}"
        )
    return [key for key in (image, f"{image}2") if key in features], label


def _prepare(name: str, builder: Any) -> None:
    """array_record is the format that can be read without TensorFlow."""
    from_origin = tfds.download.DownloadConfig(try_download_gcs=False)
    try:
        builder.download_and_prepare(download_config=from_origin, file_format="array_record")
    except Exception as error:
        raise RunError(_why_not(name, error)) from error


def _why_not(name: str, error: Exception) -> str:
    if isinstance(error, _OFFLINE):
        return (
            f"tfds:{name} could not be downloaded: check the network, or copy a prepared folder "
            f"from another machine and set TFDS_DATA_DIR ({one_line(error)})"
        )
    if not importlib.util.find_spec("tensorflow"):
        return (
            f"preparing tfds:{name} failed, and most data sets need TensorFlow for it, once: "
            f"pip install tensorflow-cpu ({one_line(error)})"
        )
    return f"preparing tfds:{name} failed: {one_line(error)}"


def _pixels(name: str, record: dict[str, Any], keys: list[str]) -> np.ndarray:
    with naming_faults(f"an image of tfds:{name}"):
        return to_uint8(np.dstack([record[key] for key in keys]))


def _read(
    name: str, records: Sequence[Any], image_keys: list[str], label_key: str, _: tuple[int, int]
) -> Iterator[Split]:
    for record in records:
        if record[label_key] < 0:
            raise RunError(f"tfds:{name} has examples without a label among those with one")
        yield Split(
            _pixels(name, record, image_keys)[None], np.array([record[label_key]], np.int32)
        )
