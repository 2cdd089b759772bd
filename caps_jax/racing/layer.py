"""The contenders for a routing layer."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from caps_jax.kernels.forms import Sizes, least_multiplications
from caps_jax.racing import checks, entries
from caps_jax.racing.entries import Build, Case, Setup
from caps_jax.racing.timing import Contender
from caps_jax.routing import fused
from caps_jax.routing.table import Routing, name_of_routing, resolve_routing
from caps_jax.support.errors import RunError
from caps_jax.support.memory import device_bytes, host_bytes, in_words

_CHECKED_ROWS, _CHECKED_VOTES = 8, 2**24
_COPIES_OF_VOTES = 8  # About what the baselines hold at once, with gradients.

Route = Callable[[Array, Array], Array]


@dataclasses.dataclass(frozen=True)
class Layer:
    """A routing layer. The sizes default to the paper's."""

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
        name = name_of_routing(self.routing).removesuffix("_routing")
        return f"{name} routing {children} -> {self.parents}x{self.out_dim}"

    def as_json(self) -> dict[str, Any]:
        options = resolve_routing(self.routing).options()
        routing = {"routing": name_of_routing(self.routing)} | (
            {"options": options} if options else {}
        )
        return vars(self) | routing

    @property
    def sizes(self) -> Sizes:
        return Sizes.of(*self.shapes[:2])

    @property
    def passes(self) -> int:
        return resolve_routing(self.routing).passes or self.routing_iters

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """The shapes of u, w and v."""
        return [
            (self.batch_size, self.children, self.in_dim),
            (self.types, self.parents, self.in_dim, self.out_dim),
            (self.batch_size, self.parents, self.out_dim),
        ]

    def least_flops(self, gradients: bool) -> int:
        """The arithmetic of the cheapest form. Each product has two more in its gradient."""
        return 2 * least_multiplications(self.sizes, self.passes) * (3 if gradients else 1)


def check_fits(layer: Layer) -> None:
    """Raises RunError if the inputs, or the float64 votes of one row, are too large to check."""
    values = sum(map(math.prod, layer.shapes)) + 2 * layer.sizes.votes // layer.batch_size
    if (needed := 4 * _COPIES_OF_VOTES * values) > host_bytes():
        raise RunError(
            f"checking {layer} at batch {layer.batch_size:,} needs about {in_words(needed)}, and "
            f"this machine has {in_words(host_bytes())}"
        )


def baselines_fit(layer: Layer) -> bool:
    return 4 * _COPIES_OF_VOTES * layer.sizes.votes < device_bytes()


def routing_of(layer: Layer, implementation: str | None) -> Route:
    """The library's routing for the layer, as a function of u and w."""
    options = {"leaky": layer.leaky, "stop_gradient": layer.stop_gradient, "mask": None}
    return lambda u, w: fused.route(
        resolve_routing(layer.routing),
        u,
        w,
        layer.passes,
        precision=None,
        implementation=implementation,
        **options,
    )


def cases(layer: Layer, setup: Setup, baselines: bool, forward: bool = True) -> list[Case]:
    """Forward if asked, and with the gradients of the input and the weights.

    Float64 is computed for a few rows from all over the batch. The other rows' cotangents are zero
    in the check, so that it covers the weights' gradient in the very program that is timed.
    """
    arrays = _problem(layer, setup.dtype)
    count = np.clip(_CHECKED_VOTES * layer.batch_size // layer.sizes.votes, 1, _CHECKED_ROWS)
    rows = np.unique(np.linspace(layer.batch_size - 1, 0, count).astype(int))
    few = np.zeros_like(arrays[2])
    few[rows] = arrays[2][rows]
    with jax.enable_x64(), jax.default_device(jax.local_devices(backend="cpu")[0]):
        exact = [np.float64(x) for x in (arrays[0][rows], arrays[1], few[rows])]
        expected = jax.device_get(jax.jit(with_gradients(routing_of(layer, "plain")))(*exact))

    routes = {entries.ours(name): routing_of(layer, name) for name in setup.implementations}
    if baselines and setup.textbook:
        routes[entries.TEXTBOOK] = setup.textbook(layer)
    on_device = jax.device_put(arrays)

    def checked(results: Sequence[Any]) -> list[np.ndarray]:
        return [np.asarray(x)[rows] if n < 2 else np.asarray(x) for n, x in enumerate(results)]

    def build_jax(name: str, gradients: bool) -> tuple[Contender, list[np.ndarray]]:
        route = routes[name]
        function = with_gradients(route) if gradients else lambda u, w, _: (route(u, w),)
        compiled, scratch = entries.compile_jax(function, *on_device)
        contender = Contender(
            lambda: compiled(*on_device),
            scratch_bytes=scratch,
            may_drop_out=name not in entries.PEERS,
        )
        return contender, checked(compiled(*on_device[:2], few))

    def build_torch(pytorch: Any, gradients: bool) -> tuple[Contender, list[np.ndarray]]:
        run = pytorch.routing(*arrays[:2], layer, gradients)
        contender = Contender(functools.partial(run, pytorch.to_torch(arrays[2])), pytorch.wait)
        return contender, checked([*map(pytorch.to_numpy, run(pytorch.to_torch(few)))])

    def case(mode: str, gradients: bool) -> Case:
        builds: dict[str, Build] = {
            name: functools.partial(build_jax, name, gradients) for name in routes
        }
        if baselines and setup.pytorch:
            builds[entries.TORCH] = functools.partial(build_torch, setup.pytorch, gradients)
        right, flops = expected[: 3 if gradients else 1], layer.least_flops(gradients)
        return Case(mode, layer.batch_size, right, builds, setup.tolerance, flops, inspect)

    def inspect(results: Sequence[Any]) -> str | None:
        return checks.wrong_child(results[1], expected[1]) if len(results) > 1 else None

    return [case("forward", False)] * forward + [case("with gradients", True)]


def _problem(layer: Layer, dtype: str) -> list[np.ndarray]:
    """u, w and dv, scaled so that the parents are neither tiny nor saturated."""
    spread = 0.6 * min(layer.parents, 10) / (layer.children * layer.out_dim) ** 0.5
    rng, scales = np.random.default_rng(0), (layer.in_dim**-0.5, spread, 1.0)
    return [
        (scale * rng.standard_normal(shape, np.float32)).astype(jnp.dtype(dtype))
        for scale, shape in zip(scales, layer.shapes, strict=True)
    ]


def with_gradients(route: Route) -> Callable[..., tuple[Array, ...]]:
    """A function of u, w and dv that returns v, du and dw."""

    def run(u: Array, w: Array, dv: Array) -> tuple[Array, ...]:
        v, pull_back = jax.vjp(route, u, w)
        return v, *pull_back(dv)

    return run
