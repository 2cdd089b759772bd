"""Weight averaging, as the last part of an optimiser.

The parameters of a run are the average, so that is what is evaluated, saved and loaded. Gradients
are taken at the weights that are averaged, which lie a `lead` ahead.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array


class Averaged(NamedTuple):
    """An optimiser's own state, and the trained weights less their average."""

    inner: Any
    steps: Array
    lead: Any


def averaged(optimizer: optax.GradientTransformation, share: float) -> optax.GradientTransformation:
    """The weights of step n + 1 enter the mean with a weight of 1 / (1 + share n).

    So a share of 1 gives the plain mean of all steps, and the mean forgets the initial weights.
    """

    def init(params: Any) -> Averaged:
        return Averaged(optimizer.init(params), jnp.int32(0), optax.tree.zeros_like(params))

    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, Averaged]:
        moves, inner = optimizer.update(grads, state.inner, trained_weights(params, state))
        gap, weight = optax.tree.add(state.lead, moves), 1 / (1 + share * state.steps)
        lead = optax.tree.scale(1 - weight, gap)
        return optax.tree.scale(weight, gap), Averaged(inner, state.steps + 1, lead)

    return optax.GradientTransformation(init, update)


def trained_weights(params: Any, optimizer_state: Any) -> Any:
    """Where the next gradient is taken."""
    is_averaged = isinstance(optimizer_state, Averaged)
    return optax.tree.add(params, optimizer_state.lead) if is_averaged else params
