"""Routings that are any function or NNX module of the votes. docs/extending.md has the contract."""

import contextlib
import functools
import inspect
import math
import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from caps_jax import capsules
from caps_jax.capsules import Capsules, Precision
from caps_jax.jax_utils import on_local_batch
from caps_jax.kernels.halves import UnstoredVotes, choose_kernels
from caps_jax.mode import MODE_ARGUMENTS
from caps_jax.routing.inputs import apply_mask, check_iters
from caps_jax.routing.ops import MatrixOps, MatrixVotes, VectorOps, VoteOps
from caps_jax.routing.resolved import LayerSizes, Request, ResolvedRouting
from caps_jax.support.errors import RunError
from caps_jax.support.settings import Options, keywords_of, options_of

_SIZES = ("num_children", "num_parents", "in_dim", "out_dim")
# A constructor is given these, and a call those, if it has arguments of these names.
_ABOUT_THE_LAYER = ("num_types", "is_last", "vote_spread")
_INPUTS = ("children", "activations", "mask", "ops")
_OF_THE_CLASS = ("passes", "vote_std", "class_axes", "activations_sum_to_one")


class VoteRouting(ResolvedRouting):
    """A function of the votes, or the maker of an NNX module. Its options are its keywords."""

    has_logits = False
    takes_matrices = True

    @property
    def makes_modules(self) -> bool:
        is_class = isinstance(self.target, type) and issubclass(self.target, nnx.Module)
        arguments = keywords_of(self.target)
        return is_class or ("rngs" in arguments and not arguments.keys() & {"votes", "iters"})

    def class_axes(self) -> dict[tuple[str, ...], int]:
        axes = self._attribute("class_axes", {})
        return {("algorithm", *name.split(".")): axis for name, axis in axes.items()}

    def build(self, sizes: LayerSizes, rngs: nnx.Rngs, **about: Any) -> nnx.Module | None:
        if not self.makes_modules:
            return None
        named = {name: x for name, x in about.items() if name in keywords_of(self.target)}
        kwargs = named | dict(self.bound_options) | {"rngs": rngs}
        try:
            inspect.signature(self._constructor).bind(*sizes, **kwargs)
        except TypeError as error:
            raise RunError(
                f"{self.name} must take ({', '.join(_SIZES)}, *, rngs): {error}"
            ) from None
        module = self.target(*sizes, **kwargs)
        if not isinstance(module, nnx.Module) or not callable(module):
            raise RunError(f"{self.name} must make an NNX module that can be called")
        for name in _OF_THE_CLASS:
            if name in vars(module) and vars(module)[name] != self._attribute(name, None):
                raise RunError(f"{self.name} must set {name} on its class, and not in __init__")
        return module

    def check_arguments(
        self,
        *,
        leaky: bool = False,
        stop_gradient: bool = False,
        agreement_scale: ArrayLike = 1.0,
        **arrays: Any,
    ) -> None:
        given = {"leaky": leaky, "stop_gradient": stop_gradient}
        given |= {name: array is not None for name, array in arrays.items()}
        if not (isinstance(agreement_scale, numbers.Real) and agreement_scale == 1):
            given["agreement_scale"] = True
        for name, is_given in given.items():
            if is_given:
                raise ValueError(f"{self.name} is a function of the votes, which has no {name}")

    def parents(self, request: Request) -> Capsules:
        parents, _, restore = self._run(request)
        return jax.tree.map(restore, parents)

    def couplings(self, request: Request) -> Array | None:
        """Returns the results of `ops.softmax`, and leaves the module's statistics as they are."""
        # Without jit a `fori_loop` is unrolled, so that its couplings can be read from outside.
        with jax.disable_jit():
            module, mode = nnx.clone((request.module, request.mode))
            _, ops, restore = self._run(request._replace(module=module, mode=mode))
        return jnp.stack([*map(restore, ops.history)]) if ops.history else None

    def _run(self, request: Request) -> tuple[Capsules, VoteOps, Callable[[Array], Array]]:
        """Returns the parents of a flat batch, `ops`, and what restores the batch and the dtype."""
        w, mask = request.w, request.mask
        check_iters(request.iters)
        iters = self.passes or request.iters
        self.check_arguments(**request.arguments)
        (u, matrices), dtype = capsules.widen(request.u, w.w if isinstance(w, MatrixVotes) else w)
        batch, u = u.shape[:-2], apply_mask(u, mask, 1)
        activations = request.activations
        if activations is None:
            activations = jnp.minimum(capsules.capsule_length(u), 1)
        elif jnp.shape(activations) != u.shape[:-1]:
            raise ValueError(f"activations must be {u.shape[:-1]}, got {jnp.shape(activations)}")

        def flat(x: Array) -> Array:
            return x.reshape(math.prod(batch), *x.shape[len(batch) :])

        def restore(x: Array) -> Array:
            return x.reshape(*batch, *x.shape[1:]).astype(dtype)

        activations = apply_mask(jnp.asarray(activations, u.dtype), mask, 0)
        present = flat(apply_mask(jnp.ones_like(activations), mask, 0))
        padding = None if mask is None else present
        if isinstance(w, MatrixVotes):
            votes = w.votes(flat(u))
            ops: VoteOps = MatrixOps(votes, padding, request.windows, flat(u), w)
        else:
            capsules.check_children_fit_weights(u, matrices)
            multiply = functools.partial(capsules.votes, precision=request.precision)
            votes = flat(on_local_batch(multiply, len(batch), u, matrices))
            kernels = choose_kernels(
                flat(u), matrices, iters, request.implementation, request.precision
            )
            ops = VoteOps(votes, padding)
            if kernels:
                ops = VectorOps(votes, padding, UnstoredVotes(flat(u), matrices, kernels))

        function = request.module or functools.partial(self.target, **dict(self.bound_options))
        inputs = {"children": flat(u), "activations": flat(activations), "ops": ops}
        inputs["mask"] = present != 0
        named = {name: x for name, x in inputs.items() if name in keywords_of(function)}
        named |= request.mode
        try:
            inspect.signature(function).bind(votes, iters, **named)
        except TypeError as error:
            raise RunError(
                f"{self.name} must be called as (votes, iters), and may also name "
                f"{', '.join(_INPUTS)}: {error}"
            ) from None
        with _with_precision(request.precision):
            return self._checked(function(votes, iters, **named), votes), ops, restore

    def _declared_options(self) -> Options:
        supplied = "iters", "rngs", *_SIZES, *_ABOUT_THE_LAYER, *_INPUTS
        return options_of(self.target, *supplied, *(() if self.makes_modules else MODE_ARGUMENTS))

    @property
    def _constructor(self) -> Callable[..., Any]:
        """The target, with the signature that a call of it has. A module's class hides that."""
        target: Any = self.target
        return functools.partial(target.__init__, None) if inspect.isclass(self.target) else target

    def _checked(self, parents: Any, votes: Array) -> Capsules:
        poses = votes.shape[0], *votes.shape[2:]
        parts = parents if isinstance(parents, tuple) else (parents,)
        found = [getattr(x, "shape", type(x).__name__) for x in parts]
        if found not in ([poses], [poses, poses[:2]]):
            raise RunError(
                f"{self.name} must return [B, J, O] = {poses}, or a pair of that and activations "
                f"[B, J], got {' and '.join(map(str, found))}"
            )
        return parts if len(parts) == 2 else parts[0]


def _with_precision(precision: Precision) -> contextlib.AbstractContextManager[Any]:
    if precision is None:
        return contextlib.nullcontext()
    return jax.default_matmul_precision(str(getattr(precision, "name", precision)).lower())
