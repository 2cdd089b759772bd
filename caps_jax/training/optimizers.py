"""optax's optimisers and schedules, put together so that their numbers can be traced."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from caps_jax.pretrained.backbone import Pretrained
from caps_jax.training.averaging import averaged
from caps_jax.training.config import Config


class _Kind(NamedTuple):
    """`direction` takes b1 and b2. Decay that is not `decoupled` is added to the gradient."""

    direction: Callable[[float, float], optax.GradientTransformation]
    decoupled: bool = False
    weight_decay: float = 0.0  # optax's default


_KINDS = {
    "adam": _Kind(optax.scale_by_adam),
    "adamw": _Kind(optax.scale_by_adam, True, 1e-4),
    "sgd": _Kind(lambda momentum, _: optax.trace(momentum)),
    "lion": _Kind(optax.scale_by_lion, True, 1e-3),
}


def weight_decay(config: Config) -> float:
    asked = config.weight_decay
    return _KINDS[config.optimizer].weight_decay if asked is None else asked


def optimizer(
    config: Config, rate: ArrayLike = 0.0, decay: ArrayLike = 0.0, clip_norm: ArrayLike = 0.0
) -> optax.GradientTransformation:
    """Its state is the direction's alone: `optax.chain` would rename the leaves in checkpoints."""
    kind = _KINDS[config.optimizer]
    direction = kind.direction(config.adam_b1, config.adam_b2)

    def slowed(move: Any) -> Any:
        is_pretrained = isinstance(move, Pretrained)
        return optax.tree.scale(config.finetune_rate, move) if is_pretrained else move

    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        if config.clip_norm:
            grads, _ = optax.clip_by_global_norm(clip_norm).update(grads, optax.EmptyState())
        if not kind.decoupled:
            grads = optax.tree.add_scale(grads, decay, params)
        moves, state = direction.update(grads, state)
        if kind.decoupled:
            moves = optax.tree.add_scale(moves, decay, params)
        if config.finetune:
            moves = jax.tree.map(slowed, moves, is_leaf=lambda x: isinstance(x, Pretrained))
        return optax.tree.scale(-jnp.asarray(rate), moves), state

    descent = optax.GradientTransformation(direction.init, update)
    return averaged(descent, config.average) if config.average else descent


def warmup_steps(config: Config, total_steps: int) -> int:
    return int(config.warmup * total_steps)


def schedule(config: Config, total_steps: int, step: Array) -> Array:
    """The share of the peak rate. It is above 0 on every step, however short the run."""
    warmup = warmup_steps(config, total_steps)
    rest = max(1, total_steps - warmup)
    decay = {
        "linear": optax.linear_schedule(1.0, 0.0, rest),
        "cosine": optax.cosine_decay_schedule(1.0, rest),
        "exponential": optax.exponential_decay(1.0, 2000, 0.96, end_value=1e-3),
        "constant": optax.constant_schedule(1.0),
    }[config.schedule]
    return jnp.where(step < warmup, (step + 1) / (warmup + 1), decay(step - warmup))
