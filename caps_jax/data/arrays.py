"""Makes a `Source` from arrays of images and labels, in IDX files, an .npz or memory."""

import contextlib
import dataclasses
import functools
import io
import math
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any, Self

import numpy as np

from caps_jax.data import source
from caps_jax.data.dataset import Split
from caps_jax.data.images import NO_VOLUMES, Decoding
from caps_jax.data.labels import Classes, as_text, to_classes
from caps_jax.data.mask_values import Mask, Scheme
from caps_jax.data.pixels import to_uint8
from caps_jax.data.source import Part, Reading, Source
from caps_jax.support.errors import RunError

_CHUNK_BYTES = 2**23
_MAX_CHANNELS = 16


@dataclasses.dataclass(frozen=True)
class StoredArray:
    """An array in a file. It is read in chunks, so that floats are never all in memory at once.

    Attributes:
        open: Returns a stream that starts at the array's first byte.
        transposed: Whether its images are stored column by column.
    """

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    open: Callable[[], contextlib.AbstractContextManager[IO[bytes]]]
    fortran_order: bool = False
    transposed: bool = False

    def chunks(self) -> Iterator[np.ndarray]:
        count, row_bytes = self.shape[0], self.dtype.itemsize * math.prod(self.shape[1:])
        step = count if self.fortran_order else _CHUNK_BYTES // max(1, row_bytes) + 1
        with reading_errors(self.name), self.open() as stream:
            for start in range(0, count, step):
                rows = min(step, count - start)
                data = stream.read(rows * row_bytes)
                if len(data) < rows * row_bytes:
                    raise EOFError("it is cut short")
                array = np.frombuffer(data, self.dtype)
                yield array.reshape(rows, *self.shape[1:], order="F" if self.fortran_order else "C")

    def read(self) -> np.ndarray:
        if not self.shape or 0 in self.shape:
            raise RunError(f"{self.name} must have a row for each item, but has shape {self.shape}")
        source.check_count(self.shape[0])
        return np.concatenate(list(self.chunks()))


class InMemory(str):
    """A value for `dataset` that carries arrays of images, labels and, optionally, groups."""

    arrays: dict[tuple[str, str], StoredArray]

    @classmethod
    def of(cls, *arrays: Any) -> Self:
        source = cls("arrays")
        source.arrays = {}
        for role, array in zip(("images", "labels", "groups"), arrays, strict=False):
            with reading_errors(role):
                x = np.asarray(array)
                x = x.astype(str) if x.dtype.hasobject else x
            opened = functools.partial(io.BytesIO, x.tobytes())
            source.arrays["train", role] = StoredArray(role, x.shape, x.dtype, opened)
        return source


@contextlib.contextmanager
def reading_errors(name: str) -> Iterator[None]:
    """Turns the errors of reading damaged data into a RunError that names the data."""
    try:
        yield
    except RunError:
        raise
    except (OSError, EOFError, ValueError, zlib.error, zipfile.BadZipFile) as error:
        raise RunError(f"{name} cannot be used: {error}") from error


def source_of_arrays(
    where: str,
    arrays: dict[tuple[str, str], StoredArray],
    notes: Sequence[str],
    reading: Reading,
    class_names: list[str] | None = None,
) -> Source:
    """Makes a source from arrays that are keyed by split and role, as in ("train", "images")."""
    splits = sorted({"train", *(split for split, _ in arrays)})
    for split in splits:
        for role in sorted({"images", "labels", *(role for _, role in arrays)}):
            if (split, role) not in arrays:
                raise RunError(f"{where} has no {split} {role}")
        images, labels = arrays[split, "images"], arrays[split, "labels"]
        if image_shape(images) and images.shape[:1] != labels.shape[:1]:
            raise RunError(f"{images.name} is {images.shape}, but {labels.name} is {labels.shape}")
    stored = {split: arrays[split, "labels"] for split in splits}
    if reading.masks:
        classes = _as_masks(stored, {x: arrays[x, "images"].shape[:3] for x in splits}, reading)
    else:
        classes = to_classes(
            {s: (x.name, x.read()) for s, x in stored.items()}, class_names, reading.multi_label
        )
    parts = {
        split: Part(
            source.row_names(len(x)),
            functools.partial(_read, arrays[split, "images"], x),
            _groups(arrays.get((split, "groups")), len(x)),
        )
        for split, x in classes.labels.items()
    }
    train = arrays["train", "images"]
    is_raw = train.dtype.kind in "iuf" and train.dtype != np.uint8
    return Source(
        classes.names,
        parts,
        image_shape(train),
        (*notes, *classes.notes),
        lambda _: train.chunks() if is_raw else (),
        doubts=classes.doubts,
    )


def _as_masks(
    stored: dict[str, StoredArray], shapes: dict[str, tuple[int, ...]], reading: Reading
) -> Classes:
    """Reads each split's labels as masks, which must have that split's shape `[N, H, W]`."""
    masks = {}
    for split, x in stored.items():
        shape = shapes[split]
        if x.shape not in (shape, (*shape, 1)) or x.dtype.kind not in "biuf":
            raise RunError(
                f"{x.name} must be masks of numbers, {shape}, but is {x.dtype} {x.shape}"
            )
        masks[split] = {f"{x.name}[{n}]": Mask(y) for n, y in enumerate(x.read().reshape(shape))}
    summaries = {name: x.summary() for each in masks.values() for name, x in each.items()}
    scheme = Scheme.of(summaries, reading)
    labels = {split: np.array([*map(scheme.labels, x.values())]) for split, x in masks.items()}
    return Classes(scheme.names, labels, scheme.notes, scheme.doubts)


def _groups(stored: StoredArray | None, count: int) -> np.ndarray | None:
    if stored is None:
        return None
    if stored.shape not in ((count,), (count, 1)):
        raise RunError(
            f"{stored.name} must have a group for each of {count:,} images, but is {stored.shape}"
        )
    values = as_text(stored.read()).ravel()
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        raise RunError(f"{stored.name} lacks the group of some images")
    return np.array([str(x).removesuffix(".0") for x in values.tolist()], object)


def image_shape(images: StoredArray) -> tuple[int, ...]:
    """Returns `[H, W, C]`. Raises RunError unless the array clearly holds images."""
    shape = images.shape[1:] if len(images.shape) == 4 else (*images.shape[1:], 1)
    problem = f"{images.name} must be [N, H, W] or [N, H, W, C], but is {images.shape}"
    if len(images.shape) > 4:
        raise RunError(f"{problem}, and {NO_VOLUMES}")
    if len(shape) != 3 or 0 in images.shape:
        raise RunError(f"{problem}: reshape it. Signals and tables are not taken")
    if 4 < shape[2] > shape[0] and (shape[0] <= 4 or shape[0] != shape[1]):
        raise RunError(f"{problem}, which looks like [N, C, H, W]: use transpose(0, 2, 3, 1)")
    if shape[2] > _MAX_CHANNELS:
        raise RunError(f"{problem}, and {_MAX_CHANNELS} channels are the limit")
    return shape


def image_chunks(images: StoredArray) -> Iterator[np.ndarray]:
    """Yields chunks of upright images `[n, H, W, C]`, with their raw values."""
    shape, extremes = image_shape(images), set()
    for chunk in images.chunks():
        if chunk.dtype.kind in "iu":
            extremes |= {chunk.min(), chunk.max()}
        pixels = chunk.reshape(-1, *shape)
        yield pixels.swapaxes(1, 2) if images.transposed else pixels
    if 1 in extremes and extremes <= {0, 1}:
        raise RunError(f"{images.name} has only 0 and 1 of 255: if 1 is white, save it as floats")


def _read(
    images: StoredArray, labels: np.ndarray, decoding: Decoding, _: tuple[int, int]
) -> Iterator[Split]:
    start = 0
    for chunk in image_chunks(images):
        try:
            pixels = to_uint8(chunk, decoding.pixel_range)
        except ValueError as error:
            hint = "scale them, or give --pixel_range=LOW:HIGH"
            raise RunError(f"{images.name} cannot be used: {error}: {hint}") from error
        yield Split(pixels, labels[start : start + len(pixels)])
        start += len(pixels)
