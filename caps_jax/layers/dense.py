"""The layer that routes every child to every parent."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from flax import nnx
from flax.typing import Initializer
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from caps_jax.capsules import Precision
from caps_jax.kernels.backends import check_name
from caps_jax.layers.options import check_sizes, promote
from caps_jax.routing import fused, plain
from caps_jax.routing.inputs import check_iters, check_offered
from caps_jax.routing.rule import RoutingRule
from caps_jax.routing.table import Routing, as_rule


class DenseCaps(nnx.Module):
    """Learns the vote matrices of a routing. Maps `[..., I, D]` to `[..., J, O]`.

    Args:
        in_capsules: The children, I.
        in_dim: The size of a child, D.
        out_capsules: The parents, J.
        out_dim: The size of a parent, O.
        routing: "dynamic", "uniform", "self_attention" or "inverted_attention": the function of
            that name. The layer also learns its `prior`, or its `scale` and `offset`. Or "max_min",
            a subclass of `RoutingRule`, or a function `(votes [B, I, J, O], iters) -> [B, J, O]`.
        iters: The iterations, if the routing has a choice of them. You may set it later.
        num_types: The child types T, which divide I. Child i uses the matrices of type i % T. By
            default each child has its own, as in the paper.
        use_bias: Learns a vector for each parent, which is added before the squash.
        leaky, stop_gradient: As in `dynamic_routing`.
        kernel_init: Makes the matrices `[T, J, D, O]`. The default keeps lengths from vanishing
            or saturating, whatever the sizes, also through a stack of these layers.
        implementation: As in `dynamic_routing`.
        dtype: Of the computation; by default that of the input and the parameters.
        param_dtype: Of the parameters.
        precision: As in `dynamic_routing`.
        rngs: For the initial weights.

    Example:
        >>> layer = DenseCaps(32, 8, 10, 16, rngs=nnx.Rngs(0))
        >>> layer(jnp.ones((2, 32, 8))).shape
        (2, 10, 16)
    """

    def __init__(
        self,
        in_capsules: int,
        in_dim: int,
        out_capsules: int,
        out_dim: int,
        *,
        routing: Routing = "dynamic",
        iters: int = 3,
        num_types: int | None = None,
        use_bias: bool = False,
        leaky: bool = False,
        stop_gradient: bool = False,
        kernel_init: Initializer | None = None,
        implementation: str | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: Precision = None,
        rngs: nnx.Rngs,
    ) -> None:
        num_types = in_capsules if num_types is None else num_types
        check_sizes(
            in_capsules=in_capsules,
            in_dim=in_dim,
            out_capsules=out_capsules,
            out_dim=out_dim,
            num_types=num_types,
        )
        if in_capsules % num_types:
            raise ValueError(f"num_types must divide in_capsules, got {num_types}, {in_capsules}")
        check_iters(iters)
        check_name(implementation)
        rule = as_rule(routing)
        check_offered(rule, leaky=leaky, stop_gradient=stop_gradient, bias=use_bias)
        std = rule.vote_std((in_capsules, out_capsules, in_dim, out_dim), iters)
        kernel_init = kernel_init or nnx.initializers.normal(std)
        shape = (num_types, out_capsules, in_dim, out_dim)
        self.kernel = nnx.Param(kernel_init(rngs.params(), shape, param_dtype))
        self.bias = nnx.Param(jnp.zeros((out_capsules, out_dim), param_dtype)) if use_bias else None
        own = rule.neutral(num_types, out_capsules, out_dim)
        self.learnt = nnx.Dict({name: nnx.Param(x.astype(param_dtype)) for name, x in own.items()})
        self.in_capsules = in_capsules
        self.routing = routing
        self.iters = iters
        self.leaky = leaky
        self.stop_gradient = stop_gradient
        self.implementation = implementation
        self.dtype = dtype
        self.precision = precision

    @property
    def rule(self) -> type[RoutingRule]:
        return as_rule(self.routing)

    def __call__(self, children: ArrayLike, mask: ArrayLike | None = None) -> Array:
        """Routes the children. `mask` is `[..., I]`, and False for padding."""
        return self._route(fused.route, children, mask, implementation=self.implementation)

    def couplings(self, children: ArrayLike, mask: ArrayLike | None = None) -> Array:
        """Each pass's couplings, `[iters, ..., I, J]`. Give it a few examples."""
        return self._route(plain.couplings, children, mask)

    def _route(
        self, route: Callable[..., Array], children: ArrayLike, mask: ArrayLike | None, **more: Any
    ) -> Array:
        u, w = promote(self.dtype, children, self.kernel[...])
        if u.shape[-2:] != (self.in_capsules, w.shape[2]):
            raise ValueError(
                f"children must be [..., {self.in_capsules}, {w.shape[2]}], got {u.shape}"
            )
        bias = None if self.bias is None else self.bias[...]
        # nnx.tabulate wraps the methods of nnx.Dict, which then call each other without end.
        learnt = {k: x[...] for k, x in vars(self.learnt).items() if isinstance(x, nnx.Variable)}
        return route(
            self.rule,
            u,
            w,
            self.iters,
            bias=bias,
            leaky=self.leaky,
            mask=mask,
            stop_gradient=self.stop_gradient,
            precision=self.precision,
            **learnt,
            **more,
        )
