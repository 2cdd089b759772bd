"""The routing algorithms, by name."""

import functools
from collections.abc import Callable
from typing import Any

from flax import nnx

from caps_jax.routing.dynamic import Dynamic, Uniform
from caps_jax.routing.em import EM
from caps_jax.routing.inverted_attention import InvertedAttention
from caps_jax.routing.max_min import max_min_routing
from caps_jax.routing.of_votes import VoteRouting
from caps_jax.routing.resolved import ResolvedRouting, RuleRouting
from caps_jax.routing.rule import RoutingRule
from caps_jax.routing.self_attention import SelfAttention
from caps_jax.routing.self_routing import SelfRouting
from caps_jax.routing.vb import VariationalBayes

# What a layer takes as `routing`: a name in ROUTINGS, a subclass of `RoutingRule`, a function of
# the votes, or an NNX module or its class. `functools.partial` sets the options of any of these.
Routing = ResolvedRouting | str | Callable[..., Any]

ROUTINGS: dict[str, Routing] = {
    "dynamic": Dynamic,
    "self_attention": SelfAttention,
    "inverted_attention": InvertedAttention,
    "uniform": Uniform,
    "max_min": max_min_routing,
    "em": EM,
    "vb": VariationalBayes,
    "self_routing": SelfRouting,
}


def resolve_routing(routing: Routing) -> ResolvedRouting:
    """Looks up a name, or wraps a rule, a function or a module. Raises ValueError for all else."""
    if isinstance(routing, ResolvedRouting):
        return routing
    if isinstance(routing, functools.partial) and not routing.args:
        return resolve_routing(routing.func).with_options(**routing.keywords)
    found: Any = ROUTINGS.get(routing) if isinstance(routing, str) else routing
    found = type(found) if isinstance(found, nnx.Module) else found
    name = routing if isinstance(routing, str) else getattr(found, "__name__", "own")
    if isinstance(found, type) and issubclass(found, RoutingRule):
        return RuleRouting(found, name)
    if (isinstance(found, type) and not issubclass(found, nnx.Module)) or not callable(found):
        raise ValueError(
            f"routing must be one of {tuple(ROUTINGS)}, a function of the votes, an NNX module or "
            f"a subclass of RoutingRule, got {routing!r}"
        )
    return VoteRouting(found, name)


def routing_name(routing: Routing) -> str:
    """Returns the name that messages use for a routing."""
    return resolve_routing(routing).name


def in_words(routing: Routing) -> str:
    """Returns a phrase such as "self attention routing"."""
    name = routing_name(routing).removesuffix("routing").replace("_", " ").strip()
    return f"{name or 'your'} routing"
