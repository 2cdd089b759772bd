"""The pure functions that one device computes in training and evaluation, and their state."""

import collections
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array, lax

from caps_jax.config import parts
from caps_jax.config.settings import Config
from caps_jax.config.user_code import is_user_code
from caps_jax.data.augmentation.augment import Augmentation
from caps_jax.data.dataset import Split
from caps_jax.data.decoding.images import centre_crop
from caps_jax.data.decoding.pixels import to_unit_range
from caps_jax.layers.routed import RoutedLayer
from caps_jax.mode import with_aux_losses
from caps_jax.models.backbones.backbone import Frozen
from caps_jax.models.classifier import RoutingTrace
from caps_jax.models.network import reseeded
from caps_jax.support.errors import RunError
from caps_jax.support.settings import Options, names_of, values_of
from caps_jax.tasks.registry import TASKS
from caps_jax.tasks.task import TRACED_SETTINGS, Hyperparameters, Metrics, Task
from caps_jax.training.optimizers import optimizer, schedule, trained_weights

TracedOptions = tuple[tuple[str, str], ...]  # The role of each option's part, and its name.
Rebuild = Callable[[Options], Any] | None


class State(NamedTuple):
    """`variables` are the network's batch statistics, and any frozen weights."""

    step: Array
    params: nnx.State
    variables: nnx.State
    optimizer: Any


def model_of(state: State) -> dict[Any, Any]:
    """Returns the parameters and the variables as one nested dict, as a checkpoint holds them."""
    return nnx.to_pure_dict(nnx.merge_state(state.params, state.variables))


def with_model(state: State, model: dict[Any, Any]) -> State:
    """Returns a copy of the state with the values of `model`, which may hold only some of them."""
    merged = nnx.merge_state(state.params, state.variables)
    merged = jax.tree.map(lambda x: x, merged)  # This copies the variables, which change below.
    nnx.replace_by_pure_dict(merged, model)
    params, variables = nnx.split_state(merged, nnx.Param, ...)
    return state._replace(params=params, variables=variables)


def to_trees(state: State) -> dict[str, Any]:
    leaves = zip(_leaf_names(state.optimizer), jax.tree.leaves(state.optimizer), strict=True)
    return {"model": model_of(state), "optimizer": dict(leaves) | {"step": state.step}}


def from_trees(trees: dict[str, Any], like: State) -> State:
    leaves = [trees["optimizer"][name] for name in _leaf_names(like.optimizer)]
    optimizer = jax.tree.unflatten(jax.tree.structure(like.optimizer), leaves)
    state = like._replace(step=trees["optimizer"]["step"], optimizer=optimizer)
    return with_model(state, trees["model"])


def _leaf_names(optimizer_state: Any) -> list[str]:
    """Returns a name such as "mu.conv.kernel" for each leaf. A repeated name is numbered.

    It leaves out the leaf's position in an `optax.chain`, and Flax's wrapper around a value, so
    that a checkpoint still fits when either library changes those.
    """
    names = []
    uses = collections.Counter(["step", ""])  # "step" is the run's own, and a name cannot be empty.
    for path, _ in jax.tree.leaves_with_path(optimizer_state):
        keys = tuple(key for key in path if not isinstance(key, jax.tree_util.SequenceKey))
        name = jax.tree_util.keystr(keys, simple=True, separator=".").removesuffix(".value")
        names.append(f"{name}-{uses[name]}" if uses[name] else name)
        uses[name] += 1
    return names


class _TracedSetting(nnx.Variable[Array]):
    """A hyperparameter that is put into a layer within a step. It is never saved."""


_VARIABLES = nnx.Not(nnx.Any(nnx.Param, nnx.RngState, _TracedSetting))
_MODEL_STREAM = 5  # Augmentation and dropout fold other numbers into an example's key.
_LOGGED_BY_THE_RUNNER = "step", "learning_rate", "warning", "coupling_entropy"


def make_task(
    config: Config,
    class_names: tuple[str, ...],
    class_counts: Any = (),
    cls: type[Task] | None = None,
) -> Task:
    """Returns the run's task. Only training needs `class_counts`. `cls` replaces --task's class."""
    return (cls or TASKS[str(config.task)])(
        class_names=class_names,
        class_counts=tuple(map(int, class_counts)),
        loss=config.loss,
        class_weights=config.class_weights,
        monitor=config.monitor,
        background=config.background,
        augmentation=Augmentation(**values_of(config, names_of(Augmentation))),
        own={
            role: functools.partial(parts.call_own, config, role)
            for role in parts.training_parts(config)
        },
    )


def without_traced_settings(config: Config) -> Config:
    """Resets the settings that a compiled step does not depend on, so that trials can share one."""
    defaults = values_of(Config, (*TRACED_SETTINGS, "workdir"))
    defaults["clip_norm"] = float(config.clip_norm > 0)  # Whether there is clipping is compiled in.
    if not _traces_agreement_scale(config):
        del defaults["agreement_scale"]
    for role, name in parts.training_parts(config).items():  # A user's code is given plain numbers.
        for option in parts.option_defaults(role, name):
            defaults.pop(option, None)
    return dataclasses.replace(config, **defaults)


def _traces_agreement_scale(config: Config) -> bool:
    """Returns whether the scale is traced. A user's code is always given a plain number."""
    if any(map(is_user_code, parts.parts_of(config).values())):
        return False
    taken = {*parts.settings_taken(config.model)} - parts.ignored_by_routing(config)
    return "agreement_scale" in taken


def _plus_aux_losses(metrics: Metrics, sown: nnx.State) -> Metrics:
    """Adds the mean of each array that was sown as an `AuxLoss` to the loss, and under its name."""
    terms: Metrics = {}
    for (*_, name), variable in nnx.to_flat_state(sown):
        if name in (*metrics, *_LOGGED_BY_THE_RUNNER) or str(name).startswith("validation_"):
            raise RunError(f"the runner logs a metric named {name}: give the AuxLoss another name")
        total = sum(jnp.mean(jnp.float32(x)) for x in jax.tree.leaves(variable))
        terms[str(name)] = terms.get(str(name), jnp.float32(0)) + total
    return metrics | terms | {"loss": metrics["loss"] + sum(terms.values())}


@dataclasses.dataclass
class Learner:
    """The parts of a run that are fixed when its steps are compiled, and the steps themselves.

    Attributes:
        graph, rng_state: The network's structure, and the shapes of its `nnx.RngState`.
        rebuild: Builds the network anew, with some options of its routing replaced by arrays.
    """

    graph: nnx.GraphDef
    rng_state: nnx.State
    config: Config
    total_steps: int
    task: Task
    rebuild: Rebuild = None

    @classmethod
    def of(
        cls, model: Any, config: Config, total_steps: int, task: Task, rebuild: Rebuild = None
    ) -> Self:
        rng_state = nnx.state(model, nnx.RngState)
        return cls(nnx.graphdef(model), rng_state, config, total_steps, task, rebuild)

    def __post_init__(self) -> None:
        # Each step has one `jit`, so that it is traced once for all of a sweep's devices.
        self.jitted_train = jax.jit(self.train, static_argnums=3)
        self.jitted_evaluate, self.jitted_trace = jax.jit(self.evaluate), jax.jit(self.trace)

    def initial_state(self, model: nnx.Module) -> State:
        state = self.weights_of(model)
        tx = optimizer(self.config, self.total_steps, Hyperparameters.of(self.config))
        return state._replace(optimizer=tx.init(state.params))

    @staticmethod
    def weights_of(model: nnx.Module) -> State:
        """Returns a state without an optimiser, which is enough for evaluation."""
        params, variables = nnx.state(model, nnx.Param, _VARIABLES)
        return State(jnp.int32(0), params, variables, None)

    def train(
        self, state: State, hyper: Hyperparameters, batch: Split, axis_name: str | None
    ) -> tuple[State, Metrics]:
        """Takes one step. The devices along any `axis_name` each hold a part of the batch."""
        grads, variables, metrics = self.gradients(state, hyper, batch, axis_name)
        rate = hyper.learning_rate * schedule(self.config, self.total_steps)(state.step)
        tx = optimizer(self.config, self.total_steps, hyper, state.step)
        updates, optimizer_state = tx.update(grads, state.optimizer, state.params)
        params = optax.apply_updates(state.params, updates)
        new_state = State(state.step + 1, params, variables, optimizer_state)
        return new_state, metrics | {"learning_rate": rate}

    def gradients(
        self, state: State, hyper: Hyperparameters, batch: Split, axis_name: str | None
    ) -> tuple[nnx.State, nnx.State, Metrics]:
        """Returns the gradient of the batch's mean loss, the new variables and the mean metrics."""
        # An example's key follows from its place in the whole batch, whichever device has it.
        first = lax.axis_index(axis_name) * batch.size if axis_name else 0
        key = jax.random.fold_in(jax.random.key(hyper.seed), state.step)
        keys = jax.vmap(jax.random.fold_in, (None, 0))(key, first + jnp.arange(batch.size))
        progress = state.step / max(1, self.total_steps - 1)

        def mean_loss(params: nnx.State) -> tuple[Array, tuple[nnx.State, Metrics]]:
            model_key = jax.random.fold_in(keys[0], _MODEL_STREAM)
            model = self._merged(state._replace(params=params), hyper, model_key)
            model.train()
            # Statistics of the whole batch make the result independent of the devices.
            model.set_attributes(nnx.BatchNorm, axis_name=axis_name, raise_if_not_found=False)
            loss = functools.partial(self.task.train_loss, model, hyper, batch, keys, progress)
            each, sown = with_aux_losses(model, loss)
            metrics = _plus_aux_losses(jax.tree.map(jnp.mean, each), sown)
            # What a module adds to itself during the call is no part of the state.
            known = {path for path, _ in nnx.to_flat_state(state.variables)}
            return metrics["loss"], (nnx.state(model, lambda path, _: path in known), metrics)

        weights = trained_weights(state.params, state.optimizer)
        grads, (variables, metrics) = jax.grad(mean_loss, has_aux=True)(weights)

        def mean(x: Any) -> Any:
            """A frozen weight or a counter is the same on every device, and stays as it is."""
            differs = not isinstance(x, Frozen) and jnp.issubdtype(x.dtype, jnp.inexact)
            return lax.pmean(x, axis_name) if differs else x

        if not axis_name:
            return grads, variables, metrics
        grads, metrics = lax.pmean((grads, metrics), axis_name)
        variables = jax.tree.map(mean, variables, is_leaf=lambda x: isinstance(x, Frozen))
        return grads, variables, metrics

    def evaluate(self, state: State, hyper: Hyperparameters, batch: Split) -> tuple[Metrics, Any]:
        return self.task.evaluate(self.model(state, hyper), hyper, batch)

    def features(self, state: State, images: np.ndarray) -> Array:
        """Returns the output of a frozen stem."""
        model = self.model(state, Hyperparameters.of(self.config))
        return model.features(to_unit_range(images)).astype(jnp.float32)

    def trace(self, state: State, hyper: Hyperparameters, images: np.ndarray) -> RoutingTrace:
        model = self.model(state, hyper)
        return model.trace(to_unit_range(centre_crop(images, model.image_shape)))

    def model(self, state: State, hyper: Hyperparameters) -> Any:
        """Returns the network in evaluation mode."""
        model = self._merged(state, hyper, jax.random.key(0))
        model.eval()
        if self.config.eval_routing_iters:
            model.set_routing_iters(self.config.eval_routing_iters)
        return model

    def _merged(self, state: State, hyper: Hyperparameters, key: Array) -> Any:
        rng_state = reseeded(self.rng_state, key)
        model = nnx.merge(self.graph, state.params, state.variables, rng_state, copy=True)
        # The network is built anew, since a constructor may have done anything with an option.
        if self.rebuild and "routing" in hyper.options:
            merged = model
            model = self.rebuild(hyper.options["routing"])
            nnx.update(model, nnx.state(merged))
        if _traces_agreement_scale(self.config):
            for _, layer in nnx.iter_graph(model):
                if isinstance(layer, RoutedLayer):
                    layer.agreement_scale = nnx.data(_TracedSetting(hyper.agreement_scale))
        return model
