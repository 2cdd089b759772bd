"""Any NNX module from images to logits or a `CapsNetOutput`, as one of the runner's classifiers."""

import inspect
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from caps_jax.models.classifier import CapsNetOutput, Classifier
from caps_jax.support.errors import RunError


class OwnModel(Classifier):
    """The user's `module`. It is given multi-hot `targets` if its call has that argument."""

    title = "Own model"

    def __init__(
        self, module: Any, image_shape: Sequence[int], num_classes: int, **options: Any
    ) -> None:
        super().__init__(image_shape, num_classes, **options)
        if not isinstance(module, nnx.Module) or not callable(module):
            raise RunError(f"a model must be an NNX module that can be called, got {module!r}")
        self.module = module
        self.takes_targets = "targets" in inspect.signature(module).parameters
        images = jax.ShapeDtypeStruct((2, *image_shape), jnp.float32)
        # The copy takes any updates of batch statistics and random streams.
        output = jax.eval_shape(lambda x: nnx.clone(module)(x), images)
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
