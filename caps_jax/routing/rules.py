"""What sets the routings of vectors apart. `fused.py` runs any of them on any back end.

Each starts with uniform couplings, and then repeats one pass over the children:

    c_i = softmax_j(votes_ij . g_j);   s_j = sum_i c_ij votes_ij

A rule says how the next guide g follows from the sums s, and what the last sums give.
"""

import abc
import dataclasses
import math
from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from caps_jax.capsules import Precision, exponential_squash, squash

_STATIC = {"static": True}
_LAYER_NORM_EPSILON = 1e-5


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rule(abc.ABC):
    """A pytree of what a routing learns besides its matrices. Guides and sums are `[B, J, O]`."""

    passes: ClassVar[int | None] = None  # if the number of iterations is no choice

    bias: Array
    iters: int = dataclasses.field(metadata=_STATIC)
    leaky: bool = dataclasses.field(metadata=_STATIC)
    stop_gradient: bool = dataclasses.field(metadata=_STATIC)
    # A back end may put its own in this place.
    squash: Callable[[Array], Array] = dataclasses.field(default=squash, metadata=_STATIC)

    @staticmethod
    def neutral(types: int, parents: int, out_dim: int) -> dict[str, Array]:
        """The values at which this rule's own arrays have no effect."""
        return {}

    @abc.abstractmethod
    def next_guide(self, guide: Array, sums: Array) -> Array: ...

    @abc.abstractmethod
    def output(self, sums: Array, u: Array, w: Array, precision: Precision) -> Array: ...


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Dynamic(Rule):
    """The logits add up, so the guide is the sum of the earlier outputs."""

    def next_guide(self, guide: Array, sums: Array) -> Array:
        return guide + self.squash(sums + self.bias[None])

    def output(self, sums: Array, u: Array, w: Array, precision: Precision) -> Array:
        return self.squash(sums + self.bias[None])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Uniform(Dynamic):
    passes = 1


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class SelfAttention(Rule):
    """A vote's scores against all votes add up to its score against their sum."""

    passes = 2

    prior: Array

    @staticmethod
    def neutral(types: int, parents: int, out_dim: int) -> dict[str, Array]:
        return {"prior": jnp.zeros((types, parents))}

    def next_guide(self, guide: Array, sums: Array) -> Array:
        parents, out_dim = self.bias.shape
        return sums * (parents + self.leaky) / math.sqrt(out_dim)

    def output(self, sums: Array, u: Array, w: Array, precision: Precision) -> Array:
        by_type = u.reshape(u.shape[0], u.shape[1] // len(w), len(w), u.shape[2]).sum(1)
        weighted = self.prior[:, :, None, None] * w
        sums += jnp.einsum("btd,tjdo->bjo", by_type, weighted, precision=precision)
        return exponential_squash(sums + self.bias[None])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class InvertedAttention(Rule):
    """The logits start afresh in each iteration, so the guide is the last output alone."""

    scale: Array
    offset: Array

    @staticmethod
    def neutral(types: int, parents: int, out_dim: int) -> dict[str, Array]:
        return {"scale": jnp.ones(out_dim), "offset": jnp.zeros(out_dim)}

    def next_guide(self, guide: Array, sums: Array) -> Array:
        return self._normalise(sums) / math.sqrt(len(self.scale))

    def output(self, sums: Array, u: Array, w: Array, precision: Precision) -> Array:
        return self._normalise(sums)

    def _normalise(self, sums: Array) -> Array:
        x = sums + self.bias[None]
        x -= x.mean(-1, keepdims=True)
        x *= lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + _LAYER_NORM_EPSILON)
        return x * self.scale[None, None] + self.offset[None, None]


RULES: dict[str, type[Rule]] = {
    "dynamic": Dynamic,
    "self_attention": SelfAttention,
    "inverted_attention": InvertedAttention,
    "uniform": Uniform,
}


def rule_named(routing: str) -> type[Rule]:
    if routing not in RULES:
        raise ValueError(f"routing must be one of {tuple(RULES)}, got {routing!r}")
    return RULES[routing]
