"""DICOM files, by pydicom, as the images that Pillow would give."""

import importlib
from typing import IO, Any

import numpy as np
from PIL import Image

from caps_jax.support.errors import RunError

SUFFIXES = {".dcm", ".dicom", ".ima"}


def read(file: IO[bytes]) -> Image.Image:
    """The first frame. Grey values are in the file's units, such as Hounsfield's."""
    try:
        pydicom = importlib.import_module("pydicom")
    except ImportError as error:
        raise RunError('DICOM files need the "dicom" extra: pip install -e ".[dicom]"') from error
    header = pydicom.dcmread(file)
    image = Image.fromarray(_shown(pydicom.pixels.pixel_array(header, index=0), header, pydicom))
    image.is_animated = int(header.get("NumberOfFrames") or 1) > 1  # type: ignore[attr-defined]
    return image


def _shown(stored: np.ndarray, header: Any, pydicom: Any) -> np.ndarray:
    kind = header.PhotometricInterpretation
    if kind == "PALETTE COLOR":
        colours = pydicom.pixels.apply_color_lut(stored, header)
        return (colours >> 8 * (colours.itemsize - 1)).astype(np.uint8)
    if stored.ndim == 3:
        return (stored >> max(0, header.BitsStored - 8)).astype(np.uint8)
    if kind == "MONOCHROME1":  # Its lowest value is white.
        top = -1 if header.PixelRepresentation else 2**header.BitsStored - 1
        stored = (top - stored.astype(np.int64)).astype(stored.dtype)
    values = pydicom.pixels.apply_modality_lut(stored, header)
    if stored.dtype == np.uint8 and np.array_equal(values, stored):
        return stored
    return values.astype(np.int32 if (values % 1 == 0).all() else np.float32)
