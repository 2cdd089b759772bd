"""Routing algorithms that are plain functions of the stored votes, and so use no kernel."""

import dataclasses
import numbers
from collections.abc import Callable
from typing import Any, ClassVar, Self

from jax import Array
from jax.typing import ArrayLike

from caps_jax import capsules
from caps_jax.capsules import Precision
from caps_jax.routing.inputs import Children, apply_mask, check_iters, on_flat_batch
from caps_jax.routing.rule import RoutingRule
from caps_jax.support.errors import RunError
from caps_jax.support.settings import Options, options_of


@dataclasses.dataclass(frozen=True)
class RoutingFunction:
    """Wraps `(votes [B, I, J, O], iters, **options) -> [B, J, O]` for use in a layer.

    The wrapper has the attributes and methods that a layer uses on a `RoutingRule` class.

    Attributes:
        routing_fn: The function.
        name: The routing's name in messages.
        vote_std: As in `RoutingRule`. The default is that of dynamic routing.
        bound_options: The keyword options that the function is called with.
    """

    routing_fn: Callable[..., Array]
    name: str
    vote_std: Callable[[tuple[int, int, int, int], int], float] = RoutingRule.vote_std
    bound_options: tuple[tuple[str, Any], ...] = ()

    passes: ClassVar[None] = None
    length_is_score: ClassVar[bool] = True
    class_axes: ClassVar[dict[str, int]] = {}

    def init_params(self, types: int, parents: int, out_dim: int) -> dict[str, Array]:
        return {}

    def options(self) -> Options:
        return options_of(self.routing_fn, "iters") | dict(self.bound_options)

    def with_options(self, **options: Any) -> Self:
        return dataclasses.replace(self, bound_options=tuple(options.items()))

    def check_unused(
        self, *, leaky: bool, stop_gradient: bool, agreement_scale: ArrayLike = 1.0, **arrays: Any
    ) -> None:
        """Raises ValueError if an argument that only a `RoutingRule` takes has been given."""
        given = {"leaky": leaky, "stop_gradient": stop_gradient}
        given |= {name: array is not None for name, array in arrays.items()}
        if not (isinstance(agreement_scale, numbers.Real) and agreement_scale == 1):
            given["agreement_scale"] = True
        for name, is_given in given.items():
            if is_given:
                raise ValueError(f"{self.name} is a function of the votes, which has no {name}")

    def route(
        self,
        u: ArrayLike,
        w: ArrayLike,
        iters: int,
        *,
        mask: ArrayLike | None,
        precision: Precision,
        **rule_arguments: Any,
    ) -> Array:
        """Returns the parents. The arguments are those of `dynamic_routing`."""
        (u, w), dtype = capsules.widen(u, w)
        capsules.check_children_fit_weights(u, w)
        check_iters(iters)
        self.check_unused(**rule_arguments)

        def route_batch(children: Children, w: Array, _: None) -> Array:
            votes = capsules.votes(children.u, w, precision=precision)
            parents = self.routing_fn(votes, iters, **dict(self.bound_options))
            expected = votes.shape[0], w.shape[1], w.shape[3]
            found = getattr(parents, "shape", type(parents).__name__)
            if found != expected:
                raise RunError(f"{self.name} must return [B, J, O] = {expected}, got {found}")
            return parents

        return on_flat_batch(route_batch, Children(apply_mask(u, mask, 1)), w, None).astype(dtype)
