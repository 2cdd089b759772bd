"""The skip-connected cells of DeepCaps. They map capsules `[B, H, W, T, D]` to half the size."""

from typing import Any

from flax import nnx
from jax import Array

from caps_jax.capsules import squash
from caps_jax.layers.conv import Conv
from caps_jax.layers.conv_caps import ConvCaps
from caps_jax.layers.norms import BatchNorm


class _Unrouted(nnx.Module):
    """A 3x3 convolution over all types and dimensions, a batch norm, and a squash."""

    def __init__(self, types: int, in_dim: int, dim: int, stride: int, **options: Any) -> None:
        self.conv = Conv(
            types * in_dim, types * dim, stride=stride, padding="SAME", use_bias=False, **options
        )
        # Capsules start with sums of length 1, where the squash is steepest.
        self.norm = BatchNorm(types * dim, options, scale=dim**-0.5)
        self.dim = dim

    def __call__(self, u: Array) -> Array:
        s = self.norm(self.conv(u.reshape(*u.shape[:3], u.shape[3] * u.shape[4])))
        return squash(s.reshape(*s.shape[:3], u.shape[3], self.dim))


class Cell(nnx.Module):
    """x = entry(u), and then second(first(x)) + skip(x). With `routing`, the skip routes."""

    def __init__(
        self, types: int, in_dim: int, dim: int, routing: dict[str, Any] | None, **options: Any
    ) -> None:
        self.entry = _Unrouted(types, in_dim, dim, 2, **options)
        self.first = _Unrouted(types, dim, dim, 1, **options)
        self.second = _Unrouted(types, dim, dim, 1, **options)
        self.skip = (
            ConvCaps(types, dim, types, dim, padding="SAME", **routing, **options)
            if routing
            else _Unrouted(types, dim, dim, 1, **options)
        )

    def __call__(self, u: Array) -> Array:
        x = self.entry(u)
        return self.second(self.first(x)) + self.skip(x)
