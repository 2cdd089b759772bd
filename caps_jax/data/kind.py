"""What an example is."""

import enum
from typing import Self

import numpy as np


class Kind(enum.StrEnum):
    """A picture has 8 bits and at most three channels. Any other image is deep: floats in 0..1.

    Tiled images keep their own sizes, and the network sees tiles of them.
    """

    PICTURE = "picture"
    DEEP_IMAGE = "deep image"
    TILED_PICTURE = "tiled picture"
    TILED_DEEP_IMAGE = "tiled deep image"
    SERIES = "series"

    @classmethod
    def of_image(cls, is_deep: bool, is_tiled: bool) -> Self:
        return cls(("tiled " if is_tiled else "") + ("deep image" if is_deep else "picture"))

    @property
    def is_tiled(self) -> bool:
        return self in (Kind.TILED_PICTURE, Kind.TILED_DEEP_IMAGE)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype("uint8" if self in (Kind.PICTURE, Kind.TILED_PICTURE) else "float32")
