"""MNIST, from the copy that ships in the package."""

import gzip
from pathlib import Path

import numpy as np

from experiments.data.dataset import Dataset, Split
from experiments.errors import RunError

_FOLDER = Path(__file__).parent / "mnist_files"


def load_mnist(validation_size: int) -> Dataset:
    """The last `validation_size` training digits are held out, whatever a run's seed."""
    train, test = _read_split("train"), _read_split("t10k")
    if validation_size >= train.size:
        raise RunError(f"--validation_size must be below {train.size}, got {validation_size}")
    cut = train.size - validation_size
    return Dataset(
        name="mnist",
        class_names=tuple("0123456789"),
        train=train.take(slice(cut)),
        validation=train.take(slice(cut, None)),
        test=test,
    )


def _read_split(prefix: str) -> Split:
    images = _read_idx(_FOLDER / f"{prefix}-images-idx3-ubyte.gz")
    labels = _read_idx(_FOLDER / f"{prefix}-labels-idx1-ubyte.gz")
    return Split(images[..., None], labels.astype(np.int32))


def _read_idx(path: Path) -> np.ndarray:
    """Byte 3 counts the axes; their sizes follow as big-endian integers, and then the bytes."""
    data = gzip.decompress(path.read_bytes())
    shape = np.frombuffer(data, ">u4", count=data[3], offset=4)
    return np.frombuffer(data, np.uint8, offset=4 + shape.nbytes).reshape(shape)
