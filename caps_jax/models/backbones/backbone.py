"""A pretrained network as a stem. Its weights keep their publisher's names and layout."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from caps_jax.capsules import Precision
from caps_jax.models.backbones import dinov2, resnet
from caps_jax.models.backbones.parts import BackboneConfig, TorchLayers
from caps_jax.support.settings import frozen

ARCHITECTURES = {"resnet": resnet, "dinov2": dinov2}


class Frozen(nnx.Variable):
    """A weight that training does not change."""


class Pretrained(nnx.Param):
    """A pretrained weight that is fine-tuned, at a lower learning rate than the others."""


class Backbone(nnx.Module):
    """Maps images `[B, H, W, C]` in 0..1 to the last features, `[B, H', W', C']`.

    Its weights are zeros until they are loaded. Batch statistics stay frozen even if it is trained.

    Args:
        spec: The architecture, sizes and preprocessing, as `hub.describe` returns them.
        image_shape: Height, width, and one or three channels.
        is_trained: Whether its weights are `Pretrained` parameters, or else `Frozen`.
        implementation, dtype, precision: As in `PrimaryCaps`.
    """

    def __init__(
        self,
        spec: BackboneConfig,
        image_shape: Sequence[int],
        is_trained: bool = False,
        *,
        implementation: str | None = None,
        dtype: DTypeLike | None = None,
        precision: Precision = None,
    ) -> None:
        if image_shape[2] not in (1, 3):
            raise ValueError(f"a pretrained stem takes 1 or 3 channels, got {image_shape[2]}")
        if min(image_shape[:2]) < spec["multiple"]:
            raise ValueError(f"this stem needs a side of {spec['multiple']}, got {image_shape}")
        self.title = spec["title"]
        self._spec = tuple((name, frozen(x)) for name, x in spec.items())  # NNX must hash it.
        self._arithmetic = implementation, dtype, precision
        shapes: dict[str, tuple[int, ...]] = {}

        def record_shape(name: str, *shape: int) -> Array:
            return jnp.zeros(shapes.setdefault(name, shape))

        jax.eval_shape(lambda x: self._forward(record_shape, x), jnp.zeros((1, *image_shape)))
        self.names = tuple(shapes)
        weights = {}
        for name, shape in shapes.items():
            kind = Pretrained if is_trained and "running_" not in name else Frozen
            weights[key_of(name)] = kind(jnp.zeros(shape))
        self.weights = nnx.Dict(weights)

    def __call__(self, images: Array) -> Array:
        return self._forward(lambda name, *_: self.weights[key_of(name)][...], images)

    def _forward(self, weight: Any, images: Array) -> Array:
        spec, parts = dict(self._spec), TorchLayers(weight, *self._arithmetic)
        mean, std = (np.array(spec[x], np.float32, ndmin=4) for x in ("mean", "std"))
        normalized = ((images - mean) / std).astype(parts.dtype or images.dtype)
        return ARCHITECTURES[spec["architecture"]].features(spec, parts, normalized)


def key_of(name: str) -> str:
    """Returns a weight's key in a checkpoint, where a dot would separate the parts of a path."""
    return name.replace(".", "_")
