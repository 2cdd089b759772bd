"""The base class of the networks that segment images, and their output."""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from caps_jax.capsules import upcast
from caps_jax.convolution.on_xla import zero_pad
from caps_jax.layers.options import flatten_images
from caps_jax.models.network import Supervised, standardized


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class SegmentationOutput:
    """What a segmenting network returns. It is a pytree, and may gain fields.

    Attributes:
        probabilities: Each class's probability at each pixel, `[..., H, W, J]`.
        logits: The values before the softmax, `[..., H, W, J]`.
        reconstructions: The redrawn foreground, `[..., H, W, C]`, or None without a decoder.
    """

    probabilities: Array
    logits: Array
    reconstructions: Array | None = None


class Segmenter(Supervised):
    """Maps images of any height and width to a `SegmentationOutput`."""

    task = "segmentation"
    multiple: ClassVar[int] = 8  # Images are padded until their sides are multiples of this.

    def __call__(
        self, images: ArrayLike, targets: ArrayLike | None = None, *, whole: Array | None = None
    ) -> SegmentationOutput:
        """Runs the network. If it has batch norms, `train()` and `eval()` switch them.

        Args:
            images: Floats in 0..1, `[..., H, W, C]`.
            targets: One-hot, `[..., H, W, J]`. Give them in training only: they choose the pixels
                that the decoder draws, which are otherwise the predicted foreground.
            whole: If the images are crops, the originals `[B, H', W', C]`, for `standardize`.
        """
        images = jnp.asarray(images)
        sides = images.shape[-3:-1] if images.ndim > 2 else self.image_shape[:2]
        height, width = sides
        x = self._scaled(flatten_images(images, (height, width, self.image_shape[2])))
        if self.standardize:
            x = standardized(x, x if whole is None else self._scaled(whole))
        margins = [(0, -side % self.multiple) for side in sides]
        features = self._features(zero_pad(x, margins))[:, :height, :width]
        logits = upcast(self._logits(features))
        if targets is None:
            targets = jax.nn.one_hot(logits.argmax(-1), self.num_classes)
        drawn = self._reconstruct(features, jnp.reshape(targets, logits.shape))
        output = SegmentationOutput(
            probabilities=nnx.softmax(logits), logits=logits, reconstructions=drawn
        )
        return jax.tree.map(lambda y: y.reshape(*images.shape[:-3], *y.shape[1:]), output)

    def _features(self, x: Array) -> Array:
        """Returns the features of each pixel of `[B, H, W, C]`."""
        raise NotImplementedError

    def _logits(self, features: Array) -> Array:
        return features

    def _reconstruct(self, features: Array, targets: Array) -> Array | None:
        return None
