"""MNIST on larger canvases: shifted, warped in affNIST's style, and overlapping in pairs.

All random choices have fixed seeds, so every run is scored on the same images.
"""

import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.io
from jax import Array, lax

from caps_jax.data.augmentation import warps
from caps_jax.data.augmentation.augment import Augmentation
from caps_jax.data.dataset import Dataset, Split
from caps_jax.data.load import load
from caps_jax.support.errors import RunError, one_line

AFFNIST_MARGIN, MULTIMNIST_MARGIN = 6, 4

_AFFNIST_SIDE = 40
_PAIRING_GROUP_SIZE = 100


def mnist(name: str, validation: int, test: int, margin: int = 0) -> Dataset:
    """Returns MNIST, padded by `margin`, with its validation and test splits cut to these sizes."""
    data = load("mnist")
    zeros = [(0, 0), (margin, margin), (margin, margin), (0, 0)]
    splits = data.train, data.validation.take(slice(validation)), data.test.take(slice(test))
    train, validation_split, test_split = (Split(np.pad(x, zeros), y) for x, y in splits)
    return Dataset(name, data.class_names, train, validation_split, test_split)


def one_hot(data: Dataset) -> Dataset:
    """Makes the labels one-hot, so that a network scores each class by itself."""
    rows = np.eye(len(data.class_names), dtype=np.uint8)
    splits: dict[str, Any] = {name: Split(x, rows[y]) for name, (x, y) in data.splits.items()}
    return dataclasses.replace(data, **splits)


def shifted(split: Split, max_shift: int) -> Split:
    shifts = np.random.RandomState(0).randint(-max_shift, max_shift + 1, (split.size, 2))
    return split._replace(images=warps.warp(split.images, np.eye(2), shifts))


def affnist_style(split: Split) -> Split:
    """Rotates, shears and stretches each digit, and shifts it at random within the canvas."""
    rng = np.random.RandomState(1)
    draws = jnp.asarray(rng.uniform(-1, 1, (split.size, 4)))
    maps = np.asarray(jax.vmap(warps.like_affnist)(draws))
    pixels, shifts = warps.positions(split.images.shape[1:]), rng.uniform(size=(split.size, 2))
    edge = pixels.max(1) - 1  # Interpolation spreads ink by up to a pixel.
    for image, linear, shift in zip(split.images, maps, shifts, strict=True):
        ink = linear @ pixels[:, image.any(-1).ravel()]
        low, high = -edge - ink.min(1), edge - ink.max(1)
        shift[:] = low + shift * (high - low)
    return split._replace(images=warps.warp(split.images, maps, shifts))


def read_affnist(path: Path) -> Split:
    """Reads one of affNIST's Matlab files, or a folder of them."""
    files = sorted(path.glob("[!.]*.mat")) if path.is_dir() else [path]
    if not files:
        raise RunError(f"--affnist: {path} holds no .mat file")
    return joined(_read_matlab(file) for file in files)


def joined(splits: Iterable[Split]) -> Split:
    images, labels = zip(*splits, strict=True)
    return Split(np.concatenate(images), np.concatenate(labels))


def _read_matlab(path: Path) -> Split:
    try:
        data = scipy.io.loadmat(path, simplify_cells=True)["affNISTdata"]
        labels = np.ravel(data["label_int"]).astype(np.int32)
        images = data["image"].T.reshape(len(labels), _AFFNIST_SIDE, _AFFNIST_SIDE, 1)
        return Split(images.astype(np.uint8, casting="safe"), labels)
    except Exception as error:  # The reader raises many types.
        raise RunError(f"--affnist: {path} is no file of affNIST ({one_line(error)})") from error


def overlap(keys: Array, images: Array, classes: Array) -> tuple[Array, Array, Array]:
    """Lays another digit of the batch, of another class, over each. Both are shifted at random.

    Args:
        keys, images, classes: A key, a centred uint8 digit and a one-hot row for each example.

    Returns:
        The sums in 0..1 `[B, H, W, 1]`, their two digits `[B, 2, H, W, 1]`, and those digits'
        classes `[B, 2, J]`.
    """
    images, classes = jnp.asarray(images), jnp.float32(classes)
    shift = jax.vmap(Augmentation(max_shift=MULTIMNIST_MARGIN))

    def pair(key: Array, n: Array) -> tuple[Array, Array]:
        drawn = jax.random.split(key, 3)
        other = jax.random.categorical(drawn[0], jnp.where(classes @ classes[n], -jnp.inf, 0))
        both = jnp.stack([n, other])
        return shift(drawn[1:], images[both]), classes[both]

    digits, of_each = jax.vmap(pair)(keys, jnp.arange(len(images)))
    return jnp.minimum(digits.sum(1), 1), digits, of_each


def fixed_pairs(split: Split, seed: int = 0) -> tuple[Split, np.ndarray, np.ndarray]:
    """Like `overlap`, in uint8, for a split with one-hot labels whose size is a multiple of 100."""

    def in_uint8(group: tuple[Array, Array, Array]) -> list[Array]:
        sums, digits, classes = overlap(*group)
        return [x.round().astype(jnp.uint8) for x in (255 * sums, 255 * digits, classes)]

    keys = jax.random.split(jax.random.key(seed), split.size)
    groups = tuple(x.reshape(-1, _PAIRING_GROUP_SIZE, *x.shape[1:]) for x in (keys, *split))
    sums, digits, classes = (np.concatenate(np.asarray(x)) for x in lax.map(in_uint8, groups))
    return Split(sums, classes.max(1)), digits, classes


def multimnist(validation: int, test: int, partners: int) -> tuple[Dataset, Split]:
    """Returns the data set, and the test digits that its test pairs are made of.

    Its training digits are single, since training pairs them anew in each step. The others are
    paired within their own split, `partners` times each.
    """
    data = one_hot(mnist("multimnist", validation, test, MULTIMNIST_MARGIN))

    def paired(split: Split) -> Split:
        return joined(fixed_pairs(split, seed)[0] for seed in range(partners))

    pairs = paired(data.validation), paired(data.test)
    return Dataset(data.name, data.class_names, data.train, *pairs), data.test


def side_by_side(split: Split, count: int, spacing: int) -> Split:
    """Extends each digit to a row of `count` digits, whose centres are `spacing` pixels apart.

    The classes in a row all differ, and the labels are multi-hot. Ink that overlaps adds up.
    """
    rng, (size, height, width, _) = np.random.RandomState(count), split.images.shape
    images = np.zeros((size, height, width + (count - 1) * spacing, 1), np.uint16)
    labels = np.zeros((size, split.labels.max() + 1), np.uint8)
    rows = chosen = np.arange(size)
    for left in range(0, count * spacing, spacing):
        repeats = labels[rows, split.labels[chosen]] > 0
        while repeats.any():  # A digit whose class is already in its row is drawn again.
            chosen = np.where(repeats, rng.randint(size, size=size), chosen)
            repeats = labels[rows, split.labels[chosen]] > 0
        images[:, :, left : left + width] += split.images[chosen]
        labels[rows, split.labels[chosen]] = 1
    return Split(images.clip(0, 255).astype(np.uint8), labels)
