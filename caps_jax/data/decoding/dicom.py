"""Reads DICOM files with pydicom, which is the "dicom" extra."""

import importlib
from pathlib import Path
from typing import Any

import numpy as np

from caps_jax.support.errors import RunError

_SUFFIXES = {".dcm", ".dicom", ".ima"}
_PREAMBLE_BYTES, _MAGIC = 128, b"DICM"
_IN_UNITS = {"CT", "PT"}  # In these modalities, a value means the same in every file.
_WHITE, _BEYOND_ANY_WINDOW = 2**16 - 1, 1e15


def is_dicom(path: Path) -> bool:
    """Scanners write files without a suffix, so those are known by their content."""
    if path.suffix.lower() in _SUFFIXES:
        return True
    if not path.is_file() or path.name.upper() == "DICOMDIR":  # That is an index of the files.
        return False
    with path.open("rb") as file:
        return file.read(_PREAMBLE_BYTES + len(_MAGIC))[_PREAMBLE_BYTES:] == _MAGIC


def read_tags(path: Path) -> Any:
    """Returns the file's header, without reading its pixels."""
    return _pydicom().dcmread(path, stop_before_pixels=True)


def decode(path: Path, scaled: bool) -> np.ndarray:
    """Returns the first frame as `[H, W, C]`, in which a higher value is whiter.

    Grey values are in the file's units, such as Hounsfield's. If `scaled`, and but for CT and PET,
    the scale that the file declares becomes 16 bits: its window, or else its bit depth.
    """
    pydicom = _pydicom()
    tags = _with_functional_groups(pydicom.dcmread(path))
    stored, kind = pydicom.pixels.pixel_array(tags, index=0), tags.PhotometricInterpretation
    if kind == "PALETTE COLOR":
        colours = pydicom.pixels.apply_color_lut(stored, tags)
        return (colours >> 8 * (colours.itemsize - 1)).astype(np.uint8)
    if stored.ndim == 3:
        return (stored >> max(0, tags.BitsStored - 8)).astype(np.uint8)
    is_scaled = scaled and tags.get("Modality") not in _IN_UNITS and stored.dtype.kind != "f"
    values = _on_declared_scale(stored, tags) if is_scaled else _in_units(stored, tags)
    if (is_padding := _is_padding(stored, tags)).any() and not is_padding.all():
        values[is_padding] = values[~is_padding].min()
    return values[..., None]


def _in_units(stored: np.ndarray, tags: Any) -> np.ndarray:
    if tags.PhotometricInterpretation == "MONOCHROME1":  # Its lowest value is white.
        stored = (sum(_stored_range(tags)) - stored.astype(np.int64)).astype(stored.dtype)
    values = _pydicom().pixels.apply_modality_lut(stored, tags)
    if stored.dtype == np.uint8 and np.array_equal(values, stored):
        return stored.copy()
    return values.astype(np.int32 if (values % 1 == 0).all() else np.float32)


def _on_declared_scale(stored: np.ndarray, tags: Any) -> np.ndarray:
    pixels = _pydicom().pixels
    values = pixels.apply_modality_lut(stored, tags)
    if tables := tags.get("VOILUTSequence"):
        entries, first, bits = tables[0].LUTDescriptor
        # pydicom keeps a table's index in the type of its entries, where it would wrap around.
        tables[0].LUTDescriptor = [entries, first, 16]
        values = np.rint(values).astype(np.int64).clip(None, first + (entries or 2**16) - 1)
        values, ends = pixels.apply_voi(values, tags), np.array([0, 2**bits - 1])
    elif tags.get("WindowCenter") is not None and tags.get("WindowWidth"):
        with np.errstate(over="ignore"):
            beyond = np.array([-_BEYOND_ANY_WINDOW, _BEYOND_ANY_WINDOW])
            values, ends = (pixels.apply_windowing(x, tags) for x in (values, beyond))
    else:
        ends = np.sort(pixels.apply_modality_lut(np.array(_stored_range(tags)), tags))
    black, white = ends[::-1] if tags.PhotometricInterpretation == "MONOCHROME1" else ends
    fractions = (values.astype(np.float32) - float(black)) / (float(white) - float(black))
    return np.rint(_WHITE * fractions.clip(0, 1)).astype(np.uint16)


def _stored_range(tags: Any) -> tuple[int, int]:
    lowest = -(2 ** (tags.BitsStored - 1)) if tags.PixelRepresentation else 0
    return lowest, lowest + 2**tags.BitsStored - 1


def _is_padding(stored: np.ndarray, tags: Any) -> np.ndarray:
    """Returns which pixels are no part of the image, such as those outside a CT's circle."""
    given = (tags.get(name) for name in ("PixelPaddingValue", "PixelPaddingRangeLimit"))
    # Writers confuse the signed and the unsigned type of these tags, so only the bits count.
    ends = np.array([x for x in given if x is not None], np.int64).astype(stored.dtype)
    return (stored >= ends.min()) & (stored <= ends.max()) if len(ends) else np.zeros(1, bool)


def _with_functional_groups(tags: Any) -> Any:
    """An enhanced file has the first frame's rescale and window in sequences. They move up."""
    for name in ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"):
        for group in tags.get(name, [])[:1]:
            for part in ("PixelValueTransformationSequence", "FrameVOILUTSequence"):
                for item in group.get(part, [])[:1]:
                    tags.update(item)
    return tags


def _pydicom() -> Any:
    try:
        return importlib.import_module("pydicom")
    except ImportError as error:
        raise RunError('DICOM files need the "dicom" extra: pip install -e ".[dicom]"') from error
