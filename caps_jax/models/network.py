"""The base classes of all networks, which say what the runner may ask of one."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from caps_jax.layers.options import check_image_shape, check_sizes

ParamPath = tuple[str | int, ...]

# Photos and MNIST have about this standard deviation, so their learning rates suit scaled images.
_INPUT_STD = 0.25


class Affine(NamedTuple):
    """Maps each channel's values x to `(x - origin) * factor + centre`."""

    origin: tuple[float, ...]
    factor: tuple[float, ...]
    centre: float = 0.0

    def __call__(self, x: Array) -> Array:
        origin = np.array(self.origin, np.float32, ndmin=x.ndim)
        factor = np.array(self.factor, np.float32, ndmin=x.ndim)
        return ((x - origin) * factor + self.centre).astype(x.dtype)


class Network(nnx.Module):
    """A model that the runner can train and save.

    Attributes:
        task: The name of the task that it is trained on, as in `tasks/registry.py`.
        title: What a report calls it.
        image_shape: The height, width and channels of its input.
    """

    task: ClassVar[str] = "classification"
    title: ClassVar[str] = "Capsule network"
    takes_series: ClassVar[bool] = False  # Whether `image_shape` may be a length and channels.

    image_shape: tuple[int, ...]

    def trace(self, images: Any) -> Any:
        """Returns the last routing's `RoutingTrace` for `[B, H, W, C]`, if `stored_votes` > 0."""
        raise NotImplementedError

    def stored_votes(self) -> int:
        """Returns how many numbers `trace` holds for one image, or 0 if it cannot be called."""
        return 0

    def set_routing_iters(self, iters: int) -> None:
        """Makes the network route as if it had been built with this many iterations."""
        self.set_attributes(iters=iters, raise_if_not_found=False)

    def outline(self) -> list[str]:
        """Returns a few words on each stage of the network."""
        return [type(self).__name__]

    def class_axes(self) -> dict[ParamPath, int]:
        """Returns, for each parameter that has a slice for each class, the axis of the slices."""
        return {}


class Supervised(Network):
    """A network that predicts the class of an image, or of each pixel.

    Args:
        image_shape: Height, width and channels.
        num_classes: The number of classes, J.
        standardize: Whether each image is first scaled to zero mean and unit variance.

    Attributes:
        input_centre: The value that the first layers take for 0, or None if they expect 0..1.
        stretch: Maps the range of the training split to 0..1, in which a decoder draws.
        scaling: Maps the input to what the first layers expect.
    """

    input_centre: float | None = 0.0
    stretch: Affine | None = None
    scaling: Affine | None = None

    def __init__(
        self, image_shape: Sequence[int], num_classes: int, *, standardize: bool = False
    ) -> None:
        if not (self.takes_series and len(image_shape) == 2):
            check_image_shape(image_shape)
        check_sizes(num_classes=num_classes)
        self.image_shape = tuple(image_shape)
        self.num_classes = num_classes
        self.standardize = standardize

    def scale_input(self, low: Any, high: Any, mean: Any, std: Any) -> None:
        """Makes the network independent of its input's units, given each channel's measures.

        A series gets a mean of 0 and a standard deviation of 1. An image is centred too, unless
        the first layers expect 0..1: then it is stretched to fill that range.
        """
        self.stretch = nnx.static(Affine(low, tuple(1 / np.subtract(high, low))))
        centre = self.input_centre
        if len(self.image_shape) == 2:
            self.scaling = nnx.static(Affine(mean, tuple(1 / np.array(std))))
        elif centre is None:
            self.scaling = self.stretch
        else:
            self.scaling = nnx.static(Affine(mean, tuple(_INPUT_STD / np.array(std)), centre))

    def stretched(self, images: Array) -> Array:
        return self.stretch(images) if self.stretch else images

    def _scaled(self, x: Array) -> Array:
        return self.scaling(x) if self.scaling else x


def standardized(x: Array, uncropped: Array) -> Array:
    """Scales `[B, H, W, C]` by the mean and variance of `uncropped`, the images it is cut from."""
    mean = uncropped.mean((1, 2, 3), keepdims=True)
    variance = jnp.square(uncropped - mean).mean((1, 2, 3), keepdims=True)
    floor = 255**-2 / math.prod(uncropped.shape[1:])  # It keeps a blank image finite.
    return (x - mean) / jnp.sqrt(jnp.maximum(variance, floor))


def reseeded(rng_state: nnx.State, key: Array) -> nnx.State:
    """Returns new values for a network's `nnx.RngState`, such as dropout's, which is never saved.

    Only the shapes and types of `rng_state` are read.
    """
    leaves, structure = jax.tree.flatten(rng_state)

    def fresh(n: int, like: Array) -> Array:
        if not jnp.issubdtype(like.dtype, jax.dtypes.prng_key):
            return jnp.zeros(like.shape, like.dtype)
        keys = jax.random.split(jax.random.fold_in(key, n), math.prod(like.shape))
        return keys.reshape(like.shape)

    return jax.tree.unflatten(structure, [fresh(n, like) for n, like in enumerate(leaves)])
