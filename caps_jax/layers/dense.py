"""The layer that routes every child to every parent."""

import bisect
import math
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
from caps_jax.routing.dynamic import dynamic_routing
from caps_jax.routing.inputs import check_iters
from caps_jax.routing.plain import routing_couplings


class DenseCaps(nnx.Module):
    """Learns the vote matrices of `dynamic_routing`. Maps `[..., I, D]` to `[..., J, O]`.

    Args:
        in_capsules: The children, I.
        in_dim: The size of a child, D.
        out_capsules: The parents, J.
        out_dim: The size of a parent, O.
        iters: The routing iterations.
        num_types: The child types T, which divide I. Child i uses the matrices of type i % T. By
            default each child has its own, as in the paper.
        use_bias: Learns a vector for each parent, which is added before the squash.
        leaky: As in `dynamic_routing`.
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
        iters: int = 3,
        num_types: int | None = None,
        use_bias: bool = False,
        leaky: bool = False,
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
        std = _initial_std(in_capsules, out_capsules, out_dim, iters)
        kernel_init = kernel_init or nnx.initializers.normal(std)
        shape = (num_types, out_capsules, in_dim, out_dim)
        self.kernel = nnx.Param(kernel_init(rngs.params(), shape, param_dtype))
        self.bias = nnx.Param(jnp.zeros((out_capsules, out_dim), param_dtype)) if use_bias else None
        self.in_capsules = in_capsules
        self.iters = iters
        self.leaky = leaky
        self.implementation = implementation
        self.dtype = dtype
        self.precision = precision

    def __call__(self, children: ArrayLike, mask: ArrayLike | None = None) -> Array:
        """Routes the children. `mask` is `[..., I]`, and False for padding."""
        return self._route(dynamic_routing, children, mask, implementation=self.implementation)

    def couplings(self, children: ArrayLike, mask: ArrayLike | None = None) -> Array:
        """This layer's `routing_couplings`, `[iters, ..., I, J]`. Give it a few examples."""
        return self._route(routing_couplings, children, mask)

    def _route(
        self, route: Callable[..., Array], children: ArrayLike, mask: ArrayLike | None, **more: Any
    ) -> Array:
        u, w = promote(self.dtype, children, self.kernel[...])
        if u.shape[-2:] != (self.in_capsules, w.shape[2]):
            raise ValueError(
                f"children must be [..., {self.in_capsules}, {w.shape[2]}], got {u.shape}"
            )
        bias = None if self.bias is None else self.bias[...]
        return route(
            u,
            w,
            self.iters,
            bias=bias,
            leaky=self.leaky,
            mask=mask,
            precision=self.precision,
            **more,
        )


def _initial_std(children: int, parents: int, out_dim: int, iters: int) -> float:
    """The spread of weights that takes unrelated children of length 0.5 to parents of about 0.6.

    Squashing squares short lengths, so a stack dies out unless each layer lengthens a little.
    Under uniform couplings the sums have a length of x = 0.5 std sqrt(I O) / J. Later iterations
    favour the votes that happen to agree with the guide g, which to first order adds
    x^2 |g| J / O. With many parents that term rules, so x is solved for, by bisection.
    """

    def last_length(x: float) -> float:
        guide = 0.0
        for _ in range(iters):
            s = x + x * x * guide * parents / out_dim
            length = s * s / (1 + s * s)
            guide += length
        return length

    x = bisect.bisect(range(2000), 0.6, key=lambda n: last_length(n / 1000)) / 1000
    return 2 * x * parents / math.sqrt(children * out_dim)
