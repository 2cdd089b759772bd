"""Teaches a transforming auto-encoder. Each image is placed twice: one input, and one target."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from caps_jax import reconstruction_loss
from caps_jax.data.dataset import Split
from caps_jax.data.warps import inverse, like_affnist, place, product
from caps_jax.models.autoencoder import TRANSFORMS
from caps_jax.models.pixels import to_unit_range
from caps_jax.support.settings import NOT_NEGATIVE, POSITIVE, one_of, setting
from caps_jax.training.config import Config
from caps_jax.training.scoring import Hyperparameters, Metrics
from caps_jax.training.step import Learner, State


def _size(doc: str) -> Any:
    return setting(None, f"{doc} By default the paper's.", POSITIVE, part="model")


@dataclasses.dataclass(frozen=True, kw_only=True)
class RedrawingConfig(Config):
    model: str = setting("transforming_autoencoder", "The kind of network.")
    transform: str = setting("shift", "The kind of move.", one_of(*TRANSFORMS), part="model")
    num_capsules: int | None = _size("Capsules.")
    recognition_units: int | None = _size("Units with which a capsule finds its pose.")
    generation_units: int | None = _size("Units with which a capsule draws.")
    max_shift: int = setting(
        2, "Input and target each move by up to this many pixels.", NOT_NEGATIVE, part="training"
    )


class Redrawn(NamedTuple):
    """`shifts [B, 2, 2]` holds the true shift from input to target, and then the poses'."""

    inputs: Array
    targets: Array
    outputs: Array
    shifts: Array


class Redrawer(Learner):
    """Positions are (row, column), in pixels from the image's centre."""

    config: RedrawingConfig

    def train_loss(
        self, model: Any, hyper: Hyperparameters, batch: Split, keys: Array, progress: Array
    ) -> Metrics:
        inputs, targets, moves, _ = jax.vmap(self._pair)(keys, batch.images)
        return {"loss": reconstruction_loss(model(inputs, moves).images, targets)}

    def evaluate(self, state: State, hyper: Hyperparameters, batch: Split) -> tuple[Metrics, Any]:
        inputs, targets, moves, shifts = jax.vmap(self._pair)(
            jax.vmap(_own_key)(batch.images), batch.images
        )
        model = self.model(state)
        before, after = model(inputs, moves), model(targets)
        change = after.poses - before.poses
        change = change[..., 2] if self.config.transform == "affine" else change
        weights = (before.presences * after.presences)[..., None]
        found = (weights * change).sum(1) / (weights.sum(1) + 1e-9)
        output = Redrawn(inputs, targets, before.images, jnp.stack([shifts, found], 1))
        return {"loss": reconstruction_loss(before.images, targets)}, output

    def kept(self, output: Redrawn) -> np.ndarray:
        return np.asarray(output.shifts)

    def _pair(self, key: Array, image: np.ndarray) -> tuple[Array, Array, Array, Array]:
        """The input, the target, the move between them, and how far the centre goes."""
        (first, start), (second, end) = map(self._placement, jax.random.split(key))
        linear = product(second, inverse(first))
        affine = jnp.column_stack([linear, end - product(linear, start)])
        move = affine if self.config.transform == "affine" else end - start
        pixels = to_unit_range(image)
        return place(pixels, first, start), place(pixels, second, end), move, end - start

    def _placement(self, key: Array) -> tuple[Array, Array]:
        """A matrix and a shift. A shift alone is by whole pixels, which keeps the image sharp."""
        most = self.config.max_shift
        if self.config.transform == "shift":
            return jnp.eye(2), jnp.float32(jax.random.randint(key, (2,), -most, most + 1))
        draws = jax.random.uniform(key, (6,), minval=-1)
        return like_affnist(draws[:4]), most * draws[4:]


def _own_key(image: np.ndarray) -> Array:
    """It follows from the pixels, so every run is scored on the same pairs, in any batches."""
    weights = np.random.default_rng(0).integers(2**32, size=image.shape, dtype=np.uint32)
    return jax.random.key((image * weights).sum())
