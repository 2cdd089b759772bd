"""The settings that say how data is read, split and augmented. `Config` inherits them."""

import dataclasses
import math
import re

from caps_jax.support.settings import (
    BELOW_ONE,
    FRACTION,
    NOT_NEGATIVE,
    POSITIVE,
    Constraint,
    between,
    one_of,
    setting,
)

DEFAULT_SIDE, TILE_SIDE, MAX_SIDE = 64, 256, 512


def parse_range(text: str | None) -> tuple[float, float] | None:
    """Returns the ends of "LOW:HIGH", or None if the text is no such range."""
    try:
        low, high = map(float, re.split("[:,]", text or ""))
    except ValueError:
        return None
    return (low, high) if -math.inf < low < high < math.inf else None


def _is_pattern(text: str) -> bool:
    try:
        re.compile(text)
    except re.error:
        return False
    return True


_PIXEL_RANGE = Constraint("LOW:HIGH, as in 0:4095", lambda x: parse_range(x) is not None)


@dataclasses.dataclass(frozen=True, kw_only=True)
class FileSettings:
    topic = "Data"

    input: str = setting(
        "images",
        "What an example is. Series are arrays [N, L] or [N, L, C], and shorter ones end in NaN.",
        one_of("images", "series"),
    )
    exclude: tuple[str, ...] = setting(
        (), "A pattern of files and folders to leave out, such as '*_mask.png'.", repeated=True
    )
    layout: str = setting(
        "auto",
        "With literal, no layout is inferred. The top folders are the classes, unless all are "
        "named train, val or test, and each image in them is an example. An array's last axis is "
        "its channels, and each value in a mask is a class.",
        one_of("auto", "literal"),
    )
    label: str | None = setting(None, "The feature of a TFDS data set that holds the class.")
    path_column: str | None = setting(
        None,
        "The CSV column with the image's path. By default it is named path. In a file without a "
        "header, give each column by its number, counted from 1.",
        numeric=True,
    )
    label_column: str | None = setting(
        None,
        "The CSV column with the label, or several 0/1 columns separated by commas. By default it "
        "is named label.",
        numeric=True,
    )
    label_separator: str | None = setting(
        None, "The character between several labels in one CSV cell. By default it is |."
    )
    multi_label: bool = setting(
        False, "Says that an image in an .npz or a .csv may have any number of classes."
    )
    mask_column: str | None = setting(
        None, "The CSV column with the mask's path. By default it is named mask.", numeric=True
    )
    group_column: str | None = setting(
        None,
        "The CSV column, or the array of an .npz, with the patient or the recording. By default it "
        "is named group or groups.",
        numeric=True,
    )
    group_pattern: str | None = setting(
        None,
        "Its first match in an image's path, or that match's capture group, names the image's "
        "group, as 'P[0-9]+' does.",
        Constraint("a regular expression", _is_pattern),
    )
    split_column: str | None = setting(
        None,
        "The CSV column with the split. By default it is named split. An empty value ignores it.",
        numeric=True,
    )
    pixel_range: str | None = setting(
        None,
        "The values of black and white in images of over 8 bits. By default they are measured, "
        "for each band.",
        _PIXEL_RANGE,
    )
    nodata: float | None = setting(
        None, "The raw value that marks a place without data, as NaN and a GeoTIFF's tag do."
    )
    check_scale: bool = setting(True, "Refuses examples that seem to be on another scale.")
    mask_folder: str | None = setting(
        None,
        "The name of the folder with the masks, such as 1st_manual or trainannot. By default "
        "it is masks.",
    )
    background: str | None = setting(
        None,
        "The masks' value or colour that is not scored, as in 255 or '#ffffff', or none. By "
        "default it is 0 or black, if that has most of the pixels.",
        numeric=True,
    )
    mask_threshold: float | None = setting(
        None, "Reads masks as two classes: values above this one are foreground.", NOT_NEGATIVE
    )
    ignore_value: int | None = setting(None, "The value that marks unlabelled pixels in a mask.")
    keep_copies: bool = setting(
        False,
        "Scores images that have been trained on, here or in an --init_from run. That "
        "flatters the scores.",
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class SplitSettings:
    topic = "Data"

    groups: bool = setting(True, "Keeps each group of images, such as a patient's, in one split.")
    folds: int | None = setting(
        None,
        "The number of cross-validation folds, which are cut from all but the test images.",
        between(2, 100),
    )
    fold: int | None = setting(
        None, "The fold to validate on, counted from 0. A sweep runs every fold.", NOT_NEGATIVE
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Reading(FileSettings, SplitSettings):
    """How a source is read. `masks` says whether the labels have a class for each pixel."""

    masks: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class AugmentationSettings:
    topic = "Augmentation of training images"

    max_shift: int = setting(0, "The largest random shift, in pixels.", NOT_NEGATIVE, varies=True)
    fill: str = setting(
        "zeros",
        "What fills the area that a shift or a warp uncovers.",
        one_of("zeros", "edge"),
        varies=True,
    )
    max_turn: float = setting(0.0, "The largest random rotation, in degrees.", between(0, 180))
    max_stretch: float = setting(
        0.0, "The largest random change of height and of width, as a fraction.", BELOW_ONE
    )
    elastic: float = setting(
        0.0, "The typical displacement of a random elastic warp, in pixels.", NOT_NEGATIVE
    )
    crop: int | None = setting(
        None,
        "The side of a square crop, which is random in training and central in evaluation. "
        "Segmentation is evaluated on all of an image.",
        POSITIVE,
        varies=True,
    )
    flip: bool = setting(False, "Mirrors half of the images from left to right.")
    brightness: float = setting(
        0.0, "The largest random change of brightness, where white is 1.", FRACTION, varies=True
    )
    contrast: float = setting(
        0.0, "The largest random change of contrast, as a fraction.", FRACTION, varies=True
    )
