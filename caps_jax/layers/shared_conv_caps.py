"""The capsule layer of SegCaps (LaLonde and Bagci, 2018), which keeps, shrinks or doubles a map."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from caps_jax.layers.conv import Conv
from caps_jax.layers.options import check_sizes
from caps_jax.layers.routed import RoutedLayer
from caps_jax.layers.upsampling import Upsampling
from caps_jax.partitioning import on_local_batch
from caps_jax.routing import fused

_OF_THE_CONVOLUTION = ("implementation", "dtype", "param_dtype", "precision")


class SharedConvCaps(RoutedLayer):
    """Routes among the types at each position. Maps `[..., H, W, T, D]` to `[..., H', W', J, O]`.

    Each child type's map goes through the same padded convolution, which gives its votes. So a
    parent has T children, where in `ConvCaps` it has T for each place in the patch.

    Args:
        in_types, in_dim, out_types, out_dim: T, D, J and O.
        kernel_size: The filter's height and width.
        stride: H' is H / stride, rounded up.
        upsample: The convolution is a transposed one, of 4x4 and stride 2. H' is 2 H.
        rngs: For the initial weights.
        **options: Those of `DenseCaps` from `routing` on, but for its matrices.

    Example:
        >>> layer = SharedConvCaps(4, 8, 2, 16, upsample=True, rngs=nnx.Rngs(0))
        >>> layer(jnp.ones((2, 5, 6, 4, 8))).shape
        (2, 10, 12, 2, 16)
    """

    def __init__(
        self,
        in_types: int,
        in_dim: int,
        out_types: int,
        out_dim: int,
        *,
        kernel_size: int = 3,
        stride: int = 1,
        upsample: bool = False,
        rngs: nnx.Rngs,
        **options: Any,
    ) -> None:
        sizes = {"in_types": in_types, "in_dim": in_dim, "out_types": out_types, "out_dim": out_dim}
        check_sizes(**sizes, kernel_size=kernel_size)
        if upsample and (kernel_size, stride) != (3, 1):
            raise ValueError("upsample has a filter and a stride of its own: give neither")
        super().__init__((1, out_types, out_dim), **options)
        std = self.rule.vote_std((in_types, out_types, in_dim, out_dim), self.iters)
        common = {x: options[x] for x in _OF_THE_CONVOLUTION if x in options} | {"rngs": rngs}
        common["kernel_init"] = nnx.initializers.normal(std / (2 if upsample else kernel_size))
        window: dict[str, Any] = {"kernel_size": kernel_size, "stride": stride, "padding": "SAME"}
        self.votes = (
            Upsampling(in_dim, out_types * out_dim, **common)
            if upsample
            else Conv(in_dim, out_types * out_dim, use_bias=False, **window, **common)
        )
        self.child_shape = (in_types, in_dim)
        self.parent_shape = (out_types, out_dim)

    def __call__(self, children: ArrayLike) -> Array:
        x, (types, dim) = jnp.asarray(children), self.child_shape
        if x.ndim < 4 or x.shape[-2:] != self.child_shape:
            raise ValueError(f"children must be [..., H, W, {types}, {dim}], got {x.shape}")
        return on_local_batch(_parents, x.ndim - 4, x, self)


def _parents(x: Array, layer: SharedConvCaps) -> Array:
    """A child's votes for all parents pass for the child, and fixed matrices pick each one's."""
    batch, (height, width, types, dim) = x.shape[:-4], x.shape[-4:]
    maps = jnp.moveaxis(x, -2, -4).reshape(math.prod(batch) * types, height, width, dim)
    votes = layer.votes(maps)
    votes = jnp.moveaxis(votes.reshape(*batch, types, *votes.shape[1:]), -4, -2)
    picks = np.eye(votes.shape[-1]).reshape(1, -1, *layer.parent_shape).swapaxes(1, 2)
    w = jnp.asarray(picks, votes.dtype)
    return layer._route(fused.route, votes, w, mask=None, implementation=layer.implementation)
