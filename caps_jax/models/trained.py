"""A trained model, as it is used after training."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from caps_jax.models import images as files
from caps_jax.models import saved


def to_unit_range(images: ArrayLike) -> Array:
    """Turns uint8 pixels into floats in 0..1, and leaves floats as they are."""
    images = jnp.asarray(images)
    return images.astype(jnp.float32) / 255 if images.dtype == jnp.uint8 else images


def predicted(lengths: Any, multi_label: bool) -> Any:
    """Of `[..., J]`: the longest class's number or, for each class, whether it is over one half."""
    return lengths > 0.5 if multi_label else lengths.argmax(-1)


def name_of(label: np.ndarray, class_names: Sequence[str]) -> str:
    """Of one class number, or of a multi-hot row, whose names are joined by "|"."""
    return "|".join(class_names[int(n)] for n in (np.flatnonzero(label) if label.ndim else [label]))


class TrainedModel(nnx.Module):
    """A network with its class names and its preprocessing. `load` makes one.

    Attributes:
        network: The trained network, such as a `CapsNet`.
        class_names: In the order of the output's lengths.
        multi_label: If so, an image has each class whose length is over 0.5; if not, the longest.
        image_shape: Height, width and channels of the images that it takes.
    """

    def __init__(
        self,
        network: Any,
        class_names: Sequence[str],
        *,
        multi_label: bool = False,
        image_shape: Sequence[int] | None = None,
    ) -> None:
        self.network = network
        self.class_names = tuple(class_names)
        self.multi_label = multi_label
        self.image_shape = tuple(image_shape or network.image_shape)

    def prepare(self, image: str | os.PathLike[str] | ArrayLike) -> np.ndarray:
        """One image of any size as uint8 of `image_shape`, resized as the training images were.

        Args:
            image: A file, or an array `[H, W]` or `[H, W, C]` of uint8 or of floats in 0..1.

        Raises:
            ValueError: It cannot be read, or its pixels or channels do not fit.
        """
        if isinstance(image, str | os.PathLike):
            return files.conform(files.read(image), self.image_shape)
        pixels = np.asarray(image)
        if pixels.ndim not in (2, 3):
            raise ValueError(f"an image must be [H, W] or [H, W, C], got {pixels.shape}")
        return files.conform(files.to_uint8(np.atleast_3d(pixels)), self.image_shape)

    def preprocess(self, images: ArrayLike) -> Array:
        """The network's input, for `[..., *image_shape]` of uint8 or of floats in 0..1."""
        images = to_unit_range(images)
        if images.shape[-3:] != self.image_shape:
            raise ValueError(
                f"the shape of images must end in {self.image_shape}, got {images.shape}; "
                "prepare(image) resizes one"
            )
        return files.centre_crop(images, self.network.image_shape)

    def __call__(self, images: ArrayLike, targets: ArrayLike | None = None) -> Any:
        """Preprocesses the images, and gives them and the targets to the network."""
        return self.network(self.preprocess(images), targets)


def load(
    path: str | os.PathLike[str],
    *,
    implementation: str | None = None,
    routing_iters: int | None = None,
) -> TrainedModel:
    """Opens the newest checkpoint of a run folder, on any devices, in evaluation mode.

    Args:
        path: The folder of a training run.
        implementation: As in `dynamic_routing`.
        routing_iters: Replaces the number of iterations that it was trained with.

    Raises:
        FileNotFoundError: The folder holds no run, or no checkpoint.
        ValueError: The run is damaged, or in a newer format, or has no iterations to replace.
    """
    return load_with(Path(path), routing_iters, implementation=implementation)


def load_with(run: Path, routing_iters: int | None = None, **options: Any) -> TrainedModel:
    """As `load`. The options replace arguments that the network was trained with."""
    description = saved.read_description(run)
    if routing_iters is not None:
        if not description.iterates:
            raise ValueError(f"the network of {run} has no routing iterations to change")
        options["routing_iters"] = routing_iters
    graph, state = nnx.split(nnx.eval_shape(lambda: description.build(nnx.Rngs(0), **options)))
    _, trees = saved.restore_checkpoint(run, description, model=nnx.to_pure_dict(state))
    # By way of the host, so that the weights are tied to no device, and can join any mesh.
    nnx.replace_by_pure_dict(state, jax.device_put(jax.device_get(trees["model"])))
    network = nnx.merge(graph, state)
    network.eval()
    return TrainedModel(
        network,
        description.class_names,
        multi_label=description.multi_label,
        image_shape=description.input_shape,
    )
