"""A pretrained network as a stem. Its weights keep their publisher's names and layout."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from caps_jax.pretrained import dinov2, resnet
from caps_jax.pretrained.parts import About, Parts
from caps_jax.support.options import frozen

ARCHITECTURES = {"resnet": resnet, "dinov2": dinov2}


class Frozen(nnx.Variable):
    """A weight that training does not change."""


class Pretrained(nnx.Param):
    """A weight that is trained at a lower rate."""


class Backbone(nnx.Module):
    """Maps images `[B, H, W, C]` in 0..1 to the last features, `[B, H', W', C']`.

    Its weights are zeros until they are loaded. Batch statistics stay frozen even if it is trained.

    Args:
        about: What `hub.about` gives.
        image_shape: Height, width, and one or three channels.
        is_trained: Whether its weights are `Pretrained`, or `Frozen`.
        **options: `implementation`, `dtype` and `precision`, as in `PrimaryCaps`.
    """

    def __init__(
        self, about: About, image_shape: Sequence[int], is_trained: bool = False, **options: Any
    ) -> None:
        if image_shape[2] not in (1, 3):
            raise ValueError(f"a pretrained stem takes 1 or 3 channels, got {image_shape[2]}")
        if min(image_shape[:2]) < about["multiple"]:
            raise ValueError(f"this stem needs a side of {about['multiple']}, got {image_shape}")
        self.title = about["title"]
        self._about, self._options = _hashable(about), _hashable(options)
        shapes: dict[str, tuple[int, ...]] = {}

        def noting(name: str, *shape: int) -> Array:
            return jnp.zeros(shapes.setdefault(name, shape))

        jax.eval_shape(lambda x: self._forward(noting, x), jnp.zeros((1, *image_shape)))
        self.names = tuple(shapes)
        kinds = {x: Pretrained if is_trained and "running_" not in x else Frozen for x in shapes}
        self.weights = nnx.Dict({key_of(x): kinds[x](jnp.zeros(shapes[x])) for x in shapes})

    def __call__(self, images: Array) -> Array:
        return self._forward(lambda name, *_: self.weights[key_of(name)][...], images)

    def _forward(self, weight: Any, images: Array) -> Array:
        about, parts = dict(self._about), Parts(weight, **dict(self._options))
        mean, spread = (np.array(about[x], np.float32, ndmin=4) for x in ("mean", "std"))
        normal = ((images - mean) / spread).astype(parts.dtype or images.dtype)
        return ARCHITECTURES[about["architecture"]].features(about, parts, normal)


def key_of(name: str) -> str:
    """A weight's name in a checkpoint, where a dot would part a path."""
    return name.replace(".", "_")


def _hashable(values: dict[str, Any]) -> tuple[tuple[str, Any], ...]:
    return tuple((name, frozen(x)) for name, x in values.items())
