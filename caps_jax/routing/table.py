"""The routing algorithms for vector capsules, by name."""

from collections.abc import Callable

from jax import Array

from caps_jax.routing.dynamic import Dynamic, Uniform
from caps_jax.routing.function import RoutingFunction
from caps_jax.routing.inverted_attention import InvertedAttention
from caps_jax.routing.max_min import MAX_MIN
from caps_jax.routing.rule import RoutingRule
from caps_jax.routing.self_attention import SelfAttention

ResolvedRouting = type[RoutingRule] | RoutingFunction
# What a layer takes as `routing`: a resolved routing, a name in ROUTINGS, or a function of votes.
Routing = ResolvedRouting | str | Callable[..., Array]

ROUTINGS: dict[str, ResolvedRouting] = {
    "dynamic": Dynamic,
    "self_attention": SelfAttention,
    "inverted_attention": InvertedAttention,
    "uniform": Uniform,
    "max_min": MAX_MIN,
}


def resolve_routing(routing: Routing) -> ResolvedRouting:
    """Looks up a name or wraps a function. Raises ValueError if `routing` is not a routing."""
    found = ROUTINGS.get(routing) if isinstance(routing, str) else routing
    if isinstance(found, RoutingFunction):
        return found
    if isinstance(found, type) and issubclass(found, RoutingRule):
        return found
    if isinstance(found, type) or not callable(found):
        raise ValueError(
            f"routing must be one of {tuple(ROUTINGS)}, a function of the votes or a subclass of "
            f"RoutingRule, got {routing!r}"
        )
    return RoutingFunction(found, getattr(found, "__name__", "own"))


def routing_name(routing: Routing) -> str:
    """Returns the name that messages use for a routing."""
    if isinstance(routing, str):
        return routing
    resolved = resolve_routing(routing)
    return resolved.name if isinstance(resolved, RoutingFunction) else resolved.__name__
