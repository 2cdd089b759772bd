"""Builds the optax optimiser and the learning-rate schedule that a run's settings describe."""

from collections.abc import Callable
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
from caps_jax.support.errors import RunError, one_line
from caps_jax.tasks.task import Hyperparameters

# Each takes the learning rate, --adam_b1, --adam_b2 and --weight_decay.
_BUILT_IN: dict[str, Callable[..., optax.GradientTransformation]] = {
    "adam": lambda rate, b1, b2, decay: _with_l2_penalty(decay, optax.adam(rate, b1, b2)),
    "adamw": lambda rate, b1, b2, decay: optax.adamw(rate, b1, b2, weight_decay=decay),
    "sgd": lambda rate, b1, b2, decay: _with_l2_penalty(decay, optax.sgd(rate, momentum=b1)),
    "lion": lambda rate, b1, b2, decay: optax.lion(rate, b1, b2, weight_decay=decay),
}
# The paper's code multiplies the rate by 0.96 every 2,000 steps, down to a thousandth of it.
_DECAY_RATE, _DECAY_STEPS, _DECAY_END = 0.96, 2000, 1e-3
# Each takes the number of steps after the warm-up, and starts at 1.
_DECAYS: dict[str, Callable[[int], optax.Schedule]] = {
    "linear": lambda steps: optax.linear_schedule(1.0, 0.0, steps),
    "cosine": lambda steps: optax.cosine_decay_schedule(1.0, steps),
    "exponential": lambda _: optax.exponential_decay(
        1.0, _DECAY_STEPS, _DECAY_RATE, end_value=_DECAY_END
    ),
    "constant": lambda _: optax.constant_schedule(1.0),
}
# The states of optimisers whose weights are at times not the ones to evaluate.
_DETOURING = {optax.LookaheadState: "lookahead", optax.contrib.SAMState: "sam"}


def optimizer(
    config: Config, total_steps: int, hyper: Hyperparameters, step: ArrayLike = 0
) -> optax.GradientTransformation:
    """Returns the run's optimiser at a step. `hyper` and `step` may be traced."""
    rate = hyper.learning_rate * schedule(config, total_steps)(step)
    if config.optimizer in _BUILT_IN:
        tx = _BUILT_IN[config.optimizer](rate, config.adam_b1, config.adam_b2, hyper.weight_decay)
    else:
        tx = _own_optimizer(config, rate)
        if "weight_decay" not in option_values(config, "optimizer"):
            tx = _with_l2_penalty(hyper.weight_decay, tx)
    if config.clip_norm:
        tx = optax.chain(optax.clip_by_global_norm(hyper.clip_norm), tx)
    if config.finetune:
        tx = optax.chain(tx, optax.masked(optax.scale(config.finetune_rate), _is_pretrained))
    return averaged(tx, config.average) if config.average else _at_evaluation_weights(tx)


def _with_l2_penalty(
    decay: ArrayLike, tx: optax.GradientTransformation
) -> optax.GradientTransformation:
    return optax.chain(optax.add_decayed_weights(decay), tx)


def _own_optimizer(config: Config, rate: ArrayLike) -> optax.GradientTransformation:
    """Wraps a user's optimiser so that its state holds any random keys as integers, to be saved.

    Its schedule ignores the optimiser's own count, which `optax.MultiSteps` lets fall behind.
    """
    name = f"--optimizer={config.optimizer}"
    try:
        tx = call_own(config, "optimizer", lambda _: rate)
    except TypeError as error:
        hint = "Its learning rate is a schedule, which is a function of the step"
        raise RunError(f"{name} failed ({one_line(error)}). {hint}") from error
    if not hasattr(tx, "init") or not hasattr(tx, "update"):
        raise RunError(f"{name} must return an optax transformation")

    def is_key(x: Any) -> bool:
        return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)

    def stored(state: Any) -> Any:
        state = jax.tree.map(jnp.asarray, state)
        return jax.tree.map(lambda x: jax.random.key_data(x) if is_key(x) else x, state)

    def restored(x: Array, like: Any) -> Array:
        return jax.random.wrap_key_data(x) if is_key(like) else x

    def init(params: Any) -> Any:
        state = tx.init(params)
        _check_state(config, state, params)
        return stored(state)

    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        state = jax.tree.map(restored, state, jax.eval_shape(tx.init, params))
        try:
            updates, state = tx.update(grads, state, params)
        except (TypeError, ValueError) as error:
            raise RunError(
                f"{name} failed ({one_line(error)}). Its update is given the gradients, its state "
                "and the weights, and never the loss: choose one that needs no loss"
            ) from error
        return updates, stored(state)

    return optax.GradientTransformation(init, update)


def _check_state(config: Config, state: Any, params: Any) -> None:
    """Refuses an optimiser under which the wrong weights would be tested and saved."""
    name = f"--optimizer={config.optimizer}"
    for kind, method in _DETOURING.items():
        if _parts_of(state, kind):
            raise RunError(f"{name} uses {method}, which the runner cannot: leave that out")
    for part in _parts_of(state, optax.contrib.ScheduleFreeState):
        is_partial = len(jax.tree.leaves(part.z)) < len(jax.tree.leaves(params))
        if is_partial or config.average or config.finetune:
            raise RunError(
                f"{name} is schedule-free, so it must train all weights by itself, with neither "
                "--average nor --finetune"
            )


def _parts_of(state: Any, kind: type) -> list[Any]:
    """Returns the states of one kind that are nested in an optimiser's state."""
    leaves = jax.tree.leaves(state, is_leaf=lambda x: isinstance(x, kind))
    return [x for x in leaves if isinstance(x, kind)]


def _at_evaluation_weights(tx: optax.GradientTransformation) -> optax.GradientTransformation:
    """Keeps the parameters at the weights to evaluate, which a schedule-free optimiser does not."""

    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        weights = trained_weights(params, state)
        updates, state = tx.update(grads, state, weights)
        for part in _parts_of(state, optax.contrib.ScheduleFreeState):
            weights = optax.apply_updates(weights, updates)
            updates = optax.tree.sub(optax.contrib.schedule_free_eval_params(part, weights), params)
        return updates, state

    return optax.GradientTransformation(tx.init, update)


def warmup_steps(config: Config, total_steps: int) -> int:
    return int(config.warmup * total_steps)


def schedule(config: Config, total_steps: int) -> optax.Schedule:
    """Returns the schedule as a fraction of the peak rate. It is above 0 at every step."""
    warmup = warmup_steps(config, total_steps)
    decay = _DECAYS[config.schedule](max(1, total_steps - warmup))
    rise = optax.linear_schedule(1 / (warmup + 1), 1.0, max(1, warmup))
    return optax.join_schedules([rise, decay], [warmup])


class AveragedState(NamedTuple):
    """The state of `averaged`.

    Attributes:
        inner: The state of the optimiser that it wraps.
        lead: The difference between the trained and the averaged weights.
    """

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
        gap = optax.tree.add(state.lead, updates)  # It leads from the old mean to the new weights.
        weight = 1 / (1 + fraction * state.steps)
        lead = optax.tree.scale(1 - weight, gap)
        return optax.tree.scale(weight, gap), AveragedState(inner, state.steps + 1, lead)

    return optax.GradientTransformation(init, update)


def trained_weights(params: Any, optimizer_state: Any) -> Any:
    """Returns the weights at which the next gradient is taken."""
    if isinstance(optimizer_state, AveragedState):
        return optax.tree.add(params, optimizer_state.lead)
    schedule_free = _parts_of(optimizer_state, optax.contrib.ScheduleFreeState)
    if schedule_free:
        return optax.incremental_update(params, schedule_free[0].z, schedule_free[0].b1)
    return params


def _is_pretrained(params: Any) -> Any:
    return jax.tree.map(
        lambda x: isinstance(x, Pretrained), params, is_leaf=lambda x: isinstance(x, nnx.Variable)
    )
