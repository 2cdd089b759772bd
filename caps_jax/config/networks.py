"""Turns settings into the arguments of a network, and builds the network from those."""

import dataclasses
import inspect
from collections.abc import Iterable
from typing import Any

import jax
from flax import nnx

from caps_jax.config import user_code
from caps_jax.config.recipes import MODEL_OF_ROUTING, MODELS, Option, Recipe
from caps_jax.config.settings import FIELDS, NETWORK, Config
from caps_jax.config.user_code import ROLES, is_user_code
from caps_jax.data.dataset import Dataset
from caps_jax.models.backbones import hub
from caps_jax.models.backbones.backbone import Backbone
from caps_jax.models.network import Network, Supervised
from caps_jax.models.own import ADAPTERS
from caps_jax.routing.function import RoutingFunction
from caps_jax.routing.table import ROUTINGS, ResolvedRouting, resolve_routing
from caps_jax.support.errors import RunError
from caps_jax.support.settings import (
    Options,
    Settings,
    frozen,
    is_plain,
    keywords_of,
    options_of,
    parse_option,
)
from caps_jax.tasks.registry import TASKS

# The arguments that the runner itself passes to a user's model or stem.
_SUPPLIED = ("image_shape", "num_classes", "multi_label", "implementation", "rngs")
_UNSCALED = {"agreement_scale": 1.0, "learn_agreement_scale": False}


@dataclasses.dataclass(frozen=True, kw_only=True)
class NetworkSpec:
    """All that is needed to build a network. config.json holds these fields.

    Attributes:
        model: The name of a built-in model, or MODULE:NAME.
        task: The name of its task.
        arguments: The keyword arguments of its constructor.
        options: The keyword options of its "routing" and its "stem", if they have any.
        sources: A digest of the source of each MODULE:NAME that it uses.
        backbone: The architecture, preprocessing and digest of a pretrained stem, if it has one.
        image_shape: The height, width and channels of its input.
        class_names: In the order of its outputs.
        multi_label: Whether an image may have any number of classes.
    """

    model: str
    task: str
    arguments: Options
    options: dict[str, Options]
    sources: dict[str, str]
    backbone: dict[str, Any] | None
    image_shape: tuple[int, ...]
    class_names: tuple[str, ...]
    multi_label: bool

    @property
    def user_code(self) -> dict[str, str]:
        """The MODULE:NAME of each part that `build` imports, by its role."""
        parts = self.arguments | {"model": self.model}
        return {role: parts[role] for role in ROLES if is_user_code(parts.get(role))}

    def settings(self) -> Settings:
        """Returns the settings and options from which `network_spec` makes this spec again."""
        options = [*self.arguments.items()]
        options += [item for part in self.options.values() for item in part.items()]
        # Two parts can differ in an option of one name only if each has its own default.
        unambiguous = {k: x for k, x in options if all(y == x for name, y in options if name == k)}
        return to_settings(unambiguous) | {"model": self.model, "task": self.task}

    def build(self, rngs: nnx.Rngs, finetune: bool = False, **overrides: Any) -> Any:
        """Returns the network, with new weights.

        Args:
            rngs: For the weights.
            finetune: Whether a pretrained stem's weights are parameters, and not frozen.
            **overrides: Arguments such as `implementation`, for the networks that take them.
        """
        constructor = _constructor(self.model)
        accepted = keywords_of(constructor)
        overrides |= {"multi_label": self.multi_label}
        arguments = self.arguments | {k: x for k, x in overrides.items() if k in accepted}
        routing, stem = arguments.get("routing"), arguments.get("stem")
        if is_user_code(routing) or "routing" in self.options:
            options = self.options.get("routing", {})
            arguments["routing"] = find_routing(str(routing)).with_options(**options)
        if is_user_code(stem):
            options = self.options.get("stem", {})
            arguments["stem"] = user_code.find(str(stem))(self.image_shape, rngs=rngs, **options)
        if self.backbone:
            options = {x: arguments.get(x) for x in ("implementation", "dtype", "precision")}
            arguments["stem"] = Backbone(self.backbone, self.image_shape, finetune, **options)

        cls: Any = recipe_of(self.model, self.task).network
        sizes: list[Any] = [self.image_shape]
        if issubclass(cls, Supervised):
            sizes.append(len(self.class_names))
        network = constructor(*sizes, **arguments, rngs=rngs)
        if not isinstance(network, Network):
            network = cls(network, *sizes, multi_label=self.multi_label)
        if self.user_code and (implementation := overrides.get("implementation")):
            network.set_attributes(
                _is_library_layer, implementation=implementation, raise_if_not_found=False
            )
        return network


def network_spec(config: Config, dataset: Dataset) -> NetworkSpec:
    """Returns the network that resolved settings describe. A pretrained stem may be downloaded."""
    parts, recipe = parts_of(config), recipe_of(config.model, config.task)
    arguments = {name: _to_argument(config, name) for name in settings_taken(config.model)}
    arguments |= option_values(config, "model")
    ignored = ignored_by_routing(config)
    arguments = {name: x for name, x in arguments.items() if name not in ignored}
    if config.model in MODELS:
        arguments |= {k: x for k, x in _UNSCALED.items() if k in ignored and k in recipe.settings}
    options = {role: option_values(config, role) for role in ("stem", "routing")}
    task = TASKS[recipe.network.task]
    return NetworkSpec(
        model=config.model,
        task=task.name,
        arguments=arguments,
        options={role: values for role, values in options.items() if values},
        sources={x: user_code.source_digest(x) for x in parts.values() if is_user_code(x)},
        backbone=backbone_of(config),
        image_shape=task.network_shape(dataset.image_shape, config.crop),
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
    if (task := task or Network.task) not in ADAPTERS:
        raise RunError(f"a model of your own takes --task={' or '.join(ADAPTERS)}, not {task}")
    return Recipe(ADAPTERS[task])


def settings_taken(model: str) -> tuple[str, ...]:
    """Returns the network settings that a model's constructor takes."""
    if model in MODELS:
        return MODELS[model].settings
    return tuple(name for name in keywords_of(user_code.find(model)) if name in NETWORK)


def parts_of(config: Config) -> dict[str, str]:
    """Returns the names of the model, and of its stem and routing if it takes those, by role."""
    roles = [role for role in ROLES if role in ("model", *settings_taken(config.model))]
    names = {role: getattr(config, role) for role in roles}
    return {role: name for role, name in names.items() if name not in MODEL_OF_ROUTING}


def backbone_of(config: Config) -> dict[str, Any] | None:
    """Returns what is needed to build the pretrained stem, if the network has one."""
    return hub.describe(config.stem) if hub.is_pretrained(parts_of(config).get("stem")) else None


def find_routing(name: str) -> ResolvedRouting:
    routing = user_code.find(name) if is_user_code(name) else name
    if _has_weights(routing):
        raise RunError(
            f"--routing={name} is an NNX module or holds an nnx.Param, and a routing's own weights "
            "would not be trained: put them in a --model of your own, around `route_votes`"
        )
    try:
        return resolve_routing(routing)
    except ValueError as error:
        raise RunError(str(error)) from error


def ignored_by_routing(config: Config) -> set[str]:
    """Returns the network settings that the routing has no use for, or takes as its own options."""
    if "routing" not in parts_of(config):
        return set()
    routing = find_routing(config.routing)
    ignored = {"routing_iters"} if routing.passes else set()
    has_no_logits = isinstance(routing, RoutingFunction) or routing.passes == 1
    if has_no_logits or "agreement_scale" in routing.options():
        ignored |= _UNSCALED.keys()
    return ignored


def option_defaults(role: str, name: str) -> Options:
    """Returns the options of a model, stem or routing, with their defaults.

    A user's option that is named like a network setting takes that setting's value.
    """
    if role == "routing":
        found = find_routing(name).options()
    elif is_user_code(name):
        found = options_of(user_code.find(name), *_SUPPLIED)
    elif role == "model":
        found = {option: x.default for option, x in MODELS[name].options.items()}
    else:
        found = {}
    if clashes := sorted(found.keys() & FIELDS.keys() - {*NETWORK}):
        raise RunError(f"the option {clashes[0]} of {name} is a setting of the runner's: rename it")
    return found


def option_values(config: Config, role: str) -> Options:
    """Returns the value of each option of the run's model, stem or routing."""
    name, given = parts_of(config).get(role), dict(config.options)
    return {
        option: _to_argument(config, option)
        if option in NETWORK
        else parse_option(option, given.get(option, default), default)
        for option, default in (option_defaults(role, name) if name else {}).items()
    }


def option_flags(flags: Iterable[tuple[str, object]]) -> dict[str, Option]:
    """Returns the options of all built-in parts, and of any user's code that these flags name."""
    found = {k: x for recipe in MODELS.values() for k, x in recipe.options.items()}
    named = [(role, str(x)) for role, x in flags if role in ROLES and is_user_code(x)]
    for role, name in [*(("routing", x) for x in ROUTINGS), *named]:
        for option, default in option_defaults(role, name).items():
            found[option] = Option(default, f"An option of --{role}={name}.")
    return {name: option for name, option in found.items() if name not in NETWORK}


def to_settings(arguments: Options) -> Settings:
    """Converts a constructor's arguments to settings, and leaves out those that are None."""
    found = {name: frozen(x) for name, x in arguments.items() if is_plain(x) and x is not None}
    if "decoder" in arguments:
        found["decoder"] = arguments["decoder"] or "none"
    if "decoder_hidden" in found:
        found["decoder_hidden"] = ",".join(map(str, found["decoder_hidden"]))
    return found


def _to_argument(config: Config, name: str) -> Any:
    """Converts a network setting to what a constructor takes."""
    value = getattr(config, name)
    if name == "decoder_hidden":
        return tuple(int(width) for width in value.split(","))
    return None if (name, value) == ("decoder", "none") else value


def _has_weights(routing: Any, depth: int = 3) -> bool:
    """Looks for modules and parameters in a routing, its attributes and what it has captured."""
    kind = routing if isinstance(routing, type) else type(routing)
    if issubclass(kind, nnx.Module | nnx.Variable):
        return True
    if not depth or is_plain(routing) or inspect.ismodule(routing):
        return False
    tables: list[Any] = [routing] if isinstance(routing, dict) else []
    classes = [x for x in kind.__mro__ if x.__module__ != "builtins"]
    tables += [vars(x) for x in (routing, *classes) if hasattr(x, "__dict__")]
    if inspect.isfunction(routing):
        captured = inspect.getclosurevars(routing)
        tables += [dict(captured.nonlocals), dict(captured.globals)]
    held = [getattr(routing, x, None) for x in ("func", "args", "keywords", "__self__")]
    held += [x for table in tables for x in table.values()]
    # JAX would sort a dict's keys, which need not be possible.
    leaves = jax.tree.leaves(held, lambda x: isinstance(x, dict | nnx.Module | nnx.Variable))
    return any(_has_weights(x, depth - 1) for x in leaves if not isinstance(x, type))


def _constructor(model: str) -> Any:
    return MODELS[model].network if model in MODELS else user_code.find(model)


def _is_library_layer(_: Any, module: Any) -> bool:
    return type(module).__module__.startswith("caps_jax.")
