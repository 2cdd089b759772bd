"""The capsule layer of SegCaps (LaLonde and Bagci, 2018), which keeps, shrinks or doubles a map."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from caps_jax.jax_utils import on_local_batch, recomputed
from caps_jax.kernels.backends import PLAIN
from caps_jax.layers.conv import Conv
from caps_jax.layers.norms import BatchNorm
from caps_jax.layers.options import check_sizes
from caps_jax.layers.routed import RoutedLayer
from caps_jax.layers.upsampling import Upsampling
from caps_jax.routing import fused

_MOST_KEPT = 2**22  # numbers in the votes of one example
_OF_THE_CONVOLUTION = ("implementation", "dtype", "param_dtype", "precision")


class SharedConvCaps(RoutedLayer):
    """Routes among the types at each position. Maps `[..., H, W, T, D]` to `[..., H', W', J, O]`.

    Each child type's map goes through the same padded convolution, which gives its votes. So a
    parent has T children, where in `ConvCaps` it has T for each place in the patch.

    From 2^22 numbers in one example's votes on, the gradient forms them again to save memory.
    Forward mode then needs `implementation="plain"`.

    Args:
        in_types, in_dim, out_types, out_dim: T, D, J and O.
        kernel_size: The filter's height and width.
        stride: H' is H / stride, rounded up.
        upsample: The convolution is a transposed one, of 4x4 and stride 2. H' is 2 H.
        batch_norm: Normalises the votes, all types' alike. A deep stack then learns much faster.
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
        batch_norm: bool = False,
        rngs: nnx.Rngs,
        **options: Any,
    ) -> None:
        sizes = {"in_types": in_types, "in_dim": in_dim, "out_types": out_types, "out_dim": out_dim}
        check_sizes(**sizes, kernel_size=kernel_size)
        if upsample and (kernel_size, stride) != (3, 1):
            raise ValueError("upsample has a filter and a stride of its own: give neither")
        super().__init__((1, out_types, out_dim), **options)
        std = self.rule.vote_std((in_types, out_types, in_dim, out_dim), self.iters)
        common: dict[str, Any] = {x: options[x] for x in _OF_THE_CONVOLUTION if x in options} | {
            "rngs": rngs
        }
        common["kernel_init"] = nnx.initializers.normal(std / (2 if upsample else kernel_size))
        window: dict[str, Any] = {"kernel_size": kernel_size, "stride": stride, "padding": "SAME"}
        self.votes = (
            Upsampling(in_dim, out_types * out_dim, **common)
            if upsample
            else Conv(in_dim, out_types * out_dim, use_bias=False, **window, **common)
        )
        # The votes start as large as `vote_std` would make them.
        self.norm = BatchNorm(out_types * out_dim, common, std / 2) if batch_norm else None
        self._growth = 4 if upsample else stride**-2
        self.child_shape = (in_types, in_dim)
        self.parent_shape = (out_types, out_dim)

    def __call__(self, children: ArrayLike) -> Array:
        x, (types, dim) = jnp.asarray(children), self.child_shape
        if x.ndim < 4 or x.shape[-2:] != self.child_shape:
            raise ValueError(f"children must be [..., H, W, {types}, {dim}], got {x.shape}")
        votes = math.prod(x.shape[-4:-1]) * self._growth * math.prod(self.parent_shape)
        if votes < _MOST_KEPT or self.implementation == PLAIN:
            return self._parents(x)
        graph, state = nnx.split(self)

        def pure(state: nnx.State, x: Array) -> tuple[Array, nnx.State]:
            layer = nnx.merge(graph, state, copy=True)
            return layer._parents(x), nnx.state(layer, nnx.BatchStat)

        parents, statistics = recomputed(pure)(state, x)
        if self.norm is not None and not self.norm.use_running_average:
            nnx.update(self, statistics)
        return parents

    def _parents(self, x: Array) -> Array:
        votes = on_local_batch(_of_each_type, x.ndim - 4, x, self.votes)
        votes = votes if self.norm is None else self.norm(votes)
        # A child's votes, side by side, pass for the child. Fixed matrices pick each parent's.
        picks = np.eye(votes.shape[-1]).reshape(1, -1, *self.parent_shape).swapaxes(1, 2)
        w = jnp.asarray(picks, votes.dtype)
        return self._route(fused.route, votes, w, mask=None, implementation=self.implementation)


def _of_each_type(x: Array, convolution: Callable[[Array], Array]) -> Array:
    """From `[..., H, W, T, D]` to `[..., H', W', T, F]`."""
    batch, (height, width, types, dim) = x.shape[:-4], x.shape[-4:]
    y = convolution(jnp.moveaxis(x, -2, -4).reshape(math.prod(batch) * types, height, width, dim))
    return jnp.moveaxis(y.reshape(*batch, types, *y.shape[1:]), -4, -2)
