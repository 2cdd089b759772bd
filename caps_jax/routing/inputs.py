"""Checks and prepares the arguments that the routing functions share."""

import numbers

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike


def check_iters(iters: int) -> None:
    """Raises ValueError unless the count is a positive integer that is known while tracing."""
    if isinstance(iters, bool) or not isinstance(iters, numbers.Integral) or iters < 1:
        raise ValueError(f"iters must be an integer of at least 1, static under jit, got {iters!r}")


def bias_or_zeros(bias: ArrayLike | None, shape: tuple[int, ...], dtype: jnp.dtype) -> Array:
    """The bias `[J, O]`, in the type of the sums."""
    bias = jnp.zeros(shape, dtype) if bias is None else jnp.asarray(bias, dtype)
    if bias.shape != shape:
        raise ValueError(f"bias must be [J, O], which is {shape}, got {bias.shape}")
    return bias


def zero_padding(x: Array, mask: ArrayLike | None, trailing_axes: int) -> Array:
    """Zeroes the children whose mask is False. A zero vote adds nothing, whatever its coupling."""
    if mask is None:
        return x
    mask, shape = jnp.asarray(mask), x.shape[: x.ndim - trailing_axes]
    broadcasts = all(m in (1, n) for m, n in zip(mask.shape[::-1], shape[::-1], strict=False))
    if mask.shape[-1:] != shape[-1:] or mask.ndim > len(shape) or not broadcasts:
        raise ValueError(f"mask must be [..., I], which is {shape}, got {mask.shape}")
    return jnp.where(jnp.broadcast_to(mask, shape)[(..., *[None] * trailing_axes)], x, 0)
