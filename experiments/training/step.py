"""What one device computes: the loss, a training step and an evaluation step."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array, lax

from caps_jax import CapsNet, CapsNetOutput, margin_loss, reconstruction_loss
from caps_jax.models.images import centre_crop
from caps_jax.models.trained import predicted, to_unit_range
from experiments.data.dataset import Split
from experiments.training.config import Config
from experiments.training.health import Inside, look_inside

Metrics = dict[str, Array]


class State(NamedTuple):
    """`variables` is whatever a model holds besides parameters, such as batch statistics."""

    step: Array
    params: nnx.State
    variables: nnx.State
    optimizer: Any


class Hyperparameters(NamedTuple):
    """The settings that are traced, so that runs which differ in them share a compiled step."""

    learning_rate: Array
    m_plus: Array
    m_minus: Array
    down_weight: Array
    reconstruction_weight: Array
    seed: Array

    @classmethod
    def of(cls, config: Config, image_shape: tuple[int, ...]) -> "Hyperparameters":
        weight = config.weight_of_reconstruction(image_shape)
        numbers = config.learning_rate, config.m_plus, config.m_minus, config.down_weight, weight
        return cls._make([*map(np.float32, numbers), np.uint32(config.seed)])


@dataclasses.dataclass(frozen=True)
class Learner:
    """The parts of a run that are fixed when its steps are compiled."""

    graph: nnx.GraphDef
    config: Config
    num_classes: int
    total_steps: int

    @property
    def optimizer(self) -> optax.GradientTransformation:
        return optax.scale_by_adam(self.config.adam_b1, self.config.adam_b2)

    def initial_state(self, model: nnx.Module) -> State:
        params, variables = nnx.state(model, nnx.Param, ...)
        return State(jnp.int32(0), params, variables, self.optimizer.init(params))

    def schedule(self, step: Array) -> Array:
        """The share of the peak rate. It is above 0 on every step, however short the run."""
        warmup = int(self.config.warmup * self.total_steps)
        rest = max(1, self.total_steps - warmup)
        decay = {
            "linear": optax.linear_schedule(1.0, 0.0, rest),
            "cosine": optax.cosine_decay_schedule(1.0, rest),
            "exponential": optax.exponential_decay(1.0, 2000, 0.96, end_value=1e-3),
        }[self.config.schedule]
        return jnp.where(step < warmup, (step + 1) / (warmup + 1), decay(step - warmup))

    def train(
        self, state: State, hyper: Hyperparameters, batch: Split, shared_over: str | None
    ) -> tuple[State, Metrics]:
        """One step. Devices along the axis `shared_over` hold parts of one batch of one run."""
        grads, variables, metrics = self.gradients(state, hyper, batch, shared_over)
        rate = hyper.learning_rate * self.schedule(state.step)
        directions, optimizer = self.optimizer.update(grads, state.optimizer)
        params = optax.apply_updates(state.params, optax.tree.scale(-rate, directions))
        new_state = State(state.step + 1, params, variables, optimizer)
        return new_state, metrics | {"learning_rate": rate}

    def gradients(
        self, state: State, hyper: Hyperparameters, batch: Split, shared_over: str | None
    ) -> tuple[nnx.State, nnx.State, Metrics]:
        """The gradient of an augmented batch's mean loss, the new variables, and mean metrics."""
        # An example's key follows from its place in the whole batch, whichever device has it.
        first = lax.axis_index(shared_over) * batch.size if shared_over else 0
        key = jax.random.fold_in(jax.random.key(hyper.seed), state.step)
        keys = jax.vmap(jax.random.fold_in, (None, 0))(key, first + jnp.arange(batch.size))
        images = jax.vmap(self.config.augmentation)(keys, batch.images)

        def mean_loss(params: nnx.State) -> tuple[Array, tuple[nnx.State, Metrics]]:
            model = nnx.merge(self.graph, params, state.variables, copy=True)
            model.train()
            output = model(images, _targets(batch.labels, self.num_classes))
            metrics = jax.tree.map(jnp.mean, score(output, images, batch.labels, hyper))
            return metrics["loss"], (nnx.state(model, nnx.Not(nnx.Param)), metrics)

        grads, (variables, metrics) = jax.grad(mean_loss, has_aux=True)(state.params)
        results = grads, variables, metrics
        return lax.pmean(results, shared_over) if shared_over else results

    def evaluate(
        self, state: State, hyper: Hyperparameters, batch: Split
    ) -> tuple[Metrics, CapsNetOutput]:
        """Each example's metrics and outputs. The model never sees the labels."""
        images = self._unaugmented(batch.images)
        output = self.model(state)(images)
        return score(output, images, batch.labels, hyper), output

    def look_inside(self, state: State, images: np.ndarray) -> Inside:
        return look_inside(self.model(state), self._unaugmented(images))

    def model(self, state: State) -> CapsNet:
        """For evaluation."""
        model = nnx.merge(self.graph, state.params, state.variables, copy=True)
        model.eval()
        return model

    def _unaugmented(self, images: np.ndarray) -> Array:
        return to_unit_range(centre_crop(images, self.config.cropped(images.shape[1:])))


def _targets(labels: np.ndarray, num_classes: int) -> Array:
    return jax.nn.one_hot(labels, num_classes) if labels.ndim == 1 else jnp.float32(labels)


def score(
    output: CapsNetOutput, images: Array, labels: np.ndarray, hyper: Hyperparameters
) -> Metrics:
    """The loss of each example, its two terms, and whether all of its labels are right."""
    right = predicted(output.lengths, multi_label=labels.ndim == 2) == labels
    margin = margin_loss(
        output.lengths,
        _targets(labels, output.lengths.shape[-1]),
        m_plus=hyper.m_plus,
        m_minus=hyper.m_minus,
        down_weight=hyper.down_weight,
    )
    if output.reconstructions is None:
        reconstruction = jnp.zeros_like(margin)
    else:
        reconstruction = reconstruction_loss(output.reconstructions, images)
    return {
        "loss": margin + hyper.reconstruction_weight * reconstruction,
        "margin_loss": margin,
        "reconstruction_loss": reconstruction,
        "accuracy": right.reshape(len(labels), -1).all(1).astype(jnp.float32),
        "mean_length": output.lengths.mean(-1, dtype=jnp.float32),
    }
