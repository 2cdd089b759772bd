"""Maps the values in a data set's masks to classes, and back.

A class is named after its value: "255" for a number, "#ff0000" for a colour, and "1 #ff0000" for
an entry of a palette. So the names are enough to write a mask like those that were read.
"""

import collections
import dataclasses
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import scipy  # It imports each subpackage on first use, which keeps --help quick.
from PIL import Image

from caps_jax.data.decoding import images, tiff
from caps_jax.data.settings import Reading
from caps_jax.data.tiles import UNLABELLED
from caps_jax.support.errors import RunError, some_of

_COLOUR = 2**24  # It is added to 0xRRGGBB, to tell a colour from a number.
_WHITE, _MAX_VALUE = 255, 2**16 - 1
_MAX_DISTINCT = 64  # A mask with more distinct values is taken to have soft edges.
_MIN_GREY = 32  # Values below this are taken for class numbers, and not for shades of grey.
_SOFT_FRACTION = 0.9  # A value is a soft edge if this much of it lies between two others.
_INVERSION_GAP = 0.3  # Inverted masks differ from the rest by this much in a class's share.
_BLACK = {"0", "#000000"}
_NAMED_COLOURS = {"black": "#000000", "white": "#ffffff"}
_THRESHOLD_HINT = (
    "A mask needs one value for each class. For soft edges, give half of the highest value, as in "
    "--mask_threshold=127, and for numbered objects, --mask_threshold=0"
)


class Summary(NamedTuple):
    """All that `Scheme.of` needs to know of a mask.

    Attributes:
        values, shades: Its distinct values, and the grey level or colour of each.
        counts: The pixels that have each value.
        between: How many of those have both a darker and a brighter neighbour.
    """

    values: np.ndarray
    shades: np.ndarray
    counts: np.ndarray
    between: np.ndarray
    has_palette: bool
    is_lossy: bool

    def take(self, kept: np.ndarray) -> "Summary":
        """Returns the summary of only those values for which `kept` is True."""
        arrays = self.values, self.shades, self.counts, self.between
        values, shades, counts, between = (np.asarray(x)[kept] for x in arrays)
        return Summary(values, shades, counts, between, self.has_palette, self.is_lossy)


class Mask(NamedTuple):
    """A mask as it is stored. With a `palette` of greys and colours, its values are indices."""

    values: np.ndarray
    palette: np.ndarray | None = None
    is_lossy: bool = False

    @classmethod
    def read(cls, path: Path) -> Self:
        """Reads a file. Transparent pixels count as 0, and a palette of one colour is ignored."""
        with images.naming_errors(path):
            if tiff.is_tiff(path):
                with tiff.opened(path) as file:  # The stored value counts, even if 0 is white.
                    mode = file.mode()
                    return cls._of(file.picture(mode)) if mode else cls(file.values()[..., 0])
        with images.opened(path) as image:
            is_lossy = image.format in ("JPEG", "MPO")
            return cls._of(images.upright(image))._replace(is_lossy=is_lossy)

    @classmethod
    def _of(cls, image: Image.Image) -> Self:
        if image.mode != "P":
            return cls(np.asarray(image) if images.is_over_8_bits(image) else _as_values(image))
        # An image with each index once, and the same palette and transparency, shows all entries.
        entries = image.resize((256, 1))
        entries.putdata(range(256))
        palette = _as_values(entries)[0]
        return cls(np.asarray(image), palette if np.ptp(palette) else None)

    def shades(self, values: np.ndarray) -> np.ndarray:
        """Returns the grey level or colour of some values, looked up in the palette if any."""
        return values if self.palette is None else self.palette[values]

    def summary(self) -> Summary:
        values, counts = np.unique(self.values, return_counts=True)
        between = np.zeros_like(counts)
        if 2 < len(values) <= _MAX_DISTINCT and np.isfinite(values).all():
            ranks = _as_rgb(self.shades(values)).argsort().argsort().astype(np.uint8)
            ranked = _looked_up(self.values, values, ranks)
            low = scipy.ndimage.minimum_filter(ranked, 3)
            high = scipy.ndimage.maximum_filter(ranked, 3)
            is_between = (low < ranked) & (ranked < high)
            between = np.bincount(ranked[is_between], minlength=len(values))[ranks]
        has_palette = self.palette is not None
        return Summary(values, self.shades(values), counts, between, has_palette, self.is_lossy)


@dataclasses.dataclass(frozen=True)
class Scheme:
    """The classes of a data set's masks. Any background is the first.

    Attributes:
        notes, doubts: As in `Source`.
        classes: The class index of each key (see `_keys`).
        by_index: Whether the keys are indices into a palette that all masks share, or shades.
        ignores_index: Whether --ignore_value is a stored value, or a shade.
    """

    names: tuple[str, ...]
    notes: list[str]
    doubts: list[str]
    reading: Reading
    classes: dict[int, int]
    by_index: bool
    ignores_index: bool

    @classmethod
    def of(cls, masks: dict[str, Summary], reading: Reading) -> Self:
        """Finds the classes, given each mask's `summary` by the mask's name."""
        ignores_index = _ignores_index([*masks.values()], reading.ignore_value)
        masks = {
            name: x.take((x.values if ignores_index else x.shades) != reading.ignore_value)
            for name, x in masks.items()
        }
        if not_finite := [name for name, x in masks.items() if not np.isfinite(x.values).all()]:
            raise RunError(f"a mask has values that are no numbers: {some_of(not_finite)}")
        threshold = reading.mask_threshold
        palette = {}
        if threshold is None:
            _check_values(masks)
            palette = _shared_palette([*masks.values()])
        by_mask = {
            name: _keys(x.values, x.shades, bool(palette), threshold).tolist()
            for name, x in masks.items()
        }
        pixels, between = collections.Counter[int](), collections.Counter[int]()
        for name, x in masks.items():
            for key, count, count_between in zip(by_mask[name], x.counts, x.between, strict=True):
                pixels[key] += count
                between[key] += count_between
        values = sorted(pixels)
        if len(values) > UNLABELLED:
            raise RunError(
                f"the masks have {len(values):,} values, of {UNLABELLED} at most, and regression "
                f"is not taken. {_THRESHOLD_HINT}"
            )
        has_colours = max(values, default=0) >= _COLOUR
        named = {x: _name(x, palette, has_colours) for x in values}
        if has_colours and not palette:
            _check_one_kind(by_mask)

        notes, doubts = [], []
        value_sets = [set(keys) for keys in by_mask.values()]
        one_meets_white = any({1, _WHITE} <= x for x in value_sets)
        if not palette and values == [0, 1, _WHITE] and not one_meets_white:
            notes.append(
                "Some masks mark the foreground with 1 and some with 255: they are one class"
            )
            named[1] = named[_WHITE]
        elif threshold is None and reading.layout != "literal":
            doubts += _doubts(value_sets, pixels, between, reading.ignore_value)
        elif threshold is not None and len(values) < 2:
            doubts.append(f"--mask_threshold={threshold:g} leaves all the masks with one value")
        if len({*named.values()}) == 2 and reading.layout != "literal":
            doubts += _doubt_about_inversion(masks, by_mask, values[0])
        class_pixels = collections.Counter[str]()
        for value, name in named.items():
            class_pixels[name] += pixels[value]
        if reading.background is None:
            doubts += _doubt_about_background(class_pixels)
        names = _background_first([*class_pixels], reading.background)
        classes = {value: names.index(name) for value, name in named.items()}
        return cls(names, notes, doubts, reading, classes, bool(palette), ignores_index)

    def labels(self, mask: Mask) -> np.ndarray:
        """Converts a mask to uint8 class indices."""
        values = np.unique(mask.values)
        shades = mask.shades(values)
        is_kept = (values if self.ignores_index else shades) != self.reading.ignore_value
        keys = _keys(values[is_kept], shades[is_kept], self.by_index, self.reading.mask_threshold)
        classes = np.full(len(values), UNLABELLED, np.uint8)
        classes[is_kept] = [self.classes[key] for key in keys.tolist()]
        return _looked_up(mask.values, values, classes)


def resized(labels: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """Resizes a uint8 mask `[H, W]` to `size[:2]`, by nearest neighbour."""
    return np.asarray(Image.fromarray(labels).resize((size[1], size[0]), Image.Resampling.NEAREST))


def renumbered(names: Sequence[str], known: Sequence[str]) -> np.ndarray:
    """Returns a table from the class indices of other masks to those of a run's `known` classes.

    Classes are matched by colour where both have one, and otherwise by number. Masks of black and
    one other value match whatever that value is.
    """
    order = [_find(name, known) for name in names]
    if len(names) == len(known) == 2 and _find("0", known) == _find("0", names) == 0:
        order = [0, 1]
    if unknown := [name for name, n in zip(names, order, strict=True) if n is None]:
        raise RunError(f"the run knows the values {some_of(known)}, and not {some_of(unknown)}")
    return np.array([*order, *[UNLABELLED] * (256 - len(order))], np.uint8)


def as_picture(labels: np.ndarray, names: Sequence[str]) -> Image.Image:
    """Converts class indices to a mask image with the values or colours in the class names."""
    if names[0].startswith("#"):
        rgb = np.array([list(bytes.fromhex(name[1:])) for name in names], np.uint8)
        return Image.fromarray(rgb[labels])
    words = [name.split() for name in names]
    values = np.array([int(x[0]) for x in words])
    dtype = np.uint16 if values.max() > _WHITE else np.uint8
    picture = Image.fromarray(values.astype(dtype)[labels])
    if len(words[0]) > 1:  # The names are entries of a palette, such as "1 #ff0000".
        colours = {int(index): colour[1:] for index, colour in words}
        picture.putpalette(bytes.fromhex("".join(colours.get(n, "000000") for n in range(256))))
    return picture


def _as_values(image: Image.Image) -> np.ndarray:
    """Returns grey levels, or `_COLOUR` plus 0xRRGGBB where a pixel has a colour."""
    if image.mode in ("1", "L") and not image.has_transparency_data:
        return np.asarray(image.convert("L"))
    red, green, blue, alpha = np.moveaxis(np.asarray(image.convert("RGBA")), -1, 0)
    if np.ptp(alpha) and not np.ptp([red, green, blue]):  # The mask is drawn in the alpha alone.
        return alpha
    colours = _COLOUR + (red.astype(np.int32) << 16) + (green.astype(np.uint16) << 8) + blue
    is_grey = (red == green) & (green == blue)
    return np.where(is_grey, red, colours) * (alpha > 0)


def _looked_up(pixels: np.ndarray, values: np.ndarray, table: np.ndarray) -> np.ndarray:
    """Replaces each pixel, which is one of the ascending `values`, by that entry of `table`."""
    # The search returns 8 bytes for each pixel, so a large mask is taken in blocks of rows.
    blocks = np.array_split(pixels, 1 + pixels.size // 2**20)
    return np.concatenate([table[values.searchsorted(block)] for block in blocks])


def _keys(
    values: np.ndarray, shades: np.ndarray, by_index: bool, threshold: float | None
) -> np.ndarray:
    """Returns each value's key, which decides its class: the index, the shade, or 0 or 255."""
    if threshold is None:
        return (values if by_index else shades).astype(int)
    channels = [(shades.astype(np.int64) >> shift) & 0xFF for shift in (0, 8, 16)]
    brightness = np.where(shades >= _COLOUR, np.max(channels, 0), shades)
    return _WHITE * (brightness > threshold)


def _name(value: int, palette: dict[int, int], has_colours: bool) -> str:
    if palette:
        return f"{value} {_as_colour(palette[value])}"
    return _as_colour(value) if has_colours else str(value)


def _find(name: str, known: Sequence[str]) -> int | None:
    """Returns the index of the class that a name or a value stands for, or None."""

    def colour(name: str) -> str:
        last = name.split()[-1]
        return _as_colour(int(last)) if last.isdecimal() and int(last) <= _WHITE else last

    if name in known:
        return known.index(name)
    by_colour = [n for n, x in enumerate(known) if colour(x) == colour(name)]
    by_number = [n for n, x in enumerate(known) if x.split()[0] == name.split()[0]]
    both_have_colours = "#" in name and "#" in known[0]
    matches = by_colour if both_have_colours else by_number + by_colour
    return matches[0] if matches else None


def _background_first(names: list[str], background: str | None) -> tuple[str, ...]:
    if background in (None, "none") or not names:
        return tuple(names)
    text = str(background).strip().lower()
    first = _find(_NAMED_COLOURS.get(text, text), names) if text else None
    if first is None:
        raise RunError(f"--background must be none or one of {some_of(names, 20)}, got {text!r}")
    return names[first], *names[:first], *names[first + 1 :]


def _doubt_about_background(pixels: collections.Counter[str]) -> list[str]:
    """Doubts the first class, unless it is 0 or black and is one of two or has most pixels."""
    names, total = [*pixels], pixels.total()
    if len(names) < 2:
        return []
    if names[0].split()[0] in _BLACK and (len(names) == 2 or 2 * pixels[names[0]] > total):
        return []
    shares = some_of([f"{name} has {n / total:.0%}" for name, n in pixels.most_common()], 12)
    return [
        f"the masks have no plain background, as 0 or black does not fill most of them ({shares}): "
        "give --background=VALUE for the value that is not to be scored, or --background=none to "
        "score all. If a value marks pixels without a label, give --ignore_value too"
    ]


def _doubt_about_inversion(
    masks: dict[str, Summary], keys: dict[str, list[int]], first: int
) -> list[str]:
    """Finds masks of two classes that fall into two sets, each like the other's negative.

    The sets differ in the share of a mask's pixels that have the key `first`.
    """
    shares = {
        name: x.counts[np.equal(keys[name], first)].sum() / x.counts.sum()
        for name, x in masks.items()
        if len({*keys[name]}) > 1
    }
    low = {name: share for name, share in shares.items() if share <= 0.5}
    high = {name: share for name, share in shares.items() if share > 0.5}
    if not low or not high or min(high.values()) - max(low.values()) < _INVERSION_GAP:
        return []
    # The shares of a mask and of its negative add up to 1.
    total = np.median([*low.values()]) + np.median([*high.values()])
    if abs(total - 1) > _INVERSION_GAP / 3:
        return []
    fewer = min(low, high, key=len)
    return [
        f"the masks {some_of([*fewer], 3)} seem to be inverted, with the background "
        "as the object: save all alike or, if they are right, give --layout=literal"
    ]


def _doubts(
    value_sets: list[set[int]],
    pixels: collections.Counter[int],
    between: collections.Counter[int],
    ignored: int | None,
) -> list[str]:
    """Finds values that seem to be no classes: soft edges, objects' numbers, or no label."""
    values, doubts = sorted(pixels), []
    hint = f"{_THRESHOLD_HINT}. If each value is a class, give --layout=literal"
    # One thin class among class numbers may be a rim, but among greys it is a soft edge.
    has_thin_value = any(between[x] > _SOFT_FRACTION * pixels[x] for x in values)
    # Resizing makes all values thin but the lowest and the highest.
    seem_resized = len(values) > 3 and all(2 * between[x] > pixels[x] for x in values[1:-1])
    highest = max((x for x in values if x != _WHITE), default=0)  # 255 may stand beside numbers.
    if (has_thin_value and highest >= _MIN_GREY) or seem_resized:
        doubts.append(f"the masks seem to have soft edges. {hint}")
    counting_up = sum(x == set(range(len(x))) for x in value_sets)
    object_counts = {len(x) for x in value_sets}
    if counting_up > 0.9 * len(value_sets) and len(values) > 5 and len(object_counts) > 3:
        doubts.append(f"each mask counts up from 0, as if to number objects. {hint}")
    # Files from two tools may mark one class with two values, which then never meet in a mask.
    for a, b in itertools.combinations(values[1:], 2):
        are_number_and_shade = a < _MIN_GREY <= b and b != _WHITE
        are_alike_shades = a >= _MIN_GREY and b in (a + 1, _MAX_VALUE)  # 255 is like 254 and 65535.
        if (are_number_and_shade or are_alike_shades) and not any({a, b} <= x for x in value_sets):
            doubts.append(f"some masks have {a} and others {b}, perhaps for one class. {hint}")
    if ignored is None and len(values) > 2 and values[-1] == _WHITE and values[-2] < _MAX_DISTINCT:
        doubts.append(
            "the masks have class numbers and 255, which often marks pixels without a label: give "
            "--ignore_value=255, or --ignore_value=-1 if 255 is a class"
        )
    return doubts


def _as_rgb(shades: np.ndarray) -> np.ndarray:
    return np.where(
        shades >= _COLOUR, shades.astype(np.int64) - _COLOUR, shades * np.int64(0x010101)
    )


def _as_colour(value: int) -> str:
    return f"#{int(_as_rgb(np.array(value))):06x}"


def _ignores_index(masks: list[Summary], ignored: int | None) -> bool:
    """Returns whether the value to ignore is an index into a palette, and not a shade.

    It is of the kind that names the classes or, if no mask has such a value, of the other kind.
    """
    if _shared_palette(masks):
        return any(ignored in x.values for x in masks)
    return not any(ignored in x.shades for x in masks)


def _check_values(masks: dict[str, Summary]) -> None:
    def is_soft(mask: Summary) -> bool:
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


def _shared_palette(masks: list[Summary]) -> dict[int, int]:
    """Returns the colour of each index, or {} if the masks are to be read by colour.

    Indices are used if they mean the same in all masks, and say more than grey levels would. Tools
    that shrink a PNG renumber its palette, and then only the colours can be trusted.
    """
    if not all(x.has_palette for x in masks):
        return {}
    pairs = {p for x in masks for p in zip(x.values.tolist(), x.shades.tolist(), strict=True)}
    palette = dict(pairs)
    shades = {shade for _, shade in pairs}
    is_consistent = len(palette) == len(pairs)  # No index has two shades.
    says_more = len(shades) < len(pairs) or max(shades, default=0) >= _COLOUR
    is_black_first = 0 not in shades or palette.get(0) == 0
    return palette if is_consistent and says_more and is_black_first else {}


def _check_one_kind(by_mask: dict[str, list[int]]) -> None:
    """Refuses coloured masks mixed with nearly black ones, which must hold class indices."""
    highest = {name: max(values, default=0) for name, values in by_mask.items()}
    numbered = next((name for name, x in highest.items() if 0 < x < _MIN_GREY), None)
    if numbered:
        coloured = next(name for name, x in highest.items() if x >= _COLOUR)
        raise RunError(f"{numbered} has class numbers, and {coloured} has colours: save all alike")
