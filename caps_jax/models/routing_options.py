"""The routing options that CapsNet, EfficientCapsNet, DeepCaps and SegCaps share.

A network only hands them to its routed layers, whose defaults apply. `routing` and `routing_bias`
are not among them, since each network has its own defaults for those.
"""

from typing import Any, TypedDict

from caps_jax.routing.table import Routing


class RoutingOptions(TypedDict, total=False):
    """Each is the argument of `DenseCaps` that has its name, but `routing_iters` is `iters`."""

    routing_iters: int
    leaky: bool
    stop_gradient: bool
    agreement_scale: float
    learn_agreement_scale: bool


def routing_arguments(routing: Routing, use_bias: bool, options: RoutingOptions) -> dict[str, Any]:
    """Returns the keyword arguments that make a layer route as its network was told to."""
    arguments: dict[str, Any] = {"routing": routing, "use_bias": use_bias}
    for name, value in options.items():
        if name not in RoutingOptions.__annotations__:
            raise TypeError(f"the network got an unexpected keyword argument {name!r}")
        arguments["iters" if name == "routing_iters" else name] = value
    return arguments
