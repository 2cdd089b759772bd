"""Builds the optax optimiser and the learning-rate schedule that a run's settings describe."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from caps_jax.config.settings import Config
from caps_jax.models.backbones.backbone import Pretrained


def optimizer(
    config: Config,
    learning_rate: ArrayLike = 0.0,
    weight_decay: ArrayLike = 0.0,
    clip_norm: ArrayLike = 0.0,
) -> optax.GradientTransformation:
    """Returns the run's optimiser. The three numbers may be traced, and do not affect its state."""
    b1, b2 = config.adam_b1, config.adam_b2
    l2_penalty = optax.add_decayed_weights(weight_decay)
    tx = {
        "adam": optax.chain(l2_penalty, optax.adam(learning_rate, b1, b2)),
        "adamw": optax.adamw(learning_rate, b1, b2, weight_decay=weight_decay),
        "sgd": optax.chain(l2_penalty, optax.sgd(learning_rate, momentum=b1)),
        "lion": optax.lion(learning_rate, b1, b2, weight_decay=weight_decay),
    }[config.optimizer]
    if config.clip_norm:
        tx = optax.chain(optax.clip_by_global_norm(clip_norm), tx)
    if config.finetune:
        tx = optax.chain(tx, optax.masked(optax.scale(config.finetune_rate), _is_pretrained))
    return averaged(tx, config.average) if config.average else tx


def warmup_steps(config: Config, total_steps: int) -> int:
    return int(config.warmup * total_steps)


def schedule(config: Config, total_steps: int) -> optax.Schedule:
    """Returns the schedule as a fraction of the peak rate. It is above 0 at every step."""
    warmup = warmup_steps(config, total_steps)
    rest = max(1, total_steps - warmup)
    decay = {
        "linear": optax.linear_schedule(1.0, 0.0, rest),
        "cosine": optax.cosine_decay_schedule(1.0, rest),
        "exponential": optax.exponential_decay(1.0, 2000, 0.96, end_value=1e-3),
        "constant": optax.constant_schedule(1.0),
    }[config.schedule]
    rise = optax.linear_schedule(1 / (warmup + 1), 1.0, max(1, warmup))
    return optax.join_schedules([rise, decay], [warmup])


class AveragedState(NamedTuple):
    """`inner` is the wrapped optimiser's state. `lead` is the trained weights less their mean."""

    inner: Any
    steps: Array
    lead: Any


def averaged(tx: optax.GradientTransformation, fraction: float) -> optax.GradientTransformation:
    """Wraps an optimiser so that the parameters are a running mean of the weights that it trains.

    The mean is then what is evaluated, saved and loaded, and gradients must be taken at
    `trained_weights`. The weights of step n + 1 enter the mean with a weight of
    1 / (1 + fraction n). So a fraction of 1 gives the plain mean, without the initial weights.
    """

    def init(params: Any) -> AveragedState:
        return AveragedState(tx.init(params), jnp.int32(0), optax.tree.zeros_like(params))

    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, AveragedState]:
        updates, inner = tx.update(grads, state.inner, trained_weights(params, state))
        gap, weight = optax.tree.add(state.lead, updates), 1 / (1 + fraction * state.steps)
        lead = optax.tree.scale(1 - weight, gap)
        return optax.tree.scale(weight, gap), AveragedState(inner, state.steps + 1, lead)

    return optax.GradientTransformation(init, update)


def trained_weights(params: Any, optimizer_state: Any) -> Any:
    """Returns the weights at which the next gradient is taken."""
    is_averaged = isinstance(optimizer_state, AveragedState)
    return optax.tree.add(params, optimizer_state.lead) if is_averaged else params


def _is_pretrained(params: Any) -> Any:
    return jax.tree.map(
        lambda x: isinstance(x, Pretrained), params, is_leaf=lambda x: isinstance(x, nnx.Variable)
    )
