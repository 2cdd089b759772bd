"""The network of Hinton, Krizhevsky and Wang (2011), "Transforming Auto-encoders"."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from caps_jax.capsules import Precision
from caps_jax.layers.options import check_image_shape, check_sizes, flatten_images, promote
from caps_jax.models.network import Network


class _Transform(NamedTuple):
    """The shape of a pose, and the paper's sizes for it."""

    pose_shape: tuple[int, ...]
    capsules: int
    recognition_units: int
    generation_units: int


TRANSFORMS = {
    "shift": _Transform((2,), capsules=30, recognition_units=10, generation_units=20),
    "affine": _Transform((2, 3), capsules=25, recognition_units=40, generation_units=40),
}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class AutoencoderOutput:
    """What a `TransformingAutoencoder` returns. It is a pytree, and may gain fields.

    Attributes:
        images: The transformed images, `[..., H, W, C]`. They are not clipped to 0..1.
        poses: Each capsule's pose in the input: `[..., K, 2]`, or `[..., K, 2, 3]` if affine.
        presences: The probability that each capsule's entity is present, `[..., K]`.
    """

    images: Array
    poses: Array
    presences: Array


class TransformingAutoencoder(Network):
    """Capsules that learn poses without labels, by drawing an image as it is after a known move.

    Each capsule recognises a pose and a presence, applies the move to the pose, and draws from the
    result alone. The output is the sum of the drawings, weighted by the presences.

    Args:
        image_shape: Height, width and channels.
        transform: "shift": a move `[..., 2]` is added to a pose. "affine": a move and a pose are
            the top two rows of 3x3 matrices, `[..., 2, 3]`, and the move multiplies from the left.
        num_capsules, recognition_units, generation_units: K, and each capsule's hidden units. They
            default to the paper's: 30, 10 and 20 for shifts, and 25, 40 and 40 for affine maps.
        dtype, param_dtype, precision, rngs: As in `nnx.Linear`.

    Example:
        >>> model = TransformingAutoencoder((28, 28, 1), rngs=nnx.Rngs(0))
        >>> output = model(jnp.ones((5, 28, 28, 1)), jnp.ones((5, 2)))
        >>> output.images.shape, output.poses.shape
        ((5, 28, 28, 1), (5, 30, 2))
    """

    task = "redrawing"

    def __init__(
        self,
        image_shape: Sequence[int],
        *,
        transform: str = "shift",
        num_capsules: int | None = None,
        recognition_units: int | None = None,
        generation_units: int | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: Precision = None,
        rngs: nnx.Rngs,
    ) -> None:
        check_image_shape(image_shape)
        if transform not in TRANSFORMS:
            raise ValueError(f"transform must be one of {tuple(TRANSFORMS)}, got {transform!r}")
        paper = TRANSFORMS[transform]
        self.pose_shape = paper.pose_shape
        count = paper.capsules if num_capsules is None else num_capsules
        recognition = paper.recognition_units if recognition_units is None else recognition_units
        generation = paper.generation_units if generation_units is None else generation_units
        check_sizes(num_capsules=count, recognition_units=recognition, generation_units=generation)
        self.image_shape, self.transform = tuple(image_shape), transform
        pixels, pose = math.prod(image_shape), math.prod(self.pose_shape)

        def layer(inputs: int, outputs: int, std: float) -> _PerCapsuleLinear:
            shape = count, inputs, outputs
            kernel = nnx.initializers.normal(std)(rngs.params(), shape, param_dtype)
            return _PerCapsuleLinear(kernel, dtype, precision)

        self.recognise = layer(pixels, recognition, pixels**-0.5)
        self.locate = layer(recognition, pose + 1, recognition**-0.5)
        self.generate = layer(pose, generation, pose**-0.5)
        self.draw = layer(generation, pixels, 0.1 * (count * generation) ** -0.5)

    def __call__(self, images: ArrayLike, moves: ArrayLike | None = None) -> AutoencoderOutput:
        """Takes floats in 0..1, `[..., H, W, C]`. Without `moves`, it reconstructs the images."""
        images = jnp.asarray(images)
        batch, x = images.shape[:-3], flatten_images(images, self.image_shape)
        x = x.reshape(x.shape[0], math.prod(self.image_shape))
        recognised = self.locate(nnx.sigmoid(self.recognise(x, "bi,kio->bko")))
        presences = nnx.sigmoid(recognised[..., -1])
        poses = moved = recognised[..., :-1].reshape(*presences.shape, *self.pose_shape)
        if self.transform == "affine":  # Poses start near the identity, so all of a move counts.
            poses = moved = poses + jnp.eye(2, 3, dtype=poses.dtype)[None, None]
        if moves is not None:
            expected = *batch, *self.pose_shape
            if jnp.shape(moves) != expected:
                raise ValueError(f"moves must be {expected}, got {jnp.shape(moves)}")
            moves = jnp.asarray(moves, poses.dtype).reshape(-1, 1, *self.pose_shape)
            if self.transform == "shift":
                moved = poses + moves
            else:
                turned = jnp.matmul(moves[..., :2], poses, precision="highest")
                moved = turned.at[..., 2].add(moves[..., 2])
        units = nnx.sigmoid(self.generate(moved.reshape(recognised[..., :-1].shape)))
        drawn = self.draw.weighted_sum(units, presences)
        return AutoencoderOutput(
            images=drawn.reshape(images.shape),
            poses=poses.reshape(*batch, *poses.shape[1:]),
            presences=presences.reshape(*batch, presences.shape[1]),
        )

    def outline(self) -> list[str]:
        count, _, recognition = self.recognise.kernel.shape
        generation = f"{self.draw.kernel.shape[1]} units each"
        return [f"{count} capsules of {recognition} units", self.transform, generation]


class _PerCapsuleLinear(nnx.Module):
    """A separate linear layer for each capsule. The kernel is `[K, inputs, outputs]`."""

    def __init__(self, kernel: Array, dtype: DTypeLike | None, precision: Precision) -> None:
        self.kernel, self.bias = nnx.Param(kernel), nnx.Param(jnp.zeros_like(kernel[:, 0]))
        self.dtype, self.precision = dtype, precision

    def __call__(self, x: Array, formula: str = "bki,kio->bko") -> Array:
        x, kernel, bias = promote(self.dtype, x, self.kernel[...], self.bias[...])
        return jnp.einsum(formula, x, kernel, precision=self.precision) + bias[None]

    def weighted_sum(self, x: Array, weights: Array) -> Array:
        """Returns the weighted sum of the capsules' outputs, without computing each of them."""
        x, weights, kernel, bias = promote(self.dtype, x, weights, self.kernel[...], self.bias[...])
        weighted = weights[..., None] * x
        products = jnp.einsum("bki,kio->bo", weighted, kernel, precision=self.precision)
        return products + jnp.matmul(weights, bias, precision=self.precision)
