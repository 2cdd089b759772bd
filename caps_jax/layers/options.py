"""What the layers share: their common arguments, checks of those, padding and dtype promotion."""

import math
import numbers
from collections.abc import Sequence
from typing import Any, Required, TypedDict

import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from caps_jax.capsules import Precision
from caps_jax.convolution.on_xla import NO_MARGINS, Margins


class FlaxOptions(TypedDict, total=False):
    """The keyword arguments that Flax's layers share, as in `nnx.Linear`."""

    dtype: DTypeLike | None
    param_dtype: DTypeLike
    precision: Precision
    rngs: Required[nnx.Rngs]


class LayerOptions(FlaxOptions, total=False):
    """The keyword arguments that this package's layers share, as in `PrimaryCaps`."""

    implementation: str | None


def for_flax(options: LayerOptions) -> dict[str, Any]:
    """Returns the options without `implementation`, which Flax's layers do not take."""
    return {name: value for name, value in options.items() if name != "implementation"}


def check_sizes(**sizes: int) -> None:
    """Raises ValueError for the first size that is not a positive integer."""
    for name, size in sizes.items():
        if not isinstance(size, numbers.Integral) or size < 1:
            raise ValueError(f"{name} must be an integer of at least 1, got {size!r}")


def check_padding(padding: str) -> None:
    if padding not in ("VALID", "SAME"):
        raise ValueError(f'padding must be "VALID" or "SAME", got {padding!r}')


def check_image_shape(image_shape: Sequence[int]) -> None:
    if len(image_shape) != 3 or min(image_shape) < 1:
        raise ValueError(f"image_shape must be (height, width, channels), got {image_shape}")


def flatten_images(images: Array, image_shape: tuple[int, ...]) -> Array:
    """Checks that the images are floats of `image_shape`, and returns them as `[B, H, W, C]`."""
    axes = len(image_shape)
    if images.shape[-axes:] != image_shape or not jnp.issubdtype(images.dtype, jnp.floating):
        raise ValueError(
            f"images must be floats in 0..1 whose shape ends in {image_shape}, "
            f"got {images.dtype} of shape {images.shape}"
        )
    return images.reshape(math.prod(images.shape[:-axes]), *image_shape)


def margins_of(x: Array, kernel_size: int, stride: int, padding: str) -> Margins:
    """Returns the zeros that `nnx.Conv` would put around `[..., H, W, C]`."""
    if padding == "VALID":
        return NO_MARGINS
    return tuple(lax.padtype_to_pads(x.shape[-3:-1], [kernel_size] * 2, [stride] * 2, padding))


def promote(dtype: DTypeLike | None, *arrays: ArrayLike) -> list[Array]:
    """Casts the arrays to `dtype`, or by default to their common dtype, as Flax's layers do."""
    dtype = jnp.result_type(*arrays) if dtype is None else dtype
    return [jnp.asarray(array, dtype) for array in arrays]
