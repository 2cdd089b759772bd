"""The race of one routing layer: the implementations that can run here, and their cases."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from caps_jax.capsules import as_vectors
from caps_jax.kernels import table
from caps_jax.kernels.layout import Layout, Problem, Sizes, min_multiplications
from caps_jax.racing import measure
from caps_jax.racing.measure import Built, Case, Contender, Setup
from caps_jax.routing.resolved import Request
from caps_jax.routing.table import Routing, resolve_routing, routing_name
from caps_jax.support.errors import RunError
from caps_jax.support.memory import device_bytes, host_bytes, in_words

_CHECKED_ROWS, _CHECKED_VOTES = 8, 2**24
_CHILD_TOLERANCE = 0.25  # The relative error that any one child's gradient may have.
_COPIES_OF_VOTES = 8  # About what the baselines hold at once, with gradients.

Route = Callable[[Array, Array], Array]


@dataclasses.dataclass(frozen=True)
class Layer:
    """The sizes and options of a routing layer. The defaults are the paper's."""

    batch_size: int = 128
    routing_iters: int = 3
    children: int = 1152
    types: int = 1152
    in_dim: int = 8
    parents: int = 10
    out_dim: int = 16
    routing: Routing = "dynamic"
    leaky: bool = False
    stop_gradient: bool = False

    def __str__(self) -> str:
        shared = f" (T = {self.types:,})" if self.types < self.children else ""
        children = f"{self.children:,}x{self.in_dim}{shared}"
        name = routing_name(self.routing).removesuffix("_routing")
        name = name if name.endswith("routing") else f"{name} routing"
        return f"{name} {children} -> {self.parents}x{self.out_dim}"

    def as_json(self) -> dict[str, Any]:
        fields = vars(self) | {"routing": routing_name(self.routing)}
        if options := resolve_routing(self.routing).options():
            fields["options"] = options
        return fields

    @property
    def sizes(self) -> Sizes:
        return Sizes.from_shapes(*self.shapes[:2])

    @property
    def passes(self) -> int:
        return resolve_routing(self.routing).passes or self.routing_iters

    @property
    def problem(self) -> Problem:
        return Problem(self.sizes, self.passes)

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """The shapes of u, w and v."""
        return [
            (self.batch_size, self.children, self.in_dim),
            (self.types, self.parents, self.in_dim, self.out_dim),
            (self.batch_size, self.parents, self.out_dim),
        ]

    def least_flops(self, gradients: bool) -> int:
        """Returns the FLOPs of the cheapest form. A product's gradient takes two more products."""
        return 2 * min_multiplications(self.sizes, self.passes) * (3 if gradients else 1)


def why_no_kernel(dtype: str) -> str | None:
    """Returns why this platform's kernel cannot be used, or None if nothing prevents it."""
    return table.fallback_reason(table.current_platform(), dtype)


def available_back_ends(dtype: str) -> tuple[str, ...]:
    """Returns the back ends that can run on this platform, with the default first."""
    return tuple(
        dict.fromkeys(x.name for x in table.back_ends(None, table.current_platform(), dtype))
    )


def chosen_layout(layer: Layer, implementation: str | None, dtype: str) -> Layout:
    """Returns the layout that the layer runs in here. Raises ValueError if there is none."""
    return table.choose(implementation, layer.problem, table.current_platform(), dtype)


def available_forms(dtype: str, layer: Layer) -> list[str]:
    """Returns each "back_end:form" that takes the layer, in half of the device's memory."""
    names = []
    for back_end in available_back_ends(dtype):
        for name in table.implementations_of(back_end):
            with contextlib.suppress(ValueError):
                if chosen_layout(layer, name, dtype).bytes(layer.problem) < device_bytes() / 2:
                    names.append(name)
    return names


def check_fits(layer: Layer) -> None:
    """Raises RunError if the inputs, or one example's float64 votes, are too large to check."""
    values = sum(map(math.prod, layer.shapes)) + 2 * layer.sizes.votes // layer.batch_size
    needed = 4 * _COPIES_OF_VOTES * values
    if needed > host_bytes():
        raise RunError(
            f"checking {layer} at batch {layer.batch_size:,} needs about {in_words(needed)}, and "
            f"this machine has {in_words(host_bytes())}"
        )


def baselines_fit(layer: Layer) -> bool:
    return 4 * _COPIES_OF_VOTES * layer.sizes.votes < device_bytes()


def routing_fn(layer: Layer, implementation: str | None) -> Route:
    """Returns the library's routing for the layer, as a function of u and w."""
    return functools.partial(_route, layer, implementation)


def _route(layer: Layer, implementation: str | None, u: Array, w: Array) -> Array:
    """Routes with any new module in evaluation mode. Activations become lengths."""
    routing = resolve_routing(layer.routing)
    sizes = layer.children, layer.parents, layer.in_dim, layer.out_dim
    module = None
    if routing.makes_modules:
        with jax.enable_x64(False):  # The float64 reference must draw the same weights.
            module = routing.build(sizes, nnx.Rngs(0), num_types=layer.types)
    if module is not None:
        module.eval()
        # Weights that seem to depend on w are not folded away, and their gradients are timed too.
        zero = lax.optimization_barrier(jnp.zeros((), w.dtype)) * w[0, 0, 0, 0]
        nnx.update(module, jax.tree.map(lambda x: x + zero, nnx.state(module, nnx.Param)))
    arguments = {"leaky": layer.leaky, "stop_gradient": layer.stop_gradient}
    request = Request(
        u, w, layer.passes, implementation=implementation, module=module, arguments=arguments
    )
    return as_vectors(routing.parents(request))


def cases(layer: Layer, setup: Setup, baselines: bool, forward: bool = True) -> list[Case]:
    """Returns a forward case if `forward` is set, and a case with the gradients of u and w.

    The float64 reference covers a few examples from across the batch. The check gives the other
    examples zero cotangents, so it can verify the weights' gradient in the program that is timed.
    """
    arrays = random_inputs(layer, setup.dtype)
    count = np.clip(_CHECKED_VOTES * layer.batch_size // layer.sizes.votes, 1, _CHECKED_ROWS)
    rows = np.unique(np.linspace(layer.batch_size - 1, 0, count).astype(int))
    check_dv = np.zeros_like(arrays[2])
    check_dv[rows] = arrays[2][rows]
    with jax.enable_x64(), jax.default_device(jax.local_devices(backend="cpu")[0]):
        exact = [np.float64(x) for x in (arrays[0][rows], arrays[1], check_dv[rows])]
        expected = jax.device_get(jax.jit(with_gradients(routing_fn(layer, "plain")))(*exact))

    on_device = jax.device_put(arrays)
    routes = {measure.label(name): routing_fn(layer, name) for name in setup.implementations}
    if baselines and setup.textbook:
        routes[measure.TEXTBOOK] = setup.textbook(layer)
    names = [*routes, measure.TORCH] if baselines and setup.pytorch else [*routes]

    def build(name: str, gradients: bool) -> Built:
        if setup.pytorch and name == measure.TORCH:
            contender, (v, *grads) = setup.pytorch.routing(layer, arrays, check_dv, gradients)
        else:
            route = routes[name]
            function = with_gradients(route) if gradients else lambda u, w, _: (route(u, w),)
            compiled = jax.jit(function).lower(*on_device).compile()
            contender = Contender(
                lambda: compiled(*on_device),
                scratch_bytes=measure.scratch_bytes(compiled),
                may_drop_out=name not in measure.BASELINES,
            )
            v, *grads = jax.device_get(compiled(*on_device[:2], check_dv))
        if not gradients:
            return contender, [v[rows]]
        du, dw = grads
        return contender, [v[rows], du[rows], dw]

    def case(mode: str, gradients: bool) -> Case:
        builds = {name: functools.partial(build, name, gradients) for name in names}
        reference, flops = expected[: 3 if gradients else 1], layer.least_flops(gradients)
        inspect = _find_wrong_child if gradients else None
        return Case(mode, layer.batch_size, reference, builds, setup.tolerance, flops, inspect)

    backward = case("with gradients", True)
    return [case("forward", False), backward] if forward else [backward]


def _find_wrong_child(results: Sequence[Any], expected: Sequence[np.ndarray]) -> str | None:
    """Takes v, du and dw. Returns a message if any one child's gradient is wrong, or else None.

    Among many children, one wrong child hardly changes the error of the whole array.
    """
    du, exact = np.float64(results[1]), expected[1]  # [B, I, D]
    sizes, errors = (np.linalg.norm(x, axis=(0, 2)) for x in (exact, du - exact))
    errors /= np.maximum(sizes, np.median(sizes))
    worst = errors.argmax()
    if errors[worst] < _CHILD_TOLERANCE:
        return None
    return f"the gradient of child {worst} differs from float64 by {errors[worst]:.1e}"


def random_inputs(layer: Layer, dtype: str) -> list[np.ndarray]:
    """Returns u, w and dv, scaled so that the parents are neither tiny nor saturated."""
    spread = 0.6 * min(layer.parents, 10) / (layer.children * layer.out_dim) ** 0.5
    rng, scales = np.random.default_rng(0), (layer.in_dim**-0.5, spread, 1.0)
    return [
        (scale * rng.standard_normal(shape, np.float32)).astype(jnp.dtype(dtype))
        for scale, shape in zip(scales, layer.shapes, strict=True)
    ]


def with_gradients(route: Route) -> Callable[..., tuple[Array, ...]]:
    """Returns a function that maps u, w and dv to v, du and dw."""

    def run(u: Array, w: Array, dv: Array) -> tuple[Array, ...]:
        v, pull_back = jax.vjp(route, u, w)
        return v, *pull_back(dv)

    return run
