"""Makes a `Source` from labelled arrays of images or series, in IDX files, an .npz or memory."""

import contextlib
import dataclasses
import functools
import io
import math
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any, Self

import numpy as np

from caps_jax.data.dataset import fingerprints, hashes_of
from caps_jax.data.decoding import series
from caps_jax.data.decoding.images import NO_VOLUMES, Decoding
from caps_jax.data.decoding.mask_values import Mask, Scheme
from caps_jax.data.decoding.pixels import MAX_CHANNELS, is_8_bit_picture, with_gaps
from caps_jax.data.settings import Reading
from caps_jax.data.sources.labels import MISSING, Classes, as_text, to_classes
from caps_jax.data.sources.source import Chunk, Part, Source, check_count
from caps_jax.support.errors import RunError

_CHUNK_BYTES = 2**23
_MAX_CUBE_SIDE = 16  # A larger cube is taken for a volume.
_LITERAL = "If the axes are as they should be, give --layout=literal"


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
        check_count(self.shape[0])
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
                if isinstance(array, list) and len({np.shape(x) for x in array}) > 1:
                    raise ValueError("they differ in shape: resize images, or pad series with NaN")
                x = unmasked(array)
                x = _without_objects(x) if x.dtype.hasobject else x
            opened = functools.partial(io.BytesIO, x.tobytes())
            source.arrays["train", role] = StoredArray(role, x.shape, x.dtype, opened)
        return source


def unmasked(array: Any) -> np.ndarray:
    """Like `np.asarray`, but what a masked array hides becomes NaN, also in a list of those."""
    if isinstance(array, list | tuple) and any(map(np.ma.is_masked, array)):
        array = np.ma.stack(array)
    return array.astype(float).filled(np.nan) if np.ma.is_masked(array) else np.asarray(array)


def _without_objects(x: np.ndarray) -> np.ndarray:
    """Returns Python's objects as numbers if all are numbers, and else as text. None is NaN."""
    values = np.array([np.nan if item is None else item for item in x.flat])
    values = values.reshape(*x.shape, *values.shape[1:])
    return values.astype(str) if values.dtype.hasobject else values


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
    reading: Reading,
    class_names: list[str] | None = None,
) -> Source:
    """Makes a source from arrays that are keyed by split and role, as in ("train", "images")."""
    splits = sorted({"train", *(split for split, _ in arrays)})
    for split in splits:
        for role in sorted({"images", "labels", *(role for _, role in arrays)}):
            if (split, role) not in arrays:
                raise RunError(f"{where} has no {split} {role}")
        _check_pair(arrays[split, "images"], arrays[split, "labels"], reading)
    stored = {split: arrays[split, "labels"] for split in splits}
    is_series = reading.input == "series"
    if reading.masks:
        classes = _as_masks(stored, {x: arrays[x, "images"].shape[:3] for x in splits}, reading)
    else:
        labels = {split: x.read() for split, x in stored.items()}
        names = {split: x.name for split, x in stored.items()}
        classes = to_classes(labels, names, class_names, reading.multi_label)
    parts = {
        split: _part(arrays[split, "images"], x, arrays.get((split, "groups")), is_series)
        for split, x in classes.labels.items()
    }
    shape = example_shape(arrays["train", "images"], reading)
    if is_series:
        shape = max(_longest(arrays[x, "images"], reading.nodata) for x in splits), shape[1]
    return Source(
        class_names=classes.names,
        parts=parts,
        shape=shape,
        notes=classes.notes,
        label_values=classes.values or {},
        doubts=[*classes.doubts, *_missing_groups(where, parts.values())],
    )


def _missing_groups(where: str, parts: Iterable[Part]) -> list[str]:
    """An example without its group could be scored beside the others of that group."""
    groups = {group for part in parts if part.groups is not None for group in part.groups}
    return [
        f"{where} has the group {group!r}, which seems to mean that it is missing: fill it in"
        for group in sorted(groups)
        if group.strip().casefold() in MISSING
    ]


def _part(
    images: StoredArray, labels: np.ndarray, groups: StoredArray | None, is_series: bool
) -> Part:
    def read(decoding: Decoding, _size: object) -> Iterator[Chunk]:
        start = 0
        for chunk in example_chunks(images, is_series):
            with reading_errors(images.name):
                scaled = decoding.scaled(chunk, 255)
            origins = fingerprints(scaled) if scaled.dtype == np.uint8 else _origins(chunk)
            yield Chunk(scaled, labels[start : start + len(scaled)], origins)
            start += len(scaled)

    def raw(_decoding: Decoding) -> Iterable[np.ndarray]:
        channels = _example_shape(images, is_series)[-1]
        is_picture = images.dtype == bool or is_8_bit_picture(images.dtype, channels)
        return example_chunks(images, is_series) if is_series or not is_picture else ()

    in_groups = _groups(groups, len(labels)) if groups else None
    return Part(names=np.arange(len(labels)), read=read, raw=raw, labels=labels, groups=in_groups)


def _origins(raw: np.ndarray) -> np.ndarray:
    """Returns a hash of each example's raw values, by which a later run knows it again.

    Neither the scaling, the values' type nor the length of the padding changes it.
    """
    examples = (x.astype(np.float64) for x in raw)
    return hashes_of(x[~np.isnan(x)].tobytes() for x in examples)


def _check_pair(images: StoredArray, labels: StoredArray, reading: Reading) -> None:
    if reading.masks and labels.shape == images.shape and sum(n > 4 for n in labels.shape[1:]) > 2:
        raise RunError(f"{labels.name} is {labels.shape}, and {NO_VOLUMES}")
    example_shape(images, reading)  # This refuses what holds no examples.
    if images.shape[:1] != labels.shape[:1]:
        raise RunError(f"{images.name} is {images.shape}, but {labels.name} is {labels.shape}")
    if images.dtype.kind not in "biuf":
        raise RunError(f"{images.name} must hold real numbers, got {images.dtype}")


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


def _groups(stored: StoredArray, count: int) -> np.ndarray:
    if stored.shape not in ((count,), (count, 1)):
        raise RunError(
            f"{stored.name} must have a group for each of {count:,} images, but is {stored.shape}"
        )
    values = as_text(stored.read()).ravel()
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        raise RunError(f"{stored.name} lacks the group of some images")
    return np.array([str(x).removesuffix(".0") for x in values.tolist()], object)


def example_shape(array: StoredArray, reading: Reading) -> tuple[int, ...]:
    """Returns `[H, W, C]` or `[L, C]`. Raises RunError unless the array clearly holds those."""
    is_series, is_literal = reading.input == "series", reading.layout == "literal"
    axes = "L" if is_series else "H, W"
    shape = _example_shape(array, is_series)
    problem = f"{array.name} must be [N, {axes}] or [N, {axes}, C], but is {array.shape}"
    if len(array.shape) > 4:
        raise RunError(f"{problem}, and {NO_VOLUMES}")
    if len(shape) != (2 if is_series else 3) or 0 in array.shape:
        other = "images, drop --input" if is_series else "signals, give --input=series"
        raise RunError(f"{problem}: reshape it or, if these are {other}")
    if not is_literal and _has_channels_first(shape):
        order = "0, 2, 1" if is_series else "0, 2, 3, 1"
        raise RunError(
            f"{problem}, which looks like [N, C, {axes}]: use transpose({order}). {_LITERAL}"
        )
    if not is_literal and not is_series and shape[0] == shape[1] == shape[2] > _MAX_CUBE_SIDE:
        raise RunError(f"{problem}, which looks like volumes, and {NO_VOLUMES}. {_LITERAL}")
    if shape[-1] > MAX_CHANNELS:
        raise RunError(f"{problem}, and {MAX_CHANNELS} channels are the limit")
    if is_series and shape[0] > series.MAX_LENGTH:
        raise RunError(f"{problem}, and {series.MAX_LENGTH:,} steps are the limit")
    return shape


def _example_shape(array: StoredArray, is_series: bool) -> tuple[int, ...]:
    has_channels = len(array.shape) == (3 if is_series else 4)
    return array.shape[1:] if has_channels else (*array.shape[1:], 1)


def _has_channels_first(shape: tuple[int, ...]) -> bool:
    """This holds for (3, 32, 32), (3, 20, 30) and (12, 500), but not for (32, 32, 13)."""
    if len(shape) == 2:
        return shape[1] > shape[0]
    first, middle, last = shape
    return last > 4 and first != middle and (middle == last or first < min(middle, last))


def _longest(array: StoredArray, nodata: float | None) -> int:
    """Checks all series, and returns the length of the longest."""
    longest, done = 0, 0
    with reading_errors(array.name):
        for chunk in example_chunks(array, True):
            lengths = series.lengths_of(series.with_nan(with_gaps(chunk, nodata)), done)
            longest, done = max(longest, *lengths), done + len(chunk)
    return int(longest)


def example_chunks(array: StoredArray, is_series: bool) -> Iterator[np.ndarray]:
    """Yields chunks of upright images `[n, H, W, C]` or of series `[n, L, C]`, with raw values."""
    for flat in array.chunks():
        chunk = flat.reshape(-1, *_example_shape(array, is_series))
        yield chunk.swapaxes(1, 2) if array.transposed else chunk
