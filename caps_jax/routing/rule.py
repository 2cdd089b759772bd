"""What sets the routings of vectors apart. `fused.py` runs any rule on any back end."""

import bisect
import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
from jax import Array

from caps_jax.capsules import Precision
from caps_jax.support.options import Options, frozen, is_plain

_STATIC = ("iters", "leaky", "stop_gradient", "squash")


class RoutingRule:
    """A routing that runs on every kernel. Subclass it, and give the class to a layer as `routing`.

    It starts with uniform couplings and a guide g of 0, and then repeats one pass:

        g = next_guide(g, s);   c_i = softmax_j(votes_ij . g_j);   s_j = sum_i c_ij votes_ij

    The parents are `output(s)`. By default that is dynamic routing. Guides and sums are
    `[B, J, O]`, the sums include any bias, and both methods must treat each example by itself.
    A layer's `agreement_scale` multiplies the logits of any rule, which never sees it.

    Attributes:
        passes: Set it if the number of iterations is no choice.

    Any other class attribute with a plain value is an option, which the runner makes a flag.

    Example:
        >>> class Sharper(RoutingRule):
        ...     gain = 4.0
        ...
        ...     def next_guide(self, guide, sums):
        ...         return guide + self.gain * self.output(sums)
        >>> Sharper.options()
        {'gain': 4.0}
    """

    passes: ClassVar[int | None] = None

    # Whether a parent's length says that it is present. If not, a network adds a linear read-out.
    length_is_score: ClassVar[bool] = True
    # For each array of `init_params` that has an axis over the parents, that axis.
    class_axes: ClassVar[dict[str, int]] = {}

    bias: Array
    iters: int
    leaky: bool
    stop_gradient: bool
    squash: Callable[[Array], Array]  # A back end may put its own in this place.
    _agreement_scale: Array

    def next_guide(self, guide: Array, sums: Array) -> Array:
        """The next pass's guide. The logits add up, so by default it is the sum of the outputs."""
        return guide + self.output(sums)

    def output(self, sums: Array) -> Array:
        """The parents, by default the squashed sums."""
        return self.squash(sums)

    def advance(self, guide: Array, sums: Array) -> Array:
        """`next_guide`, for sums that lack the bias."""
        return self.next_guide(guide, sums + self.bias[None])

    def scaled(self, guide: Array) -> Array:
        """What a pass compares the votes with."""
        return self._agreement_scale * guide

    def finish(self, sums: Array, u: Array, w: Array, precision: Precision) -> Array:
        """`output`, for sums that lack the bias."""
        return self.output(sums + self.bias[None])

    @staticmethod
    def init_params(types: int, parents: int, out_dim: int) -> dict[str, Array]:
        """The arrays that it learns besides the matrices, at values that have no effect."""
        return {}

    @classmethod
    def vote_std(cls, shape: tuple[int, int, int, int], iters: int) -> float:
        """The spread of initial matrices that takes unrelated children of length 0.5 to 0.6.

        Squashing squares short lengths, so a stack dies out unless each layer lengthens a little.
        `shape` is (I, J, D, O). Uniform couplings give sums of length x = 0.5 std sqrt(I O) / J.
        """
        children, parents, _, out_dim = shape
        length = functools.partial(cls.expected_length, parents, out_dim, cls.passes or iters)
        x = bisect.bisect(range(2000), 0.6, key=lambda n: length(n / 1000)) / 1000
        return 2 * x * parents / math.sqrt(children * out_dim)

    @staticmethod
    def expected_length(parents: int, out_dim: int, iters: int, x: float) -> float:
        """A parent's length. Votes that happen to agree with the guide g add x^2 |g| J / O to x."""
        guide = 0.0
        for _ in range(iters):
            length = 1 - 1 / (1 + (x + x * x * guide * parents / out_dim) ** 2)
            guide += length
        return length

    @classmethod
    def options(cls) -> Options:
        own = (x for x in dir(cls) if x[0] != "_" and not hasattr(RoutingRule, x))
        return {name: frozen(x) for name in own if is_plain(x := getattr(cls, name))}

    @classmethod
    def with_options(cls, **options: Any) -> type["RoutingRule"]:
        base: Any = cls
        return _with_options(base, tuple(options.items())) if options else cls

    @classmethod
    def of(cls, **fields: Any) -> Self:
        """An instance, which is a pytree of the bias and the rule's own arrays."""
        rule = object.__new__(cls)
        vars(rule).update(fields)
        return rule

    def replace(self, **fields: Any) -> Self:
        return self.of(**vars(self) | fields)

    def __init_subclass__(cls) -> None:
        _register(cls)


@functools.cache
def _with_options(cls: Any, options: tuple[Any, ...]) -> type[RoutingRule]:
    return type(cls.__name__, (cls,), dict(options))


def _register(cls: type[RoutingRule]) -> None:
    def flatten(rule: RoutingRule) -> tuple[list[Any], Any]:
        fields = vars(rule)
        names = sorted(fields.keys() - _STATIC)
        return [fields[x] for x in names], ((*_STATIC, *names), tuple(fields[x] for x in _STATIC))

    def unflatten(static: Any, arrays: Any) -> RoutingRule:
        return cls.of(**dict(zip(static[0], (*static[1], *arrays), strict=True)))

    jax.tree_util.register_pytree_node(cls, flatten, unflatten)


_register(RoutingRule)
