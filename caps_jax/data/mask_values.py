"""Which class each value in a data set's masks stands for.

A class is named after its value: "255" for a number, "#ff0000" for a colour, and "1 #ff0000" for
an entry of a palette. So the names are enough to write a mask like those that were read.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from PIL import Image

from caps_jax.data.dataset import UNLABELLED
from caps_jax.data.source import Reading
from caps_jax.models import images
from caps_jax.support.errors import RunError, some_of

_COLOUR = 2**24  # is added to 0xRRGGBB, to set a colour apart from a number
_WHITE, _LARGEST = 255, 2**16 - 1
_MOST_IN_A_MASK = 64
_BLACK = {"0", "#000000"}
_TWO_CLASSES = (
    "Save masks as PNG, with one value for each class. If they have soft edges, give "
    "--mask_threshold=127, and if they number the objects, --mask_threshold=0"
)


class Mask(NamedTuple):
    """A mask as it is stored. With a `palette` of greys and colours, its values are indices."""

    values: np.ndarray
    palette: np.ndarray | None = None
    is_lossy: bool = False

    @classmethod
    def of(cls, image: Image.Image) -> Self:
        """What is transparent counts as 0. A palette of one colour says nothing, and is ignored."""
        is_lossy, image = image.format in ("JPEG", "MPO"), images.upright(image)
        if image.mode == "P":
            entries = image.resize((256, 1))
            entries.putdata(range(256))
            palette = _as_values(entries)[0]
            return cls(np.asarray(image), palette if np.ptp(palette) else None)
        return cls(
            np.asarray(image) if images.is_deep(image) else _as_values(image), None, is_lossy
        )

    def summary(self) -> Self:
        """The same with each value once, which is all that `Scheme` needs."""
        return self._replace(values=np.unique(self.values))

    def shades(self) -> np.ndarray:
        """Its greys and colours."""
        return self.values if self.palette is None else self.palette[self.values]


@dataclasses.dataclass(frozen=True)
class Scheme:
    """The classes of a data set's masks.

    Attributes:
        values, numbers: Each value in ascending order, and its class.
        by_index: Whether those are indices of a palette that all masks share.
    """

    names: tuple[str, ...]
    notes: list[str]
    reading: Reading
    values: np.ndarray
    numbers: np.ndarray
    by_index: bool = False

    @classmethod
    def of(cls, masks: dict[str, Mask], reading: Reading) -> Self:
        """`masks` has each one's `summary`, by its name."""
        masks = {k: x._replace(values=x.values[~_is_ignored(x, reading)]) for k, x in masks.items()}
        if unfit := [name for name, x in masks.items() if not np.isfinite(x.values).all()]:
            raise RunError(f"a mask has values that are no numbers: {some_of(unfit)}")
        if reading.mask_threshold is not None:
            return cls(("0", str(_WHITE)), [], reading, np.arange(2), np.arange(2))
        _check_each(masks)
        palette = _shared_palette([*masks.values()])
        each = [
            {*(x.values if palette else x.shades()).astype(int).tolist()} for x in masks.values()
        ]
        values = sorted(set().union(*each))
        if len(values) > UNLABELLED:
            raise RunError(
                f"the masks have {len(values):,} values, of {UNLABELLED} at most. {_TWO_CLASSES}"
            )
        if palette:
            names = tuple(f"{x} {_as_colour(palette[x])}" for x in values)
            return cls(
                names, _on_values(values), reading, np.array(values), np.arange(len(names)), True
            )
        if values == [0, 1, _WHITE] and not any(x >= {1, _WHITE} for x in each):
            note = (
                f"Some masks mark the foreground with 1 and some with {_WHITE}: they are one class"
            )
            return cls(("0", str(_WHITE)), [note], reading, np.array(values), np.array([0, 1, 1]))
        is_coloured = max(values, default=0) >= _COLOUR
        if is_coloured:
            _check_one_kind(dict(zip(masks, each, strict=True)))
        names = tuple(map(_as_colour if is_coloured else str, values))
        return cls(names, _on_values(values), reading, np.array(values), np.arange(len(names)))

    def labels(self, mask: Mask) -> np.ndarray:
        """Class numbers, in uint8."""
        values = mask.values if self.by_index else mask.shades()
        if (threshold := self.reading.mask_threshold) is not None:
            values = _brightest(values) > threshold
        places = self.values.searchsorted(values).clip(max=len(self.values) - 1)
        labels = np.append(self.numbers, UNLABELLED)[places]
        return np.where(_is_ignored(mask, self.reading), UNLABELLED, labels).astype(np.uint8)


def resized(labels: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """uint8 `[H, W]`, stretched to a height and a width."""
    return np.asarray(Image.fromarray(labels).resize((size[1], size[0]), Image.Resampling.NEAREST))


def has_background(names: Sequence[str]) -> bool:
    """Whether the first class is 0 or black."""
    return names[0].split()[0] in _BLACK


def renumbered(labels: np.ndarray, names: Sequence[str], known: Sequence[str]) -> np.ndarray:
    """Labels in the order of a run's `known` classes. Two classes match however they are stored."""
    place = {word: n for n, name in enumerate(known) for word in name.split()}
    place |= dict.fromkeys(_BLACK if has_background(known) else (), 0)
    order = [next((place[x] for x in name.split() if x in place), None) for name in names]
    if len(names) == len(known) == 2 and has_background(names) and has_background(known):
        order = [0, 1]
    if strange := [name for name, n in zip(names, order, strict=True) if n is None]:
        raise RunError(f"the run knows the values {some_of(known)}, and not {some_of(strange)}")
    return np.array([*order, *[UNLABELLED] * (256 - len(order))], np.uint8)[labels]


def as_picture(labels: np.ndarray, names: Sequence[str]) -> Image.Image:
    """A mask of class numbers, stored in the way that the names tell."""
    words = [name.split() for name in names]
    if names[0].startswith("#"):
        return Image.fromarray(np.array([[*bytes.fromhex(x[1:])] for x in names], np.uint8)[labels])
    values = np.array([int(x[0]) for x in words])
    picture = Image.fromarray(
        values.astype(np.uint16 if values.max() > _WHITE else np.uint8)[labels]
    )
    if len(words[0]) > 1:
        colours = {int(index): colour[1:] for index, colour in words}
        picture.putpalette(bytes.fromhex("".join(colours.get(n, "000000") for n in range(256))))
    return picture


def _as_values(image: Image.Image) -> np.ndarray:
    red, green, blue, alpha = np.moveaxis(np.asarray(image.convert("RGBA")).astype(np.int32), -1, 0)
    colours = _COLOUR + (red << 16) + (green << 8) + blue
    return np.where((red == green) & (green == blue), red, colours) * (alpha > 0)


def _as_colour(value: int) -> str:
    return f"#{value - _COLOUR if value >= _COLOUR else value * 0x010101:06x}"


def _brightest(values: np.ndarray) -> np.ndarray:
    """A colour's highest channel."""
    channels = np.max([values.astype(np.int64) >> n & _WHITE for n in (0, 8, 16)], 0)
    return np.where(values >= _COLOUR, channels, values)


def _is_ignored(mask: Mask, reading: Reading) -> np.ndarray:
    return mask.values == (np.nan if reading.ignore_value is None else reading.ignore_value)


def _check_each(masks: dict[str, Mask]) -> None:
    def is_soft(mask: Mask) -> bool:
        is_blurred = mask.is_lossy and not {*mask.values} <= {0, _WHITE}
        return is_blurred or len(mask.values) > _MOST_IN_A_MASK or (mask.values % 1).any()

    if soft := [f"{k} ({len(x.values):,} values)" for k, x in masks.items() if is_soft(x)]:
        raise RunError(f"the values of a mask are no classes: {some_of(soft, 3)}. {_TWO_CLASSES}")
    for name, mask in masks.items():
        if len(
            odd := mask.values[
                (mask.values < 0) | ((mask.values > _LARGEST) & (mask.values < _COLOUR))
            ]
        ):
            raise RunError(
                f"{name} has the value {odd[0]:g}, and classes go from 0 to {_LARGEST:,}: if it "
                f"marks pixels without a label, give --ignore_value={odd[0]:g}"
            )


def _shared_palette(masks: list[Mask]) -> dict[int, int]:
    """Each index's colour, if the indices mean the same in all masks, and more than their greys.

    Tools that shrink a PNG number its colours anew, and then only those can be trusted.
    """
    if any(x.palette is None for x in masks):
        return {}
    pairs = {
        *itertools.chain(*(zip(x.values.tolist(), x.shades().tolist(), strict=True) for x in masks))
    }
    palette, shades = dict(pairs), {shade for _, shade in pairs}
    says_more = len(shades) < len(pairs) or max(shades, default=0) >= _COLOUR
    is_black_first = 0 not in shades or palette.get(0) == 0
    return palette if len(palette) == len(pairs) and says_more and is_black_first else {}


def _check_one_kind(each: dict[str, set[int]]) -> None:
    """Among coloured masks, one that is all but black has class numbers."""
    if numbered := [
        name for name, x in each.items() if 0 < max(x, default=0) < _MOST_IN_A_MASK // 2
    ]:
        coloured = next(name for name, x in each.items() if max(x, default=0) >= _COLOUR)
        raise RunError(
            f"{numbered[0]} has class numbers, and {coloured} has colours: save all alike"
        )


def _on_values(values: list[int]) -> list[str]:
    if len(values) <= 2 or values[-1] != _WHITE:
        return []
    if values[-2] < _MOST_IN_A_MASK:
        return [
            f"{_WHITE} is a class. If it marks pixels without a label, give --ignore_value={_WHITE}"
        ]
    return ["Each grey in the masks is a class. If some are soft edges, give --mask_threshold=127"]
