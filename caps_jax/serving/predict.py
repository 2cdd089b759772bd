"""Scores files, folders and arrays with a trained model."""

import dataclasses
import itertools
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from flax import nnx
from PIL import Image

from caps_jax.data import arrays, npz
from caps_jax.data.files import Tree, is_picture
from caps_jax.layers.options import check_sizes
from caps_jax.models import images as files
from caps_jax.models.trained import TrainedModel
from caps_jax.support.errors import RunError
from caps_jax.tasks.table import task_of

Named = tuple[str, Any]  # where an image came from, and its file or its pixels

_MOST_PIXELS = 2**19  # that are segmented at once


class Origin(NamedTuple):
    """An image's name, and its own height and width if its mask needs them."""

    name: str
    size: tuple[int, ...]


Prepared = tuple[Origin, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Predictions:
    """A row for each image.

    Attributes:
        paths: Its file, its row of an .npz, or "image N" for an array.
        labels: The name of its class. Several are joined by "|". An auto-encoder gives None.
        lengths: Each class's score, `[N, J]`, or an auto-encoder's presences.
        capsules: Each class's pose, `[N, J, O]`, or an auto-encoder's poses.
    """

    paths: list[str]
    labels: list[str | None]
    lengths: np.ndarray
    capsules: np.ndarray


@dataclasses.dataclass(frozen=True)
class Masks:
    """`paths` as in `Predictions`, and each image's class numbers at its own height and width."""

    paths: list[str]
    masks: list[np.ndarray]


def predict(model: TrainedModel, inputs: Any, batch_size: int) -> Predictions | Masks:
    check_sizes(batch_size=batch_size)
    found = enumerate(_each(inputs, model.image_shape[2]))
    images = (prepared(model, name or f"image {n}", image) for n, (name, image) in found)
    rows = scored(model, images, batch_size)
    if segments := task_of(model).gives_masks:
        rows = ((origin, mask_at(origin.size, x)) for origin, x in rows)
    if not (columns := [*zip(*rows, strict=True)]):
        raise RunError("there are no images to score")
    paths = [origin.name for origin in columns[0]]
    if segments:
        return Masks(paths, list(columns[1]))
    lengths, capsules = columns[1:]
    labels = [task_of(model).label(model, x) for x in lengths]
    return Predictions(paths, labels, np.array(lengths), np.array(capsules))


def prepared(model: TrainedModel, name: str, image: Any) -> Prepared:
    pixels = model.prepare(image)
    if not task_of(model).gives_masks:
        return Origin(name, ()), pixels
    if not isinstance(image, Path):
        return Origin(name, image.shape[:2]), pixels
    with files.opened(image) as file:
        return Origin(name, files.upright_size(file)), pixels


def mask_at(size: tuple[int, ...], probabilities: np.ndarray) -> np.ndarray:
    """The likeliest classes, once `[H, W, J]` is stretched to that size, a class at a time."""
    mask, best = np.zeros(size, np.uint8), np.zeros(size, np.float32)
    for n, plane in enumerate(np.moveaxis(probabilities, -1, 0)):
        stretched = np.asarray(
            Image.fromarray(plane).resize((size[1], size[0]), Image.Resampling.BILINEAR)
        )
        mask[stretched > best], best = n, np.maximum(best, stretched)
    return mask


def files_at(path: Path, exclude: Sequence[str] = ()) -> list[Path]:
    """A file, or a folder's images at any depth."""
    if not path.exists():
        raise RunError(f"{path} does not exist")
    if not (found := Tree(path, exclude).images(path) if path.is_dir() else [path]):
        raise RunError(f"{path} holds no images")
    return [*filter(is_picture, found)] or found


def images_in(path: Path) -> Iterator[Named]:
    if path.suffix.lower() != ".npz":
        yield str(path), path
        return
    for stored in (x for (_, role), x in npz.find_arrays(path).items() if role == "images"):
        rows = itertools.chain.from_iterable(arrays.image_chunks(stored))
        yield from ((f"{stored.name}[{n}]", image) for n, image in enumerate(rows))


def scored(
    model: TrainedModel, images: Iterable[Prepared], batch_size: int
) -> Iterator[tuple[Any, ...]]:
    """Each image's origin, scores and any poses. All batches get the first one's size."""
    if task_of(model).gives_masks:
        batch_size = min(batch_size, max(1, _MOST_PIXELS // math.prod(model.image_shape[:2])))
    size, left = 0, iter(images)
    while batch := list(itertools.islice(left, batch_size)):
        paths, pixels = zip(*batch, strict=True)
        size = size or len(batch)
        outputs = _served(model, np.resize(pixels, (size, *model.image_shape)))
        yield from zip(paths, *(np.asarray(x, np.float32) for x in outputs), strict=False)


def served(model: TrainedModel, images: Any) -> tuple[Any, ...]:
    """The scores and any poses."""
    output = model(images)
    return tuple(getattr(output, name) for name in task_of(model).served)


_served = nnx.jit(served)


def _each(inputs: Any, channels: int) -> Iterator[Named]:
    if isinstance(inputs, str | os.PathLike):
        for path in files_at(Path(inputs).expanduser()):
            yield from images_in(path)
    elif not hasattr(inputs, "__array__") and not hasattr(inputs, "__array_interface__"):
        for item in inputs:
            yield from _each(item, channels)
    elif (x := np.asarray(inputs)).dtype.kind in "OU":
        yield from _each(x.tolist(), channels)
    else:
        is_several = x.ndim == 4 or (x.ndim == 3 and x.shape[2] not in (1, 3, channels))
        yield from (("", image) for image in (x if is_several else [x]))
