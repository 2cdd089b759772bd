"""Convolutional capsules, which route each patch by itself, and DeepCaps's cells around them."""

import math
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from caps_jax.capsules import Capsules, as_vectors, squash
from caps_jax.convolution.on_xla import patches, zero_pad
from caps_jax.jax_utils import on_local_batch
from caps_jax.layers.conv import Conv
from caps_jax.layers.dense import DenseCaps
from caps_jax.layers.norms import BatchNorm
from caps_jax.layers.options import check_padding, check_sizes, margins_of


def _forwarded(name: str) -> Any:
    """Returns a property that forwards an attribute of a `ConvCaps` to its `DenseCaps`."""
    return property(
        lambda self: getattr(self.patch, name), lambda self, x: setattr(self.patch, name, x)
    )


class ConvCaps(nnx.Module):
    """Applies one `DenseCaps` to every patch. Maps `[..., H, W, T, D]` to `[..., H', W', J, O]`.

    Each offset in the patch, child type and parent type has a matrix. A child's couplings sum to 1
    over the parent types within each patch that holds it.

    Args:
        in_types: The number of children at each position, T.
        in_dim: The size of a child, D.
        out_types: The number of parents at each position, J.
        out_dim: The size of a parent, O.
        kernel_size: A patch's height and width.
        stride: The step between patches.
        padding: "VALID" or "SAME", as in `nnx.Conv`. Padding casts no vote.
        **options: Options of `DenseCaps`, such as `routing`, `iters` and `rngs`.

    Example:
        >>> layer = ConvCaps(4, 8, 6, 16, stride=2, rngs=nnx.Rngs(0))
        >>> layer(jnp.ones((2, 9, 9, 4, 8))).shape
        (2, 4, 4, 6, 16)
    """

    iters = _forwarded("iters")
    routing = _forwarded("routing")
    leaky = _forwarded("leaky")
    stop_gradient = _forwarded("stop_gradient")
    agreement_scale = _forwarded("agreement_scale")
    implementation = _forwarded("implementation")
    dtype = _forwarded("dtype")
    precision = _forwarded("precision")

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

    def __call__(self, children: ArrayLike | Capsules) -> Any:
        """Takes and gives vectors, or pairs of poses and activations, as `DenseCaps` does."""
        return self.patch(self._patches(children))

    def couplings(self, children: ArrayLike | Capsules) -> Any:
        """Returns `[iters, ..., H', W', I, J]`. I runs over a patch's rows, columns and types."""
        return self.patch.couplings(self._patches(children))

    def _patches(self, children: Any) -> Capsules:
        window = self.kernel_size, self.stride, self.padding
        if isinstance(children, tuple):
            poses, activations = children
            return self._patches(poses), extract_patches(activations[..., None], *window)[..., 0]  # type: ignore[return-value]
        x, (types, dim) = jnp.asarray(children), self.child_shape
        min_side = self.kernel_size if self.padding == "VALID" else 1
        if x.ndim < 4 or x.shape[-2:] != self.child_shape or min(x.shape[-4:-2]) < min_side:
            raise ValueError(
                f"children must be [..., H, W, {types}, {dim}] and at least {min_side}x{min_side}, "
                f"got {x.shape}"
            )
        return extract_patches(x, *window)


def extract_patches(children: Array, size: int, stride: int, padding: str) -> Array:
    """Maps `[..., H, W, T, D]` to the children of each patch, `[..., H', W', K K T, D]`."""

    def local(x: Array, _: object) -> Array:
        batch, (types, dim) = x.shape[:-4], x.shape[-2:]
        x = x.reshape(math.prod(batch), *x.shape[-4:-2], types * dim)
        x = patches(zero_pad(x, margins_of(x, size, stride, padding)), size, stride)
        return x.reshape(*batch, *x.shape[1:3], size * size * types, dim)

    return on_local_batch(local, children.ndim - 4, children, ())


class Cell(nnx.Module):
    """A residual cell of DeepCaps, which halves the height and width of `[B, H, W, T, D]`.

    If `routing` is given, the skip connection is a `ConvCaps` with those options.
    """

    def __init__(
        self, types: int, in_dim: int, dim: int, routing: dict[str, Any] | None, **options: Any
    ) -> None:
        self.entry = _ConvSquash(types, in_dim, dim, 2, **options)
        self.first = _ConvSquash(types, dim, dim, 1, **options)
        self.second = _ConvSquash(types, dim, dim, 1, **options)
        self.skip = (
            ConvCaps(types, dim, types, dim, padding="SAME", **routing, **options)
            if routing
            else _ConvSquash(types, dim, dim, 1, **options)
        )

    def __call__(self, u: Array) -> Array:
        x = self.entry(u)
        return self.second(self.first(x)) + as_vectors(self.skip(x))


class _ConvSquash(nnx.Module):
    """A 3x3 convolution over all types and dimensions, a batch norm, and a squash."""

    def __init__(self, types: int, in_dim: int, dim: int, stride: int, **options: Any) -> None:
        self.conv = Conv(
            types * in_dim, types * dim, stride=stride, padding="SAME", use_bias=False, **options
        )
        # The initial scale gives vectors of about length 1, which the squash does not saturate.
        self.norm = BatchNorm(types * dim, options, scale=dim**-0.5)
        self.dim = dim

    def __call__(self, u: Array) -> Array:
        s = self.norm(self.conv(u.reshape(*u.shape[:3], u.shape[3] * u.shape[4])))
        return squash(s.reshape(*s.shape[:3], u.shape[3], self.dim))
