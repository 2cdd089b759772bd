"""The network of Sabour, Frosst and Hinton (2017), "Dynamic Routing Between Capsules"."""

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from caps_jax.layers.primary import PrimaryCaps
from caps_jax.models.classifier import format_shape
from caps_jax.models.stemmed import Stemmed, idle_under
from caps_jax.models.vector import VectorClassifier
from caps_jax.support.options import Options

_PAPER_KERNEL_SIZE, _PAPER_STRIDE = 9, 2


class PrimaryWindow(NamedTuple):
    """What a primary capsule sees of the stem's output."""

    kernel_size: int
    stride: int

    @classmethod
    def after(cls, stem: object, kernel_size: int | None, stride: int | None) -> Self:
        size, step = (_PAPER_KERNEL_SIZE, _PAPER_STRIDE) if stem == "paper" else (1, 1)
        return cls(size if kernel_size is None else kernel_size, step if stride is None else stride)

    def grid(self, feature_shape: Sequence[int]) -> list[int]:
        return [(side - self.kernel_size) // self.stride + 1 for side in feature_shape[:2]]


class CapsNet(Stemmed, VectorClassifier):
    """A stem, primary capsules, class capsules and a decoder.

    The sizes default to the paper's, which have 8,215,568 parameters on MNIST.

    Args:
        image_shape: Height, width and channels.
        num_classes: The class capsules, J.
        stem: What comes before the primary capsules. "paper" is one 9x9 ReLU convolution, and
            needs images of at least 17x17. "downsampling" takes any size down to a grid of at
            most 8x8, which bounds the number of children. "residual" is deeper, has batch norms,
            and ends at 6x6 or less. Any module from `[B, H, W, C]` to `[B, H', W', C']` serves too.
        conv_features: The channels that a named stem ends with.
        conv_gain: As `PrimaryCaps`'s gain, for the "paper" stem. Above 1, it learns faster.
        primary_kernel_size, primary_stride: Of `PrimaryCaps`. By default 9 and 2 after the
            "paper" stem, and 1 and 1 after any other.
        primary_types: The primary capsules at each position.
        primary_dim: The size of a primary capsule.
        primary_gain: `PrimaryCaps`'s gain.
        share_weights: One vote matrix for each capsule type and class, over all positions.
        routing: As in `DenseCaps`. Under "inverted_attention", one linear read-out scores all
            class capsules.
        routing_iters, leaky, stop_gradient: As in `DenseCaps`. By default 3, False and False.
        agreement_scale, learn_agreement_scale: As in `DenseCaps`. By default 1 and False.
        routing_bias: Learns a bias for each class capsule, as the authors' code does.
        class_dim: The size of a class capsule, O. By default 16.
        vote_scale: Multiplies the initial vote matrices of `DenseCaps`. Starting with short class
            capsules trains faster.
        decoder: "dense", which is the default, "deconv", or None for no reconstructions.
        decoder_hidden: The widths of the dense decoder's hidden layers.
        standardize: Brings each image to a mean of 0 and a spread of 1 before the stem.
        multi_label: A linear read-out gives its probabilities by sigmoids, not by a softmax.
        implementation, dtype, param_dtype, precision, rngs: Given to every layer.

    Example:
        >>> model = CapsNet((28, 28, 1), 10, conv_features=8, primary_types=2, rngs=nnx.Rngs(0))
        >>> output = model(jnp.ones((2, 28, 28, 1)))
        >>> output.lengths.shape, output.reconstructions.shape
        ((2, 10), (2, 28, 28, 1))
    """

    option_docs: ClassVar[dict[str, str]] = {
        "primary_kernel_size": "Primary capsules' filter size. By default it suits the stem.",
        "primary_stride": "Primary capsules' stride. By default it suits the stem.",
    }

    def __init__(
        self,
        image_shape: Sequence[int],
        num_classes: int,
        *,
        stem: str | Callable[[Array], Array] = "paper",
        conv_features: int = 256,
        conv_gain: float = 3.0,
        primary_kernel_size: int | None = None,
        primary_stride: int | None = None,
        primary_types: int = 32,
        primary_dim: int = 8,
        primary_gain: float = 0.1,
        share_weights: bool = False,
        vote_scale: float = 0.1,
        rngs: nnx.Rngs,
        **options: Any,
    ) -> None:
        super().__init__(image_shape, num_classes, vote_scale=vote_scale, rngs=rngs, **options)
        window = PrimaryWindow.after(stem, primary_kernel_size, primary_stride)
        self._add_stem(stem, conv_features, conv_gain, window.kernel_size, rngs)
        self.primary = PrimaryCaps(
            self.feature_shape[-1],
            primary_types,
            primary_dim,
            gain=primary_gain,
            **window._asdict(),
            **self._layer_options(rngs),
        )
        grid = window.grid(self.feature_shape)
        self.primary_shape = (*grid, primary_types, primary_dim)
        shared_types = primary_types if share_weights else None
        self._add_head(math.prod(grid) * primary_types, shared_types, rngs)

    @staticmethod
    def recipe_for_own_images(photos: bool) -> Options:
        smaller = {"stem": "downsampling", "conv_features": 128, "primary_types": 16}
        return smaller | {"share_weights": photos}

    @staticmethod
    def idle(arguments: Options) -> set[str]:
        return VectorClassifier.idle(arguments) | idle_under(arguments)

    def primary_capsules(self, images: ArrayLike) -> Array:
        """The children, `[..., H', W', T, D]`. `primary_shape` holds those four sizes."""
        images = jnp.asarray(images)
        children = self._children(self._features(self._input(images)))
        return children.reshape(*images.shape[:-3], *self.primary_shape)

    def _children(self, features: Array) -> Array:
        primary = self.primary(features)
        return primary.reshape(primary.shape[0], math.prod(primary.shape[1:4]), self.primary.dim)

    def outline(self) -> list[str]:
        primary = f"{format_shape(self.primary_shape[:3])} primary capsules of {self.primary.dim}"
        return [f"{self.stem_name} stem", primary, *self._head_outline()]
