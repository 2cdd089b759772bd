"""The base class of the layers that route vector capsules. Subclasses supply the votes."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from caps_jax.capsules import Precision
from caps_jax.kernels.backends import check_name
from caps_jax.routing.function import RoutingFunction
from caps_jax.routing.inputs import as_scale, check_iters
from caps_jax.routing.table import ResolvedRouting, Routing, resolve_routing


class RoutedLayer(nnx.Module):
    """Holds a routing's options, and its parameters other than the matrices.

    `sizes` is (T, J, O). The other arguments are as in `DenseCaps`.
    """

    def __init__(
        self,
        sizes: tuple[int, int, int],
        *,
        routing: Routing = "dynamic",
        iters: int = 3,
        use_bias: bool = False,
        leaky: bool = False,
        stop_gradient: bool = False,
        agreement_scale: ArrayLike = 1.0,
        learn_agreement_scale: bool = False,
        implementation: str | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: Precision = None,
    ) -> None:
        check_iters(iters)
        check_name(implementation)
        as_scale(agreement_scale, jnp.dtype(jnp.float32))
        rule = resolve_routing(routing)
        if isinstance(rule, RoutingFunction):
            rule.check_unused(
                leaky=leaky,
                stop_gradient=stop_gradient,
                bias=use_bias or None,
                agreement_scale=agreement_scale,
                learn_agreement_scale=learn_agreement_scale or None,
            )
        self.bias = nnx.Param(jnp.zeros(sizes[1:], param_dtype)) if use_bias else None
        params = rule.init_params(*sizes)
        self.learnt = nnx.Dict({k: nnx.Param(x.astype(param_dtype)) for k, x in params.items()})
        self.log_gain = nnx.Param(jnp.zeros((), param_dtype)) if learn_agreement_scale else None
        self.agreement_scale: Any = agreement_scale
        self.routing = routing
        self.iters = iters
        self.leaky = leaky
        self.stop_gradient = stop_gradient
        self.implementation = implementation
        self.dtype = dtype
        self.precision = precision

    @property
    def rule(self) -> ResolvedRouting:
        return resolve_routing(self.routing)

    @property
    def has_rule(self) -> bool:
        """Whether the routing is a `RoutingRule`, and so has kernels and known couplings."""
        return not isinstance(self.rule, RoutingFunction)

    def effective_scale(self) -> ArrayLike:
        """Returns the factor on the logits: `agreement_scale`, times the learnt gain if any."""
        scale = self.agreement_scale
        scale = scale[...] if isinstance(scale, nnx.Variable) else scale
        return scale if self.log_gain is None else scale * jnp.exp(self.log_gain[...])

    def _route(self, route: Callable[..., Array], u: Array, w: Array, **options: Any) -> Array:
        # vars() avoids the methods of nnx.Dict, which recurse forever under nnx.tabulate.
        learnt = {k: x[...] for k, x in vars(self.learnt).items() if isinstance(x, nnx.Variable)}
        return route(
            self.rule,
            u,
            w,
            self.iters,
            bias=None if self.bias is None else self.bias[...],
            leaky=self.leaky,
            stop_gradient=self.stop_gradient,
            agreement_scale=self.effective_scale(),
            precision=self.precision,
            **learnt,
            **options,
        )
