"""The layer that routes every child to every parent."""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from flax.typing import Initializer
from jax.typing import ArrayLike, DTypeLike

from caps_jax.capsules import Capsules, Precision
from caps_jax.layers.options import check_sizes, promote
from caps_jax.layers.routed import RoutedLayer
from caps_jax.routing.table import Routing


class DenseCaps(RoutedLayer):
    """Learns the vote matrices of a routing. Maps `[..., I, D]` to `[..., J, O]`.

    If the routing gives activations, the layer returns the pair of poses `[..., J, O]` and
    activations `[..., J]`. It also takes such a pair as its children.

    Args:
        in_capsules: The number of children, I.
        in_dim: The size of a child, D.
        out_capsules: The number of parents, J.
        out_dim: The size of a parent, O.
        routing: "dynamic", "uniform", "self_attention", "inverted_attention", "max_min", "em",
            "vb" or "self_routing". Your own is a subclass of `RoutingRule`, a function of the
            votes, or an NNX module or its class. The layer also holds the routing's weights.
        iters: The number of iterations, unless the routing fixes it. You may set it later.
        num_types: The number of child types T, which must divide I. Child i uses the matrices of
            type i % T. By default T = I, as in the paper. If T is given, the layer takes any
            multiple of T children, and `in_capsules` only sets the scale of the initial matrices.
        share_parents: Uses one matrix for all parents, which then differ only by the initial
            `logits` that each call must give.
        is_last: Tells a routing that asks for it that the parents are the network's output.
        use_bias: Learns a vector for each parent, which is added before the squash.
        leaky, stop_gradient: As in `dynamic_routing`.
        agreement_scale: Multiplies the logits, as in `dynamic_routing`. You may set it later.
        learn_agreement_scale: Also multiplies the logits by the exponential of a parameter,
            `log_gain`, which starts at 0.
        kernel_init: Initialises the matrices `[T, J, D, O]`. The default keeps lengths from
            vanishing or saturating, whatever the sizes, also through a stack of these layers.
        implementation, precision: As in `dynamic_routing`.
        dtype, param_dtype, rngs: As in `nnx.Linear`.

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
        share_parents: bool = False,
        is_last: bool = False,
        use_bias: bool = False,
        leaky: bool = False,
        stop_gradient: bool = False,
        agreement_scale: ArrayLike = 1.0,
        learn_agreement_scale: bool = False,
        kernel_init: Initializer | None = None,
        implementation: str | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: Precision = None,
        rngs: nnx.Rngs,
    ) -> None:
        takes_any_number = num_types is not None
        num_types = in_capsules if num_types is None else num_types
        check_sizes(in_capsules=in_capsules, in_dim=in_dim)
        check_sizes(out_capsules=out_capsules, out_dim=out_dim, num_types=num_types)
        if in_capsules % num_types:
            raise ValueError(f"num_types must divide in_capsules, got {num_types}, {in_capsules}")
        super().__init__(
            (in_capsules, out_capsules, in_dim, out_dim),
            num_types,
            rngs,
            routing=routing,
            iters=iters,
            is_last=is_last,
            use_bias=use_bias,
            leaky=leaky,
            stop_gradient=stop_gradient,
            agreement_scale=agreement_scale,
            learn_agreement_scale=learn_agreement_scale,
            implementation=implementation,
            dtype=dtype,
            param_dtype=param_dtype,
            precision=precision,
        )
        std = self.rule.vote_std((in_capsules, out_capsules, in_dim, out_dim), iters)
        kernel_init = kernel_init or nnx.initializers.normal(std)
        shape = (num_types, 1 if share_parents else out_capsules, in_dim, out_dim)
        self.kernel = nnx.Param(kernel_init(rngs.params(), shape, param_dtype))
        self.in_capsules = in_capsules
        self.out_capsules = out_capsules
        self.takes_any_number = takes_any_number

    def __call__(
        self,
        children: ArrayLike | Capsules,
        mask: ArrayLike | None = None,
        *,
        logits: ArrayLike | None = None,
        parent_mask: ArrayLike | None = None,
    ) -> Any:
        """Routes the children. The other arguments are as in `dynamic_routing`."""
        return self._parents(children, mask, logits, parent_mask, couplings=False)

    def couplings(
        self,
        children: ArrayLike | Capsules,
        mask: ArrayLike | None = None,
        *,
        logits: ArrayLike | None = None,
        parent_mask: ArrayLike | None = None,
    ) -> Any:
        """Returns each iteration's couplings, `[iters, ..., I, J]`. It stores all the votes.

        They are None for a function or a module that does not call `ops.softmax`.
        """
        return self._parents(children, mask, logits, parent_mask, couplings=True)

    def _parents(
        self, children: Any, mask: Any, logits: Any, parent_mask: Any, couplings: bool
    ) -> Any:
        poses, activations = children if isinstance(children, tuple) else (children, None)
        u, w = promote(self.dtype, poses, self.kernel[...])
        types, parents, dim, _ = w.shape
        count = u.shape[-2] if u.ndim > 1 else 0
        is_multiple = count > 0 and count % types == 0
        fits = is_multiple if self.takes_any_number else count == self.in_capsules
        if not fits or u.shape[-1] != dim:
            expected = f"a multiple of {types}" if self.takes_any_number else self.in_capsules
            raise ValueError(f"children must be [..., {expected}, {dim}], got {u.shape}")
        if logits is None and parents < self.out_capsules:
            raise ValueError("with share_parents and no logits, all parents would be the same")
        w = jnp.broadcast_to(w, (types, self.out_capsules, *w.shape[2:]))
        inputs = {"mask": mask, "logits": logits, "parent_mask": parent_mask}
        return self._route(u, w, activations=activations, couplings=couplings, **inputs)
