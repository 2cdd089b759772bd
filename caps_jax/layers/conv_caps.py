"""The layer that routes each patch of a capsule map to the parents at its place."""

import math
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from caps_jax.jax_utils import on_local_batch
from caps_jax.kernels.convolution import patches
from caps_jax.layers.dense import DenseCaps
from caps_jax.layers.options import check_padding, check_sizes, pad


def _of_patch(name: str) -> Any:
    """An attribute of a `ConvCaps` that is its `DenseCaps`'s."""
    return property(
        lambda self: getattr(self.patch, name), lambda self, x: setattr(self.patch, name, x)
    )


class ConvCaps(nnx.Module):
    """One `DenseCaps` for all patches. Maps `[..., H, W, T, D]` to `[..., H', W', J, O]`.

    Each offset in the patch, child type and parent type has a matrix. A child's couplings sum to 1
    over the parent types within each patch that holds it.

    Args:
        in_types: The children at each position, T.
        in_dim: The size of a child, D.
        out_types: The parents at each position, J.
        out_dim: The size of a parent, O.
        kernel_size: A patch's height and width.
        stride: The step between patches.
        padding: "VALID" or "SAME", as in `nnx.Conv`. Padding casts no vote.
        **options: Those of `DenseCaps`, such as `routing`, `iters` and `rngs`.

    Example:
        >>> layer = ConvCaps(4, 8, 6, 16, stride=2, rngs=nnx.Rngs(0))
        >>> layer(jnp.ones((2, 9, 9, 4, 8))).shape
        (2, 4, 4, 6, 16)
    """

    iters = _of_patch("iters")
    routing = _of_patch("routing")
    leaky = _of_patch("leaky")
    stop_gradient = _of_patch("stop_gradient")
    agreement_scale = _of_patch("agreement_scale")
    implementation = _of_patch("implementation")
    dtype = _of_patch("dtype")
    precision = _of_patch("precision")

    def __init__(
        self,
        in_types: int,
        in_dim: int,
        out_types: int,
        out_dim: int,
        *,
        kernel_size: int = 3,
        stride: int = 1,
        padding: str = "VALID",
        **options: Any,
    ) -> None:
        check_sizes(in_types=in_types, out_types=out_types, kernel_size=kernel_size, stride=stride)
        check_padding(padding)
        self.patch = DenseCaps(kernel_size**2 * in_types, in_dim, out_types, out_dim, **options)
        self.child_shape = (in_types, in_dim)
        self.kernel_size = kernel_size
        self.stride = stride
        self.padding = padding

    def __call__(self, children: ArrayLike) -> Array:
        return self.patch(self._patches(children))

    def couplings(self, children: ArrayLike) -> Array:
        """`[iters, ..., H', W', I, J]`, where I runs over a patch's rows, columns and types."""
        return self.patch.couplings(self._patches(children))

    def _patches(self, children: ArrayLike) -> Array:
        x, (types, dim) = jnp.asarray(children), self.child_shape
        least = self.kernel_size if self.padding == "VALID" else 1
        if x.ndim < 4 or x.shape[-2:] != self.child_shape or min(x.shape[-4:-2]) < least:
            raise ValueError(
                f"children must be [..., H, W, {types}, {dim}] and at least {least}x{least}, "
                f"got {x.shape}"
            )
        return on_local_batch(lambda x, _: self._cut(x), x.ndim - 4, x, ())

    def _cut(self, x: Array) -> Array:
        batch, (types, dim) = x.shape[:-4], self.child_shape
        x = x.reshape(math.prod(batch), *x.shape[-4:-2], types * dim)
        x = pad(x, self.kernel_size, self.stride, self.padding)
        x = patches(x, self.kernel_size, self.stride)
        return x.reshape(*batch, *x.shape[1:3], self.patch.in_capsules, dim)
