"""The layer that turns a feature map into capsules."""

import warnings
from collections.abc import Sequence

import jax.numpy as jnp
from flax import nnx
from flax.typing import Initializer
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from caps_jax.capsules import Precision, squash
from caps_jax.layers.conv import Conv
from caps_jax.layers.options import check_sizes
from caps_jax.routing.inputs import apply_mask

_AMBIGUOUS_INPUT_WARNING = (
    "PrimaryCaps treats an input with three axes as one image. For a batch of series, give "
    "kernel_size=({size},); for one image, kernel_size=({size}, {size}) silences this warning"
)


class PrimaryCaps(nnx.Module):
    """An unpadded convolution whose channels are grouped into capsules, and squashed.

    Maps `[..., H, W, C]` to `[..., H', W', T, D]`, with H' = (H - kernel_size) // stride + 1.
    `kernel_size` alone sets the number of spatial axes: `(9,)` takes series `[..., L, C]`, and
    `(3, 3, 3)` takes volumes `[..., Z, H, W, C]`.

    Args:
        in_features: The input's channels, C.
        num_types: The number of capsules at each position, T.
        dim: The size of a capsule, D.
        kernel_size: The filter's height and width, or its size along each of one to three axes.
        stride: The step between positions.
        gain: Multiplies the convolution's output. The default initial weights are divided by it,
            so a small gain only slows this layer's learning under Adam.
        kernel_init: Initialises the filter `[*kernel_size, C, T D]`. The default is LeCun's
            normal, divided by `gain`.
        implementation: As in `dynamic_routing`. It chooses the convolution's algorithm.
        precision: The convolution's precision. On a CPU, "highest" selects a slower algorithm
            with a relative error of 1e-6 in place of 5e-5.
        dtype, param_dtype, rngs: As in `nnx.Conv`.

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
        kernel_size: int | Sequence[int] = 9,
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
        self.kernel_size = tuple(kernel_size) if isinstance(kernel_size, Sequence) else kernel_size

    def __call__(self, features: ArrayLike, mask: ArrayLike | None = None) -> Array:
        """Returns the capsules. `mask` is False for padding, and lacks the axis of channels.

        A capsule whose window contains any padding is 0. It casts no vote, so later layers need no
        mask.
        """
        x, window = jnp.asarray(features), self.conv.kernel.shape[:-2]
        s = self.conv(apply_mask(x, mask, 1, axis="L"))
        if x.ndim == 3 and not isinstance(self.kernel_size, tuple):
            warnings.warn(_AMBIGUOUS_INPUT_WARNING.format(size=self.kernel_size), stacklevel=2)
        if mask is not None:
            present = apply_mask(jnp.ones((*x.shape[:-1], 1), jnp.float32), mask, 1)
            batch = (1,) * (x.ndim - len(window) - 1)
            steps = (*batch, *[self.conv.stride] * len(window), 1)
            # The minimum over a window is 1 only if the window holds no padding.
            whole = lax.reduce_window(present, jnp.inf, lax.min, (*batch, *window, 1), steps)
            s *= whole.astype(s.dtype)
        return squash(s.reshape(*s.shape[:-1], self.num_types, self.dim))
