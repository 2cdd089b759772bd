"""The parts of a run that a name chooses, such as its routing or its loss, and their options."""

import inspect
import re
from collections.abc import Iterable
from typing import Any

import jax
from flax import nnx

from caps_jax.config import user_code
from caps_jax.config.recipes import MODELS, ROUTING_OPTION_DOCS, SUPPLIED, Option, argument_names
from caps_jax.config.settings import FIELDS, NETWORK, Config
from caps_jax.config.user_code import NETWORK_ROLES, ROLES, TRAINING_ROLES, is_user_code
from caps_jax.routing.resolved import ResolvedRouting
from caps_jax.routing.table import ROUTINGS, resolve_routing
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

UNSCALED = {"agreement_scale": 1.0, "learn_agreement_scale": False}
# The settings that an option of a user's part may be named after, and then takes the value of.
SHARED_SETTINGS = dict.fromkeys(NETWORK_ROLES, NETWORK) | {
    "loss": ("m_plus", "m_minus", "down_weight"),
    "optimizer": ("weight_decay", "adam_b1", "adam_b2", "seed"),
    "augment": (),
}
# The arguments that the runner itself passes first to these parts.
_POSITIONAL = {
    "loss": ("output", "targets"),
    "optimizer": ("learning_rate",),
    "augment": ("key", "example"),
}


def settings_taken(model: str) -> tuple[str, ...]:
    """Returns the network settings that a model's constructor takes."""
    if model in MODELS:
        return MODELS[model].settings
    return tuple(name for name in argument_names(user_code.find(model)) if name in NETWORK)


def parts_of(config: Config) -> dict[str, str]:
    """Returns the names of the model, and of its stem and routing if it takes those, by role."""
    roles = [role for role in NETWORK_ROLES if role in ("model", *settings_taken(config.model))]
    return {role: getattr(config, role) for role in roles}


def training_parts(config: Config) -> dict[str, str]:
    """Returns the names of the loss, optimiser and augmentation that are a user's own, by role."""
    names = {role: getattr(config, role) for role in TRAINING_ROLES}
    return {role: name for role, name in names.items() if is_user_code(name)}


def all_parts(config: Config) -> dict[str, str]:
    return parts_of(config) | training_parts(config)


def call_own(config: Config, role: str, *args: Any, **traced: Any) -> Any:
    """Calls the user's loss, optimiser or augmentation with its options, or with `traced` ones."""
    name = getattr(config, role)
    function = user_code.find(name)
    options = option_values(config, role) | traced
    try:
        inspect.signature(function).bind(*args, **options)
    except TypeError as error:
        raise RunError(
            f"--{role}={name} must take ({', '.join(_POSITIONAL[role])}), and have a default for "
            f"any other argument: {error}"
        ) from None
    return function(*args, **options)


def find_routing(name: str) -> ResolvedRouting:
    routing = user_code.find(name) if is_user_code(name) else name
    try:
        found = resolve_routing(routing)
    except ValueError as error:
        raise RunError(str(error)) from error
    if isinstance(routing, nnx.Module) or (not found.makes_modules and _has_weights(routing)):
        raise RunError(
            f"--routing={name} holds weights that would not be trained, since each layer makes its "
            "own: give the class of an NNX module that makes them in its __init__"
        )
    return found


def ignored_by_routing(config: Config) -> set[str]:
    """Returns the network settings that the routing has no use for, or takes as its own options."""
    if "routing" not in parts_of(config):
        return set()
    routing = find_routing(config.routing)
    ignored = {"routing_iters"} if routing.passes else set()
    if not routing.has_logits or routing.passes == 1 or "agreement_scale" in routing.options():
        ignored |= UNSCALED.keys()
    return ignored


def option_defaults(role: str, name: str) -> Options:
    """Returns the options of a part, with their defaults."""
    if role == "routing":
        found = find_routing(name).options()
    elif role in TRAINING_ROLES:
        function = user_code.find(name)
        positional = list(keywords_of(function))[: len(_POSITIONAL[role])]
        found = options_of(function, *positional)
    elif is_user_code(name):
        found = options_of(user_code.find(name), *SUPPLIED)
    elif role == "model":
        found = {option: x.default for option, x in MODELS[name].options.items()}
    else:
        found = {}
    for option in sorted(found):
        if option in FIELDS and option not in SHARED_SETTINGS[role]:
            raise RunError(f"the option {option} of {name} is a setting of the runner's: rename it")
    return found


def option_values(config: Config, role: str) -> Options:
    """Returns the value of each option of one of the run's parts."""
    name = all_parts(config).get(role)
    if not name:
        return {}
    given, values = dict(config.options), {}
    for option, default in option_defaults(role, name).items():
        if option in FIELDS:
            values[option] = to_argument(config, option)
        else:
            values[option] = parse_option(option, given.get(option, default), default)
    return values


def check_unambiguous(flags: Settings, config: Config) -> None:
    """Refuses an option that the loss, optimiser or augmentation shares with another part."""
    options = {role: option_defaults(role, name) for role, name in all_parts(config).items()}
    for flag in flags.keys() - FIELDS.keys():
        roles = [role for role in options if flag in options[role]]
        if len(roles) > 1 and any(role in TRAINING_ROLES for role in roles):
            raise RunError(f"--{flag} is an option of --{' and of --'.join(roles)}: rename one")


def settings_of_options(parts: Iterable[Options]) -> Settings:
    """Returns the settings that give several parts these options again."""
    values: Options = {}
    conflicting = set()
    for part in parts:
        for name, value in part.items():
            if name in values and value is not values[name] and value != values[name]:
                conflicting.add(name)
            values[name] = value
    # Two parts can differ in an option only if no flag gave it, so that each has its own default.
    return to_settings({name: x for name, x in values.items() if name not in conflicting})


def option_flags(flags: Iterable[tuple[str, object]]) -> dict[str, Option]:
    """Returns the options of all built-in parts, and of any user's code that these flags name."""
    found = {k: x for recipe in MODELS.values() for k, x in recipe.options.items()}
    named = [(role, str(x)) for role, x in flags if role in ROLES and is_user_code(x)]
    for role, name in [*(("routing", x) for x in ROUTINGS), *named]:
        for option, default in option_defaults(role, name).items():
            doc = f"An option of --{role}={name}."
            if name in ROUTINGS and option in ROUTING_OPTION_DOCS:
                doc = f"{ROUTING_OPTION_DOCS[option]} It is for --routing={name}."
            found[option] = Option(default, doc)
    return {name: option for name, option in found.items() if name not in FIELDS}


def to_settings(arguments: Options) -> Settings:
    """Converts a constructor's arguments to settings, and leaves out those that are None."""
    found = {name: frozen(x) for name, x in arguments.items() if is_plain(x) and x is not None}
    if "decoder" in arguments:
        found["decoder"] = arguments["decoder"] or "none"
    if "hidden_caps" in found:
        found["hidden_caps"] = ",".join(f"{count}x{dim}" for count, dim in found["hidden_caps"])
    if "decoder_hidden" in found:
        found["decoder_hidden"] = ",".join(map(str, found["decoder_hidden"]))
    return found


def to_argument(config: Config, name: str) -> Any:
    """Converts a setting to what a constructor takes."""
    value = getattr(config, name)
    if name == "hidden_caps":
        layers = re.findall(r"(\d+)x(\d+)", value or "")
        return tuple((int(count), int(dim)) for count, dim in layers) or None
    if name == "decoder_hidden":
        return tuple(int(width) for width in value.split(","))
    return None if name == "decoder" and value == "none" else value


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
