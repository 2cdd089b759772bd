"""The network of Sabour, Frosst and Hinton (2017), "Dynamic Routing Between Capsules"."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from caps_jax.capsules import Precision, capsule_length
from caps_jax.layers.decoder import DenseDecoder
from caps_jax.layers.dense import DenseCaps
from caps_jax.layers.options import check_sizes
from caps_jax.layers.primary import PrimaryCaps
from caps_jax.layers.stems import DownsamplingStem, PaperStem

_PAPER_KERNEL_SIZE, _PAPER_STRIDE = 9, 2
_PAPER_STEM_TRIM = 8


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class CapsNetOutput:
    """What a network returns. It is a pytree, and may gain fields.

    Attributes:
        capsules: The pose of each class, `[..., J, O]`.
        lengths: The score of each class, from 0 to 1, `[..., J]`.
        reconstructions: `[..., H, W, C]`, or None without a decoder.
    """

    capsules: Array
    lengths: Array
    reconstructions: Array | None


class CapsNet(nnx.Module):
    """A stem, primary capsules, class capsules and a decoder.

    The sizes default to the paper's, which have 8,215,568 parameters on MNIST.

    Args:
        image_shape: Height, width and channels.
        num_classes: The class capsules, J.
        routing_iters: The routing iterations.
        stem: What comes before the primary capsules. "paper" is one 9x9 ReLU convolution, and
            needs images of at least 17x17. "downsampling" takes any size down to a grid of at
            most 8x8, which bounds the number of children. Any module from `[B, H, W, C]` to
            `[B, H', W', C']` serves too.
        conv_features: The channels that a named stem ends with.
        conv_gain: As `PrimaryCaps`'s gain, for the "paper" stem. Above 1, it learns faster.
        primary_kernel_size, primary_stride: Of `PrimaryCaps`. By default 9 and 2 after the
            "paper" stem, and 1 and 1 after any other.
        primary_types: The primary capsules at each position.
        primary_dim: The size of a primary capsule.
        primary_gain: `PrimaryCaps`'s gain.
        class_dim: The size of a class capsule, O.
        vote_scale: Multiplies the initial vote matrices of `DenseCaps`. Starting with short class
            capsules trains faster.
        share_weights: One vote matrix for each capsule type and class, over all positions.
        routing_bias: Learns a bias for each class capsule, as the authors' code does.
        leaky: As in `dynamic_routing`.
        standardize: Brings each image to a mean of 0 and a spread of 1 before the stem.
        decoder: "dense", or None for no reconstructions.
        decoder_hidden: The widths of the decoder's hidden layers.
        implementation, dtype, param_dtype, precision, rngs: Given to every layer.

    Example:
        >>> model = CapsNet((28, 28, 1), 10, conv_features=8, primary_types=2, rngs=nnx.Rngs(0))
        >>> output = model(jnp.ones((2, 28, 28, 1)))
        >>> output.lengths.shape, output.reconstructions.shape
        ((2, 10), (2, 28, 28, 1))
    """

    def __init__(
        self,
        image_shape: Sequence[int],
        num_classes: int,
        *,
        routing_iters: int = 3,
        stem: str | Callable[[Array], Array] = "paper",
        conv_features: int = 256,
        conv_gain: float = 3.0,
        primary_kernel_size: int | None = None,
        primary_stride: int | None = None,
        primary_types: int = 32,
        primary_dim: int = 8,
        primary_gain: float = 0.1,
        class_dim: int = 16,
        vote_scale: float = 0.1,
        share_weights: bool = False,
        routing_bias: bool = False,
        leaky: bool = False,
        standardize: bool = False,
        decoder: str | None = "dense",
        decoder_hidden: Sequence[int] = (512, 1024),
        implementation: str | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: Precision = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.image_shape = tuple(image_shape)
        paper = stem == "paper"
        if primary_kernel_size is None:
            primary_kernel_size = _PAPER_KERNEL_SIZE if paper else 1
        if primary_stride is None:
            primary_stride = _PAPER_STRIDE if paper else 1
        smallest = primary_kernel_size + _PAPER_STEM_TRIM if paper else 1
        if len(image_shape) != 3 or min(image_shape[:2]) < smallest:
            raise ValueError(
                "image_shape must be (height, width, channels) and at least "
                f"{smallest}x{smallest} for this stem, got {self.image_shape}"
            )
        if decoder not in ("dense", None):
            raise ValueError(f'decoder must be "dense" or None, got {decoder!r}')
        check_sizes(num_classes=num_classes)
        common: dict[str, Any] = {
            "dtype": dtype,
            "param_dtype": param_dtype,
            "precision": precision,
            "rngs": rngs,
        }
        if paper:
            options = {"gain": conv_gain, "implementation": implementation}
            stem = PaperStem(image_shape[2], conv_features, **options, **common)
        elif stem == "downsampling":
            stem = DownsamplingStem(self.image_shape, conv_features, **common)
        elif isinstance(stem, str):
            raise ValueError(f'stem must be "paper", "downsampling" or a module, got {stem!r}')
        self.stem, self.standardize = stem, standardize
        *grid, features = _feature_shape(stem, self.image_shape, primary_kernel_size)
        self.primary = PrimaryCaps(
            features,
            primary_types,
            primary_dim,
            kernel_size=primary_kernel_size,
            stride=primary_stride,
            gain=primary_gain,
            implementation=implementation,
            **common,
        )
        grid = [(side - primary_kernel_size) // primary_stride + 1 for side in grid]
        self.primary_shape = (*grid, primary_types, primary_dim)
        self.classes = DenseCaps(
            math.prod(grid) * primary_types,
            primary_dim,
            num_classes,
            class_dim,
            iters=routing_iters,
            num_types=primary_types if share_weights else None,
            use_bias=routing_bias,
            leaky=leaky,
            implementation=implementation,
            **common,
        )
        self.classes.kernel[...] *= vote_scale
        self.decoder = (
            DenseDecoder(num_classes, class_dim, image_shape, hidden=decoder_hidden, **common)
            if decoder
            else None
        )

    def __call__(self, images: ArrayLike, targets: ArrayLike | None = None) -> CapsNetOutput:
        """Runs the network.

        Args:
            images: Floats in 0..1, `[..., H, W, C]`.
            targets: Multi-hot, `[..., J]`. Give them in training only: they choose the capsule
                that the decoder draws from, which is otherwise the longest.
        """
        primary = self.primary_capsules(images)
        children = primary.reshape(*primary.shape[:-4], self.classes.in_capsules, self.primary.dim)
        capsules = self.classes(children)
        return CapsNetOutput(
            capsules=capsules,
            lengths=capsule_length(capsules),
            reconstructions=None if self.decoder is None else self.decoder(capsules, targets),
        )

    def primary_capsules(self, images: ArrayLike) -> Array:
        """The children, `[..., H', W', T, D]`. `primary_shape` holds those four sizes."""
        images = jnp.asarray(images)
        if images.shape[-3:] != self.image_shape or not jnp.issubdtype(images.dtype, jnp.floating):
            raise ValueError(
                f"images must be floats in 0..1 whose shape ends in {self.image_shape}, "
                f"got {images.dtype} of shape {images.shape}"
            )
        x = images.reshape(math.prod(images.shape[:-3]), *self.image_shape)
        if self.standardize:  # The floor keeps a blank image finite.
            x -= x.mean((1, 2, 3), keepdims=True)
            variance = jnp.square(x).mean((1, 2, 3), keepdims=True)
            x /= jnp.sqrt(jnp.maximum(variance, 255**-2 / math.prod(self.image_shape)))
        return self.primary(self.stem(x)).reshape(*images.shape[:-3], *self.primary_shape)


def _feature_shape(
    stem: Callable[[Array], Array], image_shape: tuple[int, ...], least: int
) -> tuple[int, ...]:
    images = jax.ShapeDtypeStruct((1, *image_shape), jnp.float32)
    # The copy takes any updates of batch statistics and random streams.
    shape = jax.eval_shape(lambda x: nnx.clone(stem)(x), images).shape
    if len(shape) != 4 or min(shape[1:3]) < least:
        raise ValueError(
            f"the stem must give [B, H', W', C'] of at least {least}x{least}, got {shape}"
        )
    return shape[1:]
