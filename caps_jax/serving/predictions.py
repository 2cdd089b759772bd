"""For each task, what `predict` and `export` make of a network's output."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from caps_jax.data.dataset import label_name
from caps_jax.data.tiles import tiles_of, window
from caps_jax.tasks.class_scores import predicted_labels
from caps_jax.tasks.mask_scores import likeliest, stretched

_MOST_PIXELS_AT_ONCE = 2**19

Outputs = tuple[Any, ...]  # The arrays of one image or tile.


class Scored(NamedTuple):
    """One image's name, the arrays that its task gives for it, and whether they are all finite."""

    name: str
    outputs: Outputs
    is_finite: bool


class Prepared(NamedTuple):
    """An image's name, its height and width before any resizing, and its pixels after that.

    `is_clipped` says whether the run's pixel range has spoilt it.
    """

    name: str
    size: tuple[int, ...]
    pixels: np.ndarray
    is_clipped: bool = False


@dataclasses.dataclass(frozen=True)
class Predictions:
    """A classifier's predictions, with a row for each image.

    Attributes:
        paths: The image's file, its row of an .npz, or "image N" for an array.
        labels: The name of its class. Several are joined by "|". An auto-encoder gives None.
        lengths: Each class's score, `[N, J]`, or an auto-encoder's presences.
        capsules: Each class's pose, `[N, J, O]`, or an auto-encoder's poses.
    """

    paths: list[str]
    labels: list[str | None]
    lengths: np.ndarray
    capsules: np.ndarray


@dataclasses.dataclass(frozen=True)
class Masks:
    """A segmenter's predictions, at each image's own height and width.

    Attributes:
        paths: As in `Predictions`.
        masks: Each image's class numbers, `[H, W]`.
        probabilities: Each image's `[H, W, J]`, if they were asked for.
    """

    paths: list[str]
    masks: list[np.ndarray]
    probabilities: list[np.ndarray] | None = None


@dataclasses.dataclass(frozen=True)
class ClassPredictor:
    """Gives each image a label, and each class a score and a pose.

    Attributes:
        outputs: The fields of the network's output that are served, with the names of their axes.
        has_labels: Whether `label` gives one.
        is_tiled: Whether a segmenter sees tiles.
    """

    outputs: ClassVar[dict[str, str]] = {"lengths": "classes", "capsules": "classes, size"}
    has_labels: ClassVar[bool] = True

    network: Any
    class_names: Sequence[str]
    multi_label: bool
    is_tiled: bool

    def batch_size(self, wanted: int) -> int:
        return wanted

    def pieces(self, image: Prepared) -> Iterator[np.ndarray]:
        """Yields the inputs of the network for one image."""
        yield image.pixels

    def joined(self, image: Prepared, outputs: Iterator[Outputs], probabilities: bool) -> Scored:
        """Takes the network's outputs for the image's `pieces` from the start of `outputs`."""
        found = next(outputs)
        return Scored(image.name, found, bool(np.isfinite(found[0]).all()))

    def score_names(self) -> list[str]:
        return list(self.class_names)

    def label(self, scores: np.ndarray) -> str | None:
        return label_name(predicted_labels(scores, self.multi_label), self.class_names)

    def collect(self, images: Iterable[Scored]) -> Predictions | Masks:
        names, outputs, _ = zip(*images, strict=True)
        scores, poses = map(np.array, zip(*outputs, strict=True))
        return Predictions(list(names), [*map(self.label, scores)], scores, poses)


class PosePredictor(ClassPredictor):
    """Gives each capsule of an auto-encoder a presence and a pose."""

    outputs: ClassVar[dict[str, str]] = {"presences": "capsules", "poses": "capsules, ..."}
    has_labels = False

    def score_names(self) -> list[str]:
        return [f"presence {n}" for n in range(self.network.recognise.kernel.shape[0])]

    def label(self, scores: np.ndarray) -> str | None:
        return None


class MaskPredictor(ClassPredictor):
    """Gives each pixel a class, at the image's own size."""

    outputs: ClassVar[dict[str, str]] = {"probabilities": "height, width, classes"}

    def batch_size(self, wanted: int) -> int:
        return min(wanted, max(1, _MOST_PIXELS_AT_ONCE // math.prod(self.network.image_shape[:2])))

    def pieces(self, image: Prepared) -> Iterator[np.ndarray]:
        size = self.network.image_shape
        return (window(image.pixels, x.corner, size) for x in tiles_of(image.pixels.shape, size))

    def joined(self, image: Prepared, outputs: Iterator[Outputs], probabilities: bool) -> Scored:
        """Gives the mask, and the probabilities or None. Tiles are joined as they come."""
        if not self.is_tiled:
            (x,) = next(outputs)
            whole = np.dstack([*stretched(x, image.size)]) if probabilities else None
            return Scored(image.name, (likeliest(x, image.size), whole), bool(np.isfinite(x).all()))
        mask, is_finite = np.zeros(image.size, np.uint8), True
        whole = np.zeros((*image.size, len(self.class_names)), "f4") if probabilities else None
        for tile in tiles_of(image.size, self.network.image_shape):
            x = next(outputs)[0][tile.within]
            mask[tile.owned] = x.argmax(-1)
            is_finite = is_finite and bool(np.isfinite(x).all())
            if whole is not None:
                whole[tile.owned] = x
        return Scored(image.name, (mask, whole), is_finite)

    def collect(self, images: Iterable[Scored]) -> Predictions | Masks:
        names, masks, wholes = zip(*((x.name, *x.outputs) for x in images), strict=True)
        return Masks(list(names), list(masks), None if wholes[0] is None else list(wholes))


PREDICTORS: dict[str, type[ClassPredictor]] = {
    "classification": ClassPredictor,
    "segmentation": MaskPredictor,
    "redrawing": PosePredictor,
}
