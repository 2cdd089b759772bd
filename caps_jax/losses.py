"""Per-example losses. They are computed in at least float32."""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from caps_jax.capsules import check_targets, widen


class AuxLoss(nnx.Variable[Any]):
    """A further term of the training loss, which any module adds by `self.sow(AuxLoss, name, x)`.

    The runner adds the mean of `x` to the loss of a training step, and logs it under `name`. Terms
    of one name are summed. In a loop of your own, `nnx.capture(model, AuxLoss)` collects them.

    Example:
        >>> class Sparse(nnx.Module):
        ...     def __call__(self, x):
        ...         self.sow(AuxLoss, "sparsity", 0.5 * jnp.abs(x).mean())
        ...         return x
        >>> _, terms = nnx.capture(Sparse(), AuxLoss)(jnp.ones(3))
        >>> float(terms["sparsity"].get_value()[0])
        0.5
    """


def margin_loss(
    lengths: ArrayLike,
    targets: ArrayLike,
    *,
    m_plus: ArrayLike = 0.9,
    m_minus: ArrayLike = 0.1,
    down_weight: ArrayLike = 0.5,
) -> Array:
    """Penalises short capsules for present classes, and long capsules for absent ones.

    Equation 4 of Sabour, Frosst and Hinton (2017), summed over the classes k:

        T_k max(0, m_plus - |v_k|)^2 + down_weight (1 - T_k) max(0, |v_k| - m_minus)^2

    Args:
        lengths: Lengths of the class capsules, `[..., J]`, with no softmax applied.
        targets: 1 for each class that is present and 0 for the others, `[..., J]`.
        m_plus: A present class has no loss at or above this length.
        m_minus: An absent class has no loss at or below this length.
        down_weight: The weight of absent classes, the paper's lambda.

    Returns:
        The loss of each example, `[...]`.

    Example:
        >>> print(f"{margin_loss(jnp.array([0.5, 0.5, 0.0]), jnp.array([1, 0, 0])):.2f}")
        0.24
    """
    (lengths, targets), _ = widen(lengths, targets)
    check_targets(targets, lengths.shape)
    too_short = jnp.square(jnp.maximum(m_plus - lengths, 0))
    too_long = jnp.square(jnp.maximum(lengths - m_minus, 0))
    return (targets * too_short + down_weight * (1 - targets) * too_long).sum(-1)


def spread_loss(activations: ArrayLike, targets: ArrayLike, *, margin: ArrayLike = 0.9) -> Array:
    """Penalises each absent class whose activation is not a margin below each present one's.

    From Hinton, Sabour and Frosst (2018), summed over present classes t and absent ones k:

        max(0, margin - (a_t - a_k))^2

    Args:
        activations: Activations of the class capsules, `[..., J]`.
        targets: 1 for each class that is present and 0 for the others, `[..., J]`.
        margin: The required gap. The paper raises it from 0.2 to 0.9 to avoid dead capsules.

    Returns:
        The loss of each example, `[...]`.

    Example:
        >>> print(f"{spread_loss(jnp.array([0.7, 0.2, 0.0]), jnp.array([1, 0, 0])):.2f}")
        0.20
    """
    (a, targets), _ = widen(activations, targets)
    check_targets(targets, a.shape)
    shortfall = jnp.maximum(margin - (a[..., :, None] - a[..., None, :]), 0)
    pairs = targets[..., :, None] * (1 - targets[..., None, :])
    return (pairs * jnp.square(shortfall)).sum((-2, -1))


def reconstruction_loss(reconstructions: ArrayLike, images: ArrayLike) -> Array:
    """Returns the squared error, summed over the pixels and channels of each image.

    The paper weights this loss by 0.0005 on MNIST's 784 pixels. A weight of 0.392 / (H W C) keeps
    the same balance with the margin loss at any image size.

    Args:
        reconstructions: `[..., H, W, C]`.
        images: `[..., H, W, C]`.

    Returns:
        The loss of each example, `[...]`.

    Example:
        >>> print(reconstruction_loss(jnp.full((28, 28, 1), 0.5), jnp.ones((28, 28, 1))))
        196.0
    """
    (reconstructions, images), _ = widen(reconstructions, images)
    if images.ndim < 3 or reconstructions.shape != images.shape:
        raise ValueError(
            "reconstructions and images must both be [..., H, W, C], "
            f"got {reconstructions.shape} and {images.shape}"
        )
    return jnp.square(reconstructions - images).sum((-3, -2, -1))
