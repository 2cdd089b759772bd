"""ResNet (He et al., 2016), from timm's files. A bottleneck has its stride in the 3x3 layer."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from caps_jax.convolution.on_xla import zero_pad
from caps_jax.models.backbones.parts import BackboneConfig, TorchLayers

# The number of blocks in each stage, and whether the blocks are bottlenecks.
_DEPTHS = {
    "resnet18": ([2, 2, 2, 2], False),
    "resnet34": ([3, 4, 6, 3], False),
    "resnet50": ([3, 4, 6, 3], True),
    "resnet101": ([3, 4, 23, 3], True),
    "resnet152": ([3, 8, 36, 3], True),
}
KNOWN = f"timm's {', '.join(_DEPTHS)}"


def describe(config: dict[str, Any], read: Callable[[str], Any]) -> BackboneConfig | None:
    """Returns the backbone's description, or None if `config` is not a supported ResNet."""
    if config.get("architecture") not in _DEPTHS or config.get("model_args"):
        return None
    depths, bottleneck = _DEPTHS[config["architecture"]]
    images = config["pretrained_cfg"]
    sizes = {"depths": depths, "bottleneck": bottleneck, "multiple": 1}
    preprocessing = {"side": images["input_size"][-1], "mean": images["mean"], "std": images["std"]}
    return {"title": config["architecture"]} | sizes | preprocessing


def features(about: BackboneConfig, parts: TorchLayers, x: Array) -> Array:
    """Returns the last stage's feature map for normalised images `[B, H, W, 3]`."""
    x = _max_pool(jax.nn.relu(parts.batch_norm("bn1", parts.conv("conv1", x, 64, 7, 2))))
    for stage, depth in enumerate(about["depths"]):
        for n in range(depth):
            width = 64 * 2**stage
            stride = 2 if stage > 0 and n == 0 else 1
            basic = [(width, 3, stride), (width, 3, 1)]
            bottleneck = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
            layers = bottleneck if about["bottleneck"] else basic
            x = _block(parts, f"layer{stage + 1}.{n}", x, layers, stride)
    return x


def _block(
    parts: TorchLayers, name: str, x: Array, layers: list[tuple[int, int, int]], stride: int
) -> Array:
    """Applies a residual block. `layers` has each convolution's (features, size, stride)."""
    y = x
    for n, layer in enumerate(layers, 1):
        y = parts.conv(f"{name}.conv{n}", jax.nn.relu(y) if n > 1 else y, *layer)
        y = parts.batch_norm(f"{name}.bn{n}", y)
    if stride > 1 or x.shape[-1] != y.shape[-1]:
        x = parts.conv(f"{name}.downsample.0", x, y.shape[-1], 1, stride)
        x = parts.batch_norm(f"{name}.downsample.1", x)
    return jax.nn.relu(x + y)


def _max_pool(x: Array) -> Array:
    """Applies 3x3 max pooling with stride 2. After a ReLU, zero padding changes no maximum."""
    height, width = x.shape[1:3]
    x = zero_pad(x, [(1, 1)] * 2)
    shifted = (x[:, i : i + height : 2, j : j + width : 2] for i in range(3) for j in range(3))
    return functools.reduce(jnp.maximum, shifted)
