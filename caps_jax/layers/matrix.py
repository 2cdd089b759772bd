"""Layers of matrix capsules: poses `[B, H, W, T, 16]`, which are flat 4x4s, with activations."""

import math
from typing import Any, NamedTuple, Required, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from caps_jax.capsules import Capsules, poses_and_activations, widen
from caps_jax.layers.conv_caps import extract_patches
from caps_jax.layers.options import FlaxOptions, LayerOptions, check_sizes, promote
from caps_jax.layers.routed import RoutedLayer
from caps_jax.routing.ops import MatrixVotes, Windows
from caps_jax.routing.table import Routing, resolve_routing, routing_name

_KERNEL_STD = 0.25  # The matrices are stored at a scale that suits Adam's rate.


class MatrixOptions(LayerOptions, total=False):
    """The keyword arguments of a routed layer of matrix capsules, as in `DenseCaps`."""

    routing: Required[Routing]
    iters: int


class _Children(NamedTuple):
    """The children of each parent, as a routing takes them."""

    poses: Array  # [..., I, 16]
    activations: Array  # [..., I]
    coordinates: Array  # [I, 2], which are added to the votes
    windows: Windows | None = None


class PrimaryMatrixCaps(nnx.Module):
    """Maps the features at each position to a linear pose and a sigmoid activation per type."""

    def __init__(self, in_features: int, num_types: int, **options: Unpack[FlaxOptions]) -> None:
        check_sizes(num_types=num_types)
        # Each type has 16 numbers for its pose, and one for its activation.
        self.linear = nnx.Linear(in_features, num_types * 17, **options)

    def __call__(self, features: Array) -> Capsules:
        x = self.linear(features)
        x = x.reshape(*x.shape[:-1], x.shape[-1] // 17, 17)
        return x[..., :16], nnx.sigmoid(x[..., 16])


class _MatrixLayer(RoutedLayer):
    """Holds 4x4 matrices `[*shape, 4, 4]`, for a layer with `children` votes for each parent.

    Unless the routing sets a `vote_std`, the poses at first keep about their spread. The mean of n
    independent votes has 1 / sqrt(n) of their spread, which routing and the matrices make up for.
    """

    def __init__(
        self, shape: tuple[int, ...], children: int, is_last: bool, options: MatrixOptions
    ) -> None:
        check_sizes(in_types=shape[-2], out_types=shape[-1])
        std = resolve_routing(options["routing"]).fixed_vote_std
        # An entry of a vote sums 4 products, so its spread is twice that of a matrix's entry.
        self.vote_spread = 2 * std if std else math.sqrt(children) / 4
        sizes, types = (children, shape[-1], 16, 16), math.prod(shape[:-1])
        super().__init__(sizes, types, is_last=is_last, vote_spread=self.vote_spread, **options)
        if not self.rule.takes_matrices:
            raise ValueError(
                f"{routing_name(self.routing)} routing is for vectors: matrix capsules take em, "
                "vb, self_routing, or another function or module of the votes"
            )
        normal = nnx.initializers.normal(_KERNEL_STD)
        self.kernel = nnx.Param(normal(options["rngs"].params(), (*shape, 4, 4), self.param_dtype))

    def __call__(self, children: Capsules) -> Capsules:
        return self._parents(children)

    def couplings(self, children: Capsules) -> Array | None:
        return self._parents(children, couplings=True)

    def _parents(self, children: Capsules, couplings: bool = False) -> Any:
        w = self.kernel[...] * (self.vote_spread / (2 * _KERNEL_STD))
        (u, a, w), dtype = widen(*promote(self.dtype, *poses_and_activations(children), w))
        u, a, coordinates, windows = self._arrange(u, a)
        w = w.reshape(-1, *w.shape[-3:])
        votes = MatrixVotes.of(w, coordinates.astype(u.dtype), self.precision, self.implementation)
        parents = self._route(u, votes, activations=a, windows=windows, couplings=couplings)
        return jax.tree.map(lambda x: x.astype(dtype), parents)

    def _arrange(self, u: Array, a: Array) -> _Children:
        """Takes a map of poses `[B, H, W, T, 16]` and their activations `[B, H, W, T]`."""
        raise NotImplementedError


class ConvMatrixCaps(_MatrixLayer):
    """Routes unpadded 3x3 patches, with a matrix for each offset, child type and parent type."""

    def __init__(
        self, in_types: int, out_types: int, stride: int, **options: Unpack[MatrixOptions]
    ) -> None:
        super().__init__((3, 3, in_types, out_types), 9 * in_types, is_last=False, options=options)
        self.stride = stride

    def _arrange(self, u: Array, a: Array) -> _Children:
        _, height, width, types = a.shape
        u, a = (extract_patches(x, 3, self.stride, "VALID") for x in (u, a[..., None]))
        windows = Windows(height, width, 3, self.stride, types)
        return _Children(u, a[..., 0], jnp.zeros((9 * types, 2)), windows)


class ClassMatrixCaps(_MatrixLayer):
    """Routes to the classes. All positions share matrices, and add coordinates to their votes."""

    def __init__(
        self, grid: tuple[int, ...], in_types: int, classes: int, **options: Unpack[MatrixOptions]
    ) -> None:
        children = math.prod(grid) * in_types
        super().__init__((in_types, classes), children, is_last=True, options=options)

    def _arrange(self, u: Array, a: Array) -> _Children:
        batch, height, width, types = a.shape
        centres = (np.indices((height, width)).reshape(2, -1).T + 0.5) / (height, width)
        a = a.reshape(batch, height * width * types)
        return _Children(u.reshape(*a.shape, 16), a, jnp.asarray(centres.repeat(types, 0)))
