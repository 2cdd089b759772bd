"""The capsule layer of SegCaps (LaLonde and Bagci, 2018), which can downsample or upsample."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from caps_jax.capsules import as_vectors
from caps_jax.derivatives import rematerialize
from caps_jax.jax_utils import on_local_batch
from caps_jax.kernels.table import PLAIN
from caps_jax.layers.conv import Conv, Upsampling
from caps_jax.layers.norms import BatchNorm
from caps_jax.layers.options import check_sizes
from caps_jax.layers.routed import RoutedLayer

_REMAT_THRESHOLD = 2**22  # From this many values in one example's votes, the votes are not saved.
_CONV_OPTIONS = ("implementation", "dtype", "param_dtype", "precision")


class SharedConvCaps(RoutedLayer):
    """Routes among the types at each position. Maps `[..., H, W, T, D]` to `[..., H', W', J, O]`.

    Each child type's map goes through the same padded convolution, which gives its votes. So a
    parent has T children, whereas in `ConvCaps` it has T for each position in the patch.

    If one example's votes have 2^22 values or more, the backward pass recomputes them to save
    memory, unless the routing is a module. A routing that asks for its `children` is given each
    type's votes side by side, with `activations` of 1. Any activations that it gives become the
    lengths of the parents.

    Args:
        in_types, in_dim, out_types, out_dim: T, D, J and O.
        kernel_size: The filter's height and width.
        stride: H' is H / stride, rounded up.
        upsample: Uses a 4x4 transposed convolution of stride 2, so that H' is 2 H.
        batch_norm: Applies one batch norm to all types' votes. Deep stacks then learn much faster.
        rngs: The random streams for the initial weights.
        **options: The options of `DenseCaps`, except `num_types`, `share_parents`, `kernel_init`.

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
            raise ValueError("kernel_size and stride cannot be given with upsample=True")
        super().__init__((in_types, out_types, out_types * out_dim, out_dim), 1, rngs, **options)
        std = self.rule.vote_std((in_types, out_types, in_dim, out_dim), self.iters)
        common = {name: options[name] for name in _CONV_OPTIONS if name in options}
        common["rngs"] = rngs
        common["kernel_init"] = nnx.initializers.normal(std / (2 if upsample else kernel_size))
        window: dict[str, Any] = {"kernel_size": kernel_size, "stride": stride, "padding": "SAME"}
        self.votes = (
            Upsampling(in_dim, out_types * out_dim, **common)
            if upsample
            else Conv(in_dim, out_types * out_dim, use_bias=False, **window, **common)
        )
        # The votes start as large as `vote_std` would make them.
        self.norm = BatchNorm(out_types * out_dim, common, std / 2) if batch_norm else None
        self._area_ratio = 4 if upsample else stride**-2
        self.child_shape = (in_types, in_dim)
        self.parent_shape = (out_types, out_dim)

    def __call__(self, children: ArrayLike) -> Array:
        x, (types, dim) = jnp.asarray(children), self.child_shape
        if x.ndim < 4 or x.shape[-2:] != self.child_shape:
            raise ValueError(f"children must be [..., H, W, {types}, {dim}], got {x.shape}")
        num_votes = math.prod(x.shape[-4:-1]) * self._area_ratio * math.prod(self.parent_shape)
        if num_votes < _REMAT_THRESHOLD or self.implementation == PLAIN or self.algorithm:
            return self._parents(x)
        graph, state = nnx.split(self)

        def pure(state: nnx.State, x: Array) -> tuple[Array, nnx.State]:
            layer = nnx.merge(graph, state, copy=True)
            return layer._parents(x), nnx.state(layer, nnx.BatchStat)

        parents, statistics = rematerialize(pure)(state, x)
        if self.norm is not None and not self.norm.use_running_average:
            nnx.update(self, statistics)
        return parents

    def couplings(self, children: ArrayLike) -> Any:
        """Returns `[iters, ..., H', W', T, J]`, as `DenseCaps.couplings` does."""
        return nnx.clone(self)._parents(jnp.asarray(children), couplings=True)

    def _parents(self, x: Array, couplings: bool = False) -> Any:
        votes = on_local_batch(_convolve_each_type, x.ndim - 4, x, self.votes)
        votes = votes if self.norm is None else self.norm(votes)
        # The kernels take children and matrices. So a child's concatenated votes act as the child,
        # and constant matrices select each parent's vote from them.
        selectors = np.eye(votes.shape[-1]).reshape(1, -1, *self.parent_shape).swapaxes(1, 2)
        w = jnp.asarray(selectors, votes.dtype)
        ones = jnp.ones_like(votes[..., 0])
        return as_vectors(self._route(votes, w, activations=ones, couplings=couplings))


def _convolve_each_type(x: Array, convolution: Callable[[Array], Array]) -> Array:
    """Convolves each type's map, from `[..., H, W, T, D]` to `[..., H', W', T, F]`."""
    batch, (height, width, types, dim) = x.shape[:-4], x.shape[-4:]
    y = convolution(jnp.moveaxis(x, -2, -4).reshape(math.prod(batch) * types, height, width, dim))
    return jnp.moveaxis(y.reshape(*batch, types, *y.shape[1:]), -4, -2)
