"""A user's NNX module, as one of the runner's networks."""

import inspect
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from caps_jax.models.classifier import CapsNetOutput, Classifier
from caps_jax.models.segmenter import Segmenter
from caps_jax.support.errors import RunError


class OwnModel(Classifier):
    """A `module` from images to logits or a `CapsNetOutput`.

    It is given multi-hot `targets` if its call has that argument.
    """

    title = "Own model"

    def __init__(
        self, module: Any, image_shape: Sequence[int], num_classes: int, **options: Any
    ) -> None:
        super().__init__(image_shape, num_classes, **options)
        output = _trial_output(module, image_shape)
        self.module = module
        self.takes_targets = "targets" in inspect.signature(module).parameters
        self.gives_logits = not isinstance(output, CapsNetOutput)
        scores = output if self.gives_logits else output.lengths
        if (found := getattr(scores, "shape", type(scores).__name__)) != (2, num_classes):
            raise RunError(
                f"a model must give logits or a CapsNetOutput of [B, {num_classes}], and for 2 "
                f"images this gives {found}"
            )

    def __call__(
        self, images: ArrayLike, targets: ArrayLike | None = None, *, keys: Array | None = None
    ) -> CapsNetOutput:
        images = jnp.asarray(images)
        x, more = self._input(images), {}
        if self.takes_targets and targets is not None:
            more = {"targets": jnp.reshape(targets, (x.shape[0], self.num_classes))}
        output = self.module(x, **more)
        output = self._from_logits(output[..., None], output) if self.gives_logits else output
        return jax.tree.map(lambda y: y.reshape(*images.shape[:-3], *y.shape[1:]), output)

    def outline(self) -> list[str]:
        scores = "logits" if self.gives_logits else "class capsules"
        return [type(self.module).__name__, f"{self.num_classes} {scores}"]


class OwnSegmenter(Segmenter):
    """A `module` from `[B, H, W, C]` to logits `[B, H, W, J]`, for any multiples of 32 as sides."""

    title = "Own model"
    multiple = 32

    def __init__(
        self, module: Any, image_shape: Sequence[int], num_classes: int, *, rngs: nnx.Rngs, **_: Any
    ) -> None:
        super().__init__(image_shape, num_classes, rngs=rngs)
        output = _trial_output(module, (self.multiple, self.multiple, image_shape[2]))
        wanted = 2, self.multiple, self.multiple, num_classes
        if (found := getattr(output, "shape", type(output).__name__)) != wanted:
            raise RunError(
                f"a model must give logits for each pixel, such as {wanted}, got {found}"
            )
        self.module = module

    def _features(self, x: Array) -> Array:
        return self.module(x)

    def outline(self) -> list[str]:
        return [type(self.module).__name__, f"{self.num_classes} classes at each pixel"]


def _trial_output(module: Any, image_shape: Sequence[int]) -> Any:
    """The shapes that it gives for two images."""
    if not isinstance(module, nnx.Module) or not callable(module):
        raise RunError(f"a model must be an NNX module that can be called, got {module!r}")
    images = jax.ShapeDtypeStruct((2, *image_shape), jnp.float32)
    # The copy takes any updates of batch statistics and random streams.
    return jax.eval_shape(lambda x: nnx.clone(module)(x), images)
