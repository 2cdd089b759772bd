"""The contenders for a routing layer."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from caps_jax import dynamic_routing
from experiments.benchmarks import entries
from experiments.benchmarks.entries import Build, Heat, Setup
from experiments.benchmarks.textbook import textbook_routing
from experiments.benchmarks.timing import Contender
from experiments.benchmarks.workloads import Layer
from experiments.memory import device_bytes

_CHECKED_ROWS = 8
_COPIES_OF_VOTES = 8  # About what the baselines hold at once, with gradients.

Route = Callable[[Array, Array], Array]


def baselines_fit(layer: Layer) -> bool:
    return 4 * _COPIES_OF_VOTES * layer.votes < device_bytes()


def heats(layer: Layer, setup: Setup, baselines: bool) -> list[Heat]:
    """Forward, and with the gradients of the input and the weights.

    Float64 is computed for a few rows from all over the batch. The other rows' cotangents are zero
    in the check, so that it covers the weights' gradient in the very program that is timed.
    """
    arrays = _problem(layer, setup.dtype)
    rows = np.unique(np.linspace(0, layer.batch_size - 1, _CHECKED_ROWS).astype(int))
    few = np.zeros_like(arrays[2])
    few[rows] = arrays[2][rows]
    iters = layer.routing_iters
    textbook = functools.partial(textbook_routing, iters=iters)
    with jax.enable_x64(), jax.default_device(jax.local_devices(backend="cpu")[0]):
        exact = [np.float64(x) for x in (arrays[0][rows], arrays[1], few[rows])]
        expected = jax.device_get(jax.jit(with_gradients(textbook))(*exact))

    routes: dict[str, Route] = {
        entries.ours(name): functools.partial(dynamic_routing, iters=iters, implementation=name)
        for name in setup.implementations
    } | ({entries.TEXTBOOK: textbook} if baselines else {})
    on_device = jax.device_put(arrays)

    def checked(results: Sequence[Any]) -> list[np.ndarray]:
        return [np.asarray(x)[rows] if n < 2 else np.asarray(x) for n, x in enumerate(results)]

    def build_jax(route: Route, gradients: bool) -> tuple[Contender, list[np.ndarray]]:
        function = with_gradients(route) if gradients else lambda u, w, _: (route(u, w),)
        compiled, scratch = entries.compile_jax(function, *on_device)
        contender = Contender(lambda: compiled(*on_device), scratch_bytes=scratch)
        return contender, checked(compiled(*on_device[:2], few))

    def build_torch(pytorch: Any, gradients: bool) -> tuple[Contender, list[np.ndarray]]:
        run = pytorch.routing(*arrays[:2], iters, gradients)
        contender = Contender(functools.partial(run, pytorch.to_torch(arrays[2])), pytorch.wait)
        return contender, checked([*map(pytorch.to_numpy, run(pytorch.to_torch(few)))])

    def heat(mode: str, gradients: bool) -> Heat:
        builds: dict[str, Build] = {
            name: functools.partial(build_jax, route, gradients) for name, route in routes.items()
        }
        if baselines and setup.pytorch:
            builds[entries.TORCH] = functools.partial(build_torch, setup.pytorch, gradients)
        return Heat(mode, expected[: 3 if gradients else 1], builds, layer.least_flops(gradients))

    return [heat("forward", False), heat("with gradients", True)]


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
