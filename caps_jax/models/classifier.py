"""What every network that classifies images has in common."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from caps_jax.layers.options import flatten_images, zero_pad
from caps_jax.models.supervised import Supervised, standardized


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class CapsNetOutput:
    """What a classifier returns. It is a pytree, and may gain fields.

    Attributes:
        capsules: The pose of each class, `[..., J, O]`. A pose matrix is flattened to 16 numbers.
            A CNN has no poses, and gives its logit as the only number.
        lengths: The score of each class, from 0 to 1, `[..., J]`: its capsule's length or
            activation or, where a linear read-out scores it, its probability.
        logits: The same before any sigmoid or softmax, for cross-entropy, `[..., J]`.
        reconstructions: `[..., H, W, C]`, or None without a decoder.
    """

    capsules: Array
    lengths: Array
    logits: Array
    reconstructions: Array | None = None


class RoutingTrace(NamedTuple):
    """What a network holds for a batch.

    Attributes:
        stem: The features that the first capsules are made from, `[B, H, W, C]`.
        primary: The lengths of the last layer's children, `[B, H, W, T]`.
        couplings: Theirs, `[iters, B, H, W, T, J]`.
        lengths: The classes' scores, `[B, J]`.
        agreement_scale: What multiplied the logits.
    """

    stem: Array
    primary: Array
    couplings: Array
    lengths: Array
    agreement_scale: ArrayLike | None = None


class Classifier(Supervised):
    """Maps images to a `CapsNetOutput`.

    Args:
        multi_label: A linear read-out gives its probabilities by sigmoids, not by a softmax.
        image_shape, num_classes, **options: Those of `Supervised`.
    """

    def __init__(
        self,
        image_shape: Sequence[int],
        num_classes: int,
        *,
        multi_label: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(image_shape, num_classes, **options)
        self.multi_label = multi_label

    def __call__(
        self, images: ArrayLike, targets: ArrayLike | None = None, *, keys: Array | None = None
    ) -> CapsNetOutput:
        """Runs the network. If it has batch norms, `train()` and `eval()` switch them.

        Args:
            images: Floats in 0..1, `[..., H, W, C]`.
            targets: Multi-hot, `[..., J]`. Give them in training only: they choose the capsule
                that the decoder draws from, which is otherwise that of the highest score.
            keys: A random key for each image, `[...]`. A network with dropout uses it only then.
        """
        images = jnp.asarray(images)
        x = self._input(images)
        output = self._classify(x, None if keys is None else keys.reshape(x.shape[0]))
        output = jax.tree.map(lambda y: y.reshape(*images.shape[:-3], *y.shape[1:]), output)
        return dataclasses.replace(output, reconstructions=self._redraw(output, targets))

    def _classify(self, x: Array, keys: Array | None) -> CapsNetOutput:
        """The output for `[B, H, W, C]`, without reconstructions."""
        raise NotImplementedError

    def _redraw(self, output: CapsNetOutput, targets: ArrayLike | None) -> Array | None:
        return None

    def activities(self, images: Array) -> dict[str, Array]:
        """What each layer holds for `[B, H, W, C]`, by name, with its vectors on the last axis."""
        raise NotImplementedError

    def _input(self, images: Array) -> Array:
        x = flatten_images(images, self.image_shape)
        return standardized(x, x) if self.standardize else x

    def _from_logits(self, capsules: Array, logits: Array) -> CapsNetOutput:
        wide = logits.astype(jnp.promote_types(logits.dtype, jnp.float32))
        lengths = nnx.sigmoid(wide) if self.multi_label else nnx.softmax(wide)
        return CapsNetOutput(capsules=capsules, lengths=lengths, logits=logits)

    def _from_lengths(self, capsules: Array, lengths: Array) -> CapsNetOutput:
        wide = lengths.astype(jnp.promote_types(lengths.dtype, jnp.float32)).clip(1e-6, 1 - 1e-6)
        logits = jnp.log(wide / (1 - wide)).astype(lengths.dtype)
        return CapsNetOutput(capsules=capsules, lengths=lengths, logits=logits)


def format_shape(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))


def at_least(x: Array, side: int) -> Array:
    """Pads `[B, H, W, C]` with zeros all round, where it is lower or narrower than that."""
    missing = [max(0, side - n) for n in x.shape[1:3]]
    return zero_pad(x, [(n // 2, n - n // 2) for n in missing])
