"""From the value of --dataset to a Dataset."""

import importlib
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from tqdm import tqdm

from caps_jax.models.images import conform
from experiments.data import splits
from experiments.data.arrays import naming_faults
from experiments.data.dataset import Dataset, Split
from experiments.data.folders import read_folders
from experiments.data.idx import idx_files, read_idx
from experiments.data.labels import check_class_count
from experiments.data.npz import read_npz
from experiments.data.source import Part, Source
from experiments.errors import RunError, some_of
from experiments.memory import host_bytes, in_words

DEFAULT_SIDE, MAX_SIDE = 64, 512

_MNIST = Path(__file__).parent / "mnist_files"
_HELD_OUT = {"test": (0.15, 10_000), "validation": (0.1, 5_000)}  # a share, and the most


def load(
    dataset: str,
    *,
    image_size: int | None = None,
    validation_size: int | None = None,
    image_shape: Sequence[int] | None = None,
) -> Dataset:
    """Reads, resizes and splits a source. `image_shape` overrules the data's own shape."""
    name, source = _open(dataset)
    shape = tuple(image_shape or _scaled(source.shape, image_size))
    _check(source, shape)
    counts = _counts_to_hold_out(source, validation_size)

    parts = dict(source.parts)
    names_of = {split: part.names for split, part in parts.items()}
    train = _read(parts.pop("train"), shape, may_be_grey=image_shape is None)
    data = {split: _read(part, train.images.shape[1:]) for split, part in parts.items()}

    copies = splits.first_copies(train.images)
    notes = (*source.notes, *_contradictions(train, copies, names_of["train"]))
    order = splits.held_out_order(train.labels, copies)
    *held_out, kept = map(np.sort, np.split(order, np.cumsum([*counts.values()], dtype=int)))
    for split, rows in zip(counts, held_out, strict=True):
        data[split], names_of[split] = train.take(rows), names_of["train"][rows]
    data["train"], names_of["train"] = splits.keep_in_place(train, kept), names_of["train"][kept]

    result = Dataset(
        name, source.class_names, **data, names=names_of, made=tuple(counts), notes=notes
    )
    if empty := np.array(source.class_names)[result.class_counts == 0].tolist():
        raise RunError(f"there is no training image of the class {some_of(empty)}")
    return result


def load_whole(dataset: str, image_size: int) -> tuple[str, tuple[str, ...], dict[str, Split]]:
    """A source's name, its class names and its own splits, with every example in its place."""
    name, source = _open(dataset)
    shape = _scaled(source.shape, image_size)
    _check(source, shape)
    return name, source.class_names, {split: _read(x, shape) for split, x in source.parts.items()}


def _open(dataset: str) -> tuple[str, Source]:
    if dataset == "mnist":
        return dataset, read_idx(_MNIST)
    if dataset.startswith("tfds:"):  # TFDS is slow to import, and only this needs it.
        return dataset, importlib.import_module("experiments.data.tfds").read_tfds(dataset[5:])
    path = Path(dataset).expanduser()
    if path.is_dir():
        return path.resolve().name, (read_idx if idx_files(path) else read_folders)(path)
    if path.is_file() and path.suffix.lower() == ".npz":
        return path.stem, read_npz(path)
    found = "is neither" if path.exists() else "does not exist"
    raise RunError(f"--dataset must be mnist, tfds:NAME, a folder or an .npz, and {path} {found}")


def _scaled(shape: tuple[int, ...], longer_side: int | None) -> tuple[int, ...]:
    scale = (longer_side or min(max(shape[:2]), DEFAULT_SIDE)) / max(shape[:2])
    return *(max(1, round(side * scale)) for side in shape[:2]), shape[2]


def _check(source: Source, shape: tuple[int, ...]) -> None:
    names = source.class_names
    check_class_count(len(names))
    if len(set(names)) < len(names):
        raise RunError(
            f"classes share the name {some_of([n for n in names if names.count(n) > 1])}"
        )
    count = sum(len(part.names) for part in source.parts.values())
    if (needed := count * math.prod(shape)) > host_bytes() / 2:
        raise RunError(
            f"{count:,} images of {shape} take {in_words(needed)}, and the limit is half of this "
            f"machine's {in_words(host_bytes())}: lower --image_size, or use fewer images"
        )


def _counts_to_hold_out(source: Source, validation_size: int | None) -> dict[str, int]:
    available = len(source.parts["train"].names)
    counts = {
        split: min(math.ceil(share * available), most)
        for split, (share, most) in _HELD_OUT.items()
        if split not in source.parts
    }
    if validation_size is not None:
        if "validation" not in counts:
            raise RunError("--validation_size does not apply: the data has a validation split")
        counts["validation"] = validation_size
    if sum(counts.values()) >= available:
        wanted = " and ".join(f"{count:,} for {split}" for split, count in counts.items())
        raise RunError(f"{available:,} images are too few to hold out {wanted} (--validation_size)")
    return counts


def _read(part: Part, shape: tuple[int, ...], may_be_grey: bool = False) -> Split:
    """If `may_be_grey`, three channels are kept as one until an image with colour turns up."""
    grey = may_be_grey and shape[2] == 3
    images = np.zeros((len(part.names), *shape[:2], 1 if grey else shape[2]), np.uint8)
    labels, done = [], 0
    with tqdm(desc="Reading images", total=len(images), delay=3, leave=False, disable=None) as bar:
        for pixels, chunk_labels in part.read((shape[0], shape[1])):
            if pixels.shape[1:] != shape:
                with naming_faults("an image"):
                    pixels = np.array([conform(image, shape) for image in pixels])
            if grey and (pixels != pixels[..., :1]).any():
                grey, earlier, images = False, images, np.zeros((len(images), *shape), np.uint8)
                images[:done] = earlier[:done]
                del earlier
            images[done : done + len(pixels)] = pixels[..., : images.shape[-1]]
            labels.append(chunk_labels)
            done += len(pixels)
            bar.update(len(pixels))
    return Split(images, np.concatenate(labels))


def _contradictions(split: Split, copies: np.ndarray, names: np.ndarray) -> list[str]:
    differs = (split.labels != split.labels[copies]).reshape(split.size, -1).any(1)
    pairs = [f"{names[copies[row]]} and {names[row]}" for row in np.flatnonzero(differs)]
    return [f"The same image has two labels: {some_of(pairs, 3, '; ')}"] if pairs else []
