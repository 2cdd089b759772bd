"""The one interface through which a layer uses a routing, be it a rule, a function or a module."""

import abc
import dataclasses
import functools
import inspect
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Self

from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from caps_jax.capsules import Precision
from caps_jax.routing import fused
from caps_jax.routing.ops import MatrixVotes, Windows
from caps_jax.routing.rule import RoutingRule
from caps_jax.support.errors import RunError
from caps_jax.support.settings import Options, frozen, is_plain

LayerSizes = tuple[int, int, int, int]  # I, J, D and O


class Request(NamedTuple):
    """What a layer asks its routing to route.

    Attributes:
        u: The children, `[..., I, D]`.
        w: Matrices `[T, J, D, O]`, or those of matrix capsules.
        iters, mask, precision, implementation: As in `dynamic_routing`.
        module: What `ResolvedRouting.build` gave for this layer.
        activations: The children's, `[..., I]`. By default they are the lengths, up to 1.
        windows: The windows that the rows are, if they share their children.
        mode: The arguments of the routing's call that say whether it trains, and any `rngs`.
        arguments: The other arguments of `dynamic_routing`, and the arrays of `init_params`.
    """

    u: ArrayLike
    w: ArrayLike | MatrixVotes
    iters: int
    mask: ArrayLike | None = None
    precision: Precision = None
    implementation: str | None = None
    module: Any = None
    activations: ArrayLike | None = None
    windows: Windows | None = None
    mode: Mapping[str, Any] = {}
    arguments: Mapping[str, Any] = {}


@dataclasses.dataclass(frozen=True, eq=False)
class ResolvedRouting(abc.ABC):
    """A routing with the values of its options.

    Attributes:
        target: The rule's class, the function, or the module's class.
        name: The routing's name in messages.
        bound_options: The options that have been given. In a sweep, a float may be traced.
        has_logits: Whether the layer forms its logits, and so applies `agreement_scale`, `leaky`,
            `stop_gradient` and a bias. Such a routing runs in the layouts of kernels/table.py.
        takes_matrices: Whether it can route matrix capsules.
    """

    target: Any
    name: str
    bound_options: tuple[tuple[str, Any], ...] = ()

    has_logits: ClassVar[bool]
    takes_matrices: ClassVar[bool]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ResolvedRouting) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def _key(self) -> tuple[Any, ...]:
        """A routing is a static part of a layer, though an option may be an array."""
        options = [(k, x if is_plain(x) else id(x)) for k, x in self.bound_options]
        return self.target, self.name, *options

    @property
    def passes(self) -> int | None:
        """A fixed number of iterations, which overrides the layer's, or None."""
        return self._attribute("passes", None)

    @property
    def makes_modules(self) -> bool:
        return False

    @property
    def length_is_score(self) -> bool:
        return self._attribute("length_is_score", True)

    @property
    def activations_sum_to_one(self) -> bool:
        return self._attribute("activations_sum_to_one", False)

    @property
    def fixed_vote_std(self) -> float | None:
        """The standard deviation of the initial matrices, if the target gives it as a number."""
        std = self._attribute("vote_std", None)
        return None if callable(std) else std

    def vote_std(self, sizes: LayerSizes, iters: int) -> float:
        std = self._attribute("vote_std", RoutingRule.vote_std)
        return std(sizes, iters) if callable(std) else std

    def with_options(self, **options: Any) -> Self:
        bound = dict(self.bound_options) | {name: frozen(x) for name, x in options.items()}
        return dataclasses.replace(self, bound_options=tuple(bound.items()))

    def options(self) -> Options:
        """Returns the options that a flag can set, with their values."""
        bound = {name: x for name, x in self.bound_options if is_plain(x)}
        return self._declared_options() | bound

    def init_params(self, types: int, parents: int, out_dim: int) -> dict[str, Array]:
        """Returns the initial values of the parameters that a layer holds for it as `learnt`."""
        return {}

    def build(self, sizes: LayerSizes, rngs: nnx.Rngs, **about: Any) -> nnx.Module | None:
        """Returns the module that a layer holds for it as `algorithm`, if it has one."""
        return None

    @abc.abstractmethod
    def class_axes(self) -> dict[tuple[str, ...], int]:
        """Maps the path of a parameter in the layer to its axis over the parents, if it has one."""

    @abc.abstractmethod
    def check_arguments(self, **arguments: Any) -> None:
        """Raises ValueError for an argument of `dynamic_routing` that it has no use for."""

    @abc.abstractmethod
    def parents(self, request: Request) -> Any:
        """Returns the parents, or a pair of their poses and activations."""

    @abc.abstractmethod
    def couplings(self, request: Request) -> Array | None:
        """Returns each iteration's couplings `[iters, ..., I, J]`, if the routing shows them."""

    @abc.abstractmethod
    def _declared_options(self) -> Options:
        """Returns the target's options, with their defaults."""

    def _attribute(self, name: str, default: Any) -> Any:
        return getattr(self.target, name, default)


@dataclasses.dataclass(frozen=True, eq=False)
class RuleRouting(ResolvedRouting):
    """A subclass of `RoutingRule`. Its options are class attributes."""

    has_logits = True
    takes_matrices = False

    def __post_init__(self) -> None:
        members = dict(inspect.getmembers(self.target))
        weights = [k for k, x in members.items() if isinstance(x, nnx.Variable | nnx.Module)]
        if weights or members["__init__"] is not object.__init__:
            found = (
                f"{weights[0]} would never be trained" if weights else "__init__ would never run"
            )
            raise RunError(
                f"{self.name} is a rule, whose {found}: return its weights from init_params, or "
                "write the routing as an NNX module"
            )
        for name, _ in self.bound_options:
            if name not in members:
                raise RunError(f"{self.name} has no option {name}")

    def init_params(self, types: int, parents: int, out_dim: int) -> dict[str, Array]:
        return self._attribute("init_params", None)(types, parents, out_dim)

    def class_axes(self) -> dict[tuple[str, ...], int]:
        return {("learnt", name): axis for name, axis in self.target.class_axes.items()}

    def check_arguments(self, **arguments: Any) -> None:
        """A rule takes them all."""

    def parents(self, request: Request) -> Array:
        return self._run(fused.route, request, implementation=request.implementation)

    def couplings(self, request: Request) -> Array:
        return self._run(fused.couplings, request)

    def _run(self, function: Any, request: Request, **more: Any) -> Array:
        """An option that is an array reaches the rule as its own parameters do, through `jit`."""
        arrays = {name: x for name, x in self.bound_options if isinstance(x, Array)}
        others = tuple((name, x) for name, x in self.bound_options if name not in arrays)
        return function(
            _subclass(self.target, others),
            request.u,
            request.w,
            request.iters,
            mask=request.mask,
            precision=request.precision,
            array_options=arrays,
            **request.arguments,
            **more,
        )

    def _declared_options(self) -> Options:
        names = [x for x in dir(self.target) if x[0] != "_" and not hasattr(RoutingRule, x)]
        values = {name: getattr(self.target, name) for name in names}
        return {name: frozen(value) for name, value in values.items() if is_plain(value)}

    def _attribute(self, name: str, default: Any) -> Any:
        """A class method such as `vote_std` may read the options."""
        has_arrays = any(isinstance(x, Array) for _, x in self.bound_options)
        subclass = _subclass.__wrapped__ if has_arrays else _subclass
        return getattr(subclass(self.target, self.bound_options), name, default)


@functools.cache  # The same class hits jit's cache.
def _subclass(rule: Any, options: tuple[tuple[str, Any], ...]) -> type[RoutingRule]:
    attributes = {name: staticmethod(x) if inspect.isfunction(x) else x for name, x in options}
    return type(rule.__name__, (rule,), attributes) if options else rule
