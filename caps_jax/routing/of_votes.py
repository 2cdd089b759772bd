"""Routings that are any function or NNX module of the votes. docs/extending.md has the contract."""

import contextlib
import dataclasses
import functools
import inspect
import math
import numbers
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from caps_jax import capsules
from caps_jax.capsules import Capsules, Precision
from caps_jax.jax_utils import on_local_batch
from caps_jax.routing.inputs import apply_mask, check_iters
from caps_jax.routing.ops import MatrixOps, MatrixVotes, VoteOps, Windows
from caps_jax.routing.rule import RoutingRule
from caps_jax.support.errors import RunError
from caps_jax.support.settings import Options, keywords_of, options_of

_SIZES = ("num_children", "num_parents", "in_dim", "out_dim")
# A constructor is given these, and a call those, if it has arguments of these names.
_ABOUT_THE_LAYER = ("num_types", "is_last", "vote_spread")
_INPUTS = ("children", "activations", "ops")
_OF_THE_CLASS = ("passes", "vote_std", "class_axes", "activations_sum_to_one")


@dataclasses.dataclass(frozen=True)
class VoteRouting:
    """Wraps a function of the votes, or what makes an NNX module that is one, for use in a layer.

    The wrapper has the attributes that a layer uses on a `RoutingRule` class. It takes `passes`,
    `vote_std`, `class_axes` and `activations_sum_to_one` from the target if that has them.

    Attributes:
        target: The function, or the module's class.
        name: The routing's name in messages.
        bound_options: The keyword options that the target is called with.
    """

    target: Callable[..., Any]
    name: str
    bound_options: tuple[tuple[str, Any], ...] = ()

    length_is_score = True

    @property
    def is_module(self) -> bool:
        is_class = isinstance(self.target, type) and issubclass(self.target, nnx.Module)
        return is_class or "rngs" in keywords_of(self.target)

    @property
    def passes(self) -> int | None:
        return self._attribute("passes", None)

    @property
    def activations_sum_to_one(self) -> bool:
        return self._attribute("activations_sum_to_one", False)

    @property
    def class_axes(self) -> dict[str, int]:
        return self._attribute("class_axes", {})

    @property
    def fixed_vote_std(self) -> float | None:
        """The standard deviation of the initial matrices, if the target gives it as a number."""
        std = self._attribute("vote_std", None)
        return None if callable(std) else std

    def vote_std(self, shape: tuple[int, int, int, int], iters: int) -> float:
        std = self._attribute("vote_std", RoutingRule.vote_std)
        return std(shape, iters) if callable(std) else std

    def init_params(self, types: int, parents: int, out_dim: int) -> dict[str, Array]:
        return {}

    def options(self) -> Options:
        supplied = "iters", "rngs", *_SIZES, *_ABOUT_THE_LAYER, *_INPUTS
        return options_of(self.target, *supplied) | dict(self.bound_options)

    def with_options(self, **options: Any) -> Self:
        return dataclasses.replace(self, bound_options=tuple(options.items()))

    def build(self, sizes: tuple[int, int, int, int], rngs: nnx.Rngs, **about: Any) -> Any:
        """Returns one layer's module, or None for a function. `sizes` is (I, J, D, O)."""
        if not self.is_module:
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

    def check_unused(
        self,
        *,
        leaky: bool = False,
        stop_gradient: bool = False,
        agreement_scale: ArrayLike = 1.0,
        **arrays: Any,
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
        module: Any,
        u: ArrayLike,
        w: ArrayLike | MatrixVotes,
        iters: int,
        *,
        activations: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        windows: Windows | None = None,
        precision: Precision = None,
        couplings: bool = False,
    ) -> Any:
        """Returns the parents, or their poses and activations, or else the `couplings`.

        Args:
            module: What `build` gave.
            u: The children, `[..., I, D]`.
            w: Matrices `[T, J, D, O]`, or those of matrix capsules.
            iters, mask, precision: As in `dynamic_routing`.
            activations: The children's, `[..., I]`. By default they are the lengths, up to 1.
            windows: The windows that the rows are, if they share their children.
            couplings: Asks for the results of `ops.softmax`, `[iters, ..., I, J]`, or None.
        """
        check_iters(iters)
        (u, matrices), dtype = capsules.widen(u, w.w if isinstance(w, MatrixVotes) else w)
        batch, u = u.shape[:-2], apply_mask(u, mask, 1)
        if activations is None:
            activations = jnp.minimum(capsules.capsule_length(u), 1)
        elif jnp.shape(activations) != u.shape[:-1]:
            raise ValueError(f"activations must be {u.shape[:-1]}, got {jnp.shape(activations)}")

        def flat(x: Array) -> Array:
            return x.reshape(math.prod(batch), *x.shape[len(batch) :])

        a = apply_mask(jnp.asarray(activations, u.dtype), mask, 0)
        present = None if mask is None else flat(apply_mask(jnp.ones_like(a), mask, 0))
        if isinstance(w, MatrixVotes):
            votes = w.votes(flat(u))
            ops: VoteOps = MatrixOps(votes, flat(u), w, present, windows)
        else:
            capsules.check_children_fit_weights(u, matrices)
            multiply = functools.partial(capsules.votes, precision=precision)
            votes = flat(on_local_batch(multiply, len(batch), u, matrices))
            ops = VoteOps(votes, present)

        function = module or functools.partial(self.target, **dict(self.bound_options))
        inputs = {"children": flat(u), "activations": flat(a), "ops": ops}
        named = {name: x for name, x in inputs.items() if name in keywords_of(function)}
        try:
            inspect.signature(function).bind(votes, iters, **named)
        except TypeError as error:
            raise RunError(
                f"{self.name} must be called as (votes, iters), and may also name "
                f"{', '.join(_INPUTS)}: {error}"
            ) from None
        # Without jit a `fori_loop` is unrolled, so that its couplings can be read from outside.
        with _with_precision(precision), jax.disable_jit() if couplings else _UNCHANGED:
            parents = self._checked(function(votes, self.passes or iters, **named), votes)
        if not couplings:
            return jax.tree.map(lambda x: x.reshape(*batch, *x.shape[1:]).astype(dtype), parents)
        history = [x.reshape(*batch, *x.shape[1:]) for x in ops.history]
        return jnp.stack(history).astype(dtype) if history else None

    @property
    def _constructor(self) -> Callable[..., Any]:
        """The target, with the signature that a call of it has. A module's class hides that."""
        target: Any = self.target
        return functools.partial(target.__init__, None) if inspect.isclass(self.target) else target

    def _attribute(self, name: str, default: Any) -> Any:
        return getattr(getattr(self.target, "func", self.target), name, default)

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


_UNCHANGED = contextlib.nullcontext()


def _with_precision(precision: Precision) -> contextlib.AbstractContextManager[Any]:
    if precision is None:
        return _UNCHANGED
    return jax.default_matmul_precision(str(getattr(precision, "name", precision)).lower())
