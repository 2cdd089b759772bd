"""The layer that turns a feature map into capsules."""

import jax.numpy as jnp
from flax import nnx
from flax.typing import Initializer
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from caps_jax.capsules import Precision, squash
from caps_jax.layers.conv import Conv
from caps_jax.layers.options import check_sizes


class PrimaryCaps(nnx.Module):
    """An unpadded convolution whose channels are grouped into capsules, and squashed.

    Maps `[..., H, W, C]` to `[..., H', W', T, D]`, with H' = (H - kernel_size) // stride + 1.

    Args:
        in_features: The input's channels, C.
        num_types: The capsules at each position, T.
        dim: The size of a capsule, D.
        kernel_size: The filter's height and width.
        stride: The step between positions.
        gain: Multiplies the convolution's output. The default initial weights are divided by it,
            so a small gain only slows this layer's learning under Adam.
        kernel_init: Makes the filter `[kernel_size, kernel_size, C, T D]`. By default LeCun's
            normal, over `gain`.
        implementation: As in `dynamic_routing`. It matters on a CPU.
        dtype: Of the computation; by default that of the input and the parameters.
        param_dtype: Of the parameters.
        precision: Of the convolution. On a CPU, "highest" gives up the fastest form for one that
            rounds less: 1e-6 of the result in place of 5e-5.
        rngs: For the initial weights.

    Example:
        >>> layer = PrimaryCaps(3, 4, 8, rngs=nnx.Rngs(0))
        >>> layer(jnp.ones((2, 20, 20, 3))).shape
        (2, 6, 6, 4, 8)
    """

    def __init__(
        self,
        in_features: int,
        num_types: int,
        dim: int,
        *,
        kernel_size: int = 9,
        stride: int = 2,
        gain: float = 1.0,
        kernel_init: Initializer | None = None,
        implementation: str | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: Precision = None,
        rngs: nnx.Rngs,
    ) -> None:
        check_sizes(num_types=num_types, dim=dim)
        self.conv = Conv(
            in_features,
            num_types * dim,
            kernel_size=kernel_size,
            stride=stride,
            gain=gain,
            kernel_init=kernel_init,
            implementation=implementation,
            dtype=dtype,
            param_dtype=param_dtype,
            precision=precision,
            rngs=rngs,
        )
        self.num_types = num_types
        self.dim = dim

    def __call__(self, features: ArrayLike) -> Array:
        s = self.conv(features)
        return squash(s.reshape(*s.shape[:-1], self.num_types, self.dim))
