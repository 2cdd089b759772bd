"""The base class of routing algorithms for vector capsules. fused.py runs any such rule."""

import bisect
import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
from jax import Array

from caps_jax.capsules import Precision

_STATIC_FIELDS = ("iters", "leaky", "stop_gradient", "squash")


class RoutingRule:
    """A routing algorithm that runs on every back end. Give a subclass to a layer as `routing`.

    The guide g_j is the vector that the votes for parent j are compared with. Routing starts with
    g = 0 and the sums s under uniform couplings, and then repeats one pass over the children:

        g = next_guide(g, s);   c_i = softmax_j(votes_ij . g_j);   s_j = sum_i c_ij votes_ij

    The parents are `output(s)`. The default methods give dynamic routing. Guides and sums are
    `[B, J, O]`, the sums include any bias, and both methods must treat examples independently.
    A layer's `agreement_scale` multiplies the logits outside these methods.

    Attributes:
        passes: A fixed number of iterations, which overrides `iters`, or None.

    Any other class attribute that is a number, a string, a bool, None or a tuple of these is an
    option. The training commands have a flag for each option, and `functools.partial` sets one.

    Example:
        >>> class Sharper(RoutingRule):
        ...     gain = 4.0
        ...
        ...     def next_guide(self, guide, sums):
        ...         return guide + self.gain * self.output(sums)
        >>> from caps_jax import DenseCaps
        >>> from flax import nnx
        >>> softer = functools.partial(Sharper, gain=0.5)
        >>> layer = DenseCaps(6, 8, 10, 16, routing=softer, rngs=nnx.Rngs(0))
        >>> layer(jax.numpy.ones((6, 8))).shape
        (10, 16)
    """

    passes: ClassVar[int | None] = None

    # Whether a parent's length is its class score. If not, a network adds a linear read-out.
    length_is_score: ClassVar[bool] = True
    activations_sum_to_one: ClassVar[bool] = False
    # Maps the name of a parameter from `init_params` to its axis over the parents, if it has one.
    class_axes: ClassVar[dict[str, int]] = {}

    bias: Array
    iters: int
    leaky: bool
    stop_gradient: bool
    squash: Callable[[Array], Array]  # A back end may substitute a faster squash.
    _agreement_scale: Array

    def next_guide(self, guide: Array, sums: Array) -> Array:
        """Returns the next pass's guide. By default it is the sum of the outputs so far."""
        return guide + self.output(sums)

    def output(self, sums: Array) -> Array:
        """Returns the parents. By default they are the squashed sums."""
        return self.squash(sums)

    def advance(self, guide: Array, sums: Array) -> Array:
        """Returns the next guide, given the sums of a pass before the bias is added."""
        return self.next_guide(guide, sums + self.bias[None])

    def scale_guide(self, guide: Array) -> Array:
        """Returns the guide times `agreement_scale`, which a pass compares with the votes."""
        return self._agreement_scale * guide

    def finish(self, sums: Array, u: Array, w: Array, precision: Precision) -> Array:
        """Returns the parents, given the sums of the last pass before the bias is added."""
        return self.output(sums + self.bias[None])

    @staticmethod
    def init_params(types: int, parents: int, out_dim: int) -> dict[str, Array]:
        """Returns the initial values of the rule's own parameters, which become attributes."""
        return {}

    @classmethod
    def vote_std(cls, shape: tuple[int, int, int, int], iters: int) -> float:
        """Returns the standard deviation for the initial matrices, given `shape` = (I, J, D, O).

        With it, independent children of length 0.5 give parents of length 0.6. Squashing squares
        short lengths, so a stack of layers dies out unless each one lengthens a little. Uniform
        couplings give sums of length x = 0.5 std sqrt(I O) / J.
        """
        children, parents, _, out_dim = shape
        length = functools.partial(cls.expected_length, parents, out_dim, cls.passes or iters)
        x = bisect.bisect(range(2000), 0.6, key=lambda n: length(n / 1000)) / 1000
        return 2 * x * parents / math.sqrt(children * out_dim)

    @staticmethod
    def expected_length(parents: int, out_dim: int, iters: int, x: float) -> float:
        """Returns a parent's expected length, if uniform couplings give sums of length `x`.

        Votes that agree with the guide g by chance add x^2 |g| J / O to that length.
        """
        guide = 0.0
        for _ in range(iters):
            length = 1 - 1 / (1 + (x + x * x * guide * parents / out_dim) ** 2)
            guide += length
        return length

    @classmethod
    def create(cls, **fields: Any) -> Self:
        """Returns an instance with these attributes. It is a pytree whose leaves are its arrays."""
        rule = object.__new__(cls)
        vars(rule).update(fields)
        return rule

    def replace(self, **fields: Any) -> Self:
        return self.create(**vars(self) | fields)

    def __init_subclass__(cls) -> None:
        _register_pytree(cls)


def _register_pytree(cls: type[RoutingRule]) -> None:
    def flatten(rule: RoutingRule) -> tuple[list[Any], Any]:
        fields = vars(rule)
        names = sorted(fields.keys() - _STATIC_FIELDS)
        static_values = tuple(fields[x] for x in _STATIC_FIELDS)
        return [fields[x] for x in names], ((*_STATIC_FIELDS, *names), static_values)

    def unflatten(static: Any, arrays: Any) -> RoutingRule:
        return cls.create(**dict(zip(static[0], (*static[1], *arrays), strict=True)))

    jax.tree_util.register_pytree_node(cls, flatten, unflatten)


_register_pytree(RoutingRule)
