"""Turns settings into the arguments of a network, and builds the network from those."""

import contextlib
import dataclasses
from typing import Any

import jax
import numpy as np
from flax import nnx

from caps_jax.config import user_code
from caps_jax.config.parts import (
    UNSCALED,
    find_routing,
    ignored_by_routing,
    option_values,
    parts_of,
    settings_of_options,
    settings_taken,
    to_argument,
)
from caps_jax.config.recipes import MODELS, Recipe, argument_names
from caps_jax.config.settings import Config
from caps_jax.config.user_code import NETWORK_ROLES, is_user_code
from caps_jax.data.dataset import Dataset
from caps_jax.data.decoding.scale import Scale
from caps_jax.losses import AuxLoss
from caps_jax.mode import ignoring_sown_values, keep_arrays_as_data
from caps_jax.models.backbones import hub
from caps_jax.models.backbones.backbone import Backbone
from caps_jax.models.network import Network, Supervised
from caps_jax.models.own import ADAPTERS, OwnModel
from caps_jax.support.errors import RunError
from caps_jax.support.settings import Options, Settings
from caps_jax.tasks.registry import TASKS


@dataclasses.dataclass(frozen=True, kw_only=True)
class NetworkSpec:
    """All that is needed to build a network. config.json holds these fields.

    Attributes:
        model: The name of a built-in model, or MODULE:NAME.
        task: The name of its task.
        arguments: The keyword arguments of its constructor.
        options: The keyword options of its "routing" and its "stem", if they have any.
        sources: A digest of the source of each MODULE:NAME that it uses, once a run is planned.
        backbone: The architecture, preprocessing and digest of a pretrained stem, if it has one.
        image_shape: The height, width and channels of its input.
        input_scale: The scale of the training split, if the network's input is scaled by that.
        class_names: In the order of its outputs.
        multi_label: Whether an image may have any number of classes.
    """

    model: str
    task: str
    arguments: Options
    options: dict[str, Options]
    sources: dict[str, str] = dataclasses.field(default_factory=dict)
    backbone: dict[str, Any] | None
    image_shape: tuple[int, ...]
    input_scale: Scale | None = None
    class_names: tuple[str, ...]
    multi_label: bool

    @property
    def user_code(self) -> dict[str, str]:
        """The MODULE:NAME of each part that `build` imports, by its role."""
        parts = self.arguments | {"model": self.model}
        return {role: parts[role] for role in NETWORK_ROLES if is_user_code(parts.get(role))}

    def settings(self) -> Settings:
        """Returns the settings and options from which `network_spec` makes this spec again."""
        shared = settings_of_options([self.arguments, *self.options.values()])
        return shared | {"model": self.model, "task": self.task}

    def shapes(self, finetune: bool = False, **overrides: Any) -> Any:
        """Returns the network that `build` gives, with shapes in place of its arrays."""

        def build(seed: jax.Array) -> Any:
            # A user's constructor may keep a constant in a closure, where no tracer may stay.
            with jax.ensure_compile_time_eval() if self.user_code else contextlib.nullcontext():
                return self.build(nnx.Rngs(jax.random.key(seed)), finetune, **overrides)

        return nnx.eval_shape(build, np.uint32(0))

    def build(self, rngs: nnx.Rngs, finetune: bool = False, **overrides: Any) -> Any:
        """Returns the network, with new weights.

        Args:
            rngs: For the weights.
            finetune: Whether a pretrained stem's weights are parameters, and not frozen.
            **overrides: Arguments such as `implementation`, for the networks that take them.
        """
        cls: Any = recipe_of(self.model, self.task).network
        constructor = cls if self.model in MODELS else user_code.find(self.model)
        accepted = argument_names(constructor)
        overrides["multi_label"] = self.multi_label
        arguments = self.arguments | {name: x for name, x in overrides.items() if name in accepted}
        arguments |= self._routing_and_stem(arguments, finetune, rngs)

        sizes: list[Any] = [self.image_shape]
        if issubclass(cls, Supervised):
            sizes.append(len(self.class_names))
        network = constructor(*sizes, **arguments, rngs=rngs)
        if not isinstance(network, Network):  # A user's plain module is wrapped.
            labels = {"multi_label": self.multi_label} if cls is OwnModel else {}
            network = cls(network, *sizes, **labels)
        scale = self.input_scale
        if scale and isinstance(network, Supervised):
            network.scale_input(scale.low, scale.high, scale.mean, scale.std)
        nnx.pop(network, AuxLoss)  # A constructor may have called its modules.
        ignoring_sown_values(network)
        keep_arrays_as_data(network)
        implementation = overrides.get("implementation")
        if self.user_code and implementation:  # Such code need not pass it on to its layers.
            network.set_attributes(
                _is_library_layer, implementation=implementation, raise_if_not_found=False
            )
        return network

    def _routing_and_stem(self, arguments: Options, finetune: bool, rngs: nnx.Rngs) -> Options:
        """Returns objects for the routing and the stem, where a name does not do."""
        built: Options = {}
        routing, stem = arguments.get("routing"), arguments.get("stem")
        if is_user_code(routing) or "routing" in self.options:
            options = self.options.get("routing", {})
            built["routing"] = find_routing(str(routing)).with_options(**options)
        if is_user_code(stem):
            options = self.options.get("stem", {})
            built["stem"] = user_code.find(str(stem))(self.image_shape, rngs=rngs, **options)
        if self.backbone:
            options = {x: arguments.get(x) for x in ("implementation", "dtype", "precision")}
            built["stem"] = Backbone(self.backbone, self.image_shape, finetune, **options)
        return built


def network_spec(config: Config, dataset: Dataset) -> NetworkSpec:
    """Returns the network that resolved settings describe. A pretrained stem may be downloaded."""
    options = {role: option_values(config, role) for role in ("stem", "routing")}
    task = TASKS[recipe_of(config.model, config.task).network.task]
    return NetworkSpec(
        model=config.model,
        task=task.name,
        arguments=_arguments(config),
        options={role: values for role, values in options.items() if values},
        backbone=backbone_of(config),
        image_shape=task.network_shape(dataset.image_shape, config.crop),
        input_scale=dataset.scale if config.scale_input else None,
        class_names=dataset.class_names,
        multi_label=dataset.multi_label,
    )


def recipe_of(model: str, task: str | None) -> Recipe:
    """Returns a model's recipe. `task` matters only for a user's module, which knows of none.

    A subclass of a built-in network has that network's recipe.
    """
    if model in MODELS:
        return MODELS[model]
    cls = user_code.find(model)
    if isinstance(cls, type) and issubclass(cls, Network):
        base = next((x for x in MODELS.values() if issubclass(cls, x.network)), Recipe(cls))
        return dataclasses.replace(base, network=cls)
    task = task or Network.task
    if task not in ADAPTERS:
        raise RunError(f"a model of your own takes --task={' or '.join(ADAPTERS)}, not {task}")
    return Recipe(ADAPTERS[task])


def backbone_of(config: Config) -> dict[str, Any] | None:
    """Returns what is needed to build the pretrained stem, if the network has one."""
    return hub.describe(config.stem) if hub.is_pretrained(parts_of(config).get("stem")) else None


def _arguments(config: Config) -> Options:
    """Returns the arguments of the model's constructor, without those that its routing ignores."""
    given = {name: to_argument(config, name) for name in settings_taken(config.model)}
    given |= option_values(config, "model")
    ignored = ignored_by_routing(config)
    arguments = {}
    for name, value in given.items():
        if name not in ignored:
            arguments[name] = value
        elif name in UNSCALED and config.model in MODELS:
            # Saved runs of the built-in models hold these, and so do the hashes in their names.
            arguments[name] = UNSCALED[name]
    return arguments


def _is_library_layer(_: Any, module: Any) -> bool:
    return type(module).__module__.startswith("caps_jax.")
