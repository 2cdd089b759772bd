"""Wraps a user's NNX module as a network that the runner can train."""

import inspect
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from caps_jax.mode import Mode
from caps_jax.models.classifier import CapsNetOutput, Classifier, call_on_input, output_shapes
from caps_jax.models.network import Network
from caps_jax.models.segmenter import Segmenter
from caps_jax.support.errors import RunError


class OwnModel(Classifier):
    """Wraps a `module` that maps images to logits or to a `CapsNetOutput`.

    The module is given multi-hot `targets` if its call has that argument.
    """

    title = "Own model"
    input_centre = None
    takes_series = True

    def __init__(
        self, module: Any, image_shape: Sequence[int], num_classes: int, multi_label: bool = False
    ) -> None:
        super().__init__(image_shape, num_classes, multi_label=multi_label)
        output = _output_shapes(module, image_shape)
        self.module, self.mode = module, Mode(module)
        self.takes_targets = "targets" in inspect.signature(module).parameters
        self.gives_logits = not isinstance(output, CapsNetOutput)
        scores = output if self.gives_logits else output.lengths
        shape = getattr(scores, "shape", type(scores).__name__)
        if shape != (2, num_classes):
            raise RunError(
                f"a model must give logits or a CapsNetOutput of [B, {num_classes}], and for 2 "
                f"images this gives {shape}"
            )

    def __call__(
        self, images: ArrayLike, targets: ArrayLike | None = None, *, keys: Array | None = None
    ) -> CapsNetOutput:
        images = jnp.asarray(images)
        x, kwargs = self._input(images), self.mode.arguments()
        if self.takes_targets and targets is not None:
            kwargs |= {"targets": jnp.reshape(targets, (x.shape[0], self.num_classes))}
        output = call_on_input(self.module, x, **kwargs)
        if self.gives_logits:
            output = self._from_logits(capsules=output[..., None], logits=output)
        return jax.tree.map(lambda y: y.reshape(*self._batch_shape(images), *y.shape[1:]), output)

    def outline(self) -> list[str]:
        scores = "logits" if self.gives_logits else "class capsules"
        return [type(self.module).__name__, f"{self.num_classes} {scores}"]


class OwnSegmenter(Segmenter):
    """Wraps a `module` from `[B, H, W, C]` to logits `[B, H, W, J]`.

    `Segmenter` pads the images, so that H and W are multiples of 32.
    """

    title = "Own model"
    input_centre = None
    multiple = 32

    def __init__(self, module: Any, image_shape: Sequence[int], num_classes: int) -> None:
        super().__init__(image_shape, num_classes)
        output = _output_shapes(module, (self.multiple, self.multiple, image_shape[2]))
        expected = 2, self.multiple, self.multiple, num_classes
        shape = getattr(output, "shape", type(output).__name__)
        if shape != expected:
            raise RunError(f"a model must give logits for each pixel, {expected}, got {shape}")
        self.module, self.mode = module, Mode(module)

    def _features(self, x: Array) -> Array:
        return self.module(x, **self.mode.arguments())

    def outline(self) -> list[str]:
        return [type(self.module).__name__, f"{self.num_classes} classes at each pixel"]


# The class that wraps a user's module, by the name of its task.
ADAPTERS: dict[str, type[Network]] = {x.task: x for x in (OwnModel, OwnSegmenter)}


def _output_shapes(module: Any, image_shape: Sequence[int]) -> Any:
    """Returns the module's output for two images, as `jax.eval_shape` gives it."""
    if not isinstance(module, nnx.Module) or not callable(module):
        raise RunError(f"a model must be an NNX module that can be called, got {module!r}")
    return output_shapes(module, (2, *image_shape))
