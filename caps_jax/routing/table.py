"""The routings of vector capsules, by name. Each is a rule, or a function of the votes."""

from collections.abc import Callable

from jax import Array

from caps_jax.routing.dynamic import Dynamic, Uniform
from caps_jax.routing.inverted_attention import InvertedAttention
from caps_jax.routing.max_min import MaxMin
from caps_jax.routing.rule import RoutingRule, rule_of_function
from caps_jax.routing.self_attention import SelfAttention

Routing = str | type[RoutingRule] | Callable[..., Array]

ROUTINGS: dict[str, Routing] = {
    "dynamic": Dynamic,
    "self_attention": SelfAttention,
    "inverted_attention": InvertedAttention,
    "uniform": Uniform,
    "max_min": MaxMin,
}


def as_rule(routing: Routing) -> type[RoutingRule]:
    found = ROUTINGS.get(routing) if isinstance(routing, str) else routing
    if isinstance(found, type) and issubclass(found, RoutingRule):
        return found
    if isinstance(found, type) or not callable(found):
        raise ValueError(
            f"routing must be one of {tuple(ROUTINGS)}, a function of the votes or a subclass of "
            f"RoutingRule, got {routing!r}"
        )
    return rule_of_function(found)


def name_of_routing(routing: Routing) -> str:
    return routing if isinstance(routing, str) else as_rule(routing).__name__
