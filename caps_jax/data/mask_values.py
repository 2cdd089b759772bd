"""Maps the values in a data set's masks to classes, and back.

A class is named after its value: "255" for a number, "#ff0000" for a colour, and "1 #ff0000" for
an entry of a palette. So the names are enough to write a mask like those that were read.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from PIL import Image

from caps_jax.data import images
from caps_jax.data.dataset import UNLABELLED
from caps_jax.data.source import Reading
from caps_jax.support.errors import RunError, some_of

_COLOUR = 2**24  # It is added to 0xRRGGBB, to tell a colour from a number.
_WHITE, _MAX_VALUE = 255, 2**16 - 1
_MAX_DISTINCT = 64  # A mask with more distinct values is taken to have soft edges.
_BLACK = {"0", "#000000"}
_THRESHOLD_HINT = (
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
        """Reads a mask. Transparent pixels count as 0, and a palette of one colour is ignored."""
        is_lossy, image = image.format in ("JPEG", "MPO"), images.upright(image)
        if image.mode == "P":
            entries = image.resize((256, 1))
            entries.putdata(range(256))
            palette = _as_values(entries)[0]
            return cls(np.asarray(image), palette if np.ptp(palette) else None)
        values = np.asarray(image) if images.is_over_8_bits(image) else _as_values(image)
        return cls(values, None, is_lossy)

    def summary(self) -> Self:
        """Returns a mask with only the distinct values, which is all that `Scheme.of` needs."""
        return self._replace(values=np.unique(self.values))

    def shades(self) -> np.ndarray:
        """Returns the grey level or colour of each value, looked up in the palette if any."""
        return self.values if self.palette is None else self.palette[self.values]


@dataclasses.dataclass(frozen=True)
class Scheme:
    """The classes of a data set's masks.

    Attributes:
        values, classes: The values in ascending order, and the class index of each.
        by_index: Whether the values are indices into a palette that all masks share.
    """

    names: tuple[str, ...]
    notes: list[str]
    reading: Reading
    values: np.ndarray
    classes: np.ndarray
    by_index: bool = False

    @classmethod
    def of(cls, masks: dict[str, Mask], reading: Reading) -> Self:
        """Finds the classes, given each mask's `summary` by the mask's name."""
        masks = {k: x._replace(values=x.values[~_is_ignored(x, reading)]) for k, x in masks.items()}
        if not_finite := [name for name, x in masks.items() if not np.isfinite(x.values).all()]:
            raise RunError(f"a mask has values that are no numbers: {some_of(not_finite)}")
        if reading.mask_threshold is not None:
            return cls(("0", str(_WHITE)), [], reading, np.arange(2), np.arange(2))
        _check_values(masks)
        palette = _shared_palette([*masks.values()])
        by_mask = {
            name: {*(x.values if palette else x.shades()).astype(int).tolist()}
            for name, x in masks.items()
        }
        values = sorted(set().union(*by_mask.values()))
        if len(values) > UNLABELLED:
            raise RunError(
                f"the masks have {len(values):,} values, of {UNLABELLED} at most. {_THRESHOLD_HINT}"
            )
        if palette:
            names = tuple(f"{x} {_as_colour(palette[x])}" for x in values)
        elif values == [0, 1, _WHITE] and not any(x >= {1, _WHITE} for x in by_mask.values()):
            note = "Some masks mark the foreground with 1 and some with 255: they are one class"
            return cls(("0", str(_WHITE)), [note], reading, np.array(values), np.array([0, 1, 1]))
        elif max(values, default=0) >= _COLOUR:
            _check_one_kind(by_mask)
            names = tuple(map(_as_colour, values))
        else:
            names = tuple(map(str, values))
        classes = np.arange(len(names))
        return cls(names, _notes_on(values), reading, np.array(values), classes, bool(palette))

    def labels(self, mask: Mask) -> np.ndarray:
        """Converts a mask to uint8 class indices."""
        values = mask.values if self.by_index else mask.shades()
        if (threshold := self.reading.mask_threshold) is not None:
            values = _brightest(values) > threshold
        indices = self.values.searchsorted(values).clip(max=len(self.values) - 1)
        labels = np.append(self.classes, UNLABELLED)[indices]
        return np.where(_is_ignored(mask, self.reading), UNLABELLED, labels).astype(np.uint8)


def resized(labels: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """Resizes a uint8 mask `[H, W]` to `size[:2]`, by nearest neighbour."""
    return np.asarray(Image.fromarray(labels).resize((size[1], size[0]), Image.Resampling.NEAREST))


def has_background(names: Sequence[str]) -> bool:
    """Returns whether the first class is 0 or black."""
    return names[0].split()[0] in _BLACK


def renumbered(labels: np.ndarray, names: Sequence[str], known: Sequence[str]) -> np.ndarray:
    """Converts labels to a run's `known` classes. Binary masks match whatever their values."""
    index = {word: n for n, name in enumerate(known) for word in name.split()}
    index |= dict.fromkeys(_BLACK if has_background(known) else (), 0)
    order = [next((index[x] for x in name.split() if x in index), None) for name in names]
    if len(names) == len(known) == 2 and has_background(names) and has_background(known):
        order = [0, 1]
    if unknown := [name for name, n in zip(names, order, strict=True) if n is None]:
        raise RunError(f"the run knows the values {some_of(known)}, and not {some_of(unknown)}")
    return np.array([*order, *[UNLABELLED] * (256 - len(order))], np.uint8)[labels]


def as_picture(labels: np.ndarray, names: Sequence[str]) -> Image.Image:
    """Converts class indices to a mask image with the values or colours in the class names."""
    words = [name.split() for name in names]
    if names[0].startswith("#"):
        return Image.fromarray(np.array([[*bytes.fromhex(x[1:])] for x in names], np.uint8)[labels])
    values = np.array([int(x[0]) for x in words])
    dtype = np.uint16 if values.max() > _WHITE else np.uint8
    picture = Image.fromarray(values.astype(dtype)[labels])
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
    """Replaces each colour by its highest channel, and leaves numbers as they are."""
    channels = np.max([values.astype(np.int64) >> n & _WHITE for n in (0, 8, 16)], 0)
    return np.where(values >= _COLOUR, channels, values)


def _is_ignored(mask: Mask, reading: Reading) -> np.ndarray:
    return mask.values == (np.nan if reading.ignore_value is None else reading.ignore_value)


def _check_values(masks: dict[str, Mask]) -> None:
    def is_soft(mask: Mask) -> bool:
        is_blurred = mask.is_lossy and not {*mask.values} <= {0, _WHITE}
        return is_blurred or len(mask.values) > _MAX_DISTINCT or (mask.values % 1).any()

    if soft := [f"{k} ({len(x.values):,} values)" for k, x in masks.items() if is_soft(x)]:
        raise RunError(
            f"the values of a mask are no classes: {some_of(soft, 3)}. {_THRESHOLD_HINT}"
        )
    for name, mask in masks.items():
        is_invalid = (mask.values < 0) | ((mask.values > _MAX_VALUE) & (mask.values < _COLOUR))
        if is_invalid.any():
            value = mask.values[is_invalid][0]
            raise RunError(
                f"{name} has the value {value:g}, and classes go from 0 to {_MAX_VALUE:,}: if it "
                f"marks pixels without a label, give --ignore_value={value:g}"
            )


def _shared_palette(masks: list[Mask]) -> dict[int, int]:
    """Returns the colour of each index, or {} if the masks are to be read by colour.

    Indices are used if they mean the same in all masks, and say more than grey levels would. Tools
    that shrink a PNG renumber its palette, and then only the colours can be trusted.
    """
    if any(x.palette is None for x in masks):
        return {}
    pairs = {p for x in masks for p in zip(x.values.tolist(), x.shades().tolist(), strict=True)}
    palette, shades = dict(pairs), {shade for _, shade in pairs}
    says_more = len(shades) < len(pairs) or max(shades, default=0) >= _COLOUR
    is_black_first = 0 not in shades or palette.get(0) == 0
    return palette if len(palette) == len(pairs) and says_more and is_black_first else {}


def _check_one_kind(by_mask: dict[str, set[int]]) -> None:
    """Refuses coloured masks mixed with nearly black ones, which must hold class indices."""
    highest = {name: max(values, default=0) for name, values in by_mask.items()}
    if numbered := next((name for name, x in highest.items() if 0 < x < _MAX_DISTINCT // 2), None):
        coloured = next(name for name, x in highest.items() if x >= _COLOUR)
        raise RunError(f"{numbered} has class numbers, and {coloured} has colours: save all alike")


def _notes_on(values: list[int]) -> list[str]:
    if len(values) <= 2 or values[-1] != _WHITE:
        return []
    if values[-2] < _MAX_DISTINCT:
        return ["255 is a class. If it marks pixels without a label, give --ignore_value=255"]
    return ["Each grey in the masks is a class. If some are soft edges, give --mask_threshold=127"]
