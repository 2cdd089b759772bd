"""The network of Hinton, Krizhevsky and Wang (2011), "Transforming Auto-encoders"."""

import dataclasses
import math
from collections.abc import Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from caps_jax.capsules import Precision
from caps_jax.layers.options import check_image_shape, check_sizes, flatten_images, promote
from caps_jax.models.network import Network
from caps_jax.support.options import Options

# The shape of a pose, and the paper's capsules, recognition units and generation units.
TRANSFORMS = {"shift": ((2,), (30, 10, 20)), "affine": ((2, 3), (25, 40, 40))}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class AutoencoderOutput:
    """What a `TransformingAutoencoder` returns. It is a pytree, and may gain fields.

    Attributes:
        images: The transformed images, `[..., H, W, C]`. They are not clipped to 0..1.
        poses: Each capsule's, in the input: `[..., K, 2]`, or `[..., K, 2, 3]` if affine.
        presences: Each capsule's, from 0 to 1, `[..., K]`.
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
        num_capsules, recognition_units, generation_units: K, and the sigmoid units of each. By
            default the paper's: 30, 10 and 20 for shifts, and 25, 40 and 40 for affine maps.
        dtype, param_dtype, precision, rngs: As in `nnx.Linear`.

    Example:
        >>> model = TransformingAutoencoder((28, 28, 1), rngs=nnx.Rngs(0))
        >>> output = model(jnp.ones((5, 28, 28, 1)), jnp.ones((5, 2)))
        >>> output.images.shape, output.poses.shape
        ((5, 28, 28, 1), (5, 30, 2))
    """

    task = "redrawing"
    option_docs: ClassVar[dict[str, str]] = {
        "transform": "The auto-encoder's kind of move: shift or affine.",
        "num_capsules": "The auto-encoder's capsules. By default the paper's.",
        "recognition_units": "Units with which a capsule finds its pose. By default the paper's.",
        "generation_units": "Units with which a capsule draws. By default the paper's.",
    }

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
        self.pose_shape, defaults = TRANSFORMS[transform]
        given = num_capsules, recognition_units, generation_units
        count, seeing, drawing = (
            d if n is None else n for n, d in zip(given, defaults, strict=True)
        )
        check_sizes(num_capsules=count, recognition_units=seeing, generation_units=drawing)
        self.image_shape, self.transform = tuple(image_shape), transform
        pixels, pose = math.prod(image_shape), math.prod(self.pose_shape)

        def layer(inputs: int, outputs: int, std: float) -> _EachItsOwn:
            return _EachItsOwn((count, inputs, outputs), std, dtype, param_dtype, precision, rngs)

        self.recognise = layer(pixels, seeing, pixels**-0.5)
        self.locate = layer(seeing, pose + 1, seeing**-0.5)
        self.generate = layer(pose, drawing, pose**-0.5)
        self.draw = layer(drawing, pixels, 0.1 * (count * drawing) ** -0.5)

    def __call__(self, images: ArrayLike, moves: ArrayLike | None = None) -> AutoencoderOutput:
        """Takes floats in 0..1, `[..., H, W, C]`. Without moves, it redraws them where they are."""
        images = jnp.asarray(images)
        batch, x = images.shape[:-3], flatten_images(images, self.image_shape)
        x = x.reshape(x.shape[0], math.prod(self.image_shape))
        found = self.locate(nnx.sigmoid(self.recognise(x, "bi,kio->bko")))
        presences = nnx.sigmoid(found[..., -1])
        poses = moved = found[..., :-1].reshape(*presences.shape, *self.pose_shape)
        if self.transform == "affine":  # From the identity, every entry of a move has an effect.
            poses = moved = poses + jnp.eye(2, 3, dtype=poses.dtype)[None, None]
        if moves is not None:
            if (shape := jnp.shape(moves)) != (*batch, *self.pose_shape):
                raise ValueError(f"moves must be {(*batch, *self.pose_shape)}, got {shape}")
            moved = self._move(
                poses, jnp.asarray(moves, poses.dtype).reshape(-1, 1, *self.pose_shape)
            )
        units = nnx.sigmoid(self.generate(moved.reshape(found[..., :-1].shape)))
        drawn = self.draw.weighted_sum(units, presences)
        return AutoencoderOutput(
            images=drawn.reshape(images.shape),
            poses=poses.reshape(*batch, *poses.shape[1:]),
            presences=presences.reshape(*batch, presences.shape[1]),
        )

    @staticmethod
    def idle(arguments: Options) -> set[str]:
        """It has its own loss, and its own ways to move an image."""
        losses = {"loss", "m_plus", "m_minus", "down_weight", "reconstruction_weight"}
        changes = {"fill", "flip", "max_turn", "max_stretch", "elastic", "brightness", "contrast"}
        return losses | changes | {"spread_start", "spread_end", "class_weights"}

    def outline(self) -> list[str]:
        """The stages, in a few words each."""
        count, _, seeing = self.recognise.kernel.shape
        drawing = self.draw.kernel.shape[1]
        return [f"{count} capsules of {seeing} units", self.transform, f"{drawing} units each"]

    def _move(self, poses: Array, moves: Array) -> Array:
        if self.transform == "shift":
            return poses + moves
        return jnp.matmul(moves[..., :2], poses, precision="highest").at[..., 2].add(moves[..., 2])


class _EachItsOwn(nnx.Module):
    """A linear layer for each capsule."""

    def __init__(
        self,
        shape: tuple[int, int, int],
        std: float,
        dtype: DTypeLike | None,
        param_dtype: DTypeLike,
        precision: Precision,
        rngs: nnx.Rngs,
    ) -> None:
        self.kernel = nnx.Param(nnx.initializers.normal(std)(rngs.params(), shape, param_dtype))
        self.bias = nnx.Param(jnp.zeros((shape[0], shape[2]), param_dtype))
        self.dtype, self.precision = dtype, precision

    def __call__(self, x: Array, formula: str = "bki,kio->bko") -> Array:
        x, kernel, bias = promote(self.dtype, x, self.kernel[...], self.bias[...])
        return jnp.einsum(formula, x, kernel, precision=self.precision) + bias[None]

    def weighted_sum(self, x: Array, weights: Array) -> Array:
        """The outputs' sum over the capsules, which never exist one by one."""
        x, weights, kernel, bias = promote(self.dtype, x, weights, self.kernel[...], self.bias[...])
        products = jnp.einsum(
            "bki,kio->bo", weights[..., None] * x, kernel, precision=self.precision
        )
        return products + jnp.matmul(weights, bias, precision=self.precision)
