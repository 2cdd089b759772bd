"""The network of Sabour, Frosst and Hinton (2017), "Dynamic Routing Between Capsules"."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from caps_jax.capsules import Precision, capsule_length
from caps_jax.layers.conv import Conv
from caps_jax.layers.decoder import DenseDecoder
from caps_jax.layers.dense import DenseCaps
from caps_jax.layers.options import check_sizes
from caps_jax.layers.primary import PrimaryCaps

_KERNEL_SIZE = 9
_SMALLEST_SIDE = 2 * _KERNEL_SIZE - 1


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
    """A ReLU convolution, primary capsules, class capsules and a decoder.

    The sizes default to the paper's, which have 8,215,568 parameters on MNIST.

    Args:
        image_shape: Height, width and channels. Images are at least 17x17.
        num_classes: The class capsules, J.
        routing_iters: The routing iterations.
        conv_features: The channels of the first convolution.
        conv_gain: As `PrimaryCaps`'s gain, for the first convolution. Above 1, it learns faster.
        primary_types: The primary capsules at each position.
        primary_dim: The size of a primary capsule.
        primary_gain: `PrimaryCaps`'s gain.
        class_dim: The size of a class capsule, O.
        vote_scale: Multiplies the initial vote matrices of `DenseCaps`. Starting with short class
            capsules trains faster.
        share_weights: One vote matrix for each capsule type and class, over all positions.
        routing_bias: Learns a bias for each class capsule, as the authors' code does.
        leaky: As in `dynamic_routing`.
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
        conv_features: int = 256,
        conv_gain: float = 3.0,
        primary_types: int = 32,
        primary_dim: int = 8,
        primary_gain: float = 0.1,
        class_dim: int = 16,
        vote_scale: float = 0.1,
        share_weights: bool = False,
        routing_bias: bool = False,
        leaky: bool = False,
        decoder: str | None = "dense",
        decoder_hidden: Sequence[int] = (512, 1024),
        implementation: str | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: Precision = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.image_shape = tuple(image_shape)
        if len(image_shape) != 3 or min(image_shape[:2]) < _SMALLEST_SIDE:
            raise ValueError(
                "image_shape must be (height, width, channels) and at least "
                f"{_SMALLEST_SIDE}x{_SMALLEST_SIDE}, got {self.image_shape}"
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
        self.conv = Conv(
            image_shape[2],
            conv_features,
            kernel_size=_KERNEL_SIZE,
            stride=1,
            gain=conv_gain,
            kernel_init=None,
            implementation=implementation,
            **common,
        )
        self.primary = PrimaryCaps(
            conv_features,
            primary_types,
            primary_dim,
            kernel_size=_KERNEL_SIZE,
            stride=2,
            gain=primary_gain,
            implementation=implementation,
            **common,
        )
        positions = math.prod((side - _SMALLEST_SIDE) // 2 + 1 for side in image_shape[:2])
        self.classes = DenseCaps(
            positions * primary_types,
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
        images = jnp.asarray(images)
        if images.shape[-3:] != self.image_shape or not jnp.issubdtype(images.dtype, jnp.floating):
            raise ValueError(
                f"images must be floats in 0..1 whose shape ends in {self.image_shape}, "
                f"got {images.dtype} of shape {images.shape}"
            )
        primary = self.primary(nnx.relu(self.conv(images)))
        children = primary.reshape(*images.shape[:-3], self.classes.in_capsules, self.primary.dim)
        capsules = self.classes(children)
        return CapsNetOutput(
            capsules=capsules,
            lengths=capsule_length(capsules),
            reconstructions=None if self.decoder is None else self.decoder(capsules, targets),
        )
