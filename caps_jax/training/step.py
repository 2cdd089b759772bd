"""What one device computes: the loss, a training step and an evaluation step."""

import dataclasses
import functools
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array, lax

from caps_jax.data.dataset import Split
from caps_jax.layers.routed import RoutedLayer
from caps_jax.models import streams
from caps_jax.models.classifier import RoutingTrace
from caps_jax.models.images import centre_crop
from caps_jax.models.network import Network
from caps_jax.models.pixels import to_unit_range
from caps_jax.pretrained.backbone import Frozen
from caps_jax.tasks.table import TASKS
from caps_jax.tasks.task import Classes, Task
from caps_jax.training.averaging import trained_weights
from caps_jax.training.config import Config
from caps_jax.training.hyperparameters import Hyperparameters, Metrics
from caps_jax.training.optimizers import optimizer, schedule


class _Traced(nnx.Variable[Array]):
    """A hyperparameter within a network. It is not saved."""


_STATISTICS = nnx.Not(nnx.Any(nnx.Param, nnx.RngState, _Traced))


class State(NamedTuple):
    """A run's saved state. `variables` are the network's batch statistics."""

    step: Array
    params: nnx.State
    variables: nnx.State
    optimizer: Any


@dataclasses.dataclass(frozen=True)
class Learner:
    """The parts of a run that are fixed when its steps are compiled."""

    graph: nnx.GraphDef
    config: Config
    total_steps: int
    random: nnx.State = dataclasses.field(default_factory=lambda: nnx.State({}))  # only its shapes
    task_name: str = Network.task
    classes: Classes = dataclasses.field(default_factory=Classes)

    @classmethod
    def of(
        cls,
        model: Any,
        config: Config,
        total_steps: int,
        task: str | None = None,
        classes: Classes | None = None,
    ) -> Self:
        """By default the task is the network's own."""
        random = nnx.state(model, nnx.RngState)
        return cls(
            nnx.graphdef(model),
            config,
            total_steps,
            random,
            task or model.task,
            classes or Classes(),
        )

    @property
    def task(self) -> Task:
        return TASKS[self.task_name](self.config, self.classes)

    @functools.cached_property
    def jitted_train(self) -> Any:
        """`train`, which is then traced once for all the devices that it is compiled for."""
        return jax.jit(self.train, static_argnums=3)

    @functools.cached_property
    def jitted_evaluate(self) -> Any:
        return jax.jit(self.evaluate)

    @functools.cached_property
    def jitted_trace(self) -> Any:
        return jax.jit(self.trace)

    def initial_state(self, model: nnx.Module) -> State:
        state = self.weights_of(model)
        return state._replace(optimizer=optimizer(self.config).init(state.params))

    @staticmethod
    def weights_of(model: nnx.Module) -> State:
        """A state that is enough for evaluation."""
        params, variables = nnx.state(model, nnx.Param, _STATISTICS)
        return State(jnp.int32(0), params, variables, None)

    def train(
        self, state: State, hyper: Hyperparameters, batch: Split, shared_over: str | None
    ) -> tuple[State, Metrics]:
        """One step. Devices along the axis `shared_over` hold parts of one batch of one run."""
        grads, variables, metrics = self.gradients(state, hyper, batch, shared_over)
        rate = hyper.learning_rate * schedule(self.config, self.total_steps, state.step)
        descent = optimizer(self.config, rate, hyper.weight_decay, hyper.clip_norm)
        moves, moments = descent.update(grads, state.optimizer, state.params)
        params = optax.apply_updates(state.params, moves)
        new_state = State(state.step + 1, params, variables, moments)
        return new_state, metrics | {"learning_rate": rate}

    def gradients(
        self, state: State, hyper: Hyperparameters, batch: Split, shared_over: str | None
    ) -> tuple[nnx.State, nnx.State, Metrics]:
        """The gradient of an augmented batch's mean loss, the new variables, and mean metrics."""
        # An example's key follows from its place in the whole batch, whichever device has it.
        first = lax.axis_index(shared_over) * batch.size if shared_over else 0
        key = jax.random.fold_in(jax.random.key(hyper.seed), state.step)
        keys = jax.vmap(jax.random.fold_in, (None, 0))(key, first + jnp.arange(batch.size))
        progress = state.step / max(1, self.total_steps - 1)

        def mean_loss(params: nnx.State) -> tuple[Array, tuple[nnx.State, Metrics]]:
            model = self._merged(
                state._replace(params=params), hyper, jax.random.fold_in(keys[0], 5)
            )
            model.train()
            # Statistics of the whole batch make the result independent of the devices.
            model.set_attributes(nnx.BatchNorm, axis_name=shared_over, raise_if_not_found=False)
            each = self.task.train_loss(model, hyper, batch, keys, progress)
            metrics = jax.tree.map(jnp.mean, each)
            return metrics["loss"], (nnx.state(model, _STATISTICS), metrics)

        weights = trained_weights(state.params, state.optimizer)
        grads, (variables, metrics) = jax.grad(mean_loss, has_aux=True)(weights)

        def mean(x: Any) -> Any:
            """A frozen weight or a counter is the same on every device, and stays as it is."""
            differs = not isinstance(x, Frozen) and jnp.issubdtype(x.dtype, jnp.inexact)
            return lax.pmean(x, shared_over) if differs else x

        if not shared_over:
            return grads, variables, metrics
        grads, metrics = lax.pmean((grads, metrics), shared_over)
        return (
            grads,
            jax.tree.map(mean, variables, is_leaf=lambda x: isinstance(x, Frozen)),
            metrics,
        )

    def evaluate(self, state: State, hyper: Hyperparameters, batch: Split) -> tuple[Metrics, Any]:
        return self.task.evaluate(self.model(state, hyper), hyper, batch)

    def features(self, state: State, images: np.ndarray) -> Array:
        model = self.model(state, Hyperparameters.of(self.config, images.shape[1:]))
        return model.features(to_unit_range(images)).astype(jnp.float32)

    def trace(self, state: State, hyper: Hyperparameters, images: np.ndarray) -> RoutingTrace:
        model = self.model(state, hyper)
        return model.trace(to_unit_range(centre_crop(images, model.image_shape)))

    def model(self, state: State, hyper: Hyperparameters) -> Any:
        """The network in evaluation mode."""
        model = self._merged(state, hyper, jax.random.key(0))
        model.eval()
        if self.config.eval_routing_iters:
            model.set_attributes(iters=self.config.eval_routing_iters, raise_if_not_found=False)
        return model

    def _merged(self, state: State, hyper: Hyperparameters, key: Array) -> Any:
        random = streams.seeded(self.random, key)
        model = nnx.merge(self.graph, state.params, state.variables, random, copy=True)
        if self.config.traces_agreement_scale:
            for _, layer in nnx.iter_graph(model):
                if isinstance(layer, RoutedLayer):
                    layer.agreement_scale = nnx.data(_Traced(hyper.agreement_scale))
        return model
