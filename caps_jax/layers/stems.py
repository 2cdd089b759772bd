"""Stems: they turn images or series into the features that primary capsules are made from."""

import itertools
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from caps_jax.capsules import Precision
from caps_jax.layers.conv import Conv
from caps_jax.layers.norms import BatchNorm, LayerNorm
from caps_jax.layers.options import LayerOptions, check_sizes

_MAX_GRID, _MAX_RESIDUAL_GRID = 8, 6
_MAX_STEPS, _SERIES_LAYERS, _TAPS = 48, 5, 7
_WAVES, _TIMING_GAIN = 8, 3.0  # The gain makes the timing learn faster under Adam.
_MIN_FEATURES, _MIN_RESIDUAL_FEATURES = 32, 16


class PaperStem(nnx.Module):
    """One unpadded 9x9 convolution and a ReLU. Its output grows with the image."""

    input_centre = 0.0

    def __init__(self, in_features: int, features: int, gain: float, options: LayerOptions) -> None:
        self.conv = Conv(in_features, features, kernel_size=9, gain=gain, **options)

    def __call__(self, images: Array) -> Array:
        return nnx.relu(self.conv(images))


class ConvStem(nnx.Module):
    """Several convolutions, each with a ReLU and then a batch norm. A `CapsNet` can start with it.

    Maps `[..., H, W, C]` to `[..., H', W', features[-1]]`.

    Args:
        in_features: The input's channels, C.
        features: Each convolution's channels.
        kernel_sizes, strides: One integer for all convolutions, or one for each.
        padding: "VALID" or "SAME", as in `nnx.Conv`.
        batch_norm: False leaves the batch norms out. Their momentum is 0.9.
        implementation, dtype, param_dtype, precision, rngs: As in `PrimaryCaps`.

    Example:
        >>> stem = ConvStem(3, (8, 16), strides=(1, 2), rngs=nnx.Rngs(0))
        >>> stem(jnp.ones((2, 12, 12, 3))).shape
        (2, 4, 4, 16)
    """

    def __init__(
        self,
        in_features: int,
        features: Sequence[int],
        *,
        kernel_sizes: int | Sequence[int] = 3,
        strides: int | Sequence[int] = 1,
        padding: str = "VALID",
        batch_norm: bool = True,
        implementation: str | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: Precision = None,
        rngs: nnx.Rngs,
    ) -> None:
        count = len(features)
        sizes = kernel_sizes if isinstance(kernel_sizes, Sequence) else [kernel_sizes] * count
        steps = strides if isinstance(strides, Sequence) else [strides] * count
        if count == 0 or len(sizes) != count or len(steps) != count:
            raise ValueError(
                "features, kernel_sizes and strides must have an entry for each convolution, "
                f"got {features}, {kernel_sizes} and {strides}"
            )
        options = LayerOptions(dtype=dtype, param_dtype=param_dtype, precision=precision, rngs=rngs)
        options["implementation"] = implementation
        he = nnx.initializers.he_normal()
        widths = itertools.pairwise((in_features, *features))
        self.convs = nnx.List(
            Conv(m, n, kernel_size=size, stride=step, padding=padding, kernel_init=he, **options)
            for (m, n), size, step in zip(widths, sizes, steps, strict=True)
        )
        self.norms = nnx.List(BatchNorm(n, options) for n in features if batch_norm)

    def __call__(self, images: ArrayLike) -> Array:
        x = jnp.asarray(images)
        for n, conv in enumerate(self.convs):
            x = nnx.relu(conv(x))
            x = self.norms[n](x) if self.norms else x
        return x


class DownsamplingStem(nnx.Module):
    """Pairs of 3x3 convolutions, each pair halving the image, until it is at most 8x8.

    Each example is normalised separately, so results do not depend on the batch or the devices.
    """

    input_centre = 0.5

    def __init__(self, image_shape: tuple[int, ...], features: int, options: LayerOptions) -> None:
        check_sizes(in_features=image_shape[2], features=features)
        halvings = max(0, math.ceil(math.log2(max(image_shape[:2]) / _MAX_GRID)))
        layers, channels = [], image_shape[2]
        for stages_left in reversed(range(max(1, halvings))):
            width = max(features // 2**stages_left, min(features, _MIN_FEATURES))
            layers += [
                _ConvNorm(channels, width, 2 if halvings else 1, options, per_example=True),
                _ConvNorm(width, width, 1, options, per_example=True),
            ]
            channels = width
        self.blocks = nnx.List(layers)

    def __call__(self, images: Array) -> Array:
        x = 2 * images - 1
        for block in self.blocks:
            x = block(x)
        return x


class SeriesStem(nnx.Module):
    """Five or more 1-D convolutions with batch norms, which halve `[B, L, C]` to at most 48 steps.

    Steps that `mask [B, L]` marks False are 0 after each layer, as the steps beyond the ends are.
    They do not count in the batch norms. So padding has no effect.
    """

    def __init__(self, shape: tuple[int, ...], features: int, options: LayerOptions) -> None:
        check_sizes(in_features=shape[1], features=features)
        halvings = max(0, math.ceil(math.log2(shape[0] / _MAX_STEPS)))
        count = max(_SERIES_LAYERS, halvings + 1)
        widths = [shape[1], min(features, _MIN_FEATURES)] + [features] * (count - 1)
        strides = [1] + [2] * halvings + [1] * (count - 1 - halvings)
        self.convs = nnx.List(
            Conv(m, n, kernel_size=(_TAPS,), stride=stride, use_bias=False, **options)
            for (m, n), stride in zip(itertools.pairwise(widths), strides, strict=True)
        )
        self.norms = nnx.List(BatchNorm(width, options) for width in widths[1:])

    def __call__(self, x: Array, mask: Array) -> Array:
        for conv, norm in zip(self.convs, self.norms, strict=True):
            margin = jnp.zeros_like(x, shape=(x.shape[0], _TAPS // 2, x.shape[2]))
            mask = mask[:, :: conv.stride]
            x = nnx.relu(norm(conv(jnp.concatenate([margin, x, margin], 1)), mask))
            x = jnp.where(mask[..., None], x, 0)
        return x


class TimedSeriesStem(SeriesStem):
    """Also multiplies each feature by a learnt, smooth function of time, which starts as 1.

    Layers that treat all positions alike can then tell when something happens. Where that does
    not matter, it costs next to nothing.
    """

    def __init__(self, shape: tuple[int, ...], features: int, options: LayerOptions) -> None:
        super().__init__(shape, features, options)
        param_dtype = options.get("param_dtype", jnp.float32)
        self.timing = nnx.Param(jnp.zeros((_WAVES, features), param_dtype))

    def __call__(self, x: Array, mask: Array) -> Array:
        x = super().__call__(x, mask)
        times = (np.arange(x.shape[1]) + 0.5) / x.shape[1]
        waves = np.cos(np.pi * np.outer(times, 1 + np.arange(_WAVES)), dtype=np.float32)
        return x * (1 + _TIMING_GAIN * waves @ self.timing[...])[None].astype(x.dtype)


class ResidualStem(nnx.Module):
    """A 3x3 convolution, and then residual stages until the map is at most 6x6.

    A stage has a convolution that halves the map and widens the channels, and then two convolutions
    with a skip connection. Every convolution has a batch norm.
    """

    input_centre = 0.5

    def __init__(self, image_shape: tuple[int, ...], features: int, options: LayerOptions) -> None:
        check_sizes(in_features=image_shape[2], features=features)
        count = max(1, math.ceil(math.log2(max(image_shape[:2]) / _MAX_RESIDUAL_GRID)))
        min_width = min(features, _MIN_RESIDUAL_FEATURES)
        widths = [max(features // 2**n, min_width) for n in reversed(range(count + 1))]
        self.entry = _ConvNorm(image_shape[2], widths[0], 1, options)
        self.stages = nnx.List(_Stage(m, n, options) for m, n in itertools.pairwise(widths))

    def __call__(self, images: Array) -> Array:
        x = self.entry(2 * images - 1)
        for stage in self.stages:
            x = stage(x)
        return x


class _Stage(nnx.Module):
    def __init__(self, in_features: int, features: int, options: LayerOptions) -> None:
        self.halving = _ConvNorm(in_features, features, 2, options)
        self.first = _ConvNorm(features, features, 1, options)
        self.second = _ConvNorm(features, features, 1, options)

    def __call__(self, x: Array) -> Array:
        x = self.halving(x)
        return x + self.second(self.first(x))


class _ConvNorm(nnx.Module):
    """A padded 3x3 convolution, a batch norm or, `per_example`, a layer norm, and a ReLU."""

    def __init__(
        self, inputs: int, width: int, stride: int, options: LayerOptions, per_example: bool = False
    ) -> None:
        use_bias = per_example  # A batch norm would cancel it.
        self.conv = Conv(inputs, width, stride=stride, padding="SAME", use_bias=use_bias, **options)
        if use_bias:  # `nnx.Conv` would take a key for it, and a saved run's seed relies on that.
            options["rngs"].params()
        self.norm = LayerNorm(width, options) if per_example else BatchNorm(width, options)

    def __call__(self, x: Array) -> Array:
        return nnx.relu(self.norm(self.conv(x)))
