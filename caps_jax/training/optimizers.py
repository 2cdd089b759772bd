"""Builds the optax optimiser and the learning-rate schedule that a run's settings describe."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from caps_jax.config.parts import call_own, option_values
from caps_jax.config.settings import Config
from caps_jax.models.backbones.backbone import Pretrained
from caps_jax.support.errors import RunError
from caps_jax.tasks.task import Hyperparameters


def optimizer(
    config: Config, total_steps: int, hyper: Hyperparameters, step: ArrayLike = 0
) -> optax.GradientTransformation:
    """Returns the run's optimiser at a step. `hyper` and `step` may be traced."""

    def rate_at(step: ArrayLike) -> Array:
        return hyper.learning_rate * schedule(config, total_steps)(step)

    rate, b1, b2, decay = rate_at(step), config.adam_b1, config.adam_b2, hyper.weight_decay
    l2_penalty = optax.add_decayed_weights(decay)
    tx = {
        "adam": optax.chain(l2_penalty, optax.adam(rate, b1, b2)),
        "adamw": optax.adamw(rate, b1, b2, weight_decay=decay),
        "sgd": optax.chain(l2_penalty, optax.sgd(rate, momentum=b1)),
        "lion": optax.lion(rate, b1, b2, weight_decay=decay),
    }.get(config.optimizer)
    if tx is None:
        tx = _own_optimizer(config, rate_at)
        if "weight_decay" not in option_values(config, "optimizer"):
            tx = optax.chain(l2_penalty, tx)
    if config.clip_norm:
        tx = optax.chain(optax.clip_by_global_norm(hyper.clip_norm), tx)
    if config.finetune:
        tx = optax.chain(tx, optax.masked(optax.scale(config.finetune_rate), _is_pretrained))
    return averaged(tx, config.average) if config.average else tx


def _own_optimizer(config: Config, rate: optax.Schedule) -> optax.GradientTransformation:
    """Wraps a user's optimiser so that its state holds any random keys as integers, to be saved."""
    tx = call_own(config, "optimizer", rate)
    if not hasattr(tx, "init") or not hasattr(tx, "update"):
        raise RunError(f"--optimizer={config.optimizer} must return an optax transformation")

    def is_key(x: Any) -> bool:
        return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)

    def stored(state: Any) -> Any:
        state = jax.tree.map(jnp.asarray, state)
        return jax.tree.map(lambda x: jax.random.key_data(x) if is_key(x) else x, state)

    def restored(x: Array, like: Any) -> Array:
        return jax.random.wrap_key_data(x) if is_key(like) else x

    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        state = jax.tree.map(restored, state, jax.eval_shape(tx.init, params))
        updates, state = tx.update(grads, state, params)
        return updates, stored(state)

    return optax.GradientTransformation(lambda params: stored(tx.init(params)), update)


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
