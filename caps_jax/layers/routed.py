"""The base class of the layers that route capsules. Subclasses supply the votes."""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from caps_jax.capsules import Precision
from caps_jax.kernels.table import check_name
from caps_jax.mode import Mode
from caps_jax.routing.inputs import as_scale, check_iters
from caps_jax.routing.resolved import Request, ResolvedRouting
from caps_jax.routing.table import Routing, resolve_routing


class RoutedLayer(nnx.Module):
    """Holds a routing's options, and its parameters other than the matrices.

    `sizes` is (I, J, D, O), and `vote_spread` is the standard deviation of the first votes. The
    other arguments are as in `DenseCaps`.

    Attributes:
        algorithm: The routing's NNX module, if it has one.
    """

    def __init__(
        self,
        sizes: tuple[int, int, int, int],
        num_types: int,
        rngs: nnx.Rngs,
        *,
        routing: Routing = "dynamic",
        iters: int = 3,
        is_last: bool = False,
        vote_spread: float | None = None,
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
        rule, (_, parents, _, out_dim) = resolve_routing(routing), sizes
        rule.check_arguments(
            leaky=leaky,
            stop_gradient=stop_gradient,
            bias=use_bias or None,
            agreement_scale=agreement_scale,
            learn_agreement_scale=learn_agreement_scale or None,
        )
        algorithm: nnx.Module | None
        if isinstance(routing, nnx.Module):
            algorithm = routing
        else:
            spread = vote_spread or rule.vote_std(sizes, iters) / 2  # for children of length 0.5
            about = {"num_types": num_types, "is_last": is_last, "vote_spread": spread}
            algorithm = rule.build(sizes, rngs, **about)
        self.algorithm = algorithm
        self.mode = Mode(None if rule.has_logits else algorithm or rule.target)
        self.bias = nnx.Param(jnp.zeros((parents, out_dim), param_dtype)) if use_bias else None
        params = rule.init_params(num_types, parents, out_dim)
        self.learnt = nnx.Dict({k: nnx.Param(x.astype(param_dtype)) for k, x in params.items()})
        self.log_gain = nnx.Param(jnp.zeros((), param_dtype)) if learn_agreement_scale else None
        self.agreement_scale: Any = agreement_scale
        self.routing = routing if isinstance(routing, str) else rule
        self.iters = iters
        self.leaky = leaky
        self.stop_gradient = stop_gradient
        self.implementation = implementation
        self.dtype = dtype
        self.param_dtype = param_dtype
        self.precision = precision

    @property
    def rule(self) -> ResolvedRouting:
        return resolve_routing(self.routing)

    def effective_scale(self) -> ArrayLike:
        """Returns the factor on the logits: `agreement_scale`, times the learnt gain if any."""
        scale = self.agreement_scale
        scale = scale[...] if isinstance(scale, nnx.Variable) else scale
        return scale if self.log_gain is None else scale * jnp.exp(self.log_gain[...])

    def class_axes(self) -> dict[tuple[str, ...], int]:
        """Returns the axis over the parents of each of the routing's parameters that has one."""
        return {("bias",): 0} | self.rule.class_axes()

    def _route(
        self,
        u: Array,
        w: Any,
        *,
        couplings: bool = False,
        mask: ArrayLike | None = None,
        activations: ArrayLike | None = None,
        windows: Any = None,
        logits: ArrayLike | None = None,
        parent_mask: ArrayLike | None = None,
    ) -> Any:
        """Returns the parents, or the `couplings`."""
        arguments: dict[str, Any] = {
            "leaky": self.leaky,
            "stop_gradient": self.stop_gradient,
            "agreement_scale": self.effective_scale(),
            "bias": None if self.bias is None else self.bias[...],
            "logits": logits,
            "parent_mask": parent_mask,
        }
        # vars() avoids the methods of nnx.Dict, which recurse forever under nnx.tabulate.
        learnt = {k: x[...] for k, x in vars(self.learnt).items() if isinstance(x, nnx.Variable)}
        request = Request(
            u,
            w,
            self.iters,
            mask=mask,
            precision=self.precision,
            implementation=self.implementation,
            module=self.algorithm,
            activations=activations,
            windows=windows,
            mode=self.mode.arguments(),
            arguments=arguments | learnt,
        )
        return self.rule.couplings(request) if couplings else self.rule.parents(request)
