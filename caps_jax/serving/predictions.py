"""For each task, what `predict` and `export` make of a network's output."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from caps_jax.data.dataset import label_name
from caps_jax.tasks.class_scores import predicted_labels
from caps_jax.tasks.mask_scores import likeliest

_MOST_PIXELS_AT_ONCE = 2**19


class Scored(NamedTuple):
    """One image's name, its height and width before resizing, and the `outputs` of its task."""

    name: str
    size: tuple[int, ...]
    outputs: tuple[np.ndarray, ...]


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
    """`paths` as in `Predictions`, and each image's class numbers at its own height and width."""

    paths: list[str]
    masks: list[np.ndarray]


@dataclasses.dataclass(frozen=True)
class ClassPredictor:
    """Gives each image a label, and each class a score and a pose.

    Attributes:
        outputs: The fields of the network's output that are served, with the names of their axes.
        has_labels: Whether `label` gives one.
    """

    outputs: ClassVar[dict[str, str]] = {"lengths": "classes", "capsules": "classes, size"}
    has_labels: ClassVar[bool] = True

    network: Any
    class_names: Sequence[str]
    multi_label: bool

    def batch_size(self, wanted: int) -> int:
        return wanted

    def score_names(self) -> list[str]:
        return list(self.class_names)

    def label(self, scores: np.ndarray) -> str | None:
        return label_name(predicted_labels(scores, self.multi_label), self.class_names)

    def collect(self, images: Iterable[Scored]) -> Predictions | Masks:
        names, _, outputs = zip(*images, strict=True)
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

    def collect(self, images: Iterable[Scored]) -> Predictions | Masks:
        names, masks = zip(*((image.name, mask_of(image)) for image in images), strict=True)
        return Masks(list(names), list(masks))


PREDICTORS: dict[str, type[ClassPredictor]] = {
    "classification": ClassPredictor,
    "segmentation": MaskPredictor,
    "redrawing": PosePredictor,
}


def mask_of(image: Scored) -> np.ndarray:
    return likeliest(image.outputs[0], image.size)
