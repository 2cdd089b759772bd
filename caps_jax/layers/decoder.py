"""The decoder that redraws an image from one class capsule."""

import itertools
import math
from collections.abc import Sequence

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from caps_jax.capsules import Precision, mask_capsules
from caps_jax.layers.options import check_sizes


class DenseDecoder(nnx.Module):
    """The paper's masked decoder: ReLU layers, then a sigmoid for each pixel.

    Maps `[..., J, O]` to `[..., *image_shape]`, in 0..1.

    Args:
        in_capsules: The class capsules, J.
        in_dim: The size of one, O.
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
        """Draws from the capsules of multi-hot `targets [..., J]`, or else from the longest."""
        x = jnp.asarray(capsules)
        if x.shape[-2:] != self.capsules_shape:
            raise ValueError(f"capsules must end in {self.capsules_shape}, got {x.shape}")
        x = mask_capsules(x, None if targets is None else jnp.asarray(targets))
        x = x.reshape(*x.shape[:-2], math.prod(self.capsules_shape))
        *hidden, last = self.layers
        for layer in hidden:
            x = nnx.relu(layer(x))
        return nnx.sigmoid(last(x)).reshape(*x.shape[:-1], *self.image_shape)
