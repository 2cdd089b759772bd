"""A linear head on any stem: the baseline that shows what the capsules add."""

from collections.abc import Sequence
from typing import Any, ClassVar

from flax import nnx
from jax import Array

from caps_jax.models.classifier import CapsNetOutput, Classifier, format_shape
from caps_jax.models.network import Path
from caps_jax.models.stemmed import Stem, Stemmed, idle_under
from caps_jax.support.options import Options


class LinearHead(Stemmed):
    """A stem, the mean of its features over all positions, and a linear read-out.

    The arguments are those of `CapsNet`.
    """

    title = "Linear head"
    recipe: ClassVar[Options] = {"loss": "cross_entropy"}

    def __init__(
        self,
        image_shape: Sequence[int],
        num_classes: int,
        *,
        stem: str | Stem = "paper",
        conv_features: int = 256,
        conv_gain: float = 3.0,
        rngs: nnx.Rngs,
        **options: Any,
    ) -> None:
        super().__init__(image_shape, num_classes, rngs=rngs, **options)
        self._add_stem(stem, conv_features, conv_gain, 1, rngs)
        self.read_out = nnx.Linear(self.feature_shape[-1], num_classes, **self._flax_options(rngs))

    @staticmethod
    def recipe_for_own_images(photos: bool) -> Options:
        return {"stem": "downsampling", "conv_features": 128}

    @staticmethod
    def idle(arguments: Options) -> set[str]:
        return Classifier.idle(arguments) | idle_under(arguments)

    def _classify(self, x: Array, keys: Array | None) -> CapsNetOutput:
        logits = self.read_out(self._features(x).mean((1, 2)))
        return self._from_logits(logits[..., None], logits)

    def outline(self) -> list[str]:
        mean = f"the mean of {format_shape(self.feature_shape)}"
        return [f"{self.stem_name} stem", mean, f"{self.num_classes} logits"]

    def class_axes(self) -> dict[Path, int]:
        return {("read_out", "kernel"): 1, ("read_out", "bias"): 0}
