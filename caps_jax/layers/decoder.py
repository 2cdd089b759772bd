"""Decoders, which reconstruct an image from the class capsules."""

import itertools
import math
from collections.abc import Sequence

import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from caps_jax.capsules import Precision, capsule_length, check_targets
from caps_jax.layers.options import FlaxOptions, check_image_shape, check_sizes

_MAX_SEED_SIDE, _SEED_FEATURES = 8, 16  # The seed is DeconvDecoder's first feature map.
_FEATURES = (64, 32, 16, 8)
_VARIANCE_FLOOR = 1e-5


class DenseDecoder(nnx.Module):
    """The paper's masked decoder: ReLU layers, then a sigmoid for each pixel.

    Maps `[..., J, O]` to `[..., *image_shape]`, in 0..1.

    Args:
        in_capsules: The number of class capsules, J.
        in_dim: The size of a class capsule, O.
        image_shape: Height, width and channels.
        hidden: The widths of the hidden layers.
        dtype, param_dtype, precision, rngs: As in `nnx.Linear`.

    Example:
        >>> decoder = DenseDecoder(10, 16, (28, 28, 1), rngs=nnx.Rngs(0))
        >>> decoder(jnp.ones((2, 10, 16))).shape
        (2, 28, 28, 1)
    """

    def __init__(
        self,
        in_capsules: int,
        in_dim: int,
        image_shape: Sequence[int],
        *,
        hidden: Sequence[int] = (512, 1024),
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: Precision = None,
        rngs: nnx.Rngs,
    ) -> None:
        check_sizes(in_capsules=in_capsules, in_dim=in_dim)
        for width in hidden:
            check_sizes(hidden=width)
        self.capsules_shape = (in_capsules, in_dim)
        self.image_shape = tuple(image_shape)
        widths = (in_capsules * in_dim, *hidden, math.prod(image_shape))
        self.layers = nnx.List(
            nnx.Linear(m, n, dtype=dtype, param_dtype=param_dtype, precision=precision, rngs=rngs)
            for m, n in itertools.pairwise(widths)
        )

    def __call__(self, capsules: ArrayLike, targets: ArrayLike | None = None) -> Array:
        """Decodes the capsules of the multi-hot `targets [..., J]`, or by default the longest."""
        x = _masked(capsules, targets, self.capsules_shape)
        x = x.reshape(*x.shape[:-2], math.prod(self.capsules_shape))
        *hidden, last = self.layers
        for layer in hidden:
            x = nnx.relu(layer(x))
        return nnx.sigmoid(last(x)).reshape(*x.shape[:-1], *self.image_shape)


class DeconvDecoder(nnx.Module):
    """DeepCaps's class-independent decoder, which sees the chosen capsule but not its class.

    So a capsule's dimension means the same in every class. A linear layer makes a map of at most
    8x8, and 3x3 transposed convolutions double it until it covers the image. The capsules of
    several targets are added up. The arguments and the call are as in `DenseDecoder`.

    Example:
        >>> decoder = DeconvDecoder(10, 16, (28, 28, 1), rngs=nnx.Rngs(0))
        >>> decoder(jnp.ones((2, 10, 16))).shape
        (2, 28, 28, 1)
    """

    def __init__(
        self,
        in_capsules: int,
        in_dim: int,
        image_shape: Sequence[int],
        *,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: Precision = None,
        rngs: nnx.Rngs,
    ) -> None:
        check_sizes(in_capsules=in_capsules, in_dim=in_dim)
        check_image_shape(image_shape)
        self.capsules_shape = (in_capsules, in_dim)
        self.image_shape = tuple(image_shape)
        doublings = max(0, math.ceil(math.log2(max(image_shape[:2]) / _MAX_SEED_SIDE)))
        self.seed_shape = (*(math.ceil(n / 2**doublings) for n in image_shape[:2]), _SEED_FEATURES)
        options = FlaxOptions(dtype=dtype, param_dtype=param_dtype, precision=precision, rngs=rngs)
        he = nnx.initializers.he_normal()
        self.seed = nnx.Linear(in_dim, math.prod(self.seed_shape), kernel_init=he, **options)
        hidden = [_FEATURES[min(n, len(_FEATURES) - 1)] for n in range(doublings + 1)]
        pairs = itertools.pairwise((_SEED_FEATURES, *hidden, image_shape[2]))
        strides = [1] + [2] * doublings + [1]
        self.layers = nnx.List(
            nnx.ConvTranspose(m, n, (3, 3), (stride, stride), kernel_init=he, **options)
            for (m, n), stride in zip(pairs, strides, strict=True)
        )

    def __call__(self, capsules: ArrayLike, targets: ArrayLike | None = None) -> Array:
        chosen = _masked(capsules, targets, self.capsules_shape).sum(-2)
        x = self.seed(chosen).reshape(-1, *self.seed_shape)
        for layer in self.layers:
            x = layer(_standardized(nnx.relu(x)))
        height, width, _ = self.image_shape
        return nnx.sigmoid(x[:, :height, :width]).reshape(*chosen.shape[:-1], *self.image_shape)


def _standardized(maps: Array) -> Array:
    """Standardises each example's feature maps.

    Without this, Adam's first steps compound over the layers and saturate the sigmoid at the
    background's shade, from which training never recovers.
    """
    x = maps - maps.mean((1, 2, 3), keepdims=True)
    return x * lax.rsqrt(jnp.square(x).mean((1, 2, 3), keepdims=True) + _VARIANCE_FLOOR)


def _masked(capsules: ArrayLike, targets: ArrayLike | None, shape: tuple[int, int]) -> Array:
    """Zeroes all capsules `[..., J, O]` except the multi-hot targets, or by default the longest."""
    x = jnp.asarray(capsules)
    if x.shape[-2:] != shape:
        raise ValueError(f"capsules must end in {shape}, got {x.shape}")
    if targets is None:
        targets = nnx.one_hot(capsule_length(x).argmax(-1), shape[0])
    targets = jnp.asarray(targets)
    check_targets(targets, x.shape[:-1])
    return x * targets[..., None].astype(x.dtype)
