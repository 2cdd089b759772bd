"""A trained model, as it is used after training."""

import os
from collections.abc import Sequence
from pathlib import Path

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from caps_jax.models import saved
from caps_jax.models.capsnet import CapsNet, CapsNetOutput


def to_unit_range(images: ArrayLike) -> Array:
    """Turns uint8 pixels into floats in 0..1, and leaves floats as they are."""
    images = jnp.asarray(images)
    return images.astype(jnp.float32) / 255 if images.dtype == jnp.uint8 else images


class TrainedModel(nnx.Module):
    """A network with its class names and its preprocessing. `load` makes one.

    Attributes:
        network: The trained `CapsNet`.
        class_names: In the order of the output's lengths.
        image_shape: Height, width and channels of the images that it takes.
    """

    def __init__(self, network: CapsNet, class_names: Sequence[str]) -> None:
        self.network = network
        self.class_names = tuple(class_names)
        self.image_shape = network.image_shape

    def preprocess(self, images: ArrayLike) -> Array:
        """The network's input, for images that are uint8 or floats in 0..1, `[..., H, W, C]`."""
        return to_unit_range(images)

    def __call__(self, images: ArrayLike, targets: ArrayLike | None = None) -> CapsNetOutput:
        """Preprocesses the images and runs the network on them."""
        return self.network(self.preprocess(images), targets)


def load(path: str | os.PathLike[str], *, implementation: str | None = None) -> TrainedModel:
    """Opens the newest checkpoint of a run folder, on any devices.

    Args:
        path: The folder of a training run.
        implementation: As in `dynamic_routing`.

    Raises:
        FileNotFoundError: The folder holds no run, or no checkpoint.
        ValueError: The run is damaged, or in a newer format.
    """
    run = Path(path)
    description = saved.read_description(run)
    network = nnx.eval_shape(lambda: description.build(nnx.Rngs(0), implementation=implementation))
    graph, state = nnx.split(network)
    _, trees = saved.restore_checkpoint(run, description, model=nnx.to_pure_dict(state))
    nnx.replace_by_pure_dict(state, trees["model"])
    return TrainedModel(nnx.merge(graph, state), description.class_names)
