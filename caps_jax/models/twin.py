"""CapsNet with its capsules taken out: the baseline on the very same trunk."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

from flax import nnx
from jax import Array

from caps_jax.jax_utils import safe_max
from caps_jax.layers.conv import Conv
from caps_jax.layers.options import check_sizes
from caps_jax.models.capsnet import CapsNet, PrimaryWindow
from caps_jax.models.classifier import CapsNetOutput, Classifier, format_shape
from caps_jax.models.network import Path
from caps_jax.models.stemmed import Stem, Stemmed, idle_under
from caps_jax.support.options import Options


class TwinCNN(Stemmed):
    """`CapsNet`'s stem and primary convolution, a ReLU layer of J O units, and a linear read-out.

    The ReLU layer has the weights of the vote matrices. It is dense or, with `share_weights`, the
    same at each position, whose scores are then pooled. The other arguments are those of `CapsNet`.

    Args:
        pooling: Of the positions' logits: "mean" or "max".
    """

    title = "CNN"
    recipe: ClassVar[Options] = {"loss": "cross_entropy"}
    option_docs: ClassVar[dict[str, str]] = CapsNet.option_docs | {
        "pooling": "How twin_cnn pools its positions' scores under --share_weights: mean or max."
    }

    recipe_for_own_images = staticmethod(CapsNet.recipe_for_own_images)

    def __init__(
        self,
        image_shape: Sequence[int],
        num_classes: int,
        *,
        stem: str | Stem = "paper",
        conv_features: int = 256,
        conv_gain: float = 3.0,
        primary_kernel_size: int | None = None,
        primary_stride: int | None = None,
        primary_types: int = 32,
        primary_dim: int = 8,
        primary_gain: float = 0.1,
        class_dim: int = 16,
        share_weights: bool = False,
        pooling: str = "mean",
        rngs: nnx.Rngs,
        **options: Any,
    ) -> None:
        super().__init__(image_shape, num_classes, rngs=rngs, **options)
        check_sizes(primary_types=primary_types, primary_dim=primary_dim, class_dim=class_dim)
        if pooling not in ("mean", "max"):
            raise ValueError(f'pooling must be "mean" or "max", got {pooling!r}')
        window = PrimaryWindow.after(stem, primary_kernel_size, primary_stride)
        self._add_stem(stem, conv_features, conv_gain, window.kernel_size, rngs)
        self.map_shape = (*window.grid(self.feature_shape), primary_types * primary_dim)
        self.primary = Conv(
            self.feature_shape[-1],
            self.map_shape[-1],
            gain=primary_gain,
            **window._asdict(),
            **self._layer_options(rngs),
        )
        self.pooling = pooling if share_weights else None
        inputs = self.map_shape[-1] if share_weights else math.prod(self.map_shape)
        self.hidden = nnx.Linear(inputs, num_classes * class_dim, **self._flax_options(rngs))
        self.read_out = nnx.Linear(num_classes * class_dim, num_classes, **self._flax_options(rngs))

    @staticmethod
    def idle(arguments: Options) -> set[str]:
        pooling = set() if arguments.get("share_weights") else {"pooling"}
        return Classifier.idle(arguments) | idle_under(arguments) | pooling

    def _classify(self, x: Array, keys: Array | None) -> CapsNetOutput:
        x = nnx.relu(self.primary(self._features(x)))
        places = math.prod(x.shape[1:3]) if self.pooling else 1
        x = x.reshape(x.shape[0], places, self.hidden.in_features)
        each = self.read_out(nnx.relu(self.hidden(x)))
        logits = safe_max(each, 1)[:, 0] if self.pooling == "max" else each.mean(1)
        return self._from_logits(logits[..., None], logits)

    def outline(self) -> list[str]:
        units = f"{self.hidden.out_features} units" + " at each position" * bool(self.pooling)
        logits = f"{self.pooling} of " * bool(self.pooling) + f"{self.num_classes} logits"
        return [f"{self.stem_name} stem", format_shape(self.map_shape), units, logits]

    def class_axes(self) -> dict[Path, int]:
        return {("read_out", "kernel"): 1, ("read_out", "bias"): 0}
